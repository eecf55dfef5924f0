"""Examples to train on: from JSON Lines, from verl's parquet, or generated."""

import io
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from changeover.cli.grpo.job import Example, Message
from changeover.cli.libraries import require
from changeover.errors import ChangeoverError, describe, some

MAX_LINE_CHARACTERS = 1 << 24
MAX_EXAMPLES = 5_000_000
_PROMPT_FIELDS = ("prompt", "question", "problem", "messages")
_ANSWER_FIELDS = ("answer", "ground_truth")
_ROLES = {"human": "user", "gpt": "assistant", "ai": "assistant", "bot": "assistant", "model": "assistant"}
"""What data sets call the roles that chat templates know."""


def sums() -> list[Example]:
    """One-digit additions. A small chat model knows most of them, but rarely says so in a few tokens."""
    return [
        Example(
            [Message("system", "Be brief."), Message("user", f"{a} + {b} =")], a + b, f"the sum {a} + {b}"
        )
        for a in range(1, 10)
        for b in range(1, 10)
    ]


def schedule(examples: list[Example], needed: int, seed: int) -> list[Example]:
    """A shuffled selection of `needed` examples, or of all if there are fewer."""
    return random.Random(seed).sample(examples, min(needed, len(examples)))


def read_examples(path: Path) -> list[Example]:
    examples: list[Example] = []
    try:
        with path.open("rb") as file:
            is_parquet = file.peek(4)[:4] == b"PAR1" or path.suffix.lower() == ".parquet"
            for where, row in _parquet_rows(file, path) if is_parquet else _json_rows(file, path):
                if len(examples) == MAX_EXAMPLES:
                    raise ChangeoverError(
                        f"{path} has more than {MAX_EXAMPLES:,} examples. Use a part of it."
                    )
                examples.append(_example(row, where))
    except OSError as error:
        raise ChangeoverError(
            f"Can't read --data {path}: {error.strerror or error}. Check the path."
        ) from None
    if not examples:
        raise ChangeoverError(f"{path} holds no examples. Give it one JSON object on each line.")
    return examples


def _json_rows(file: io.BufferedReader, path: Path) -> Iterator[tuple[str, Any]]:
    # Bytes that don't decode are kept, so that the error can name a line.
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
    for number in itertools.count(1):
        where = f"{path}, line {number}"
        try:
            if not (line := text.readline(MAX_LINE_CHARACTERS + 1)):
                return
            if len(line) > MAX_LINE_CHARACTERS:
                raise ChangeoverError(
                    f"{where} is over {MAX_LINE_CHARACTERS:,} characters. Put one example a line."
                )
            # Files joined with `cat` have byte-order marks in the middle.
            if line := line.lstrip("\ufeff").strip():
                yield where, msgspec.json.decode(line.encode())
        except UnicodeError:
            raise ChangeoverError(
                f"{where}, or one soon after it, is not UTF-8 or UTF-16 text. Save the file as UTF-8."
            ) from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise ChangeoverError(f"{where}: {error}. Each line must be one whole JSON object.") from None


def _parquet_rows(file: io.BufferedReader, path: Path) -> Iterator[tuple[str, Any]]:
    remedy = "Install changeover with its `parquet` extra, or convert the file to JSON Lines."
    require("pyarrow", "14.0.1", f"Reading {path}", remedy)  # older ones can be made to run code by a file
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise ChangeoverError(
            f"{path} is not a whole parquet file ({describe(error)}). Export it again."
        ) from None


def _example(row: Any, where: str) -> Example:
    if not isinstance(row, dict):
        raise ChangeoverError(
            f"{where} is a {type(row).__name__}. Each line must be one JSON object, such as "
            '{"question": "2 + 2?", "answer": "4"}.'
        )
    fields = {name.strip().lower(): value for name, value in row.items() if value is not None}
    name = next((name for name in _PROMPT_FIELDS if name in fields), None)
    if name is None:
        raise ChangeoverError(
            f"{where} has no prompt, only the fields {some([repr(name) for name in fields]) or '(none)'}. "
            f"Name it one of: {', '.join(_PROMPT_FIELDS)}."
        )
    try:
        prompt: str | list[Message] = msgspec.convert(fields[name], str | list[Message])
    except msgspec.ValidationError as error:
        raise ChangeoverError(
            f"{where}: {name!r} must be text, or a list of messages with a role and a content ({error})."
        ) from None
    messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
    for message in messages:
        role = message.role.strip().lower()
        message.role = _ROLES.get(role, role)
    if not any(
        message.content.strip() for message in messages if message.role != "system" or message is messages[-1]
    ):
        raise ChangeoverError(f"{where}: {name!r} is empty. Fill it in, or remove the example.")
    if messages[-1].role == "assistant":
        raise ChangeoverError(
            f"{where}: {name!r} ends with the assistant's reply. Remove it from the prompt."
        )
    verl = fields.get("reward_model")
    answers = [verl.get("ground_truth") if isinstance(verl, dict) else None, *map(fields.get, _ANSWER_FIELDS)]
    return Example(prompt, next((answer for answer in answers if answer is not None), None), where)
