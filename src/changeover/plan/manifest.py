"""Everything that a trainer sends, gathered from its ranks' layouts."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from changeover.errors import ChangeoverError, MismatchError
from changeover.formats.base import Format
from changeover.layout.boxes import Box
from changeover.layout.records import Layout, Piece, Spec
from changeover.progress import progress

MAX_DIMENSIONS = 16
MAX_ELEMENTS = 1 << 40
MAX_TENSORS = 1 << 20
MAX_PIECES = 1 << 24


@dataclass(frozen=True)
class Manifest:
    tensors: dict[str, Spec]
    holders: dict[str, dict[Box, list[tuple[int, Piece]]]]
    """For each tensor, its distinct boxes and the (rank, piece) of every replica of each."""
    aliases: dict[str, str]
    """A tied tensor's further names, and its first."""
    adapted: frozenset[str] = frozenset()
    """The tensors that have an adapter to be merged."""

    @classmethod
    def of(cls, layouts: Sequence[Layout]) -> "Manifest":
        check_count("shards", sum(len(layout.pieces) for layout in layouts), MAX_PIECES)
        tensors: dict[str, Spec] = {}
        holders: dict[str, dict[Box, list[tuple[int, Piece]]]] = defaultdict(dict)
        for rank, layout in enumerate(layouts):
            progress()
            check_count("tensors", len(layout.tensors), MAX_TENSORS)
            for name, spec in layout.tensors.items():
                if (known := tensors.setdefault(name, spec)) != spec:
                    first = next(r for r, other in enumerate(layouts) if name in other.tensors)
                    raise MismatchError(
                        f"{name} is {known.dtype} {list(known.shape)} on trainer rank {first} and "
                        f"{spec.dtype} {list(spec.shape)} on trainer rank {rank}; a plain tensor counts as "
                        "a whole one, so give shards as DTensors",
                        ranks=[f"trainer rank {n}" for n in (first, rank)],
                        tensors=[name],
                    )
            check_count("tensors", len(tensors), MAX_TENSORS)
            for piece in layout.pieces:
                holders[piece.tensor].setdefault(piece.box, []).append((rank, piece))

        adapted = frozenset(p.tensor for layout in layouts for p in layout.pieces if p.delta is not None)
        manifest = cls(tensors, dict(holders), {}, adapted)
        manifest.check()
        first_names: dict[object, str] = {}
        for name, boxes in holders.items():
            progress()
            memory = tuple((r, p.box, p.view, p.delta) for replicas in boxes.values() for r, p in replicas)
            if (first_name := first_names.setdefault((tensors[name], memory), name)) != name:
                manifest.aliases[name] = first_name
        return manifest

    def check(self) -> None:
        check_count("tensors", len(self.tensors), MAX_TENSORS)
        for spec, name in {spec: name for name, spec in self.tensors.items()}.items():
            _check_size(name, spec)
        for name, boxes in self.holders.items():
            progress()
            _check_boxes(name, self.tensors.get(name), boxes)

    @cached_property
    def held(self) -> Mapping[int, dict[str, Spec]]:
        """By rank, the tensors that it holds part of."""
        found: dict[int, dict[str, Spec]] = defaultdict(dict)
        for name, boxes in self.holders.items():
            for replicas in boxes.values():
                for rank, _ in replicas:
                    found[rank][name] = self.tensors[name]
        return found

    def quantised(self, format_: Format | None, names: Collection[str]) -> "Manifest":
        """As an engine's loader sees it when these tensors come in a format. Nobody holds their scales."""
        if format_ is None or not (names or format_.constants):
            return self
        ends = format_.suffix, format_.stored_suffix
        tied = {
            name + end: first + end for name, first in self.aliases.items() if name in names for end in ends
        }
        return replace(self, tensors=format_.checkpoint(self.tensors, names), aliases=self.aliases | tied)


def check_replicas(samples: Sequence[Mapping[str, int]]) -> None:
    """Only one replica is read, so shards that pass for replicas would give a wrong engine and no error."""
    first: dict[str, tuple[int, int]] = {}
    for rank, hashes in enumerate(samples):
        for name, value in hashes.items():
            other, expected = first.setdefault(name, (rank, value))
            if value != expected:
                raise MismatchError(
                    f"{name} holds different values on trainer ranks {other} and {rank}; a plain tensor "
                    "counts as a whole one, so give shards as DTensors, or make the replicas equal",
                    ranks=[f"trainer rank {n}" for n in (other, rank)],
                    tensors=[name],
                )


def check_count(things: str, count: int, most: int) -> None:
    if count > most:
        raise ChangeoverError(
            f"the trainer has {count:,} {things}, and the limit is {most:,}; no model this large can be "
            "synced"
        )


def _check_boxes(name: str, spec: Spec | None, boxes: Collection[Box]) -> None:
    if spec is None or not all(_lies_in(spec.shape, box) for box in boxes):
        raise ChangeoverError(
            f"a shard of {name:.200} lies outside it; "
            "check that both sides run the same release of changeover"
        )


@lru_cache(maxsize=4096)
def _lies_in(shape: tuple[int, ...], box: Box) -> bool:
    return len(box) == len(shape) and all(
        count == 0 or (min(start, count) >= 0 and step > 0 and start + (count - 1) * step < length)
        for (start, count, step), length in zip(box, shape, strict=True)
    )


def _check_size(name: str, spec: Spec) -> None:
    elements = 1
    for length in spec.shape[:MAX_DIMENSIONS]:
        elements *= max(length, 1)
    if len(spec.shape) > MAX_DIMENSIONS or elements > MAX_ELEMENTS or min(spec.shape, default=0) < 0:
        raise ChangeoverError(
            f"{name} has shape {list(spec.shape[: MAX_DIMENSIONS + 1])}; the limits are "
            f"{MAX_DIMENSIONS} dimensions and 2**40 elements, so split it"
        )
