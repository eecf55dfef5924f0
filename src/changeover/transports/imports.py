"""The engine's side of shared memory: mappings of a trainer's segments."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from changeover.control.event_loop import Connection
from changeover.control.messages import Probe, Segment
from changeover.errors import ChangeoverError
from changeover.memory import cuda, host, virtual
from changeover.progress import progress
from changeover.transports.exports import bytes_at, process_name


class Window:
    """Addresses of our own, at which a trainer's chunk is mapped for as long as it is lent."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._nbytes, self._device, self._open = nbytes, device, False
        if device.type == "cpu":
            self.address = host.map_at(None, nbytes, None)
        else:
            with cuda.current(device):
                self.address = virtual.reserve(nbytes)

    def open(self, fd: int | None) -> None:
        """With None, on the memory that it shows already."""
        if fd is None:
            if not self._open:
                raise ChangeoverError(
                    "the trainer counts on a mapping that this rank hasn't kept; sync again"
                )
            return
        self.shut()
        if self._device.type == "cpu":
            host.check_size(fd, self._nbytes)
            host.map_at(self.address, self._nbytes, fd)
        else:
            try:
                self._map(fd)
            except cuda.DriverError as error:  # the probe at first contact shares memory in the older way
                raise ChangeoverError(
                    f"{cuda.uuid(self._device.index)} can't map a trainer's offloaded or arena memory "
                    f'({error}); give the trainer route="staged", and see `changeover doctor`'
                ) from error
        self._open = True

    def _map(self, fd: int) -> None:
        with cuda.current(self._device):
            handle = virtual.handle_from(fd)
            try:
                virtual.map_at(self._device, self.address, self._nbytes, handle, writable=False)
            finally:
                virtual.release(handle)  # the mapping is then all that we hold

    def shut(self) -> None:
        """No kernel may still be reading it."""
        was_open, self._open = self._open, False
        if was_open and self._device.type == "cpu":
            host.map_at(self.address, self._nbytes, None)
        elif was_open:
            with cuda.current(self._device):
                virtual.unmap(self.address, self._nbytes)

    def close(self) -> None:
        self.shut()
        if self._device.type == "cpu":
            host.unmap(self.address, self._nbytes)
        else:
            with cuda.current(self._device):
                virtual.unreserve(self.address, self._nbytes)


class Imports:
    """A mapping keeps the memory behind it alive, even after its owner has freed it or died."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._starts: list[int] = []
        self.sizes: list[int] = []

    def number(self, address: int, nbytes: int) -> int:
        """Make mapped memory a buffer that copies can read."""
        self._starts.append(address)
        self.sizes.append(nbytes)
        return len(self.sizes) - 1

    @cached_property
    def addresses(self) -> np.ndarray:
        """Of those buffers, once all have their numbers."""
        return np.array(self._starts, dtype=np.int64)

    def map(self, segment: Segment, fd: int | None, owner: str, device: torch.device) -> int:
        """The address at which `device` can read a segment of the process `owner`."""
        progress()
        if fd is not None:
            storage = host.map_descriptor(fd, segment.nbytes)
            self._undo.append(lambda: storage)
            if device.type == "cpu":
                return storage.data_ptr()
            address = cuda.pin(device, storage.data_ptr(), segment.nbytes)
            self._undo.append(lambda: cuda.unpin(device, storage.data_ptr()))
            return address
        if owner == process_name():
            return segment.address
        address = cuda.open_handle(device, segment.handle)
        self._undo.append(lambda: cuda.close_handle(device, address))
        return address

    def window(self, segment: Segment, device: torch.device) -> Window:
        window = Window(segment.nbytes, device)
        self._undo.append(window.close)
        return window

    def close(self) -> None:
        while self._undo:
            with contextlib.suppress(cuda.DriverError):  # a context that has failed holds nothing any more
                self._undo.pop()()


def reaches(device: torch.device, gpu: str, probe: Probe, owner: str) -> bool:
    """Whether our GPU can read memory on a trainer's, which this process may not even see."""
    if owner == process_name():  # an address from another GPU's context means nothing in this one's
        return gpu == cuda.uuid(device.index)
    with contextlib.closing(Imports()) as imports:
        try:
            address = imports.map(probe.segment, None, owner, device)
        except (cuda.DriverError, ValueError):
            return False
        return bytes(bytes_at(address, len(probe.content), device).tolist()) == probe.content


@contextlib.contextmanager
def borrowed(peer: Connection, count: int) -> Iterator[list[int]]:
    """The descriptors that came with the last message."""
    fds = peer.descriptors(count)
    try:
        yield fds
    finally:
        for fd in fds:
            os.close(fd)


@contextlib.contextmanager
def descriptors_of(peer: Connection, segments: Sequence[Segment]) -> Iterator[list[int | None]]:
    """For each of the segments in the last message, the descriptor that came with it, if any."""
    described = [not segment.handle and not segment.lent for segment in segments]
    with borrowed(peer, sum(described)) as fds:
        unclaimed = iter(fds)
        yield [next(unclaimed) if has_one else None for has_one in described]
