"""Leave out of a plan the tensors that an engine rank holds already.

Neither side takes anything on trust. At each step a trainer rank takes digests of the tensors that it offers
as steady, and an engine rank of its own copies of them. A tensor is left out only while both are what they
were when it was last copied, so a sleep, an epilogue, a repacking or a stranger's write all bring it back.
Any change in what is left out makes everyone plan again.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch

from changeover.kernels.program import checksummer
from changeover.layout.boxes import counts, volume
from changeover.layout.records import Piece, itemsize
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy, copies_of

_FREE_CHANGES = 3


def _hashed(parts: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


class Digests:
    """Of some pieces, by tensor."""

    def __init__(self, pieces: Iterable[Piece], devices: Sequence[torch.device]) -> None:
        copies: dict[torch.device, dict[Copy, int]] = defaultdict(dict)  # tied tensors are read once
        self._places: dict[str, list[tuple[torch.device, int]]] = defaultdict(list)
        self._forms: dict[str, bytes] = defaultdict(bytes)
        for piece in pieces:
            device = devices[piece.view.buffer]
            self._forms[piece.tensor] += repr((piece.box, piece.view.dtype)).encode()
            for copy in copies_of("", counts(piece.box), piece.view, piece.view):
                self._places[piece.tensor].append(
                    (device, copies[device].setdefault(copy, len(copies[device])))
                )
        self._programs = {
            device: checksummer(device, list(found), read_back=False) for device, found in copies.items()
        }
        self._sums: dict[torch.device, bytes] = {}
        self._digests: dict[str, bytes] = {}

    def take(self, addresses: np.ndarray, devices: Devices, timeout: float) -> dict[str, bytes]:
        for program in self._programs.values():
            program.bind(addresses, addresses)
            program.run(0)
        devices.wait(timeout)
        sums = {device: program.checksums().tobytes() for device, program in self._programs.items()}
        if sums != self._sums:
            self._sums = sums
            self._digests = {
                name: _hashed([self._forms[name], *(sums[d][8 * n : 8 * n + 8] for d, n in places)])
                for name, places in self._places.items()
            }
        return self._digests


class _Patience:
    """Planning costs many syncs, so a tensor that keeps changing has to rest ever longer to be relied on."""

    def __init__(self) -> None:
        self._step = 0
        self._letdowns: Counter[str] = Counter()
        self._changed: Collection[str] | None = None
        self._until: dict[str, int] = {}

    def note(self, changed: Collection[str], relied_on: Collection[str]) -> None:
        self._step += 1
        for name in changed:
            self._letdowns[name] += name in relied_on
            excess = self._letdowns[name] - _FREE_CHANGES
            if excess > 0 or self._changed is None or name in self._changed:
                self._until[name] = self._step + (1 << max(excess, 0))
        self._changed = changed

    def restless(self) -> set[str]:
        return {name for name, until in self._until.items() if until > self._step}


class Steady:
    """The trainer's side."""

    def __init__(self) -> None:
        self.offered: dict[str, bytes] = {}
        """Digests that hold for as long as the plan does."""
        self._last: dict[str, bytes] | None = None
        self._patience = _Patience()

    def update(self, digests: dict[str, bytes]) -> bool:
        """Whether the offer has changed."""
        if (last := self._last) is not None:
            changed = set() if digests is last else {n for n, d in digests.items() if last.get(n, d) != d}
            self._patience.note(changed, self.offered)
        restless, before = self._patience.restless(), self.offered
        self._last, self.offered = digests, {n: d for n, d in digests.items() if n not in restless}
        return self.offered != before


class Held:
    """An engine rank's side, for as long as its recipe lasts."""

    def __init__(self, pieces: Mapping[str, list[Piece]], devices: Sequence[torch.device]) -> None:
        """`pieces` has all that each tensor is copied into, for those that can be left out."""
        self._pieces, self._devices = pieces, devices
        self.skipped: set[str] = set()
        self._offered: dict[str, bytes] = {}
        self._digests = Digests((), ())
        self._copied: dict[str, tuple[bytes, bytes]] = {}
        """The trainer's digest of each tensor when it was last copied, and ours of the result."""
        self._intact: dict[str, bytes] = {}
        """The trainer's digests of the results that are still in place."""
        self._patience = _Patience()

    @property
    def skipped_bytes(self) -> int:
        pieces = (piece for name in self.skipped for piece in self._pieces[name])
        return sum(volume(piece.box) * itemsize(piece.view.dtype) for piece in pieces)

    def look(self, addresses: np.ndarray, lost: Collection[int], devices: Devices, timeout: float) -> bool:
        """At the start of a step. Whether the plan should leave out other tensors than it does.

        An arena has dropped the `lost` buffers since the last commit.
        """
        devices.wait(timeout, all_streams=True)
        now = self._digests.take(addresses, devices, timeout)
        self._intact = {
            name: theirs for name, (theirs, ours) in self._copied.items() if now.get(name) == ours
        }
        for name in list(self._intact) if lost else ():
            if any(piece.view.buffer in lost for piece in self._pieces[name]):
                del self._intact[name]
        self._patience.note(self._copied.keys() - self._intact.keys(), self.skipped)
        return self._needless() != self.skipped

    def choose(self, digests: Mapping[str, bytes]) -> None:
        """For a new plan, given what the trainer offers as steady."""
        before = self._offered
        self._offered = {name: digests[name] for name in self._pieces if name in digests}
        if self._offered.keys() != before.keys():
            pieces = (piece for name in self._offered for piece in self._pieces[name])
            self._digests = Digests(pieces, self._devices)
            self._copied = {name: pair for name, pair in self._copied.items() if name in self._offered}
        self.skipped = self._needless()

    def doubt(self) -> None:
        """Before the first write. If the step has to plan again after that, it leaves nothing out."""
        self._intact = {}

    def record(self, addresses: np.ndarray, devices: Devices, timeout: float) -> None:
        """Straight after the copies, before anything else can change what they wrote."""
        if copied := self._offered.keys() - self.skipped:
            now = self._digests.take(addresses, devices, timeout)
            self._copied |= {name: (self._offered[name], now[name]) for name in copied}

    def _needless(self) -> set[str]:
        same = {name for name, digest in self._offered.items() if self._intact.get(name) == digest}
        return same - self._patience.restless()
