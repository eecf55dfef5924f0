"""Turn copies that quantise along rows into rows of the tables that their Triton kernel walks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from changeover.formats.base import format_named
from changeover.kernels.launcher import Launcher
from changeover.kernels.row_tiles import FIELDS, HEIGHT, VECTOR, run_rows
from changeover.layout.records import itemsize
from changeover.plan.copies import Copy


class _Kind(NamedTuple):
    """What the kernel is compiled for."""

    source: str
    format: str
    sums: bool
    alignment: int


def _pitches(copy: Copy) -> tuple[int, int, int]:
    """The source's row stride in values; the target's in bytes; and the bytes that a vector becomes."""
    assert copy.transform is not None
    format_ = format_named(copy.transform.format)
    unit, several = itemsize(format_.dtype), copy.rows > 1
    return (
        copy.source.strides[0] * several,
        copy.target.strides[0] * unit * several,
        VECTOR * unit // format_.pack,
    )


def has_kernel(copy: Copy, writes: bool) -> bool:
    """Whole vectors of dense rows, with no adapter. `writes`: its values are stored or summed."""
    whole, target = copy.unpacked(), copy.target
    assert whole.transform is not None and copy.transform is not None
    transform, (pitch, target_pitch, nbytes) = whole.transform, _pitches(copy)
    plain = (
        not (transform.delta or transform.finds_scales) and whole.source.strides[1] == transform.steps[1] == 1
    )
    read = plain and not (whole.columns | transform.start[1] | pitch) % VECTOR
    packed = copy.transform.pack == format_named(transform.format).pack and target.strides[1] == 1
    aligned = not (target_pitch % nbytes or target.offset * itemsize(target.dtype) % 16)
    return read and (not writes or (packed and aligned))


class RowProgram(Launcher[_Kind]):
    fields = FIELDS

    def _rows(self, sources: list[int], targets: list[int]) -> Iterator[tuple[int, _Kind, list[int]]]:
        for index, batch in enumerate(self._batches):
            for copy in batch:
                whole, (pitch, target_pitch, nbytes) = copy.unpacked(), _pitches(copy)
                transform, (number, word) = whole.transform, copy.checksum or (0, 0)
                assert transform is not None and transform.scales is not None and transform.format
                views = copy.source, copy.target, transform.scales
                offsets = [view.offset * itemsize(view.dtype) for view in views]
                start = sources[copy.source.buffer] + offsets[0] | (
                    targets[copy.target.buffer] if self._store else 0
                )
                kind = _Kind(
                    copy.source.dtype, transform.format, copy.checksum is not None, 1 if start % 16 else 16
                )
                columns, width = whole.columns // VECTOR, min(transform.block[1] // VECTOR, 1 << 31)
                yield index, kind, [
                    *(*offsets, pitch // VECTOR, target_pitch // nbytes, copy.rows, columns, number),
                    *(-(-copy.rows * columns // HEIGHT), transform.start[1] // VECTOR, width),
                    *(*transform.scales.strides, word, transform.steps[0]),
                    *(view.buffer for view in views),
                ]  # fmt: skip

    def _addresses(self, kind: _Kind, sources: np.ndarray, targets: np.ndarray) -> list[np.ndarray | None]:
        return [sources, targets if self._store else None, sources]

    def _kernel(self, kind: _Kind) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        format_ = format_named(kind.format)
        types = getattr(tl, kind.source), getattr(tl, format_.scale_dtype)
        flags = self._store, kind.sums, kind.alignment, self._native
        bits = 8 * itemsize(format_.dtype) // format_.pack
        return run_rows, (*types, bits, *flags), {"num_warps": 8, "enable_fp_fusion": False}
