"""A list of copies, made ready once and run at every step."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from changeover.errors import ChangeoverError
from changeover.formats.base import format_named
from changeover.kernels.combined import Combined
from changeover.kernels.digest import HostDigester
from changeover.kernels.host import HostChecksummer, HostCopier
from changeover.kernels.torch_blocks import Mode, TorchBlocks
from changeover.layout.boxes import Shape, extent
from changeover.layout.records import WIDE, View, itemsize
from changeover.plan.copies import MAX_ELEMENTS, Copy, Transform

MAX_RANK = 1 << 16


class Program(Protocol):
    """Works on raw addresses and keeps no memory alive: the caller vouches for them at each run."""

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Say where each buffer is. Cheap if none has moved."""

    def run(self, batch: int) -> None:
        """Start one batch. On a GPU it goes to the current stream, and this doesn't wait for it."""


class Checksummer(Program, Protocol):
    def checksums(self) -> np.ndarray:
        """One uint64 for each copy, from the last run."""


def copier(device: torch.device, batches: Sequence[Sequence[Copy]]) -> Program:
    if any(copy.transform for batch in batches for copy in batch):
        plain = copier(device, [[copy for copy in batch if not copy.transform] for batch in batches])
        others = _blocks(device, [[copy for copy in batch if copy.transform] for batch in batches], "store")
        return Combined([(plain, []), (others, [])], 0)
    if device.type == "cpu":
        return HostCopier(batches)
    from changeover.kernels.table import TableProgram  # it imports Triton

    return TableProgram(device, batches, store=True, read_back=False)


def checksummer(device: torch.device, copies: Sequence[Copy], *, read_back: bool) -> Checksummer:
    """Checksums of what the copies read, as they would write it; or, with `read_back`, of their targets.

    A copy that finds its scales has the sum of its values' checksum and theirs.
    """
    if numbers := [number for number, copy in enumerate(copies) if copy.transform]:
        plain = [(number, copy) for number, copy in enumerate(copies) if not copy.transform]
        parts: list[tuple[Checksummer, list[int]]] = []
        if read_back:
            plain += [(number, written) for number in numbers for written in copies[number].writes()]
        else:
            parts.append((_blocks(device, [[copies[number] for number in numbers]], "sum"), numbers))
        parts.append((checksummer(device, [c for _, c in plain], read_back=read_back), [n for n, _ in plain]))
        return Combined(parts, len(copies))
    if device.type == "cpu":
        return HostChecksummer(copies, read_back)
    from changeover.kernels.table import TableProgram

    return TableProgram(device, [copies], store=False, read_back=read_back)


def measurer(device: torch.device, copies: Sequence[Copy]) -> Program:
    """It raises each of the copies' `scales` to the largest size that they read in its block."""
    return _blocks(device, [copies], "measure")


def digester(device: torch.device, copies: Sequence[Copy]) -> Checksummer:
    """Digests of the sources of copies that cast nothing. See digest.py."""
    if device.type == "cpu":
        return HostDigester(copies)
    from changeover.kernels.table import TableProgram

    return TableProgram(device, [copies], store=False, read_back=False, digest=True)


def _blocks(device: torch.device, batches: Sequence[Sequence[Copy]], mode: Mode) -> Checksummer:
    if device.type == "cpu":
        return TorchBlocks(device, batches, mode)
    from changeover.kernels.block_table import BlockProgram

    if all(_fused(copy) for batch in batches for copy in batch):
        return BlockProgram(device, batches, mode)
    parts = []
    for fused, kind in ((True, BlockProgram), (False, TorchBlocks)):
        program = kind(device, [[copy for copy in batch if _fused(copy) == fused] for batch in batches], mode)
        parts.append((program, [number for number, copy in enumerate(batches[0]) if _fused(copy) == fused]))
    return Combined(parts, len(batches[0]))


def _fused(copy: Copy) -> bool:
    name = copy.transform and copy.transform.format
    return not name or format_named(name).fused


def check_bounds(copies: Sequence[Copy], side: str, sizes: Sequence[int]) -> None:
    """Refuse a copy whose "source" or "target" leaves its buffer. Copies may come from another process."""
    for copy in copies:
        size = copy.rows, copy.columns
        sane = copy.rows * copy.columns <= MAX_ELEMENTS and _fits(getattr(copy, side), size, sizes)
        if not sane or (copy.transform and not _transform_fits(copy, copy.transform, side, sizes)):
            raise ChangeoverError(
                f"a copy of {', '.join(copy.tensors[:3])} reaches outside its {side}'s memory; "
                "check that both sides run the same release of changeover"
            )


def _fits(view: View, size: Shape, sizes: Sequence[int]) -> bool:
    if min(size) <= 0 or len(view.strides) != len(size) or min(view.offset, view.buffer, *view.strides) < 0:
        return False
    end = (view.offset + extent(size, view.strides)) * itemsize(view.dtype)
    return view.buffer < len(sizes) and end <= sizes[view.buffer]


def _transform_fits(copy: Copy, transform: Transform, side: str, sizes: Sequence[int]) -> bool:
    delta, scales, size = transform.delta, transform.scales, (copy.rows, copy.columns)
    views: list[tuple[View, Shape]] = []
    if delta and side == "source":
        views += [(view, (*size, delta.rank)) for view in (delta.left, delta.right)]
    if scales and transform.finds_scales == (side == "target"):
        views.append((scales, transform.grid(*size)))
    return (
        all(0 <= start < side for start, side in zip(transform.start, transform.block, strict=True))
        and all(0 < step <= MAX_ELEMENTS for step in transform.steps)
        and (delta is None or delta.rank <= MAX_RANK)
        and copy.source.dtype in WIDE
        and copy.target.dtype in ([format_named(transform.format).dtype] if scales else WIDE)
        and all(view.dtype == "float32" and _fits(view, shape, sizes) for view, shape in views)
    )
