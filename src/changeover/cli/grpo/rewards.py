"""Reward functions: `function(completion: str, answer) -> float`."""

import importlib
import inspect
import math
import os
import re
import sys
import traceback
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from changeover.cli.grpo.job import Example
from changeover.errors import ChangeoverError, describe

Reward = Callable[[str, Any], Any]

# A hyphen after a digit, a letter or a bracket is a subtraction or a range, not a sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212])?\$?"
    r"(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
)


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", "").replace("\u2212", "-"))


def _expected(answer: Any) -> Decimal | None:
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        return Decimal(str(answer))
    text = str(answer).rpartition("####")[2].strip().rstrip("%.")
    return _value(text) if _NUMBER.fullmatch(text) else None


def gsm8k(completion: str, answer: Any) -> float:
    """1 if the completion's final answer is the expected number, else 0.

    The final answer is the number after the last `####` or `\\boxed{`; failing that, the last number.
    """
    _, *marked = re.split(r"####|\\boxed\{", completion)
    numbers = (_NUMBER.findall(marked[-1])[:1] if marked else []) or _NUMBER.findall(completion)
    return float(bool(numbers) and _value(numbers[-1]) == _expected(answer))


def require_numbers(examples: list[Example]) -> None:
    """Without this, data that `gsm8k` can't score would train silently on rewards of zero."""
    for example in examples:
        if _expected(example.answer) is None:
            found = "there is no answer" if example.answer is None else f"found {str(example.answer)[-40:]!r}"
            raise ChangeoverError(
                f"{example.where}: the built-in reward needs an 'answer' that is a number or ends in "
                f"'#### number', but {found}. Correct it, or pass --reward module:function."
            )


def split_name(name: str) -> tuple[str, str]:
    module, _, function = name.strip().rpartition(":")
    if not module or not function.isidentifier():
        raise ChangeoverError(f"--reward {name!r}: write module:function, or path/to/file.py:function.")
    return module, function


def load_reward(name: str | None) -> Reward:
    if name is None:
        return gsm8k
    module, attribute = split_name(name)
    folder = os.getcwd()
    if module.endswith(".py"):
        folder, module = str(Path(module).absolute().parent), Path(module).stem
    sys.path.insert(0, folder)
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise ChangeoverError(
            f"Can't load --reward {name!r}: {describe(error)}. The module must be installed, or in {folder}."
        ) from error
    try:
        inspect.signature(function).bind("completion", "answer")
    except (TypeError, ValueError) as error:
        raise ChangeoverError(
            f"--reward {name!r} must be a function of (completion, answer): {error}."
        ) from None
    return function


def score(reward: Reward, completion: str, example: Example) -> float:
    try:
        value = reward(completion, example.answer)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise ChangeoverError(
            f"The reward function raised {describe(error)} at {frame.filename}:{frame.lineno}, for "
            f"{example.where} and the completion {completion[:200]!r}. It must accept any text."
        ) from error
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ChangeoverError(
            f"The reward function returned {repr(value)[:80]} for {example.where}. Return a finite number."
        )
    return float(value)
