"""Turn plain copies into rows of the tables that their Triton kernel walks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from changeover.kernels.checksum import exponents, per_word
from changeover.kernels.launcher import Launcher
from changeover.kernels.tiles import FIELDS, run_tiles, sum_tiles
from changeover.layout.records import itemsize
from changeover.plan.copies import Copy

TILE_BYTES = 16 << 10
CHECKSUM_TILE_BYTES = 32 << 10
WARPS = 8
DENSE_TILE_BYTES, DENSE_STEP_BYTES, DENSE_WARPS = 128 << 10, 8 << 10, 8
_FLOATS = ("float32", "bfloat16", "float16")
_INTEGERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


class _Kind(NamedTuple):
    """What the kernel is compiled for."""

    source: str
    target: str
    transposed: bool
    height: int
    width: int
    sums: bool
    dense: bool = False
    """For `sum_tiles`."""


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
    word: int
    exponents: int
    source_buffer: int
    target_buffer: int


def has_kernel(copy: Copy) -> bool:
    source, target = copy.source.dtype, copy.target.dtype
    return itemsize(source) in _INTEGERS if source == target else source in _FLOATS and target in _FLOATS


def _classify(copy: Copy, bases: tuple[int, int], store: bool) -> tuple[_Kind, _Row]:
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

    sums = copy.checksum is not None
    if same and not store and not ragged and source_strides == (columns if rows > 1 else 0, 1):
        kind = _Kind("int32", "int32", False, DENSE_TILE_BYTES // 16, 4, sums, dense=True)
        rows, columns = 1, rows * columns // vector
        tiles = -(-columns // kind.height)
    elif source_strides[1] == target_strides[1] == 1 and not ragged:
        height = (TILE_BYTES if store else CHECKSUM_TILE_BYTES) // (vector * max(units))
        kind = _Kind(*(("int32", "int32") if same else types), False, height, 4 if same else vector, sums)
        columns //= vector
        source_strides, target_strides = (source_strides[0] // vector, 1), (target_strides[0] // vector, 1)
        tiles = -(-rows * columns // height)
    elif source_strides[0] == target_strides[1] == 1 and min(rows, columns) >= 16:
        kind, tiles = _Kind(*types, True, 64, 64, sums), -(-rows // 64) * -(-columns // 64)
    else:
        padded = columns + -columns % per_word(copy)
        kind, tiles = _Kind(*types, False, 4096, 1, sums), -(-rows * padded // 4096)
    geometry = (*offsets, *source_strides, *target_strides, rows, columns, tiles)
    checksum = (*(copy.checksum or (0, 0)), exponents(target.dtype))
    return kind, _Row(*geometry, *checksum, source.buffer, target.buffer)  # type: ignore[call-arg]


class TableProgram(Launcher[_Kind]):
    fields = FIELDS

    def _rows(self, sources: list[int], targets: list[int]) -> Iterator[tuple[int, _Kind, _Row]]:
        for index, batch in enumerate(self._batches):
            for copy in batch:
                bases = sources[copy.source.buffer], targets[copy.target.buffer] if self._store else 0
                yield index, *_classify(copy, bases, self._store)

    def _addresses(self, kind: _Kind, sources: np.ndarray, targets: np.ndarray) -> list[np.ndarray | None]:
        return [sources, targets if self._store else None]

    def _kernel(self, kind: _Kind) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        if kind.dense:
            return sum_tiles, (kind.height, DENSE_STEP_BYTES // 16), {"num_warps": DENSE_WARPS}
        types = getattr(tl, kind.source), getattr(tl, kind.target)
        shape = kind.transposed, kind.height, kind.width
        return run_tiles, (*types, self._store, kind.sums, *shape), {"num_warps": WARPS}
