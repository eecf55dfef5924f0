"""What a plan's readers ask of one trainer rank."""

from collections.abc import Mapping

from changeover.control.messages import Pool, Pull, Schedule
from changeover.control.peer import Peer
from changeover.control.switchboard import Switchboard
from changeover.kernels.program import check_bounds
from changeover.plan.bundles import Taker, bundle
from changeover.plan.copies import Copy
from changeover.plan.feeds import Bundle
from changeover.plan.routes import Lane
from changeover.plan.stream import stream_bytes
from changeover.progress import progress
from changeover.transports.station import never_came


class Pulls:
    def __init__(self, board: Switchboard) -> None:
        self._board, self._heard = board, False
        self.links: dict[int, Peer] = {}
        """The data links, by reader."""
        self.lost: dict[int, str] = {}
        self.bundles: list[dict[Taker, list[Copy]]] = []
        self._copies: dict[Taker, list[Copy]] = {}

    def hear(self, request: Pool | Schedule, sizes: list[int]) -> Mapping[Lane, list[Copy]]:
        """The copies of the readers that are still there. `sizes` are those of the sources' buffers."""
        if not self._heard:
            self._heard, readers = True, {lane.reader for lane in request.lanes}
            # The readers connected before they answered the leader.
            self.links = self._board.callers("data", request.plan, readers)
            for reader, link in self.links.items():
                link.name = request.readers[reader]
            pulls, failures = self._board.gather(self.links.values(), Pull)
            for reader in readers:
                if (found := self.links.get(reader)) not in pulls:
                    self.lost[reader] = failures[found] if found else never_came(request.readers[reader])
                    continue
                for number, copies in pulls[self.links[reader]].copies.items():
                    check_bounds(copies, "source", sizes)
                    self._copies[reader, number] = copies
        return {x: self._copies[x.reader, x.number] for x in request.lanes if x.reader not in self.lost}

    def pool(self, pools: list[list[Taker]]) -> list[Bundle]:
        for takers in pools:
            progress()
            if wanted := {taker: self._copies[taker] for taker in takers if taker in self._copies}:
                self.bundles += bundle(wanted)
        return [
            Bundle(list(found), stream_bytes(copies))
            for found, copies in zip(self.bundles, self.packed, strict=True)
        ]

    @property
    def packed(self) -> list[list[Copy]]:
        """For each bundle, copies that read its bytes."""
        return [next(iter(found.values())) for found in self.bundles]

    def close(self) -> None:
        while self.links:
            self._board.drop(self.links.popitem()[1])
