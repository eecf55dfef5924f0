"""A list of copies, made ready once and run at every step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from msgspec.structs import replace

from changeover.errors import ChangeoverError
from changeover.formats.base import format_named
from changeover.kernels import host
from changeover.kernels.checksum import per_word
from changeover.kernels.torch_blocks import TorchBlocks
from changeover.kernels.views import ViewProgram
from changeover.layout.boxes import Shape, extent
from changeover.layout.records import WIDE, View, itemsize
from changeover.plan.copies import MAX_ELEMENTS, Copy, Transform
from changeover.plan.packing import LOOSE

MAX_RANK = 1 << 16
Batches = Sequence[Sequence[Copy]]


class _Kernel(Protocol):
    """One way to run copies. It stores them or not, and sums those that name a checksum."""

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None: ...

    def run(self, batch: int) -> None: ...

    def totals(self) -> np.ndarray:
        """For each checksum, its share since batch 0, and a number that isn't 0 if it may not be finite."""


_Kind = Callable[[torch.device, Batches, bool, int], _Kernel]


class Program:
    """Works on raw addresses and keeps no memory alive: the caller vouches for them at each run."""

    def __init__(self, kernels: Iterable[_Kernel], sums: int) -> None:
        self._kernels, self._count = list(kernels), sums
        self.suspects: list[int] = []
        """After `checksums`: those that may have a NaN or an infinity among their values."""

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Say where each buffer is. Cheap if none has moved."""
        for kernel in self._kernels:
            kernel.bind(sources, targets)

    def run(self, batch: int) -> None:
        """Start one batch. On a GPU it goes to the current stream, and this doesn't wait for it."""
        for kernel in self._kernels:
            kernel.run(batch)

    def checksums(self) -> np.ndarray:
        """A uint64 each, once every batch has run in its order. See checksum.py."""
        totals = sum((kernel.totals() for kernel in self._kernels), np.zeros((self._count, 2), np.uint64))
        self.suspects = np.flatnonzero(totals[:, 1]).tolist()
        return totals[:, 0]


def copier(device: torch.device, batches: Batches) -> Program:
    return Program(_kernels(device, [[_as(c, None) for c in batch] for batch in batches], True, 0), 0)


def checksummer(device: torch.device, copies: Sequence[Copy], *, read_back: bool) -> Program:
    """Checksums of what the copies read, as they would write it; or, with `read_back`, of their targets, to
    which both sides are then bound. A copy that finds its scales has the sum of its values' and theirs."""
    parts = [
        _as(part, n) for n, copy in enumerate(copies) for part in (copy.writes() if read_back else [copy])
    ]
    return Program(_kernels(device, [parts], False, len(copies)), len(copies))


def summing_copier(
    device: torch.device, copies: Sequence[Copy], cut: Callable[[list[Copy]], Batches] = lambda whole: [whole]
) -> Program:
    """It takes each copy's checksum in the same pass. `cut` makes batches of their parts."""
    batches = cut([_as(copy, number if _in_words(copy) else None) for number, copy in enumerate(copies)])
    apart = [_as(copy, number) for number, copy in enumerate(copies) if not _in_words(copy)]
    kernels = _kernels(device, batches, True, len(copies))
    kernels += _kernels(device, [apart, *([] for _ in batches[1:])], False, len(copies))
    return Program(kernels, len(copies))


def measurer(device: torch.device, copies: Sequence[Copy]) -> Program:
    """It raises each of the copies' `scales` to the largest size that they read in its block."""
    return Program(_kernels(device, [copies], False, 0), 0)


def _as(copy: Copy, number: int | None) -> Copy:
    checksum = None if number is None else (number, 0)
    return copy if copy.checksum == checksum else replace(copy, checksum=checksum)


def _in_words(copy: Copy) -> bool:
    """Whether its rows, and its parts of blocks, end where words do. Only then can its parts be summed."""
    transform, count = copy.transform, per_word(copy)
    blocks = transform is None or count == 1 or (transform.steps[1] == 1 and not transform.start[1] % count)
    return blocks and not copy.columns % count


def _kernels(device: torch.device, batches: Batches, store: bool, sums: int) -> list[_Kernel]:
    kinds: dict[_Kind, list[list[Copy]]] = defaultdict(lambda: [[] for _ in batches])
    choose = _on_host if device.type == "cpu" else _with_triton
    for index, batch in enumerate(batches):
        for copy in batch:
            kinds[choose(copy, store)][index].append(copy)
    return [kind(device, found, store, sums) for kind, found in kinds.items()]


def _on_host(copy: Copy, store: bool) -> _Kind:
    return TorchBlocks if copy.transform else host.HostProgram if host.has_kernel(copy) else ViewProgram


def _with_triton(copy: Copy, store: bool) -> _Kind:
    from changeover.kernels import block_table, row_table, table  # they import Triton

    if copy.transform is None:
        return table.TableProgram if table.has_kernel(copy) else ViewProgram
    if copy.transform.format and not format_named(copy.transform.format).fused:
        return TorchBlocks
    if copy.transform.block[0] == 1:
        return (
            row_table.RowProgram if row_table.has_kernel(copy, store or bool(copy.checksum)) else TorchBlocks
        )
    return block_table.BlockProgram if not copy.checksum or _in_words(copy) else block_table.RaggedSums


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
    format_ = format_named(transform.format) if transform.scales else None
    kinds = [(format_.dtype, format_.pack)] if format_ else [(dtype, 1) for dtype in WIDE]
    kinds += [(LOOSE, 1)] if format_ and format_.pack > 1 else []
    if (copy.target.dtype, transform.pack) not in kinds:
        return False
    copy = copy.unpacked()
    assert copy.transform is not None
    delta, scales, size = copy.transform.delta, transform.scales, (copy.rows, copy.columns)
    if side == "source" and not _fits(copy.source, size, sizes):
        return False
    views: list[tuple[View, Shape]] = []
    if delta and side == "source":
        views += [(view, (*size, delta.rank)) for view in (delta.left, delta.right)]
    if scales and transform.finds_scales == (side == "target"):
        views.append((scales, copy.transform.grid(*size)))
    return (
        all(0 <= start < side for start, side in zip(transform.start, transform.block, strict=True))
        and all(0 < step <= MAX_ELEMENTS for step in transform.steps)
        and (delta is None or delta.rank <= MAX_RANK)
        and copy.source.dtype in WIDE
        and (delta is None or delta.left.dtype == delta.right.dtype in WIDE)
        and (scales is None or scales.dtype == "float32")
        and all(_fits(view, shape, sizes) for view, shape in views)
    )
