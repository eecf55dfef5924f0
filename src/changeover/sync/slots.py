"""Two spare copies of an engine rank's weights, as the trainer sent them.

One holds the version that the engine serves. The other holds the version before, until the next lands there.
Applying either copies it into the module, and the module's recipe then derives all the rest again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from msgspec.structs import replace

from changeover.errors import ChangeoverError, VerificationError, some
from changeover.kernels.program import Program, checksummer, copier
from changeover.layout.boxes import counts, volume
from changeover.layout.records import Piece
from changeover.memory.chunk import round_up
from changeover.memory.devices import Devices, identify
from changeover.memory.pinned import Pinned
from changeover.plan.copies import Copy, copies_of, merge
from changeover.sync.destination import Destination, Landing


@dataclass(eq=False, kw_only=True)
class Slot:
    """What can make the module one version."""

    version: int | None = None
    """None also stands for the weights that the module began with."""


@dataclass(eq=False)
class _Spare(Slot):
    addresses: np.ndarray
    memory: list[object]
    sums: list[np.ndarray] = field(default_factory=list)


class Slots(Landing):
    """They are laid out as the module was when they were made."""

    def __init__(self, destination: Destination, on_host: bool, timeout: float) -> None:
        self.pieces, self.scales = destination.pieces, destination.scales
        self.buffers, self._timeout = destination.buffers, timeout
        self._devices = Devices({self.buffers[piece.view.buffer].device for piece in self._all(self)})
        self._slots = [self._allocate(on_host) for _ in range(2)]
        self.live: Slot | None = None
        self.before: Slot | None = None
        self._copies: dict[torch.device, list[Copy]] = {}
        self.follow(destination)

    @property
    def spare(self) -> _Spare:
        return self._slots[self.live is self._slots[0]]

    def targets(self) -> np.ndarray:
        return self.spare.addresses

    def follow(self, destination: Destination) -> bool:
        """With each new recipe. False if that needs other pieces than the slots have."""
        places: dict[object, list[Piece]] = defaultdict(list)  # a tensor may go to several, as if tied
        for own in self._all(self):
            places[own.tensor, own.box, own.view.dtype, self.buffers[own.view.buffer].device].append(own)
        copies: dict[torch.device, list[Copy]] = defaultdict(list)
        for piece in self._all(destination):
            device = destination.buffers[piece.view.buffer].device
            if not (free := places[piece.tensor, piece.box, piece.view.dtype, device]):
                return False
            copies[device] += copies_of(piece.tensor, counts(piece.box), free.pop(0).view, piece.view)
        if any(places.values()):
            return False
        if (merged := {device: merge(found) for device, found in copies.items()}) != self._copies:
            self._copies = merged
            self._writers = [copier(device, [found]) for device, found in merged.items()]
            self._summers = [checksummer(device, found, read_back=False) for device, found in merged.items()]
            self._checkers = [checksummer(device, found, read_back=True) for device, found in merged.items()]
            for slot in self._slots:
                if slot.sums:
                    self._seal(slot)
        return True

    @contextmanager
    def arriving(self, awake: bool) -> Iterator[None]:
        """Around a transfer. `awake`: whether the module's memory can be read during it."""
        self.before = None
        yield
        self._seal(self.spare)

    def _seal(self, slot: _Spare) -> None:
        """Take note of what it holds, so that damage while it waits can't reach the engine unseen."""
        slot.sums = self._sum(self._summers, slot.addresses)

    def read_out(self, sources: np.ndarray) -> Slot:
        """Put what the module holds into the slot that isn't the spare."""
        slot = self._slots[self.spare is self._slots[0]]
        for device, copies in self._copies.items():
            program = copier(device, [[replace(c, source=c.target, target=c.source) for c in copies]])
            program.bind(sources, slot.addresses)
            program.run(0)
        self._seal(slot)
        return slot

    def write(self, slot: Slot, targets: np.ndarray) -> None:
        assert isinstance(slot, _Spare)
        for program in self._writers:
            program.bind(slot.addresses, targets)
            program.run(0)
        found = zip(self._copies.values(), self._sum(self._checkers, targets), slot.sums, strict=True)
        if names := [t for copies, a, b in found for n in np.flatnonzero(a != b) for t in copies[n].tensors]:
            raise VerificationError(
                f"the checksum of {some(names)} in the engine differs from what had arrived; check the "
                "hardware, and sync again",
                tensors=dict.fromkeys(names),
            )

    def _sum(self, programs: Sequence[Program], addresses: np.ndarray) -> list[np.ndarray]:
        for program in programs:
            program.bind(addresses, addresses)
            program.run(0)
        self._devices.wait(self._timeout)
        return [program.checksums() for program in programs]

    @staticmethod
    def _all(holder: Landing) -> list[Piece]:
        return [piece for piece in (*holder.pieces, *holder.scales) if volume(piece.box)]

    def _allocate(self, on_host: bool) -> _Spare:
        slot, used = (
            _Spare(np.zeros(len(self.buffers), dtype=np.int64), []),
            {p.view.buffer for p in self._all(self)},
        )
        for device in self._devices.names:
            numbers = [number for number in sorted(used) if self.buffers[number].device == device]
            ends = np.cumsum([round_up(self.buffers[number].nbytes, 256) for number in numbers])
            start, memory = _memory(int(ends[-1]), device, on_host)
            slot.addresses[numbers] = start + np.concatenate([[0], ends[:-1]])
            slot.memory.append(memory)
        return slot


def _memory(nbytes: int, device: torch.device, on_host: bool) -> tuple[int, object]:
    if on_host and device.type == "cuda":
        pinned = Pinned(device, round_up(nbytes))
        return pinned.address, pinned
    try:
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        raise ChangeoverError(
            f"no room on {identify(device)} for two spare copies of the weights, of {nbytes >> 20:,} MiB "
            "each; "
            'give the engine a smaller KV cache, or use Receiver(atomic="host")'
        ) from None
    return tensor.data_ptr(), tensor
