"""The scales that trainer ranks work out before a step's copies, and the maxima that they exchange.

A rank has a table with a place for every block of each matrix that it holds part of. It takes the largest
size in its part of each block that some engine rank has asked for. Where a block lies on several ranks, the
coordinator passes the largest of theirs back to each.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from changeover.formats.base import Format, format_named
from changeover.layout.boxes import Box, Shape, carve, dense_strides, intersect, whole
from changeover.layout.records import Piece, Record, Spec, View
from changeover.plan.manifest import Manifest


class Table:
    """Any process can work out a trainer rank's, from the tensors that it holds part of."""

    def __init__(self, format_: Format, held: Mapping[str, Spec]) -> None:
        self._format, self._tensors = format_, held
        self.starts: dict[str, int] = {}
        self.length = 0
        for name in sorted(held):
            if format_.applies_to(held[name]):
                self.starts[name] = self.length
                self.length += prod(format_.grid(held[name].shape))

    def piece(self, name: str, buffer: int) -> Piece:
        """All the scales of a tensor."""
        shape = self._format.grid(self._tensors[name].shape)
        view = View(buffer, "float32", self.starts[name], dense_strides(shape))
        return Piece(name + self._format.suffix, whole(shape), view)


class Blocks(Record, frozen=True):
    """What one trainer rank measures."""

    format: str
    boxes: dict[str, list[Box]]
    shared: bytes
    """The places in its table, as int64, of the blocks that it shares with other ranks."""


@dataclass(frozen=True)
class Exchange:
    """The coordinator's part."""

    blocks: list[Blocks]
    slots: list[np.ndarray]
    """For each rank, the numbers that its shared blocks have among all."""
    count: int

    @classmethod
    def of(
        cls, manifest: Manifest, ranks: int, name: str, wanted: Iterable[Mapping[str, Sequence[Box]]]
    ) -> "Exchange":
        """`wanted` has the blocks that each engine rank asks for, in the format with this `name`."""
        format_ = format_named(name)
        boxes: dict[str, set[Box]] = defaultdict(set)
        for by_rank in wanted:
            for name, found in by_rank.items():
                boxes[name].update(found)
        tables, count = [Table(format_, manifest.held[rank]) for rank in range(ranks)], 0
        blocks: list[dict[str, list[Box]]] = [{} for _ in tables]
        places: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in tables]
        slots: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in tables]
        for name, asked in boxes.items():
            holders = manifest.holders[name]
            needed, shares, total = _share(
                format_, manifest.tensors[name].shape, tuple(holders), frozenset(asked)
            )
            for replicas, (indices, numbers) in zip(holders.values(), shares, strict=True):
                for rank, _ in replicas:
                    blocks[rank][name] = needed
                    if indices.size:
                        places[rank].append(indices + tables[rank].starts[name])
                        slots[rank].append(numbers + count)
            count += total
        surveys = [
            Blocks(format_.name, b, np.concatenate(p).tobytes()) for b, p in zip(blocks, places, strict=True)
        ]
        return cls(surveys, list(map(np.concatenate, slots)), count)

    def combine(self, maxima: Sequence[bytes]) -> list[bytes]:
        """From each rank's maxima to the blocks' own. As bits, sizes compare as they do as floats."""
        largest = np.zeros(self.count, dtype=np.int32)
        for slots, found in zip(self.slots, maxima, strict=True):
            largest[slots] = np.maximum(largest[slots], np.frombuffer(found, dtype=np.int32))
        return [largest[slots].tobytes() for slots in self.slots]


@lru_cache(maxsize=256)
def _share(
    format_: Format, shape: Shape, held: tuple[Box, ...], asked: frozenset[Box]
) -> tuple[list[Box], list[tuple[np.ndarray, np.ndarray]], int]:
    """The blocks asked for, each once. For each held box, the indices in the grid of the shared ones that it
    touches, and their numbers among all that are shared. And how many those are."""
    needed: list[Box] = []
    for box in sorted(asked):
        new = [box]
        for known in needed:
            new = carve(new, known)[1]
        needed += new
    indices = np.arange(prod(grid := format_.grid(shape))).reshape(grid)
    shared = np.zeros(grid, dtype=bool)
    for box in held:
        partial = [part for one in needed if (part := intersect(one, format_.touched(box)))]
        if inner := format_.covered(box, shape):
            partial = carve(partial, inner)[1]
        for part in partial:
            shared[_slices(part)] = True
    numbers = np.cumsum(shared) - 1
    own = [indices[cut][shared[cut]] for cut in (_slices(format_.touched(box)) for box in held)]
    return needed, [(found, numbers[found]) for found in own], int(shared.sum())


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, start + (count - 1) * step + 1, step) for start, count, step in box)
