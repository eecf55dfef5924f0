"""Take the time and the resident memory of each phase of a call."""

import os
import time

import torch

from changeover.memory import cuda
from changeover.sync.report import Phase
from changeover.transport.messages import Begin, Describe, Go, Measure, Message, Offers

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PHASES = {Begin: "check", Describe: "plan", Offers: "plan", Measure: "measure", Go: "copy"}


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

    def begin(self, name: str) -> None:
        """End the current phase, if there is one, and begin the next."""
        self.end()
        self._name, self._start, self._began = name, time.time(), time.perf_counter()

    def follow(self, request: Message) -> None:
        """Begin the phase of a sync that this request opens, if it opens one."""
        if name := _PHASES.get(type(request)):
            self.begin(name)

    def end(self) -> None:
        name, self._name = self._name, None
        if name is not None:
            try:
                resident = resident_bytes()
            except cuda.DriverError:  # a GPU that has failed must not hide the first cause
                resident = 0
            seconds = time.perf_counter() - self._began
            self.phases.append(Phase(name=name, start=self._start, seconds=seconds, resident_bytes=resident))
