"""Turn copies into tables for the Triton kernel: one launch for each kind of copy, however many there are."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from changeover.kernels.tiles import FIELDS, run_tiles
from changeover.kernels.views import ViewProgram
from changeover.layout.records import itemsize
from changeover.plan.copies import Copy

TILE_BYTES = 16 << 10
CHECKSUM_TILE_BYTES = 32 << 10
WARPS = 8
_FLOATS = ("float32", "bfloat16", "float16")
_INTEGERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


class _Kind(NamedTuple):
    """What the kernel is compiled for."""

    source: str
    target: str
    transposed: bool
    height: int
    width: int


class _Row(NamedTuple):
    """A row of the table before it has addresses."""

    source_offset: int
    target_offset: int
    source_row: int
    source_column: int
    target_row: int
    target_column: int
    rows: int
    columns: int
    tiles: int
    number: int
    source_buffer: int
    target_buffer: int


def _has_kernel(copy: Copy) -> bool:
    source, target = copy.source.dtype, copy.target.dtype
    return itemsize(source) in _INTEGERS if source == target else source in _FLOATS and target in _FLOATS


def _classify(copy: Copy, number: int, bases: tuple[int, int], store: bool) -> tuple[_Kind, _Row]:
    source, target, rows, columns = copy.source, copy.target, copy.rows, copy.columns
    units = itemsize(source.dtype), itemsize(target.dtype)
    offsets = source.offset * units[0], target.offset * units[1]
    source_strides = source.strides if rows > 1 else (0, source.strides[1])
    target_strides = (target.strides if rows > 1 else (0, target.strides[1])) if store else (0, 1)
    same = source.dtype == target.dtype
    types = (_INTEGERS[units[0]],) * 2 if same else (source.dtype, target.dtype)
    vector = 16 // min(units)
    starts = (bases[0] + offsets[0]) | (bases[1] + offsets[1] if store else 0)
    ragged = columns % vector or source_strides[0] % vector or target_strides[0] % vector or starts % 16

    if source_strides[1] == target_strides[1] == 1 and not ragged:
        height = (TILE_BYTES if store else CHECKSUM_TILE_BYTES) // (vector * max(units))
        kind = _Kind("int32", "int32", False, height, 4) if same else _Kind(*types, False, height, vector)
        columns //= vector
        source_strides, target_strides = (source_strides[0] // vector, 1), (target_strides[0] // vector, 1)
    elif source_strides[0] == target_strides[1] == 1 and min(rows, columns) >= 16:
        kind = _Kind(*types, True, 64, 64)
    else:
        kind = _Kind(*types, False, 4096, 1)
    tiles = -(-rows // 64) * -(-columns // 64) if kind.transposed else -(-rows * columns // kind.height)
    geometry = (*offsets, *source_strides, *target_strides, rows, columns, tiles)
    return kind, _Row(*geometry, number, source.buffer, target.buffer)  # type: ignore[call-arg]


class Table:
    """The copies of one kind, and for each tile the row that it belongs to.

    A row starts with its offsets in bytes, has its count of tiles ninth, and after its `fields` has the
    buffer of each offset.
    """

    def __init__(
        self, device: torch.device, batches: Sequence[Sequence[Sequence[int]]], fields: int = FIELDS
    ) -> None:
        rows = np.array([row for batch in batches for row in batch], dtype=np.int64)
        tiles = rows[:, 8].copy()
        starts = np.concatenate([[0], np.cumsum(tiles)])
        rows[:, 8] = starts[:-1]
        self._rows = rows
        self.bounds: list[int] = starts[np.cumsum([0, *map(len, batches)])].tolist()
        numbers = np.arange(len(rows), dtype=np.int16 if len(rows) < 1 << 15 else np.int32)
        self.owners = torch.from_numpy(np.repeat(numbers, tiles)).to(device)
        self.table = torch.empty((len(rows), fields), dtype=torch.int64, device=device)

    def bind(self, *addresses: np.ndarray | None) -> None:
        """For each offset, the addresses of its side's buffers, or None if the kernel doesn't use it."""
        fields = self.table.shape[1]
        table = self._rows[:, :fields].copy()
        for column, found in enumerate(addresses):
            if found is not None:
                table[:, column] += found[self._rows[:, fields + column]]
        self.table.copy_(torch.from_numpy(table))


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    # Triton's interpreter runs the same tables on the host.
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class TableProgram:
    def __init__(
        self,
        device: torch.device,
        batches: Sequence[Sequence[Copy]],
        store: bool,
        read_back: bool,
        digest: bool = False,
    ) -> None:
        self._device, self._store, self._read_back, self._digest = device, store, read_back, digest
        self._batches = [[(n, c) for n, c in enumerate(batch) if _has_kernel(c)] for batch in batches]
        rare = [[(n, c) for n, c in enumerate(batch) if not _has_kernel(c)] for batch in batches]
        self._rare = ViewProgram(device, [[c for _, c in batch] for batch in rare], store, read_back)
        self._rare_numbers = [n for batch in rare for n, _ in batch]
        self._tables: dict[_Kind, Table] = {}
        self._compiled: dict[_Kind, Any] = {}
        self._bound: tuple[np.ndarray, np.ndarray] | None = None
        with torch.inference_mode(False):
            # Cleared by a plain copy: a process's first torch kernel makes the driver keep 90 MiB.
            self._zeros = torch.zeros(1 if store else len(batches[0]), dtype=torch.int64, device="cpu").to(
                device
            )
            self._sums = torch.empty_like(self._zeros)

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        before = self._bound
        if before and all(map(np.array_equal, before, (sources, targets))):
            return
        self._bound = sources.copy(), targets.copy()
        self._rare.bind(sources, targets)
        reads = targets if self._read_back else sources
        with torch.inference_mode(False), on_device(self._device):
            realigned = not before or ((before[0] - sources) % 16).any() or ((before[1] - targets) % 16).any()
            if realigned:
                self._compiled.clear()
                self._build(reads.tolist(), targets.tolist())
            for kind, table in self._tables.items():
                table.bind(reads, targets if self._store else None)
                if realigned:
                    self._launch(kind, table, 0, 0)  # compile now, while a failure still harms nothing

    def run(self, batch: int, tick: Callable[[], None]) -> None:
        with on_device(self._device):
            if not self._store:
                self._sums.copy_(self._zeros)
            for kind, table in self._tables.items():
                first, end = table.bounds[batch : batch + 2]
                if end > first:
                    self._launch(kind, table, first, end - first)
            if self._rare_numbers:
                self._rare.run(batch, tick)

    def checksums(self) -> np.ndarray:
        sums = self._sums.cpu().numpy().view(np.uint64)
        sums[self._rare_numbers] = self._rare.checksums()
        return sums

    def _build(self, reads: list[int], targets: list[int]) -> None:
        rows: dict[_Kind, list[list[_Row]]] = defaultdict(lambda: [[] for _ in self._batches])
        for index, batch in enumerate(self._batches):
            for number, copy in batch:
                if self._read_back:
                    copy = Copy(copy.tensors, copy.rows, copy.columns, copy.target, copy.target)
                bases = reads[copy.source.buffer], targets[copy.target.buffer] if self._store else 0
                kind, row = _classify(copy, number, bases, self._store)
                rows[kind][index].append(row)
        self._tables = {kind: Table(self._device, batches) for kind, batches in rows.items()}

    def _launch(self, kind: _Kind, table: Table, first: int, tiles: int) -> None:
        types = getattr(tl, kind.source), getattr(tl, kind.target)
        shape = kind.transposed, kind.height, kind.width
        arguments = table.table, table.owners, self._sums, first, *types, self._store, self._digest, *shape
        if kind in self._compiled:  # skip Triton's look-up of it
            self._compiled[kind][(tiles, 1, 1)](*arguments)
        elif compiled := run_tiles[(tiles,)](*arguments, num_warps=WARPS):
            self._compiled[kind] = compiled
