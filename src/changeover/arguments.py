"""Checks of the arguments that users pass."""

import operator
import sys
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import Any, Literal

from changeover.errors import ChangeoverError


def seconds(name: str, value: Any, most: float = sys.float_info.max) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value <= 0 or not value <= most:
        limit = "" if most == sys.float_info.max else f", up to {most:,.0f}"
        raise ChangeoverError(f"{name} is {value!r}; give a positive, finite number of seconds{limit}")
    return float(value)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    with suppress(TypeError):  # an array or a tensor has __index__, whatever it holds
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    raise ChangeoverError(f"{name} is {value!r}; give a whole number from {least} to {most}")


def checked_version(value: Any) -> int | None:
    return None if value is None else whole_number("version", value, 0, (1 << 62) - 1)


def place_of_copy(name: str, value: Any) -> Literal["device", "host"] | None:
    """Where `atomic` or `delta` keeps its copy of the weights."""
    if not isinstance(value, bool) and value != "host":
        raise ChangeoverError(f'{name} is {value!r:.80}; give True, False or "host"')
    return "host" if value == "host" else "device" if value else None


def patterns(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise ChangeoverError(f'{name} is {value!r}; give glob patterns, such as ["visual.*"]')
    return found
