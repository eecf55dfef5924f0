"""Turn copies with a transform into tables for their Triton kernel: one launch for each kind."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from changeover.kernels.block_tiles import FIELDS, run_blocks
from changeover.kernels.host_blocks import Mode
from changeover.kernels.table import Table, on_device
from changeover.layout.records import View, itemsize
from changeover.plan.copies import Copy

_UNUSED = View(0, "float32", 0, (0, 0, 0))


class _Kind(NamedTuple):
    """What the kernel is compiled for."""

    source: str
    target: str
    scales: str
    merges: bool
    aligned: bool


def _classify(copy: Copy, number: int, bases: tuple[int, int], store: bool) -> tuple[_Kind, list[int]]:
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
        delta is not None,
        dense and not any(edge % 16 for edge in edges),
    )
    down, across = transform.grid(copy.rows, copy.columns)
    return kind, [
        *offsets,
        *(copy.rows, copy.columns, across, down * across, number, *transform.start, *transform.steps),
        *(pitches[0], source.strides[1], pitches[1], target.strides[1], *views[2].strides[:2]),
        *(left.strides[0], left.strides[2], right.strides[1], right.strides[2]),
        *((delta.rank, int(np.float32(delta.scale).view(np.int32))) if delta else (0, 0)),
        *(view.buffer for view in views),
    ]


class BlockProgram:
    def __init__(self, device: torch.device, batches: Sequence[Sequence[Copy]], mode: Mode) -> None:
        self._device, self._batches, self._mode = device, batches, mode
        self._native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
        self._tables: dict[_Kind, Table] = {}
        self._compiled: dict[_Kind, Any] = {}
        self._bound: tuple[np.ndarray, np.ndarray] | None = None
        with torch.inference_mode(False):
            count = len(batches[0]) if mode == "sum" else 1
            self._zeros = torch.zeros(count, dtype=torch.int64, device="cpu").to(device)
            self._sums = torch.empty_like(self._zeros)

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        before = self._bound
        if before and all(map(np.array_equal, before, (sources, targets))):
            return
        self._bound = sources.copy(), targets.copy()
        written = targets if self._mode == "store" else None
        with torch.inference_mode(False), on_device(self._device):
            realigned = not before or ((before[0] - sources) % 16).any() or ((before[1] - targets) % 16).any()
            if realigned:
                self._compiled.clear()
                self._build(sources.tolist(), targets.tolist())
            for kind, table in self._tables.items():
                scales = {"none": None, "given": sources, "found": written}[kind.scales]
                table.bind(sources, written, scales, *[sources if kind.merges else None] * 2)
                if realigned:
                    self._launch(kind, table, 0, 0)  # compile now, while a failure still harms nothing

    def run(self, batch: int, tick: Callable[[], None]) -> None:
        with on_device(self._device):
            if self._mode == "sum":
                self._sums.copy_(self._zeros)
            for kind, table in self._tables.items():
                first, end = table.bounds[batch : batch + 2]
                if end > first:
                    self._launch(kind, table, first, end - first)

    def checksums(self) -> np.ndarray:
        return self._sums.cpu().numpy().view(np.uint64)

    def _build(self, sources: list[int], targets: list[int]) -> None:
        store = self._mode == "store"
        rows: dict[_Kind, list[list[list[int]]]] = defaultdict(lambda: [[] for _ in self._batches])
        for index, batch in enumerate(self._batches):
            for number, copy in enumerate(batch):
                bases = sources[copy.source.buffer], targets[copy.target.buffer] if store else 0
                kind, row = _classify(copy, number, bases, store)
                rows[kind][index].append(row)
        self._tables = {kind: Table(self._device, batches, FIELDS) for kind, batches in rows.items()}

    def _launch(self, kind: _Kind, table: Table, first: int, tiles: int) -> None:
        types = getattr(tl, kind.source), getattr(tl, kind.target)
        flags = self._mode, kind.scales, kind.merges, kind.aligned, self._native
        arguments = table.table, table.owners, self._sums, first, *types, *flags
        if kind in self._compiled:
            self._compiled[kind][(tiles, 1, 1)](*arguments)
            return
        # Four warps leave room for three blocks on a multiprocessor, which a plain store needs to fill the
        # memory bus. The rest would spill registers. Unfused, all variants round alike.
        warps = 4 if self._mode == "store" and kind.aligned and not kind.merges else 8
        if compiled := run_blocks[(tiles,)](*arguments, num_warps=warps, enable_fp_fusion=False):
            self._compiled[kind] = compiled
