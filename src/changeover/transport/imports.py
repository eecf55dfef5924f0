"""The engine's side of shared memory: mappings of a trainer's segments, which it keeps between steps."""

import contextlib
import os
from collections.abc import Callable

import torch

from changeover.memory import cuda, host
from changeover.transport.exports import bytes_at, process_name
from changeover.transport.messages import Probe, Segment


class Imports:
    """A mapping keeps the memory behind it alive, even after its owner has freed it or died."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def map(self, segment: Segment, fd: int | None, owner: str, device: torch.device) -> int:
        """The address at which `device` can read a segment of the process `owner`."""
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


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
