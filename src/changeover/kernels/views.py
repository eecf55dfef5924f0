"""Run copies with torch's own kernels: casts and checksums on the host, and rare dtypes on a GPU."""

from collections.abc import Sequence

import numpy as np
import torch

from changeover.kernels.checksum import checksum
from changeover.layout.boxes import Shape, extent
from changeover.layout.records import View, dtype_named, itemsize, storage_at
from changeover.plan.copies import Copy
from changeover.progress import progress


def tensor_at(addresses: np.ndarray, view: View, size: Shape, device: torch.device) -> torch.Tensor:
    unit = itemsize(view.dtype)
    address = int(addresses[view.buffer]) + view.offset * unit
    storage = storage_at(address, extent(size, view.strides) * unit, device)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype_named(view.dtype), device=device).set_(
            storage, 0, size, view.strides
        )


class ViewProgram:
    def __init__(
        self, device: torch.device, batches: Sequence[Sequence[Copy]], store: bool, read_back: bool
    ) -> None:
        self._device, self._batches, self._store, self._read_back = device, batches, store, read_back
        self._bound: tuple[np.ndarray, np.ndarray] | None = None
        self._pairs: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
        self._matrices: list[torch.Tensor] = []
        self._sums = np.zeros(0, dtype=np.uint64)

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        if self._bound and all(map(np.array_equal, self._bound, (sources, targets))):
            return
        self._bound = sources.copy(), targets.copy()
        if not self._store:
            copies = self._batches[0]
            reads = [(c.target, targets) if self._read_back else (c.source, sources) for c in copies]
            self._matrices = [self._view(copy, *read) for copy, read in zip(copies, reads, strict=True)]
            return
        self._pairs = [
            [(self._view(c, c.target, targets), self._view(c, c.source, sources)) for c in batch]
            for batch in self._batches
        ]

    def run(self, batch: int) -> None:
        if self._store:
            for target, source in self._pairs[batch]:
                progress()
                target.copy_(source)
            return
        sums = []
        for copy, matrix in zip(self._batches[0], self._matrices, strict=True):
            progress()
            was_cast = copy.source.dtype != copy.target.dtype
            sums.append(checksum(matrix, dtype_named(copy.target.dtype), was_cast=was_cast))
        self._sums = np.array(sums, dtype=np.uint64)

    def checksums(self) -> np.ndarray:
        return self._sums

    def _view(self, copy: Copy, view: View, addresses: np.ndarray) -> torch.Tensor:
        return tensor_at(addresses, view, (copy.rows, copy.columns), self._device)
