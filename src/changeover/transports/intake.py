"""An engine rank's part in one plan: it maps what it reads, runs its copies and checks the result."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from changeover.control.messages import Attach, Lend, Sums
from changeover.control.peer import Peer
from changeover.control.switchboard import PeerError, Switchboard, Task
from changeover.errors import ChangeoverError, some
from changeover.kernels.program import Checksummer, Program, check_bounds, checksummer, copier
from changeover.layout.records import View
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.plan.routes import HOST, Lane
from changeover.plan.stream import unpacking
from changeover.progress import progress
from changeover.transports.imports import Imports, Window, close_all
from changeover.transports.rings import Batches, Drain, Outlet


class Intake:
    def __init__(self, board: Switchboard, devices: Devices, links: Mapping[int, Peer]) -> None:
        """`links` are the data links, by trainer rank."""
        self._board, self._devices, self._links = board, devices, links
        self._imports = Imports()
        self._copies: Mapping[Lane, list[Copy]] = {}
        self._windows: dict[int, list[list[Window]]] = {}
        """By trainer rank, for each segment that it lends: a window for each of our devices that reads it."""
        self._neighbours: set[int] = set()
        self._starts: list[int] = []
        self._sizes: list[int] = []
        self._sources = np.zeros(0, dtype=np.int64)
        self._direct: list[Program] = []
        self._staged: list[Outlet] = []
        self.bundles: dict[int, dict[int, dict[int, list[Copy]]]] = {}
        """By trainer rank, as in Attach."""
        self._summers: list[tuple[Checksummer, list[Lane]]] = []

    def prepare(self, copies: Mapping[Lane, list[Copy]], processes: Sequence[str], verify: bool) -> None:
        self._copies = copies
        self._neighbours = {lane.rank for lane in copies if lane.source_device == lane.target_device != HOST}
        direct: dict[str, list[Copy]] = defaultdict(list)
        for rank, link in self._links.items():
            attach = self._board.expect(link, Attach)
            self.bundles[rank] = attach.bundles
            descriptors = list(link.descriptors)
            link.descriptors.clear()
            try:
                self._map(rank, attach, descriptors, processes[rank], direct)
            finally:
                close_all(descriptors)
        self._sources = np.array(self._starts, dtype=np.int64)
        self._direct = [copier(self._devices.named[name], [found]) for name, found in direct.items()]
        for name in {lane.target_device for lane in copies} if verify else ():
            lanes = [lane for lane in copies if lane.target_device == name]
            written = [copy for lane in lanes for copy in copies[lane]]
            self._summers.append((checksummer(self._devices.named[name], written, read_back=True), lanes))

    def bind(self, targets: np.ndarray) -> None:
        for program in (*self._direct, *(p for p, _ in self._summers)):
            program.bind(self._sources, targets)
        for outlet in self._staged:
            outlet.programs[0].bind(self._sources, targets)

    def borrow(self) -> None:
        """Map the chunks that the trainer lends for this step."""
        for rank, segments in self._windows.items():
            link = self._links[rank]
            self._board.expect(link, Lend)
            descriptors = list(link.descriptors)
            link.descriptors.clear()
            try:
                if len(descriptors) != len(segments):
                    raise ChangeoverError(f"trainer rank {rank} lent other chunks than planned; sync again")
                for fd, windows in zip(descriptors, segments, strict=True):
                    for window in windows:
                        window.open(fd)
            finally:
                close_all(descriptors)

    def give_back(self) -> None:
        """Unmap them, once the copies have ended. The trainer's sleep then really frees the memory."""
        for segments in self._windows.values():
            for windows in segments:
                for window in windows:
                    window.shut()

    def run(self, feeds: Sequence[Task]) -> list[Drain]:
        """One step's copies, and their verification. On a GPU, unverified copies may still be in flight.

        `feeds` are the tasks that receive and unpack this rank's. Returns the drains, to be confirmed.
        """
        board = self._board
        # Two processes take turns on a GPU, and each turn costs time. So where the trainer is taking its
        # checksums on ours, let it finish first. Where there are rings, its checksums come last.
        early = self._neighbours if self._summers and not self._staged and not feeds else ()
        sums = {rank: board.expect(self._links[rank], Sums).sums for rank in early}
        for task in feeds:  # the network can work meanwhile
            while task.advance():
                pass
        for program in self._direct:
            program.run(0)
        vital, tasks = board.vital, [*feeds, Drain(board, self._devices, self._staged, PeerError)]
        # Only its data link tells us if a trainer rank on another host has been cut off from this one.
        board.vital = vital + [self._links[rank] for rank in {x.rank for x in self._copies if x.fed}]
        try:
            board.drive(tasks)
        finally:
            board.vital = vital
        drains = [task for task in tasks if isinstance(task, Drain)]
        if self._summers:
            for drain in drains:  # that would be the cause of a wrong checksum
                drain.confirm()
            self._verify(sums)
        return drains

    def close(self) -> None:
        self._imports.close()

    def _verify(self, theirs: dict[int, dict[int, bytes]]) -> None:
        for summer, _ in self._summers:
            summer.run(0)
        for rank in {lane.rank for lane in self._copies} - theirs.keys():
            theirs[rank] = self._board.expect(self._links[rank], Sums).sums
        self._devices.wait(self._board.timeout)
        for summer, lanes in self._summers:
            ours, start = summer.checksums(), 0
            for lane in lanes:
                copies = self._copies[lane]
                expected = np.frombuffer(theirs[lane.rank][lane.number], dtype=np.uint64)
                if (wrong := np.flatnonzero(ours[start : start + len(copies)] != expected)).size:
                    names = list(dict.fromkeys(name for index in wrong for name in copies[index].tensors))
                    raise ChangeoverError(
                        f"the checksum of {some(names)} in the engine differs from trainer rank "
                        f"{lane.rank}'s ({lane.route} route); make sure that nothing writes to either side "
                        "during a sync, then sync again"
                    )
                start += len(copies)

    def _map(
        self, rank: int, attach: Attach, descriptors: list[int], process: str, direct: dict[str, list[Copy]]
    ) -> None:
        """Map what one trainer rank has shared. Its buffers and rings get numbers among our sources."""
        unclaimed = iter(descriptors)
        fds = [None if segment.handle or segment.lent else next(unclaimed) for segment in attach.segments]
        mapped: dict[tuple[int, str], int] = {}
        windows: dict[int, list[Window]] = {
            n: [] for n, segment in enumerate(attach.segments) if segment.lent
        }
        if windows:
            self._windows[rank] = list(windows.values())

        def source(number: int, offset: int, device: str) -> int:
            segment = attach.segments[number]
            if (number, device) not in mapped:
                progress()
                ours = self._devices.named[device]
                if segment.lent:
                    windows[number].append(self._imports.window(segment, ours))
                    mapped[number, device] = windows[number][-1].address
                else:
                    mapped[number, device] = self._imports.map(segment, fds[number], process, ours)
            self._starts.append(mapped[number, device] + offset)
            self._sizes.append(segment.nbytes - offset)
            return len(self._starts) - 1

        for lane, copies in self._copies.items():
            name = lane.target_device
            if lane.rank == rank and lane.route == "direct":
                numbers = {b: source(*attach.buffers[b], name) for b in {c.source.buffer for c in copies}}
                renumbered = [_reading(copy, numbers[copy.source.buffer]) for copy in copies]
                check_bounds(renumbered, "source", self._sizes)
                direct[name] += renumbered
            elif lane.rank == rank and lane.staged:
                rounds = unpacking(copies, lane.slot, source(attach.rings[lane.number], 0, name))
                check_bounds([copy for batch in rounds.values() for copy in batch], "source", self._sizes)
                program = Batches(self._devices, name, rounds)
                self._staged.append(Outlet(self._links[rank], lane.number, lane.rounds, [program]))


def _reading(copy: Copy, buffer: int) -> Copy:
    source = View(buffer, copy.source.dtype, copy.source.offset, copy.source.strides)
    return Copy(copy.tensors, copy.rows, copy.columns, source, copy.target, copy.transform)
