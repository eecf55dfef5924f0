"""Take the time and the resident memory of each phase of a call."""

import os
import time

import torch

from changeover.memory import cuda
from changeover.sync.report import Phase

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def resident_bytes() -> int:
    """In use on this process's GPUs, by any process; or if it has none, this process's resident set."""
    if torch.cuda.is_initialized() and (gpus := cuda.in_use()):
        return sum(total - free for free, total in map(cuda.memory, gpus))
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * _PAGE_BYTES


class Timeline:
    def __init__(self) -> None:
        self.phases: list[Phase] = []
        self._name: str | None = None
        self._start = self._began = 0.0
        self._unsampled: list[tuple[str, float, float]] = []

    def begin(self, name: str) -> None:
        """End the current phase, if there is one, and begin the next."""
        self.end()
        self._name, self._start, self._began = name, time.time(), time.perf_counter()

    def follow(self, name: str) -> None:
        """Begin a phase of a sync."""
        # Neither takes memory, and each look at the driver would hold the copy up by a fifth of a ms.
        if self._name in ("meet", "check") and name in ("check", "copy"):
            self._stop()
        self.begin(name)

    def end(self) -> None:
        if self._name is not None:
            try:
                resident = resident_bytes()
            except cuda.DriverError:  # a GPU that has failed must not hide the first cause
                resident = 0
            self._stop()
            for name, start, seconds in self._unsampled:
                self.phases.append(Phase(name=name, start=start, seconds=seconds, resident_bytes=resident))
            self._unsampled.clear()

    def summary(self) -> str:
        return ", ".join(f"{phase.name} {phase.seconds:.3f} s" for phase in self.phases)

    def _stop(self) -> None:
        assert self._name is not None
        self._unsampled.append((self._name, self._start, time.perf_counter() - self._began))
        self._name = None
