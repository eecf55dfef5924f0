"""A trainer rank's copy of what it sent last, against which it finds what has changed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from changeover.errors import ChangeoverError
from changeover.layout.records import storage_at
from changeover.memory.chunk import round_up
from changeover.memory.devices import identify
from changeover.memory.pinned import Pinned


@dataclass(eq=False)
class Base:
    """Of one copy."""

    device: torch.device
    """The one whose kernels use it, at `address`."""
    address: int
    values: torch.Tensor
    """Its bytes, wherever they lie."""
    keeper: object = None
    checksum: int | None = None
    """None while it holds nothing that is known."""


def allocate(device: torch.device, sizes: Sequence[int], on_host: bool) -> list[Base]:
    """In one piece of memory, which lasts as long as any of them."""
    *starts, total = np.cumsum([0, *(round_up(nbytes, 64) for nbytes in sizes)]).tolist()
    if not total:
        return []
    pinned = Pinned(device, round_up(total)) if on_host and device.type == "cuda" else None
    try:
        memory = torch.empty(0 if pinned else total, dtype=torch.uint8, device="cpu" if pinned else device)
    except torch.OutOfMemoryError:
        raise ChangeoverError(
            f"no room on {identify(device)} for a copy of this rank's weights to compare with; "
            'use Sender(delta="host")'
        ) from None
    if pinned:
        memory.set_(storage_at(pinned.host_address, total, memory.device))
    address = pinned.address if pinned else memory.data_ptr()
    return [
        Base(device, address + start, memory[start : start + nbytes], pinned)
        for start, nbytes in zip(starts, sizes, strict=True)
    ]


class Bases:
    """It carries bases from one plan to the next. They are found again by their checksums, so it doesn't
    matter how the trainer's tensors have moved, or which engines have come and gone."""

    def __init__(self, on_host: bool, page_bytes: int | None = None) -> None:
        self.on_host, self.page_bytes = on_host, page_bytes
        self._left: dict[tuple[torch.device, int, int], list[Base]] = defaultdict(list)

    def leave(self, bases: Iterable[Base]) -> None:
        for base in bases:
            if base.checksum is not None:
                self._left[base.device, len(base.values), base.checksum].append(base)

    def find(self, device: torch.device, nbytes: int, checksums: Iterable[int]) -> Base | None:
        found = (self._left.get((device, nbytes, checksum)) for checksum in checksums)
        return next((bases.pop() for bases in found if bases), None)

    def clear(self) -> None:
        self._left.clear()
