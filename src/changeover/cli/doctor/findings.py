"""What a check says."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True):
    level: Literal["ok", "warning", "failure"]
    """A failure stops changeover from working. A warning is slower, or trouble only for some jobs."""
    check: str
    text: str
    remedy: str | None = None


def ok(check: str, text: str) -> Finding:
    return Finding("ok", check, text)


def warning(check: str, text: str, remedy: str) -> Finding:
    return Finding("warning", check, text, remedy)


def failure(check: str, text: str, remedy: str) -> Finding:
    return Finding("failure", check, text, remedy)


def size(nbytes: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):,.1f} {unit}"
    return f"{nbytes / 1024:,.0f} KiB"
