"""The two ends of rings that another process maps. Filled and Drained pass each slot back and forth."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from changeover.control.messages import Drained, Failed, Filled
from changeover.control.peer import Peer
from changeover.control.switchboard import Switchboard
from changeover.errors import ChangeoverError
from changeover.kernels.program import Program, copier
from changeover.memory.devices import Devices, Mark
from changeover.plan.copies import Copy
from changeover.plan.routes import SLOTS, Stream
from changeover.plan.stream import Rounds, packing, stream_bytes
from changeover.transports.exports import Ring


class Packer:
    """Fills one slot of every stream's ring in each round, with one launch for each device."""

    def __init__(self, devices: Devices, streams: Iterable[tuple[Stream, str, list[Copy], Ring]]) -> None:
        """Each stream comes with the device of its sources."""
        rounds: dict[str, Rounds] = defaultdict(lambda: defaultdict(list))
        addresses = []
        for number, (stream, device, copies, ring) in enumerate(streams):
            if stream_bytes(copies) != stream.nbytes:
                raise ChangeoverError("an engine rank's copies don't match its plan; sync again")
            for round_, parts in packing(copies, stream.slot, number).items():
                rounds[device][round_] += parts
            addresses.append(ring.address)
        self._addresses = np.array(addresses, dtype=np.int64)
        self._programs = [Batches(devices, name, found) for name, found in rounds.items()]

    def bind(self, sources: np.ndarray) -> None:
        for program in self._programs:
            program.bind(sources, self._addresses)

    def run(self, round_: int) -> None:
        for program in self._programs:
            program.run(round_)


class Batches:
    """A program with copies for some rounds."""

    def __init__(self, devices: Devices, device: str, rounds: Rounds) -> None:
        self.rounds = {round_: batch for batch, round_ in enumerate(rounds)}
        self._program: Program = copier(devices.named[device], list(rounds.values()))
        self.bind = self._program.bind

    def run(self, round_: int) -> None:
        if round_ in self.rounds:
            self._program.run(self.rounds[round_])


class Audience:
    """One step's readers of a rank's rings. One that fails holds up no other."""

    def __init__(self, board: Switchboard, links: Mapping[int, Peer], readers: Collection[int]) -> None:
        self._board = board
        self._links = {reader: link for reader, link in links.items() if reader in readers}
        self._holding: dict[int, set[tuple[int, int]]] = defaultdict(set)
        """By round: the (reader, stream) that have yet to give its slot back."""
        self.lost: dict[int, str] = {}

    def announce(self, reader: int, stream: int, round_: int, rounds: int) -> None:
        if reader in self._links and reader not in self.lost:
            self._links[reader].send(Filled(stream, round_))
            if round_ + SLOTS < rounds:  # else nobody will want the slot
                self._holding[round_].add((reader, stream))

    def free(self, round_: int) -> bool:
        """Whether this round's slots may be written. The round that had them has been announced."""
        holding = self._holding[round_ - SLOTS]
        while holding:
            reader, _ = holder = next(iter(holding))
            answer = self.lost.get(reader) or self._board.poll(self._links[reader], Drained)
            if answer is None:
                return False
            if isinstance(answer, str):
                self._give_up(reader, answer)
                holding.remove(holder)
            else:
                self._holding[answer.round].discard((reader, answer.stream))
        return True

    def _give_up(self, reader: int, reason: str) -> None:
        """Its slots will be overwritten. If it wakes and reads them, it must find out: see `confirm`."""
        if reader not in self.lost:
            self.lost[reader] = reason
            self._links[reader].send(Failed(reason))
            self._links[reader].hang_up()


class Outlet(NamedTuple):
    """A reader's end of one ring."""

    link: Peer
    number: int
    rounds: int
    """Of the whole stream, of which this reader may take only some."""
    programs: list[Batches]


class Drain:
    """The task of unpacking each slot as soon as it is full, and giving it back as soon as that has run."""

    def __init__(
        self, board: Switchboard, devices: Devices, outlets: Iterable[Outlet], error: type[Exception]
    ) -> None:
        """`error` is raised if a ring's owner fails."""
        self._board, self._devices, self._error = board, devices, error
        self._outlets = {(outlet.link, outlet.number): outlet for outlet in outlets}
        self._due = {
            key: deque(sorted({round_ for program in outlet.programs for round_ in program.rounds}))
            for key, outlet in self._outlets.items()
        }
        self._left: Counter[Peer] = Counter()
        for (link, _), rounds in self._due.items():
            self._left[link] += len(rounds)
        self._in_flight: deque[tuple[Peer, Drained, Mark]] = deque()

    @property
    def done(self) -> bool:
        return not self._left and not self._in_flight

    @property
    def pause(self) -> float | None:
        return self._in_flight[0][2].pause if self._in_flight else None

    def advance(self) -> bool:
        moved = self._give_back()
        for link in list(self._left):
            answer = self._board.poll(link, Filled)
            if isinstance(answer, str):
                raise self._error(answer)
            if answer is not None:
                self._unpack(link, answer)
                self._give_back()
                moved = True
        return moved

    def confirm(self) -> None:
        """Once the copies have ended: raise if a ring's owner gave up on us, and reused slots too early."""
        for link in {outlet.link for outlet in self._outlets.values() if outlet.rounds > SLOTS}:
            link.read()
            if link.gone:
                raise self._error(self._board.trouble(link, awaited=False))

    def _unpack(self, link: Peer, filled: Filled) -> None:
        due = self._due.get((link, filled.stream))
        if not due or due.popleft() != filled.round:
            raise ChangeoverError(f"{link.name} filled a slot out of order; sync again")
        outlet = self._outlets[link, filled.stream]
        for program in outlet.programs:
            program.run(filled.round)
        self._left[link] -= 1
        if not self._left[link]:
            del self._left[link]
        if filled.round + SLOTS < outlet.rounds:
            mark = self._devices.mark(self._board.timeout)
            self._in_flight.append((link, Drained(filled.stream, filled.round), mark))

    def _give_back(self) -> bool:
        before = len(self._in_flight)
        while self._in_flight and self._in_flight[0][2].passed():
            link, drained, _ = self._in_flight.popleft()
            link.send(drained)
        return len(self._in_flight) < before
