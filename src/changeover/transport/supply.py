"""A trainer rank's part in one plan: it shares its sources, fills its rings and takes checksums."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping

import numpy as np
import torch

from changeover.errors import ChangeoverError
from changeover.kernels.program import Checksummer, Program, checksummer, copier
from changeover.layout.records import View
from changeover.memory.chunk import Chunk
from changeover.memory.devices import Devices, Mark
from changeover.plan.copies import Copy
from changeover.plan.routes import SLOTS, Lane
from changeover.plan.stream import packing, stream_bytes
from changeover.transport.exports import Exports, Parcel, Ring, bytes_at
from changeover.transport.messages import Attach, Drained, Filled, Lend, Sums
from changeover.transport.peer import Peer
from changeover.transport.relay import Relay
from changeover.transport.switchboard import Switchboard

_NOWHERE = np.zeros(0, dtype=np.int64)


class Supply:
    def __init__(
        self, rank: int, board: Switchboard, devices: Devices, links: Mapping[int, Peer], relay: Relay | None
    ) -> None:
        """`links` are the data links, by reader."""
        self._rank, self._board, self._devices, self._links, self._relay = rank, board, devices, links, relay
        self._rings: dict[Lane, Ring] = {}
        self._lent: dict[int, list[Chunk]] = {}
        self._ring_addresses = _NOWHERE
        self.progress = 0, 0
        """The bytes that this step has packed into rings, and all that it will."""
        self._packers: list[tuple[Program, int]] = []
        self._summers: list[tuple[Checksummer, dict[Lane, np.ndarray]]] = []

    def prepare(self, lanes: list[Lane], copies: Mapping[Lane, list[Copy]], verify: bool) -> None:
        """`lanes` start at this rank or pass through it. `copies` are for those that start here."""
        for lane in lanes:
            if lane.route != "direct":
                user = self._devices.named[
                    lane.source_device if lane.rank == self._rank else lane.target_device
                ]
                self._rings[lane] = Ring(lane.ring_bytes, user, on_host=lane.on_host)
        self._ring_addresses = np.array([ring.address for ring in self._rings.values()], dtype=np.int64)

        rounds: dict[str, list[list[Copy]]] = defaultdict(list)
        for number, lane in enumerate(self._rings):
            if lane in copies:
                if stream_bytes(copies[lane]) != lane.nbytes:
                    raise ChangeoverError("an engine rank's copies don't match its plan; sync again")
                batches = rounds[lane.source_device]
                batches += [[] for _ in range(lane.rounds - len(batches))]
                for batch, parts in zip(batches, packing(copies[lane], lane, number), strict=False):
                    batch += parts
        self._packers = [(copier(self._devices.named[name], b), len(b)) for name, b in rounds.items()]

        for name in {lane.source_device for lane in copies} if verify else ():
            distinct: dict[Copy, int] = {}  # readers often want the same bytes
            numbers = {
                lane: np.array(
                    [distinct.setdefault(_as_read(c), len(distinct)) for c in found], dtype=np.int64
                )
                for lane, found in copies.items()
                if lane.source_device == name
            }
            self._summers.append(
                (checksummer(self._devices.named[name], list(distinct), read_back=False), numbers)
            )

    def attach(self, reader: int, exports: Exports, buffers: Collection[int]) -> None:
        """Tell a reader where its rings are, and the `buffers` that it reads directly."""
        parcel, places = Parcel(), {}
        for buffer in buffers:
            segment, fd, offset = exports.places[buffer]
            places[buffer] = parcel.add(segment, fd), offset
        rings = {
            lane.number: parcel.add(ring.segment, ring.fd)
            for lane, ring in self._rings.items()
            if lane.reader == reader and lane.via == self._rank
        }
        self._lent[reader] = [exports.chunks[segment] for segment in parcel.segments if segment.lent]
        self._links[reader].send(Attach(parcel.segments, places, rings), parcel.descriptors)

    def bind(self, sources: np.ndarray) -> None:
        for packer, _ in self._packers:
            packer.bind(sources, self._ring_addresses)
        for summer, _ in self._summers:
            summer.bind(sources, _NOWHERE)

    def run(self, readers: Collection[int]) -> dict[int, str]:
        """One step. Returns the readers that failed on the way; the others aren't held up by them."""
        board = self._board
        for reader, chunks in self._lent.items():
            if chunks and reader in readers:
                self._links[reader].send(Lend(), [chunk.descriptor() for chunk in chunks])
        lost = self._fill_rings(readers) if self._rings else {}
        for summer, _ in self._summers:
            summer.run(0, board.tick)
        if self._summers:
            self._devices.wait(board.tick, board.timeout)
        sums: dict[int, dict[int, bytes]] = defaultdict(dict)
        for summer, numbers in self._summers:
            found = summer.checksums()
            for lane, chosen in numbers.items():
                sums[lane.reader][lane.number] = found[chosen].tobytes()
        for reader in sums.keys() & readers:
            self._links[reader].send(Sums(sums[reader]))
        return lost

    def close(self) -> None:
        while self._rings:
            self._rings.popitem()[1].close()

    def _fill_rings(self, readers: Collection[int]) -> dict[int, str]:
        """Pack into each slot as soon as it is free, and announce it as soon as it is full.

        Packing never waits for the previous pack, so the GPU always has work queued. Where both sides share
        a GPU, it then switches between their contexts once a ring, not once a slot.
        """
        board, rounds = self._board, max(lane.rounds for lane in self._rings)
        served = [lane for lane in self._rings if lane.via == self._rank and lane.reader in readers]
        drained = {(lane.reader, lane.number): 0 for lane in served}
        lost: dict[int, str] = {}
        in_flight: deque[tuple[int, Mark]] = deque()
        packed, total = 0, sum(lane.nbytes for lane in served)

        def due(round_: int) -> list[Lane]:
            return [lane for lane in served if round_ < lane.rounds and lane.reader not in lost]

        def is_free(lane: Lane) -> bool:
            while drained[lane.reader, lane.number] <= packed - SLOTS:
                answer = board.poll(self._links[lane.reader], Drained)
                if answer is None:
                    return False
                if isinstance(answer, str):
                    lost[lane.reader] = answer
                    break
                drained[lane.reader, answer.lane] = answer.round + 1
            return True

        while packed < rounds or in_flight:
            if in_flight and in_flight[0][1].passed():
                round_, _ = in_flight.popleft()
                for lane in due(round_):
                    self._links[lane.reader].send(Filled(lane.number, round_))
            elif packed < rounds and len(in_flight) < SLOTS and all(map(is_free, due(packed))):
                for packer, batches in self._packers:
                    if packed < batches:
                        packer.run(packed, board.tick)
                if self._relay is not None:
                    self._exchange(self._relay, packed)
                in_flight.append((packed, self._devices.mark(board.timeout)))
                packed += 1
                self.progress = sum(min(lane.nbytes, packed * lane.slot) for lane in served), total
            else:
                board.idle(in_flight[0][1].pause if in_flight else None)
        return lost

    def _exchange(self, relay: Relay, round_: int) -> None:
        sends, receives = [], []
        for lane, ring in self._rings.items():
            if lane.route == "relay" and round_ < lane.rounds:
                nbytes = min(lane.slot, lane.nbytes - round_ * lane.slot)
                start = ring.address + round_ % SLOTS * lane.slot
                if lane.rank == self._rank:
                    sends.append((self._slot(start, nbytes, lane.source_device), lane.via))
                else:
                    receives.append((self._slot(start, nbytes, lane.target_device), lane.rank))
        relay.exchange(sends, receives)

    def _slot(self, address: int, nbytes: int, device: str) -> torch.Tensor:
        return bytes_at(address, nbytes, self._devices.named[device])


def _as_read(copy: Copy) -> Copy:
    """All that a copy's checksum depends on."""
    return Copy((), copy.rows, copy.columns, copy.source, View(0, copy.target.dtype, 0, (0, 1)))
