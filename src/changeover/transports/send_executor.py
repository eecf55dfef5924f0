"""A trainer rank's part in one plan: it hears its readers, runs the transports, and takes checksums."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import numpy as np

from changeover.control.event_loop import Connection
from changeover.control.messages import Arrange, Listen, Lost, Pull, Schedule, Sums, digest
from changeover.kernels.program import Checksummer, check_bounds, checksummer
from changeover.plan.copies import Copy
from changeover.plan.routes import Lane
from changeover.plan.stream import Stream, as_read
from changeover.progress import progress
from changeover.transports.base import Sending, routes, transports
from changeover.transports.executor import Executor, set_going

_NOWHERE = np.zeros(0, dtype=np.int64)


class SendExecutor(Executor[Sending]):
    def listen(self, request: Listen) -> Lost:
        """The readers connected before they answered the coordinator."""
        heard, lost = {}, Lost()
        for name in transports():
            peers, pulls, missing = self._context.hear(name, request.readers.get(name, ()), Pull)
            self._connections += peers.values()
            heard[name] = peers, pulls
            lost |= missing
        self.lanes: dict[Lane, list[Copy]] = {}
        self._pulls: list[tuple[int, Connection, Pull]] = []
        for name, transport in transports().items():
            pulls = {reader: pull for reader, pull in heard[name][1].items() if reader not in lost}
            peers = {reader: heard[name][0][reader] for reader in pulls}
            self._pulls += [(reader, peers[reader], pull) for reader, pull in pulls.items()]
            lanes = {lane: copies for pull in pulls.values() for lane, copies in pull.lanes}
            for copies in lanes.values():
                progress()
                check_bounds(copies, "source", self._context.sizes)
            self.lanes |= lanes
            self.halves.append(transport.sending(self._context, peers, lanes))
        return lost

    def read_in_place(self) -> set[int]:
        names = {name for name, route in routes().items() if route.in_place}
        return {c.source.buffer for lane, copies in self.lanes.items() if lane.route in names for c in copies}

    def demands(self, request: Arrange) -> list[Stream]:
        self._demands = [half.demands(request) for half in self.halves]
        return [stream for found in self._demands for stream in found]

    def prepare(self, schedule: Schedule, sources: np.ndarray, *, final: bool) -> Lost:
        """`final`: the sources already hold what the first step will send."""
        sized = iter(schedule.streams)
        for half, demands in zip(self.halves, self._demands, strict=True):
            half.prepare(schedule, list(islice(sized, len(demands))))
        self._compile_checksums(self._pulls if schedule.verify else [])
        self.bind(sources)
        self._summed = final and not self._devices.gpus  # while the readers map and pin, our cores are idle
        if self._summed:
            self._sum()
        self.prepared = True
        return self._lost()

    def bind(self, sources: np.ndarray) -> None:
        for half in self.halves:
            half.bind(sources)
        for summer in self._summers:
            summer.bind(sources, _NOWHERE)

    def transfer(self, absent: Iterable[int]) -> Lost:
        """One step. Returns the readers that failed on the way; the others aren't held up by them."""
        waits, summed, self._summed = self._waits, self._summed, False
        tasks = self._start(absent := set(absent))
        if all(task.background for task in tasks):  # checksums are free while the first slots travel
            set_going(tasks)
        else:
            waits.drive(tasks)
        if not summed:
            self._sum()
        waits.drive(tasks)
        if self._summers:
            self._devices.wait(waits.timeout)
            sums = np.concatenate([summer.checksums() for summer in self._summers])
            for reader, peer, places, known in self._recipients:
                if reader not in absent:
                    peer.send(Sums(sums[places].tobytes(), known))
        return self._lost()

    def _compile_checksums(self, pulls: list[tuple[int, Connection, Pull]]) -> None:
        distinct: dict[str, dict[Copy, int]] = defaultdict(dict)  # readers often want the same bytes
        numbers = {}
        for lane, copies in (pair for _, _, pull in pulls for pair in pull.lanes):
            progress()
            known = distinct[lane.source_device]
            numbers[lane] = np.array(
                [known.setdefault(as_read(c), len(known)) for c in copies], dtype=np.int64
            )
        starts = dict(zip(distinct, np.cumsum([0, *map(len, distinct.values())]), strict=False))
        self._summers: list[Checksummer] = [
            checksummer(self._devices.named[name], list(copies), read_back=False)
            for name, copies in distinct.items()
        ]
        self._recipients = [
            (
                reader,
                peer,
                np.concatenate([numbers[x] + starts[x.source_device] for x, _ in pull.lanes]),
                digest(pull),
            )
            for reader, peer, pull in pulls
        ]

    def _sum(self) -> None:
        for summer in self._summers:
            summer.run(0)
