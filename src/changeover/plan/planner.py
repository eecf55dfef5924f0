"""Intersect an engine rank's layout with the trainer's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from heapq import heapify, heapreplace
from typing import NamedTuple

from changeover.errors import MismatchError
from changeover.layout.boxes import Box, carve, counts, show, volume
from changeover.layout.records import Layout, Piece, itemsize
from changeover.plan.copies import Copy, copies_of, merge
from changeover.plan.manifest import Manifest

Distance = Callable[[int, int, int], int]
"""How costly it is to read a trainer rank's buffer into a local buffer. Lower is nearer."""
Remote = Mapping[tuple[str, Box], tuple[int, Piece]]
"""Of each box that several trainer ranks hold, none of them on the reader's host: the one to ask."""


class Part(NamedTuple):
    """A box of an engine's piece, all of which lies in each of some trainer ranks' pieces."""

    piece: Piece
    box: Box
    nbytes: int
    replicas: list[tuple[int, Piece]]


def wanted_pieces(manifest: Manifest, layout: Layout) -> list[Piece]:
    """The pieces that the trainer has a tensor for. A tensor tied on both sides appears once."""
    sent, kept = manifest.tensors, layout.tensors
    if wrong := [name for name, spec in kept.items() if sent.get(name, spec).shape != spec.shape]:
        name = wrong[0]
        raise MismatchError(
            f"{name} has shape {list(sent[name].shape)} on the trainer and {list(kept[name].shape)} in the "
            "engine; build both sides from the same configuration",
            tensors=wrong,
        )
    pieces = (piece for piece in layout.pieces if piece.tensor in manifest.tensors)
    renamed = (Piece(manifest.aliases.get(p.tensor, p.tensor), p.box, p.view) for p in pieces)
    return list(dict.fromkeys(renamed))


def plan(
    manifest: Manifest, pieces: list[Piece], distance: Distance, reader: int = 0, remote: Remote | None = None
) -> dict[int, list[Copy]]:
    """The copies that fill `pieces`, by the trainer rank that they read."""
    copies: dict[int, list[Copy]] = defaultdict(list)
    for piece, box, rank, source in sources_of(manifest, pieces, distance, reader, remote or {}):
        copies[rank] += copies_of(piece.tensor, counts(box), source.view_of(box), piece.view_of(box))
    return {rank: merge(found) for rank, found in sorted(copies.items())}


def sources_of(
    manifest: Manifest, pieces: list[Piece], distance: Distance, reader: int, remote: Remote
) -> Iterator[tuple[Piece, Box, int, Piece]]:
    """Each part of each piece, with the trainer rank and the piece that it is read from.

    Of a part's replicas that is the nearest, then the least loaded. Ties go round with `reader`, so that
    engine ranks which plan apart still spread out.
    """
    load: Counter[int] = Counter()
    for piece, box, nbytes, replicas in divide(manifest, pieces):
        turn = reader % len(replicas)
        given = remote.get((piece.tensor, replicas[0][1].box)) if len(replicas) > 1 else replicas[0]
        rank, source = given or min(
            replicas[turn:] + replicas[:turn],
            key=lambda r: (distance(r[0], r[1].view.buffer, piece.view.buffer), load[r[0]]),
        )
        load[rank] += nbytes
        yield piece, box, rank, source


def divide(manifest: Manifest, pieces: list[Piece]) -> list[Part]:
    """The parts that one trainer rank holds, and then those that several do."""
    found: tuple[list[Part], list[Part]] = [], []
    unheld: dict[str, Box] = {}
    for piece in pieces:
        holders = manifest.holders.get(piece.tensor, {})
        parts, missing = _divide(piece.box, tuple(holders))
        if missing:
            unheld.setdefault(piece.tensor, missing[0])
        for held, box, elements in parts:
            part = Part(piece, box, elements * itemsize(piece.view.dtype), holders[held])
            found[len(part.replicas) > 1].append(part)
    if unheld:
        name, box = next(iter(unheld.items()))
        raise MismatchError(
            f"no trainer rank holds {name}{show(box)}; call send() on every rank that holds a shard of it",
            tensors=unheld,
        )
    return found[0] + found[1]


def choose_remote(manifest: Manifest, near: Collection[int], host: int) -> Remote:
    """For the host with this number, which has the `near` trainer ranks.

    It doesn't depend on what a reader needs. So all readers there ask the same rank for the same bytes, and
    that rank can send them once.
    """
    return RemoteChooser(manifest).choose(near, host)


class RemoteChooser:
    """The part of `choose_remote` that is the same for every host."""

    def __init__(self, manifest: Manifest) -> None:
        self._load: Counter[int] = Counter()
        self._groups: dict[tuple[int, ...], int] = {}
        """A number for each set of ranks that hold the same box. There are few, and many boxes."""
        self._boxes = []
        for name, boxes in manifest.holders.items():
            for box, replicas in boxes.items() if name not in manifest.aliases else ():
                nbytes = volume(box) * itemsize(manifest.tensors[name].dtype)
                if len(replicas) == 1:
                    self._load[replicas[0][0]] += nbytes
                else:
                    group = self._groups.setdefault(tuple([rank for rank, _ in replicas]), len(self._groups))
                    self._boxes.append((nbytes, (name, box), group, replicas))
        self._boxes.sort(key=lambda item: -item[0])

    def choose(self, near: Collection[int], host: int) -> Remote:
        """The largest box first, each from the least loaded of its ranks. Ties go round with `host`."""
        load, here, chosen = self._load.copy(), set(near), {}
        heaps = [
            [(load[rank], (n - host) % len(ranks), n) for n, rank in enumerate(ranks)]
            if here.isdisjoint(ranks)
            else []
            for ranks in self._groups
        ]
        for heap in heaps:
            heapify(heap)
        for nbytes, key, group, replicas in self._boxes:
            heap = heaps[group]
            while heap:
                noted, turn, n = heap[0]
                rank = replicas[n][0]
                if noted == load[rank]:  # loads only grow, so an entry that is up to date is the least
                    chosen[key] = replicas[n]
                    load[rank] += nbytes
                    break
                heapreplace(heap, (load[rank], turn, n))
        return chosen


@lru_cache(maxsize=1024)
def _divide(box: Box, held: tuple[Box, ...]) -> tuple[list[tuple[Box, Box, int]], list[Box]]:
    """(held box, part of `box` that it supplies, its volume), and what none supplies. Layers repeat these."""
    parts, rest = [], [box]
    for candidate in held:
        inside, rest = carve(rest, candidate)
        parts += [(candidate, part, volume(part)) for part in inside]
    return parts, rest
