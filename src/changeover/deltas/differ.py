"""Compare what some copies read with what they read the last time, which is their base."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from changeover.deltas.coding import INTEGERS, MAX_CHANGES, Changes
from changeover.deltas.steps import Steps
from changeover.kernels.program import summing_copier
from changeover.layout.records import View, itemsize, storage_at
from changeover.plan.copies import Copy
from changeover.plan.pages import starts_of
from changeover.progress import progress

MOST_CHANGED = 0.25
"""Past this share of a copy, a delta saves little, and coding it takes more memory than the copy does."""
Emit = Callable[[Changes], Steps[None]]
"""It must wait for a GPU at least once, since the bases are written along with the changes."""


class Difference(NamedTuple):
    """Each has an entry for each copy."""

    sums: np.ndarray
    """The checksums of what was read."""
    patched: np.ndarray
    """Whether it has changes among those that were emitted."""
    whole: np.ndarray
    """Whether it has changed too much for that, or had no base. The base has its values."""


def densely(copy: Copy, buffer: int, offset: int = 0) -> Copy:
    """The copy with a target of its own, row after row."""
    return replace(copy, target=View(buffer, copy.target.dtype, offset, (copy.columns, 1)))


class Differ(ABC):
    """For one page: copies whose targets have one element size. Positions count through them in order."""

    def __init__(self, device: torch.device, copies: Sequence[Copy]) -> None:
        self._device, self._copies, self._starts = device, copies, starts_of(copies)
        self._unit = itemsize(copies[0].target.dtype)

    @abstractmethod
    def run(self, sources: np.ndarray, bases: np.ndarray, fresh: np.ndarray, emit: Emit) -> Steps[Difference]:
        """Bring the bases up to date, and emit the changes in order, never part of one copy's.

        `bases` has each copy's address, which is aligned and padded to 64 bytes. Those that are `fresh` hold
        nothing yet.
        """


class HostDiffer(Differ):
    """One copy at a time, through memory that stays in the cache."""

    def __init__(self, device: torch.device, copies: Sequence[Copy]) -> None:
        super().__init__(device, copies)
        dense = [densely(copy, 0) for copy in copies]
        self._packer = summing_copier(device, dense, lambda whole: [[copy] for copy in whole])

    def run(self, sources: np.ndarray, bases: np.ndarray, fresh: np.ndarray, emit: Emit) -> Steps[Difference]:
        sizes, dtype = np.diff(self._starts).tolist(), INTEGERS[self._unit]
        scratch = torch.empty(max(sizes), dtype=dtype, device=self._device)
        self._packer.bind(sources, np.array([scratch.data_ptr()]))
        patched, whole, found = np.zeros_like(fresh), fresh.copy(), list[tuple[np.ndarray, np.ndarray]]()

        def flush() -> Steps[None]:
            if found:
                yield from emit(
                    Changes(*map(torch.from_numpy, map(np.concatenate, zip(*found, strict=True))))
                )
                found.clear()

        count = 0
        for number, size in enumerate(sizes):
            progress()
            self._packer.run(number)
            storage = storage_at(int(bases[number]), size * self._unit, self._device)
            new, old = scratch.numpy()[:size], scratch.new_empty(0).set_(storage).numpy()
            places = np.zeros(0, np.int64) if whole[number] else np.flatnonzero(new != old)
            if whole[number] or len(places) > MOST_CHANGED * size:
                whole[number], old[:] = True, new
            elif len(places):
                if (count := count + len(places)) > MAX_CHANGES:
                    yield from flush()
                    count = len(places)
                values = new[places]
                found.append(((places + self._starts[number]).astype(np.int32), values - old[places]))
                patched[number], old[places] = True, values
        yield from flush()
        return Difference(self._packer.checksums(), patched, whole)
