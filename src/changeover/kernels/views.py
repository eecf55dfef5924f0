"""Run copies with torch's own kernels: rare dtypes and casts, and on the host, rare strides."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from changeover.kernels.checksum import exponents, of_words, words_in
from changeover.layout.boxes import Shape, extent
from changeover.layout.records import View, dtype_named, itemsize, storage_at
from changeover.plan.copies import Copy
from changeover.progress import progress

_CHUNK = 1 << 17  # elements which, with their temporaries, stay in a core's cache


def tensor_at(addresses: np.ndarray, view: View, size: Shape, device: torch.device) -> torch.Tensor:
    unit = itemsize(view.dtype)
    address = int(addresses[view.buffer]) + view.offset * unit
    storage = storage_at(address, extent(size, view.strides) * unit, device)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype_named(view.dtype), device=device).set_(
            storage, 0, size, view.strides
        )


def cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The bits that the host gives a NaN depend on its place in memory, so all get the same."""
    result = values.to(dtype)
    if dtype.is_floating_point and values.is_floating_point() and values.sum().isnan():
        integers = getattr(torch, f"int{8 * dtype.itemsize}")
        return result.view(integers).masked_fill(values.isnan(), torch.iinfo(integers).max).view(dtype)
    return result


def add_share(total: np.ndarray, matrix: torch.Tensor, first: int) -> None:
    """To a row of a program's totals, that of a matrix which starts at word number `first`."""
    flat = matrix.reshape(-1).contiguous().as_strided((matrix.numel(),), (1,))
    raw = flat.view(torch.uint8).cpu().numpy().reshape(len(matrix), -1)
    words = np.pad(raw, ((0, 0), (0, -raw.shape[1] % 4))) if raw.shape[1] % 4 else raw
    mask = exponents(str(matrix.dtype).removeprefix("torch."))
    total += np.array(of_words(words.ravel().view(np.uint32), first, mask), dtype=np.uint64)


def _chunks(copy: Copy) -> Iterator[tuple[int, int, tuple[slice, slice]]]:
    height = max(_CHUNK // copy.columns, 1)
    for row in range(0, copy.rows, height):
        for column in range(0, copy.columns, _CHUNK):
            yield row, column, (slice(row, row + height), slice(column, column + _CHUNK))


class ViewProgram:
    def __init__(
        self, device: torch.device, batches: Sequence[Sequence[Copy]], store: bool, sums: int
    ) -> None:
        self._device, self._batches, self._store = device, batches, store
        self._bound: tuple[np.ndarray, np.ndarray] | None = None
        self._totals = np.zeros((sums, 2), dtype=np.uint64)

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        if self._bound and all(map(np.array_equal, self._bound, (sources, targets))):
            return
        self._bound = sources.copy(), targets.copy()
        self._sources = [[self._view(c, c.source, sources) for c in batch] for batch in self._batches]
        self._targets = [[self._view(c, c.target, targets) for c in b if self._store] for b in self._batches]

    def run(self, batch: int) -> None:
        if not batch:
            self._totals.fill(0)
        for number, (copy, source) in enumerate(zip(self._batches[batch], self._sources[batch], strict=True)):
            progress()
            target, dtype = (
                self._targets[batch][number] if self._store else None,
                dtype_named(copy.target.dtype),
            )
            if target is not None and copy.checksum is None and (source.is_cuda or source.dtype == dtype):
                target.copy_(source)
                continue
            for row, column, place in _chunks(copy):
                values = source[place]
                if source.dtype != dtype:
                    values = values.to(dtype) if source.is_cuda else cast(values, dtype)
                if target is not None:
                    target[place] = values
                if copy.checksum is not None:
                    first = copy.checksum[1] + row * words_in(copy, copy.columns) + words_in(copy, column)
                    add_share(self._totals[copy.checksum[0]], values, first)

    def totals(self) -> np.ndarray:
        return self._totals

    def _view(self, copy: Copy, view: View, addresses: np.ndarray) -> torch.Tensor:
        return tensor_at(addresses, view, (copy.rows, copy.columns), self._device)
