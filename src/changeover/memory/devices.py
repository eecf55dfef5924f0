"""The devices that a rank's tensors are on: their names, and waiting for them."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..errors import ChangeoverError
from ..plan.routes import HOST
from . import cuda

_SPIN_SECONDS = 0.2


def identify(device: torch.device) -> str:
    """A name that means the same in every process, as an index doesn't."""
    if device.type == "cpu":
        return HOST
    if device.type == "cuda":
        return cuda.uuid(device.index)
    raise ChangeoverError(f"tensors on {device} aren't supported; put them on a CUDA GPU or on the CPU")


class Devices:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.names = {device: identify(device) for device in devices}
        self.named = {name: device for device, name in self.names.items()}
        self.gpus = [device for device in self.names if device.type == "cuda"]
        self._fences = [cuda.Fence(device) for device in self.gpus]

    @contextmanager
    def current(self) -> Iterator[None]:
        """Have one of our own GPUs current, so that nothing falls back on GPU 0."""
        with ExitStack() as stack:
            for device in self.gpus[:1]:
                stack.enter_context(cuda.current(device))
            yield

    def wait(self, tick: Callable[[], None], timeout: float, *, all_streams: bool = False) -> None:
        """Return once the work queued so far is done."""
        start = time.monotonic()
        for device, fence in zip(self.gpus, self._fences, strict=True):
            with cuda.current(device):
                fence.after_everything() if all_streams else fence.after_stream()
                while not fence.passed():
                    tick()
                    waited = time.monotonic() - start
                    if waited > timeout:
                        raise ChangeoverError(
                            f"{self.names[device]} hasn't finished its queued work in {timeout:g} s; "
                            "look for a hung kernel or collective, or raise the timeout"
                        )
                    if waited > _SPIN_SECONDS:
                        time.sleep(0.001)

    def close(self) -> None:
        while self._fences:
            self._fences.pop().close()
