"""A reader's end of the feeds: it maps its gateways' rings, and unpacks its own sections of them."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch

from changeover.control.address import Address
from changeover.control.messages import PROTOCOL, Hello, Probe, Schedule, Taps
from changeover.control.peer import Peer
from changeover.control.switchboard import Severed
from changeover.errors import ChangeoverError
from changeover.kernels.program import check_bounds
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.plan.feeds import Feed, Scope
from changeover.plan.routes import Lane
from changeover.plan.stream import Rounds, stream_bytes, unpacking
from changeover.progress import progress
from changeover.transports.imports import Imports, close_all
from changeover.transports.rings import Batches, Drain, Outlet

Bundles = Mapping[int, Mapping[int, Mapping[int, list[Copy]]]]
"""By trainer rank, bundle and lane."""
Reaches = Callable[[torch.device, str, Probe, str], bool]


class Tapping:
    def __init__(self, schedule: Schedule, address: Address, devices: Devices) -> None:
        self._schedule, self._address, self._board, self._devices = schedule, address, address.board, devices
        self._reader = schedule.station - schedule.trainers
        self._lanes = {lane.number: lane for lane in schedule.lanes}
        self._links: dict[int, Peer] = {}
        self._imports = Imports()
        self._starts: list[int] = []
        self._sizes: list[int] = []
        self._outlets: list[Outlet] = []

    def connect(self) -> None:
        """Before this rank waits for anyone, since its gateways wait for it."""
        address = self._address
        for station, contact in self._schedule.gateways.items():
            trainer = station < self._schedule.trainers
            name = (
                f"trainer rank {station}"
                if trainer
                else self._schedule.readers[station - self._schedule.trainers]
            )
            sock = address.connect(station, contact) if trainer else address.connect_locally(contact)
            if sock is None:
                raise Severed(f"{name} takes no connection from its own host", Scope.PROCESS)
            link = self._links[station] = self._board.add(sock, name)
            link.send(Hello(PROTOCOL, "tap", rank=self._reader, plan=self._schedule.plan))

    def prepare(
        self, bundles: Bundles, planned: Mapping[Lane, list[Copy]], sizes: list[int], reaches: Reaches
    ) -> None:
        """`sizes` are those of the targets' buffers."""
        left = {
            lane.number: sum(copy.nbytes for copy in copies) for lane, copies in planned.items() if lane.fed
        }
        for station, link in self._links.items():
            taps = self._board.wait(lambda: self._board.poll(link, Taps))  # noqa: B023
            if isinstance(taps, str):
                raise Severed(taps)
            descriptors = list(link.descriptors)
            link.descriptors.clear()
            try:
                unclaimed = iter(descriptors)
                fds = [None if segment.handle else next(unclaimed) for segment in taps.segments]
                probed: set[str] = set()
                for feed in self._schedule.feeds:
                    if feed.gateway == station and feed.number in taps.rings:
                        wanted = self._wanted(feed, bundles.get(feed.rank, {}), left, sizes)
                        for device in wanted.keys() - probed if feed.medium == "gpu" else ():
                            self._probe(taps, device, link.name, reaches)
                            probed.add(device)
                        programs = [self._program(feed, taps, fds, *item) for item in wanted.items()]
                        self._outlets.append(Outlet(link, feed.number, feed.rounds, programs))
            finally:
                close_all(descriptors)
        if missing := [number for number, nbytes in left.items() if nbytes]:
            raise ChangeoverError(
                f"trainer rank {self._lanes[missing[0]].rank} would send other bytes than were planned; "
                "sync again"
            )

    def bind(self, targets: np.ndarray) -> None:
        sources = np.array(self._starts, dtype=np.int64)
        for outlet in self._outlets:
            for program in outlet.programs:
                program.bind(sources, targets)

    def drain(self) -> Drain:
        """A gateway's failure isn't this replica's."""
        return Drain(self._board, self._devices, self._outlets, Severed)

    def close(self) -> None:
        self._imports.close()
        while self._links:
            self._board.drop(self._links.popitem()[1])

    def _wanted(
        self,
        feed: Feed,
        bundles: Mapping[int, Mapping[int, list[Copy]]],
        left: dict[int, int],
        sizes: list[int],
    ) -> dict[str, list[tuple[int, list[Copy]]]]:
        """For each of our devices, where its copies start in the feed. They are taken off what is `left`."""
        found = defaultdict(list)
        for section in feed.sections:
            for lane, copies in bundles.get(section.bundle, {}).items():
                check_bounds(copies, "target", sizes)
                if stream_bytes(copies) == section.nbytes:
                    found[self._lanes[lane].target_device].append((section.start, copies))
                    left[lane] -= sum(copy.nbytes for copy in copies)
        return found

    def _probe(self, taps: Taps, device: str, name: str, reaches: Reaches) -> None:
        for gpu, probe in taps.probes.items():
            if not reaches(self._devices.named[device], gpu, probe, taps.process):
                scope = Scope.PROCESS if gpu == device else Scope.GPU
                raise Severed(f"{device} can't map the memory of {name} on {gpu}", scope)

    def _program(
        self, feed: Feed, taps: Taps, fds: list[int | None], device: str, wanted: list[tuple[int, list[Copy]]]
    ) -> Batches:
        progress()
        segment, fd = taps.segments[taps.rings[feed.number]], fds[taps.rings[feed.number]]
        self._starts.append(self._imports.map(segment, fd, taps.process, self._devices.named[device]))
        self._sizes.append(segment.nbytes)
        rounds: Rounds = defaultdict(list)
        for start, copies in wanted:
            for round_, parts in unpacking(copies, feed.slot, len(self._starts) - 1, start).items():
                check_bounds(parts, "source", self._sizes)
                rounds[round_] += parts
        return Batches(self._devices, device, rounds)
