"""Reward functions: `function(completion: str, answer) -> float`."""

import importlib
import inspect
import math
import os
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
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


def _run_file(file: Path) -> ModuleType:
    """An import would find another module of the file's name, such as `math`, if that one is loaded."""
    name = "_changeover_reward"
    module = sys.modules[name] = ModuleType(name)  # dataclasses and pickle look there
    module.__file__ = str(file)
    SourceFileLoader(name, str(file)).exec_module(module)
    return module


def load_reward(name: str | None) -> Reward:
    if name is None:
        return gsm8k
    module, attribute = split_name(name)
    file = Path(os.path.expanduser(module)).absolute() if module.lower().endswith(".py") else None
    folder = file.parent if file else Path.cwd()
    sys.path.insert(0, str(folder))
    try:
        function = getattr(_run_file(file) if file else importlib.import_module(module), attribute)
    except (Exception, SystemExit) as error:
        remedy = "Give a Python file, in UTF-8" if file else f"The module must be installed, or in {folder}"
        raise ChangeoverError(f"Can't load --reward {name!r}: {describe(error)}. {remedy}.") from error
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
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # as from text, or a tensor of several
        if math.isfinite(value):
            return float(value)
    raise ChangeoverError(
        f"The reward function returned {value!r:.80} for {example.where}. Return a finite number."
    )
