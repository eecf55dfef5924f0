"""Sizes and rates as they are typed, such as 141GB or 3200Gb/s."""

import re

from changeover.errors import ChangeoverError

_QUANTITY = re.compile(
    r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?)(b|bit|byte)?s?(/s|ps)?)?\s*", re.IGNORECASE
)


def quantity(option: str, text: str, *, rate: bool = False, least: float = 1) -> float:
    """Bytes, or bytes a second. A bare number is GB. In a rate, a small b means bits."""
    found = _QUANTITY.fullmatch(text)
    if found is not None and (rate or not found[5]):
        number, prefix, binary, unit, _ = found.groups()
        if rate and unit == "b" and prefix.islower():
            raise ChangeoverError(f"{option} {text!r} could be bits or bytes. Write Gb/s or GB/s.")
        value = float(number) * (1024 if binary else 1000) ** ("kmgt".index((prefix or "g").lower()) + 1)
        value /= 8 if (unit or "").lower() == "bit" or (rate and unit == "b") else 1
        if value >= least:
            return float(value)
    example = "50GB/s or 400Gb/s" if rate else "141GB or 80GiB"
    raise ChangeoverError(
        f"{option} {text!r:.80}: write an amount{' above 0' if least else ''}, such as {example}."
    )
