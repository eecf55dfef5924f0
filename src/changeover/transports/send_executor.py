"""A trainer rank's part in one plan: it hears its readers, runs the transports, and takes checksums."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import numpy as np

from changeover.control.event_loop import Connection
from changeover.control.messages import Arrange, Listen, Lost, Pull, Schedule, Sums, digest
from changeover.kernels.program import check_bounds, checksummer
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.plan.routes import Lane
from changeover.plan.stream import Stream, as_read
from changeover.progress import progress
from changeover.transports.base import Lanes, Sending, routes, transports
from changeover.transports.executor import Executor, set_going

_NOWHERE = np.zeros(0, dtype=np.int64)


class _Summer:
    """Checksums of some lanes' copies, in a pass of their own."""

    def __init__(self, devices: Devices, lanes: Lanes) -> None:
        distinct: dict[str, dict[Copy, int]] = defaultdict(dict)  # readers often want the same bytes
        self._places: dict[Lane, np.ndarray] = {}
        for lane, copies in lanes.items():
            progress()
            known = distinct[lane.source_device]
            self._places[lane] = np.array(
                [known.setdefault(as_read(c), len(known)) for c in copies], np.int64
            )
        self.programs = {
            name: checksummer(devices.named[name], list(copies), read_back=False)
            for name, copies in distinct.items()
        }

    def run(self) -> None:
        for program in self.programs.values():
            program.run(0)

    def checksums(self) -> dict[Lane, np.ndarray]:
        sums = {name: program.checksums() for name, program in self.programs.items()}
        return {lane: sums[lane.source_device][places] for lane, places in self._places.items()}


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
            if transport.summed_by != "both":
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

    def prepare(self, schedule: Schedule, sources: np.ndarray) -> Lost:
        sized, whole, samples = iter(schedule.streams), dict[Lane, list[Copy]](), dict[Lane, list[Copy]]()
        for half, demands, transport in zip(self.halves, self._demands, transports().values(), strict=True):
            half.prepare(schedule, list(islice(sized, len(demands))))
            if schedule.verify and transport.summed_by is None:
                whole |= half.lanes
            elif schedule.verify and transport.summed_by == "receiving":
                samples |= {lane: [copy.sample() for copy in copies] for lane, copies in half.lanes.items()}
        self._whole, self._samples = _Summer(self._devices, whole), _Summer(self._devices, samples)
        self._recipients = [(*one, digest(one[2])) for one in self._pulls if schedule.verify]
        self.bind(sources)
        self.prepared = True
        return self._lost()

    def bind(self, sources: np.ndarray) -> None:
        for half in self.halves:
            half.bind(sources)
        for program in (*self._whole.programs.values(), *self._samples.programs.values()):
            program.bind(sources, _NOWHERE)

    def transfer(self, absent: Iterable[int]) -> Lost:
        """One step. Returns the readers that failed on the way; the others aren't held up by them."""
        waits, tasks = self._waits, self._start(absent := set(absent))
        if all(task.background for task in tasks):  # checksums are free while the first slots travel
            set_going(tasks)
        else:
            waits.drive(tasks)
        self._whole.run()
        waits.drive(tasks)
        if self._recipients:
            self._samples.run()
            self._devices.wait(waits.timeout)
            sums = self._whole.checksums() | self._samples.checksums()
            for half in self.halves:
                sums |= half.checksums()
            for reader, peer, pull, known in self._recipients:
                if reader not in absent:
                    peer.send(Sums(b"".join([sums[lane].tobytes() for lane, _ in pull.lanes]), known))
        return self._lost()
