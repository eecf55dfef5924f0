"""Checks of the arguments that users pass."""

import math
from collections.abc import Iterable

from changeover.errors import ChangeoverError


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ChangeoverError(f"{name} is {value!r}; give a positive, finite number of seconds")
    return float(value)


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value.__index__() <= most:
        raise ChangeoverError(f"{name} is {value!r}; give a whole number from {least} to {most}")
    return int(value.__index__())


def patterns(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise ChangeoverError(f'{name} is {value!r}; give glob patterns, such as ["visual.*"]')
    return found
