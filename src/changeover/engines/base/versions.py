"""Which versions made which tokens, for a release that doesn't say so itself. The form is the one that newer
releases of both SGLang and vLLM have."""

from collections.abc import Iterable, Mapping
from typing import Any

KEY = "weight_versions"
Start = tuple[str, int]
"""A version, and how many tokens a request had generated when that version came."""


class VersionHistory:
    def __init__(self, version: str) -> None:
        self._version = version
        self._starts: dict[str, list[Start]] = {}

    def change(self, version: str, generated: Mapping[str, int]) -> None:
        """`generated` counts the tokens of every unfinished request. All others are forgotten."""
        self._starts = {
            request: [*(start for start in self.of(request) if start[1] < count), (version, count)]
            for request, count in generated.items()
        }
        self._version = version

    def of(self, request: str) -> list[Start]:
        return self._starts.get(request, [(self._version, 0)])

    def pop(self, request: str) -> list[Start]:
        """It has finished, and its id may be used again."""
        return self._starts.pop(request, [(self._version, 0)])


def spans(starts: Iterable[Start], tokens: int) -> list[dict[str, Any]]:
    """For an answer that has this many tokens."""
    found: list[dict[str, Any]] = []
    for version, start in starts:
        if start < tokens and not (found and found[-1]["version"] == version):
            if found:
                found[-1]["end"] = start
            found.append({"version": version, "start": start, "end": tokens})
    return found
