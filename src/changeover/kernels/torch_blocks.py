"""Run copies with a transform as torch operations, some rows of blocks at a time."""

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
_GPU_ELEMENTS = 1 << 24
"""In one operation: enough to hide its launch."""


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
        whole, transform = copy.unpacked(), copy.unpacked().transform
        assert transform is not None and copy.transform is not None
        grid = transform.grid(copy.rows, whole.columns)
        blocks = _blocks(transform, 1, whole.columns)
        table = self._scales(transform, grid)
        many = self._device.type == "cuda" and transform.delta is None
        for band, row, part in _bands(copy, max(_GPU_ELEMENTS // whole.columns * many, _ROWS)):
            progress()
            values = self._values(loose := part.unpacked())
            if table is not None and (cut := loose.transform):
                format_, scales = format_named(cut.format), table[band : band + cut.grid(part.rows, 1)[0]]
                if not self._store and copy.checksum is None:
                    torch.maximum(bits := scales.view(torch.int32), _maxima(values, cut), out=bits)
                    continue
                if transform.finds_scales:
                    scales.copy_(
                        cast(format_.scales(_maxima(values, cut).view(torch.float32)), torch.float32)
                    )
                scales = scales[_blocks(cut, 0, part.rows)] if len(scales) > 1 else scales
                values = format_.encode(values, scales[:, blocks] if grid[1] > 1 else scales)
                values = format_.packed(values) if copy.transform.pack > 1 else values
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


def _bands(copy: Copy, most: int) -> Iterator[tuple[int, int, Copy]]:
    """(first row of blocks, first row, part of the copy), in whole rows of blocks and about `most` rows."""
    assert copy.transform is not None
    row, start, step, height = 0, copy.transform.start[0], copy.transform.steps[0], copy.transform.block[0]
    while row < copy.rows:
        band, within = divmod(start + row * step, height)
        rows = min(-((within - max(most // height, 1) * height) // step), copy.rows - row)
        yield band, row, copy.block(row, rows, 0, copy.columns)
        row += rows


def _blocks(transform: Transform, dim: int, count: int) -> torch.Tensor:
    """The block of each row, or of each column."""
    return (transform.start[dim] + torch.arange(count) * transform.steps[dim]) // transform.block[dim]


def _maxima(values: torch.Tensor, transform: Transform) -> torch.Tensor:
    """The bits of each block's largest size. Compared as integers, a NaN beats every number."""
    found, grid = values.abs().view(torch.int32), transform.grid(*values.shape)
    for dim, (count, start, side) in enumerate(
        zip(values.shape, transform.start, transform.block, strict=True)
    ):
        if grid[dim] == 1:
            found = found.amax(dim, keepdim=True)
        elif (start, transform.steps[dim], count % side) == (0, 1, 0):
            found = found.unflatten(dim, (-1, side)).amax(dim + 1) if side > 1 else found
        else:
            index = _blocks(transform, dim, count).unsqueeze(1 - dim).expand_as(found)
            shape = (grid[0], found.shape[1]) if dim == 0 else grid
            found = found.new_zeros(shape).scatter_reduce_(dim, index, found, "amax")
    return found
