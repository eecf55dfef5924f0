"""Run copies with a transform as torch operations, one row of blocks at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from changeover.formats.base import format_named
from changeover.kernels.checksum import words_in
from changeover.kernels.views import add_share, cast, tensor_at
from changeover.layout.records import Delta, View, dtype_named
from changeover.plan.copies import Copy, Transform
from changeover.progress import progress

_ROWS, _TILE = 128, 512


class TorchBlocks:
    """Of a copy that it neither stores nor sums, it raises each scale to its block's largest size."""

    def __init__(
        self, device: torch.device, batches: Sequence[Sequence[Copy]], store: bool, sums: int
    ) -> None:
        self._device, self._batches, self._store = device, batches, store
        self._sources = self._targets = np.zeros(0, dtype=np.int64)
        self._totals = np.zeros((sums, 2), dtype=np.uint64)

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._sources, self._targets = sources.copy(), targets.copy()

    def run(self, batch: int) -> None:
        if not batch:
            self._totals.fill(0)
        with torch.inference_mode(), torch.autocast(self._device.type, enabled=False), self._device:
            for copy in self._batches[batch]:
                self._run(copy)

    def totals(self) -> np.ndarray:
        return self._totals

    def _run(self, copy: Copy) -> None:
        transform = copy.transform
        assert transform is not None
        grid = transform.grid(copy.rows, copy.columns)
        blocks = (transform.start[1] + torch.arange(copy.columns) * transform.steps[1]) // transform.block[1]
        table = self._scales(transform, grid)
        for band, row, part in _bands(copy, transform):
            progress()
            values = self._values(part)
            if table is not None:
                format_ = format_named(transform.format)
                if not self._store and copy.checksum is None:
                    _raise_to(table[band], values, blocks)
                    continue
                if transform.finds_scales:
                    maxima = _raise_to(table.new_zeros(grid[1]), values, blocks)
                    table[band] = cast(format_.scales(maxima), torch.float32)
                values = format_.encode(values, table[band][blocks])
            result = cast(values, dtype_named(copy.target.dtype))
            if self._store:
                tensor_at(self._targets, part.target, (part.rows, part.columns), self._device).copy_(result)
            if copy.checksum is not None:
                first = copy.checksum[1] + row * words_in(copy, copy.columns)
                add_share(self._totals[copy.checksum[0]], result, first)
        if table is not None and transform.finds_scales and copy.checksum is not None:
            add_share(self._totals[copy.checksum[0]], table, 0)

    def _scales(self, transform: Transform, grid: tuple[int, int]) -> torch.Tensor | None:
        if transform.scales is None:
            return None
        if transform.finds_scales and not self._store:
            return torch.empty(grid, dtype=torch.float32)
        addresses = self._targets if transform.finds_scales else self._sources
        return tensor_at(addresses, transform.scales, grid, self._device)

    def _values(self, part: Copy) -> torch.Tensor:
        base, transform = (
            tensor_at(self._sources, part.source, (part.rows, part.columns), self._device),
            part.transform,
        )
        if transform is None or transform.delta is None:
            return base.float()
        merged = (
            self._product(transform.delta, part.rows, part.columns).mul_(transform.delta.scale).add_(base)
        )
        return merged.to(base.dtype).float()

    def _product(self, delta: Delta, rows: int, columns: int) -> torch.Tensor:
        """Always from matrices of one shape. The BLAS sums in an order that depends on the shape, and an
        element must come out the same however its copy is cut."""
        left, right, count = delta.left, delta.right, -(-columns // _TILE)
        a = torch.zeros(max(rows, _ROWS), delta.rank, dtype=torch.float32)
        b = torch.zeros(count * _TILE, delta.rank, dtype=torch.float32)
        for padded, length, view, dim in ((a, rows, left, 0), (b, columns, right, 1)):
            factor = View(view.buffer, view.dtype, view.offset, (view.strides[dim], view.strides[2]))
            padded[:length] = tensor_at(self._sources, factor, (length, delta.rank), self._device)
        return torch.cat([a @ tile.T for tile in b.split(_TILE)], dim=1)[:rows, :columns]


def _bands(copy: Copy, transform: Transform) -> Iterator[tuple[int, int, Copy]]:
    """(row of blocks, first row, the part of the copy in it)."""
    row, start, step, height = 0, transform.start[0], transform.steps[0], transform.block[0]
    while row < copy.rows:
        band, within = divmod(start + row * step, height)
        rows = min(-((within - height) // step), copy.rows - row)
        yield band, row, copy.block(row, rows, 0, copy.columns)
        row += rows


def _raise_to(maxima: torch.Tensor, values: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Compared as integers, a NaN beats every number."""
    columns = values.abs().view(torch.int32).amax(0)
    maxima.view(torch.int32).scatter_reduce_(0, blocks, columns, "amax")
    return maxima
