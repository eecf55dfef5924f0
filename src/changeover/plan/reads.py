"""One engine rank's plan: which copies it reads from which trainer rank, and by which route."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from changeover.errors import UnsupportedError
from changeover.formats.base import Format
from changeover.layout.boxes import Box
from changeover.layout.records import Piece
from changeover.plan.catalogue import Catalogue
from changeover.plan.copies import Copy
from changeover.plan.planner import choose_remote
from changeover.plan.quantising import Planner
from changeover.plan.routes import HOST, Lane, Path, Route, choose_route, distance
from changeover.plan.stream import stream_bytes
from changeover.progress import progress


@dataclass(frozen=True)
class Reader:
    """An engine rank, and what it can reach."""

    number: int
    host: int
    devices: Sequence[str]
    """Each of its buffers'."""
    near: Mapping[int, str | None]
    """The trainer ranks on its host, each with the GPU from which it may use NCCL."""
    reach: Collection[tuple[str, str]]
    """The (trainer's GPU, own GPU) pairs for which mapping the former's memory has been seen to work."""

    def path(self, rank: int, source: str, target: str, shareable: bool) -> Path:
        if (on_host := HOST in (source, target)) and source != target:
            shareable = False
        mappable = rank in self.near and (on_host or (source, target) in self.reach)
        relayable = (
            self.near.get(rank) == source and target in self.near.values() and (target, target) in self.reach
        )
        return Path(source, target, rank in self.near, mappable, shareable, relayable)


def plan_reads(
    catalogue: Catalogue,
    reader: Reader,
    routes: Collection[Route],
    pieces: list[Piece],
    format_: Format | None = None,
    scales: Sequence[Piece] = (),
) -> tuple[dict[Lane, list[Copy]], dict[str, list[Box]]]:
    """The copies that fill `pieces` and `scales`, and the blocks that the trainer has to measure for them."""
    manifest, holders, _ = catalogue

    @cache
    def way(rank: int, source: str, target: str, shareable: bool) -> tuple[Route, Path]:
        path = reader.path(rank, source, target, shareable)
        return choose_route(routes, path, holders[rank].route), path

    def between(rank: int, source: int, target: int, computed: bool = False) -> tuple[Route, Path]:
        device, shareable = holders[rank].place(source)
        return way(rank, device, reader.devices[target], shareable and not computed)

    def table_of(rank: int, source: int) -> int:
        return holders[rank].tables[holders[rank].place(source)[0]]

    def in_place(rank: int, source: int, ours: tuple[int, ...]) -> bool:
        return len({reader.devices[b] for b in ours}) == 1 and between(rank, source, ours[0])[0].in_place

    remote = choose_remote(manifest, reader.near, reader.host) if len(reader.near) < len(holders) else {}
    planner = Planner(manifest, format_, lambda *ends: distance(*between(*ends)), remote, table_of, in_place)
    insisted = {route.name for route in routes if route.in_place}
    grouped = defaultdict(list)
    for rank, copies in planner.plan(pieces, scales, reader.number).items():
        progress()
        tables, asked = holders[rank].tables.values(), holders[rank].route
        for copy in copies:
            computed = copy.needs_trainer or copy.source.buffer in tables
            route, path = between(rank, copy.source.buffer, copy.target.buffer, computed)
            if asked in insisted and route.name != asked and not computed:
                raise UnsupportedError(
                    f"{copy.tensors[0]} on trainer rank {rank} can't go by the {asked} route, because "
                    f"{_obstacle(path)}; leave out route= to have another chosen",
                    tensors=copy.tensors,
                )
            grouped[rank, route.name, path.source, path.target].append(copy)
    lanes = {
        Lane(reader.number, number, *key, stream_bytes(copies)): copies
        for number, (key, copies) in enumerate(grouped.items())
    }
    return lanes, planner.measured


def _obstacle(path: Path) -> str:
    if not path.local:
        return "it is on another host"
    if path.mappable and (path.source == HOST) == (path.target == HOST):
        return "its allocator doesn't share it"
    return f"{path.target} can't map memory on {path.source}"
