"""Turn copies with a transform into rows of the tables that their Triton kernel walks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from msgspec.structs import replace

from changeover.kernels.block_tiles import FIELDS, run_blocks
from changeover.kernels.launcher import Launcher
from changeover.kernels.table import TableProgram
from changeover.layout.records import View, itemsize
from changeover.plan.copies import Copy

_UNUSED = View(0, "float32", 0, (0, 0, 0))


class _Kind(NamedTuple):
    """What the kernel is compiled for."""

    source: str
    target: str
    scales: str
    factors: str | None
    """Their dtype, if it merges an adapter."""
    aligned: bool
    sums: bool


def _classify(copy: Copy, bases: tuple[int, int], store: bool) -> tuple[_Kind, list[int]]:
    transform = copy.transform
    assert transform is not None
    source, delta, scales = copy.source, transform.delta, transform.scales
    target = copy.target if store else View(0, copy.target.dtype, 0, (0, 1))
    left, right = (delta.left, delta.right) if delta else (_UNUSED, _UNUSED)
    views = source, target, scales or _UNUSED, left, right
    offsets = [view.offset * itemsize(view.dtype) for view in views]
    pitches = [view.strides[0] if copy.rows > 1 else 0 for view in (source, target)]
    edges = bases[0] + offsets[0], bases[1] + offsets[1], copy.columns, transform.start[1], *pitches
    dense = (source.strides[1], target.strides[1], *transform.steps) == (1, 1, 1, 1)
    kind = _Kind(
        source.dtype,
        "uint8" if scales else target.dtype,
        "found" if transform.finds_scales else "given" if scales else "none",
        delta.left.dtype if delta else None,
        dense and not any(edge % 16 for edge in edges),
        copy.checksum is not None,
    )
    number, word = copy.checksum or (0, 0)
    down, across = transform.grid(copy.rows, copy.columns)
    return kind, [
        *offsets,
        *(copy.rows, copy.columns, across, down * across, number, *transform.start, *transform.steps),
        *(pitches[0], source.strides[1], pitches[1], target.strides[1], *views[2].strides[:2]),
        *(left.strides[0], left.strides[2], right.strides[1], right.strides[2]),
        *((delta.rank, int(np.float32(delta.scale).view(np.int32))) if delta else (0, 0)),
        word,
        *(view.buffer for view in views),
    ]


class BlockProgram(Launcher[_Kind]):
    fields = FIELDS

    def _rows(self, sources: list[int], targets: list[int]) -> Iterator[tuple[int, _Kind, list[int]]]:
        store = self._store
        for index, batch in enumerate(self._batches):
            for copy in batch:
                bases = sources[copy.source.buffer], targets[copy.target.buffer] if store else 0
                yield index, *_classify(copy, bases, store)

    def _addresses(self, kind: _Kind, sources: np.ndarray, targets: np.ndarray) -> list[np.ndarray | None]:
        written = targets if self._store else None
        scales = {"none": None, "given": sources, "found": written}[kind.scales]
        factors = sources if kind.factors else None
        return [sources, written, scales, factors, factors]

    def _kernel(self, kind: _Kind) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        types = getattr(tl, kind.source), getattr(tl, kind.target)
        flags = (
            self._store,
            kind.sums,
            kind.scales,
            kind.factors and getattr(tl, kind.factors),
            kind.aligned,
            self._native,
        )
        # Four warps leave room for three blocks on a multiprocessor, which a plain store needs to fill the
        # memory bus. The rest would spill registers. Unfused, all variants round alike.
        warps = 4 if self._store and kind.aligned and not (kind.factors or kind.sums) else 8
        return run_blocks, (*types, *flags), {"num_warps": warps, "enable_fp_fusion": False}


class RaggedSums:
    """Checksums of copies whose blocks cut through words. Each is stored in scratch memory, and summed
    there."""

    def __init__(
        self, device: torch.device, batches: Sequence[Sequence[Copy]], store: bool, sums: int
    ) -> None:
        copies = []
        for copy in batches[0]:
            transform = copy.transform
            assert transform is not None and not store
            if transform.finds_scales:
                scales = View(0, "float32", -(-copy.nbytes // 4), (transform.grid(1, copy.columns)[1], 1))
                transform = replace(transform, scales=scales)
            copies.append(
                replace(copy, target=View(0, copy.target.dtype, 0, (copy.columns, 1)), transform=transform)
            )
        self._count = len(copies)
        self._stores = BlockProgram(device, [[replace(copy, checksum=None)] for copy in copies], True, 0)
        written = [[replace(part, checksum=copy.checksum) for part in copy.writes()] for copy in copies]
        self._sums = TableProgram(device, written, False, sums)
        nbytes = max(sum(part.nbytes + 4 for part in parts) for parts in written)
        self._scratch = torch.empty(nbytes, dtype=torch.uint8, device=device)

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        scratch = np.array([self._scratch.data_ptr()], dtype=np.int64)
        self._stores.bind(sources, scratch)
        self._sums.bind(scratch, scratch)

    def run(self, batch: int) -> None:
        for number in range(0 if batch else self._count):
            self._stores.run(number)
            self._sums.run(number)

    def totals(self) -> np.ndarray:
        return self._sums.totals()
