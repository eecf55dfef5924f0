"""A list of copies, made ready once and run at every step."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from changeover.errors import ChangeoverError
from changeover.kernels.host import HostChecksummer, HostCopier
from changeover.layout.boxes import extent
from changeover.layout.records import itemsize
from changeover.plan.copies import MAX_ELEMENTS, Copy

Tick = Callable[[], None]


class Program(Protocol):
    """Works on raw addresses and keeps no memory alive: the caller vouches for them at each run."""

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Say where each buffer is. Cheap if none has moved."""

    def run(self, batch: int, tick: Tick) -> None:
        """Start one batch. On a GPU it goes to the current stream, and this doesn't wait for it."""


class Checksummer(Program, Protocol):
    def checksums(self) -> np.ndarray:
        """One uint64 for each copy, from the last run."""


def copier(device: torch.device, batches: Sequence[Sequence[Copy]]) -> Program:
    if device.type == "cpu":
        return HostCopier(batches)
    from changeover.kernels.table import TableProgram  # it imports Triton

    return TableProgram(device, batches, store=True, read_back=False)


def checksummer(device: torch.device, copies: Sequence[Copy], *, read_back: bool) -> Checksummer:
    """Checksums of what the copies read, as they would write it; or, with `read_back`, of their targets."""
    if device.type == "cpu":
        return HostChecksummer(copies, read_back)
    from changeover.kernels.table import TableProgram

    return TableProgram(device, [copies], store=False, read_back=read_back)


def check_bounds(copies: Sequence[Copy], side: str, sizes: Sequence[int]) -> None:
    """Refuse a copy whose "source" or "target" leaves its buffer. Copies may come from another process."""
    for copy in copies:
        view, size = getattr(copy, side), (copy.rows, copy.columns)
        sane = min(size) > 0 and copy.rows * copy.columns <= MAX_ELEMENTS and len(view.strides) == 2
        if sane and min(view.offset, view.buffer, *view.strides) >= 0 and view.buffer < len(sizes):
            end = (view.offset + extent(size, view.strides)) * itemsize(view.dtype)
            if end <= sizes[view.buffer]:
                continue
        raise ChangeoverError(
            f"a copy of {', '.join(copy.tensors[:3])} reaches outside its {side}'s memory; "
            "check that both sides run the same release of changeover"
        )
