"""The two ends of rings that another process reads. Filled and Drained pass each slot back and forth."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from changeover.control.event_loop import Connection
from changeover.control.messages import Failed, Lost, Message, Segment
from changeover.control.waits import Task, Waits
from changeover.errors import ChangeoverError, Fault
from changeover.kernels.program import Program, check_bounds, copier, summing_copier
from changeover.memory.devices import Devices, Mark
from changeover.plan.copies import Copy
from changeover.plan.routes import Lane
from changeover.plan.stream import SLOTS, Rounds, Stream, packing, stream_bytes, unpacking
from changeover.transports.imports import Imports

Sections = dict[str, list[tuple[int, list[Copy]]]]
"""For each of a reader's devices, runs of copies and where each starts in a stream."""


class Filled(Message, frozen=True):
    stream: int
    round: int


class Drained(Message, frozen=True):
    stream: int
    round: int


class Memory(Protocol):
    @property
    def address(self) -> int: ...


class Packer:
    """Fills one slot of every stream's ring in each round, with one launch for each device."""

    def __init__(
        self,
        devices: Devices,
        streams: Iterable[tuple[Stream, str, list[Copy], Memory]],
        *,
        sums: bool = False,
    ) -> None:
        """Each stream comes with the device of its sources."""
        self._streams = list(streams)
        if any(stream_bytes(copies) != stream.nbytes for stream, _, copies, _ in self._streams):
            raise ChangeoverError("an engine rank's copies don't match its plan; sync again")
        self._addresses = np.array([ring.address for *_, ring in self._streams], dtype=np.int64)
        self._rounds = max((stream.rounds for stream, *_ in self._streams), default=0)
        self._programs: dict[str, Program] = {}
        for name in {device for _, device, _, _ in self._streams}:
            copies = [copy for _, device, found, _ in self._streams if device == name for copy in found]
            device, cut = devices.named[name], partial(self._batches, name)
            self._programs[name] = (
                summing_copier(device, copies, cut) if sums else copier(device, cut(copies))
            )

    def bind(self, sources: np.ndarray) -> None:
        for program in self._programs.values():
            program.bind(sources, self._addresses)

    def run(self, round_: int) -> None:
        for program in self._programs.values() if round_ < self._rounds else ():
            program.run(round_)

    def checksums(self) -> list[np.ndarray]:
        """By stream."""
        left, found = {name: program.checksums() for name, program in self._programs.items()}, []
        for _, device, copies, _ in self._streams:
            found.append(left[device][: len(copies)])
            left[device] = left[device][len(copies) :]
        return found

    def _batches(self, name: str, copies: list[Copy]) -> list[list[Copy]]:
        """By round, given all the copies of a device's streams."""
        batches, left = [list[Copy]() for _ in range(self._rounds)], iter(copies)
        for number, (stream, device, own, _) in enumerate(self._streams):
            if device == name:
                for round_, parts in packing(list(islice(left, len(own))), stream.slot, number).items():
                    batches[round_] += parts
        return batches


class Batches:
    """A program with copies for some rounds."""

    def __init__(self, devices: Devices, device: str, rounds: Rounds) -> None:
        self.rounds = {round_: batch for batch, round_ in enumerate(rounds)}
        self._program: Program = copier(devices.named[device], list(rounds.values()))
        self.bind = self._program.bind
        self.nbytes = {round_: sum(copy.nbytes for copy in copies) for round_, copies in rounds.items()}

    def run(self, round_: int) -> None:
        if round_ in self.rounds:
            self._program.run(self.rounds[round_])


class Audience:
    """One step's readers of a rank's rings. One that fails holds up no other."""

    def __init__(self, waits: Waits, peers: Mapping[int, Connection], absent: Collection[int]) -> None:
        self.waits, self._peers, self._absent = waits, peers, absent
        self._holding: dict[int, set[tuple[int, int]]] = defaultdict(set)
        """By round: the (reader, stream) that have yet to give its slot back."""
        self.lost: Lost = {}

    def announce(self, reader: int, stream: Stream, round_: int) -> None:
        if reader not in self._absent and reader not in self.lost:
            self._peers[reader].send(Filled(stream.number, round_))
            if round_ + SLOTS < stream.rounds:  # else nobody will want the slot
                self._holding[round_].add((reader, stream.number))

    def free(self, round_: int) -> bool:
        """Whether this round's slots may be written. The round that had them has been announced."""
        holding = self._holding[round_ - SLOTS]
        while holding:
            reader, _ = holder = next(iter(holding))
            answer = self.lost.get(reader) or self.waits.poll(self._peers[reader], Drained)
            if answer is None:
                return False
            if isinstance(answer, Fault):
                self._give_up(reader, answer)
                holding.remove(holder)
            else:
                self._holding[answer.round].discard((reader, answer.stream))
        return True

    def _give_up(self, reader: int, fault: Fault) -> None:
        """Its slots will be overwritten. If it wakes and reads them, it must find out: see `confirm`."""
        if reader not in self.lost:
            self.lost[reader] = fault
            self._peers[reader].send(Failed(fault))
            self._peers[reader].hang_up()


class Fill(Task):
    """Pack into each slot as soon as it is free, and announce it as soon as it is full.

    Packing never waits for the previous pack, so the GPU always has work queued. Where both sides share
    a GPU, it then switches between their contexts once a ring, not once a slot.
    """

    def __init__(
        self, devices: Devices, packer: Packer, streams: dict[Lane, Stream], audience: Audience
    ) -> None:
        self._devices, self._packer, self._streams, self._audience = devices, packer, streams, audience
        self._rounds, self._packed = max(stream.rounds for stream in streams.values()), 0
        self._in_flight: deque[Mark] = deque()

    @property
    def done(self) -> bool:
        return self._packed == self._rounds and not self._in_flight

    @property
    def progress(self) -> tuple[int, int]:
        streams = self._streams.values()
        return sum(min(s.nbytes, self._packed * s.slot) for s in streams), sum(s.nbytes for s in streams)

    @property
    def pause(self) -> float | None:
        return self._in_flight[0].pause if self._in_flight else None

    def advance(self) -> bool:
        in_flight, audience = self._in_flight, self._audience
        if in_flight and in_flight[0].passed():
            round_ = self._packed - len(in_flight)
            in_flight.popleft()
            for lane, stream in self._streams.items():
                if round_ < stream.rounds:
                    audience.announce(lane.reader, stream, round_)
        elif self._packed < self._rounds and len(in_flight) < SLOTS and audience.free(self._packed):
            self._packer.run(self._packed)
            in_flight.append(self._devices.mark(audience.waits.timeout))
            self._packed += 1
        else:
            return False
        return True


class _Outlet(NamedTuple):
    """A reader's end of one ring."""

    stream: Stream
    programs: list[Batches]
    rounds: list[int]
    """Those of the stream's that have something for this reader."""


class Unpacker:
    """A reader's end of some rings. `error` is raised if a ring's owner fails."""

    def __init__(self, waits: Waits, devices: Devices, error: Callable[[Fault], Exception]) -> None:
        self.waits, self.devices, self.error, self.imports = waits, devices, error, Imports()
        self.outlets: dict[tuple[Connection, int], _Outlet] = {}

    def add(
        self, owner: Connection, stream: Stream, ring: tuple[Segment, int | None, str], sections: Sections
    ) -> None:
        """`ring` is its segment, its descriptor and its process."""
        imports, programs = self.imports, []
        for name, runs in sections.items():
            buffer = imports.number(imports.map(*ring, self.devices.named[name]), ring[0].nbytes)
            rounds: Rounds = defaultdict(list)
            for start, copies in runs:
                for round_, parts in unpacking(copies, stream.slot, buffer, start).items():
                    check_bounds(parts, "source", imports.sizes)
                    rounds[round_] += parts
            programs.append(Batches(self.devices, name, rounds))
        due = sorted({round_ for program in programs for round_ in program.rounds})
        self.outlets[owner, stream.number] = _Outlet(stream, programs, due)

    def bind(self, targets: np.ndarray) -> None:
        for outlet in self.outlets.values():
            for program in outlet.programs:
                program.bind(self.imports.addresses, targets)

    def confirm(self) -> None:
        """Once the copies have ended: raise if a ring's owner gave up on us, and reused slots too early."""
        for owner in {peer for (peer, _), outlet in self.outlets.items() if outlet.stream.rounds > SLOTS}:
            owner.read()
            if owner.gone and (fault := self.waits.trouble(owner, awaited=False)):
                raise self.error(fault)


class Drain(Task):
    """Unpack each slot as soon as it is full, and give it back as soon as that has run."""

    def __init__(self, unpacker: Unpacker, *, background: bool = False) -> None:
        self._unpacker, self._waits, self._outlets = unpacker, unpacker.waits, unpacker.outlets
        self.background, self._unpacked = background, 0
        self._due = {key: deque(outlet.rounds) for key, outlet in self._outlets.items()}
        self._left: Counter[Connection] = Counter()
        for (owner, _), rounds in self._due.items():
            self._left[owner] += len(rounds)
        self._in_flight: deque[tuple[Connection, Drained, Mark]] = deque()

    @property
    def done(self) -> bool:
        return not self._left and not self._in_flight

    @property
    def progress(self) -> tuple[int, int]:
        programs = [program for outlet in self._outlets.values() for program in outlet.programs]
        return self._unpacked, sum(sum(program.nbytes.values()) for program in programs)

    @property
    def pause(self) -> float | None:
        return self._in_flight[0][2].pause if self._in_flight else None

    def advance(self) -> bool:
        moved = self._give_back()
        for owner in list(self._left):
            answer = self._waits.poll(owner, Filled)
            if isinstance(answer, Fault):
                raise self._unpacker.error(answer)
            if answer is not None:
                self._unpack(owner, answer)
                self._give_back()
                moved = True
        return moved

    def _unpack(self, owner: Connection, filled: Filled) -> None:
        due = self._due.get((owner, filled.stream))
        if not due or due.popleft() != filled.round:
            raise ChangeoverError(f"{owner.name} filled a slot out of order; sync again")
        outlet = self._outlets[owner, filled.stream]
        for program in outlet.programs:
            program.run(filled.round)
            self._unpacked += program.nbytes.get(filled.round, 0)
        self._left[owner] -= 1
        if not self._left[owner]:
            del self._left[owner]
        if filled.round + SLOTS < outlet.stream.rounds:
            mark = self._unpacker.devices.mark(self._waits.timeout)
            self._in_flight.append((owner, Drained(filled.stream, filled.round), mark))

    def _give_back(self) -> bool:
        before = len(self._in_flight)
        while self._in_flight and self._in_flight[0][2].passed():
            owner, drained, _ = self._in_flight.popleft()
            owner.send(drained)
        return len(self._in_flight) < before
