"""The FP8 scales that trainer ranks work out before a step's copies, and the maxima that they exchange.

A rank has a table with a place for every block of each matrix that it holds part of. It takes the largest
size in its part of each block that some engine rank has asked for. Where a block lies on several ranks, the
leader passes the largest of theirs back to each.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from changeover.formats.fp8_block import SUFFIX, covered, grid, touched
from changeover.layout.boxes import Box, Shape, carve, dense_strides, intersect, whole
from changeover.layout.records import WIDE, Layout, Piece, Record, View
from changeover.plan.manifest import Manifest


class Table:
    """Any process can work out a trainer rank's from its layout."""

    def __init__(self, layout: Layout) -> None:
        self._tensors = layout.tensors
        self.starts: dict[str, int] = {}
        self.length = 0
        for name in dict.fromkeys(piece.tensor for piece in layout.pieces):
            spec = layout.tensors[name]
            if len(spec.shape) > 1 and spec.dtype in WIDE:
                self.starts[name] = self.length
                self.length += prod(grid(spec.shape))

    def piece(self, name: str, buffer: int) -> Piece:
        """All the scales of a tensor."""
        shape = grid(self._tensors[name].shape)
        view = View(buffer, "float32", self.starts[name], dense_strides(shape))
        return Piece(name + SUFFIX, whole(shape), view)


class Survey(Record, frozen=True):
    """What one trainer rank measures."""

    blocks: dict[str, list[Box]]
    shared: bytes
    """The places in its table, as int64, of the blocks that it shares with other ranks."""


@dataclass(frozen=True)
class Exchange:
    """The leader's part."""

    surveys: list[Survey]
    slots: list[np.ndarray]
    """For each rank, the numbers that its shared blocks have among all."""
    count: int

    @classmethod
    def of(
        cls, manifest: Manifest, layouts: Sequence[Layout], wanted: Iterable[Mapping[str, Sequence[Box]]]
    ) -> "Exchange | None":
        """`wanted` has the blocks that each engine rank asks for. None if there are none."""
        boxes: dict[str, set[Box]] = defaultdict(set)
        for by_rank in wanted:
            for name, found in by_rank.items():
                boxes[name].update(found)
        if not boxes:
            return None
        tables, count = [Table(layout) for layout in layouts], 0
        blocks: list[dict[str, list[Box]]] = [{} for _ in layouts]
        places: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in layouts]
        slots: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in layouts]
        for name, asked in boxes.items():
            holders = manifest.holders[name]
            needed, shares, total = _share(manifest.tensors[name].shape, tuple(holders), frozenset(asked))
            for replicas, (indices, numbers) in zip(holders.values(), shares, strict=True):
                for rank, _ in replicas:
                    blocks[rank][name] = needed
                    if indices.size:
                        places[rank].append(indices + tables[rank].starts[name])
                        slots[rank].append(numbers + count)
            count += total
        surveys = [Survey(b, np.concatenate(p).tobytes()) for b, p in zip(blocks, places, strict=True)]
        return cls(surveys, list(map(np.concatenate, slots)), count)

    def combine(self, maxima: Sequence[bytes]) -> list[bytes]:
        """From each rank's maxima to the blocks' own. As bits, sizes compare as they do as floats."""
        largest = np.zeros(self.count, dtype=np.int32)
        for slots, found in zip(self.slots, maxima, strict=True):
            largest[slots] = np.maximum(largest[slots], np.frombuffer(found, dtype=np.int32))
        return [largest[slots].tobytes() for slots in self.slots]


@lru_cache(maxsize=256)
def _share(
    shape: Shape, held: tuple[Box, ...], asked: frozenset[Box]
) -> tuple[list[Box], list[tuple[np.ndarray, np.ndarray]], int]:
    """The blocks asked for, each once. For each held box, the indices in the grid of the shared ones that it
    touches, and their numbers among all that are shared. And how many those are."""
    needed: list[Box] = []
    for box in sorted(asked):
        new = [box]
        for known in needed:
            new = carve(new, known)[1]
        needed += new
    indices = np.arange(prod(grid(shape))).reshape(grid(shape))
    shared = np.zeros(grid(shape), dtype=bool)
    for box in held:
        partial = [part for one in needed if (part := intersect(one, touched(box)))]
        if inner := covered(box, shape):
            partial = carve(partial, inner)[1]
        for part in partial:
            shared[_slices(part)] = True
    numbers = np.cumsum(shared) - 1
    own = [indices[cut][shared[cut]] for cut in (_slices(touched(box)) for box in held)]
    return needed, [(found, numbers[found]) for found in own], int(shared.sum())


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, start + (count - 1) * step + 1, step) for start, count, step in box)
