"""Work in which the host and a GPU take turns. While one page waits for the GPU, the host serves another."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Generic, TypeVar, cast

from changeover.memory.devices import Devices, Mark

T = TypeVar("T")
Steps = Generator[None, None, T]
"""It yields whenever the GPUs must have done what it has queued. No context may stay entered over a yield."""
_AT_ONCE = 2
"""Each has its own scratch memory."""


class _Job(Generic[T]):
    def __init__(self, steps: Steps[T]) -> None:
        self._steps, self.results = steps, list[T]()
        self._mark: Mark | None = None

    def step(self, devices: Devices, timeout: float) -> None:
        if self._mark is not None:
            self._mark.wait()
        try:
            next(self._steps)
        except StopIteration as stop:
            self.results.append(stop.value)
        else:
            self._mark = devices.mark(timeout)


def interleaved(all_steps: Iterable[Steps[T]], devices: Devices, timeout: float) -> Iterator[T]:
    """Their results, in order."""
    jobs, begun, turns = map(_Job, all_steps), deque[_Job[T]](), deque[_Job[T]]()
    while True:
        while begun and begun[0].results:
            yield begun.popleft().results[0]
        if len(begun) < _AT_ONCE and (job := next(jobs, None)):
            begun.append(job)
        elif turns:
            job = turns.popleft()
        else:
            return
        job.step(devices, timeout)
        if not job.results:
            turns.append(job)


def finished(steps: Steps[T], wait: Callable[[], object]) -> T:
    """With nothing beside it."""
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return cast(T, stop.value)
        wait()
