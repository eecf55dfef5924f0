"""`--trace`: every rank's phases in Chrome's trace format, which Perfetto opens."""

import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from changeover.cli.grpo.display import note
from changeover.cli.grpo.job import Spans, Status, Step
from changeover.errors import ChangeoverError

_OPENING = '{"displayTimeUnit": "ms", "traceEvents": ['


class Trace:
    """Written as the run goes, and closed however it ends. An older trace stays until the first step."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file: TextIO | None = None
        self._processes: dict[str, int] = {}
        self._zero = time.time()
        if path is not None:
            _check(path)

    def sift(self, events: Iterable[Status | Step | Spans]) -> Iterator[Status | Step]:
        """Keep the spans, and pass the rest on."""
        for event in events:
            if not isinstance(event, Spans):
                yield event
            elif self._path is not None:
                try:
                    self._add(self._path, event)
                except OSError as error:
                    self._give_up(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file is not None:
            try:
                with self._file as file:
                    file.write("\n]}\n")
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        """A full disk must not cost the run."""
        if self._path is not None:
            note(f"The trace in {self._path} is incomplete: {error.strerror}")
        self._path = None

    def _add(self, path: Path, spans: Spans) -> None:
        events: list[dict[str, Any]] = []
        if spans.process not in self._processes:
            self._processes[spans.process] = len(self._processes) + 1
            events.append({"ph": "M", "name": "process_name", "args": {"name": spans.process}})
        for phase in spans.phases:
            # In whole microseconds, and never past the next phase's start, which a viewer takes for overlap.
            start, length = int(1e6 * (phase.start - self._zero)), max(int(1e6 * phase.seconds) - 2, 0)
            events += [
                {"ph": "X", "name": phase.name, "ts": start, "dur": length, "args": {"step": spans.step}},
                {
                    "ph": "C",
                    "name": "resident",
                    "ts": start + length,
                    "args": {"GB": phase.resident_bytes / 1e9},
                },
            ]
        number = self._processes[spans.process]
        lines = ",\n".join(json.dumps(event | {"pid": number, "tid": number}) for event in events)
        if lines:
            before = "," if self._file else _OPENING
            self._file = self._file or path.open("w")
            self._file.write(f"{before}\n{lines}")
            self._file.flush()


def _check(path: Path) -> None:
    try:
        if not os.path.lexists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            return
        if path.is_file():
            with path.open("r+b") as file:
                if file.read(len(_OPENING)) in (b"", _OPENING.encode()):
                    return
    except OSError as error:
        raise ChangeoverError(f"Can't write to --trace {path}: {error.strerror}. Choose another.") from None
    raise ChangeoverError(f"--trace {path} exists and is not a trace. Move it, or choose another.")
