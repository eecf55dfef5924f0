"""The devices that a rank's tensors are on: their names, and waiting for them."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

import torch

from changeover.background import may_spin, yielding
from changeover.errors import TimedOutError, UnsupportedError
from changeover.memory import cuda
from changeover.plan.routes import HOST
from changeover.progress import progress

_SPIN_SECONDS = 0.2


def identify(device: torch.device) -> str:
    """A name that means the same in every process, as an index doesn't."""
    if device.type == "cpu":
        return HOST
    if device.type == "cuda":
        return cuda.uuid(device.index)
    raise UnsupportedError(f"tensors on {device} aren't supported; put them on a CUDA GPU or on the CPU")


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def aside() -> Iterator[None]:
    """For work beside the program's own: on a stream that neither waits for the program's nor holds it up."""
    with ExitStack() as stack, yielding():
        for gpu in cuda.in_use() if torch.cuda.is_initialized() else ():
            stack.enter_context(torch.cuda.device(gpu))
            stack.enter_context(torch.cuda.stream(_side_stream(gpu)))
        yield


class Mark:
    """A point in the GPUs' queues. With no GPU, it has always been passed."""

    def __init__(self, fences: list[cuda.Fence], spare: list[list[cuda.Fence]], timeout: float) -> None:
        self._fences, self._spare, self._timeout, self._start = fences, spare, timeout, time.monotonic()

    def passed(self) -> bool:
        for fence in self._fences:
            if not fence.passed():
                if time.monotonic() - self._start > self._timeout:
                    raise TimedOutError(
                        f"{identify(fence.device)} hasn't finished its queued work in {self._timeout:g} s; "
                        "look for a hung kernel or collective, or raise timeout="
                    )
                return False
        if self._fences:
            self._spare.append(self._fences)
            self._fences = []
        return True

    def wait(self) -> None:
        while not self.passed():
            progress()
            if self.pause:
                time.sleep(self.pause)

    @property
    def pause(self) -> float:
        """How long to sleep before asking again. A sleep costs more than most kernels take."""
        return 0 if may_spin() and time.monotonic() - self._start < _SPIN_SECONDS else 0.001


class Devices:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.names = {device: identify(device) for device in devices}
        self.named = {name: device for device, name in self.names.items()}
        self.gpus = [device for device in self.names if device.type == "cuda"]
        self._awaited = self.gpus
        if HOST in self.named and torch.cuda.is_initialized():
            # An offload may still be writing to host memory, from any GPU that this process uses.
            self._awaited = cuda.in_use()
        self._spare: list[list[cuda.Fence]] = []

    def current(self) -> AbstractContextManager[None]:
        """Have one of our own GPUs current, so that nothing falls back on GPU 0."""
        return cuda.current(self.gpus[0]) if self.gpus else nullcontext()

    def mark(self, timeout: float, *, all_streams: bool = False) -> Mark:
        """Mark the work queued so far."""
        fences = self._spare.pop() if self._spare else [cuda.Fence(device) for device in self._awaited]
        for fence in fences:
            fence.record(all_streams)
        return Mark(fences, self._spare, timeout)

    def wait(self, timeout: float, *, all_streams: bool = False) -> None:
        self.mark(timeout, all_streams=all_streams).wait()
