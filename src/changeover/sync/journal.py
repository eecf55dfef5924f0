"""What an atomic engine rank keeps in place of two spare copies: a delta, and the values that it replaces.

While a version arrives, each page is copied from the module to scratch memory, patched there, and verified.
Applying it writes the new values into the module, and rolling back writes the old ones. Both are values and
not moves, so a write that fails half way can be followed by the other.

A part's base is usually the module itself. Where the module doesn't show what was written, because the engine
repacks it or computes on it, the last values are kept whole on the host, and are written whole.
"""

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from changeover.deltas.coding import tensor_of
from changeover.deltas.differ import densely
from changeover.deltas.landing import DeltaLanding
from changeover.deltas.page import Targets, decode
from changeover.errors import VerificationError, some
from changeover.kernels.program import copier
from changeover.kernels.views import tensor_at
from changeover.memory.chunk import round_up
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.progress import progress
from changeover.sync.destination import Destination, Landing, is_finite
from changeover.sync.slots import Slot


@dataclass
class _Values:
    """What makes a page one version, if it is that or the neighbouring one."""

    sums: np.ndarray
    whole: dict[int, torch.Tensor] = field(default_factory=dict)
    sparse: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def write(self, page: Targets, addresses: np.ndarray) -> None:
        for positions, values in self.sparse:
            page.write(addresses, positions, values)
        for number, values in self.whole.items():
            progress()
            page.write_whole(addresses, number, values)


@dataclass(eq=False)
class _Entry(Slot):
    pages: dict[Targets, _Values] = field(default_factory=dict)


class _Draft:
    """A page's twin in scratch memory, and what has arrived for it."""

    def __init__(self, page: Targets, readable: Collection[int]) -> None:
        *starts, self.nbytes = np.cumsum([0, *(round_up(part.nbytes, 64) for part in page.copies)]).tolist()
        copies = [densely(c, 0, start // page.unit) for c, start in zip(page.copies, starts, strict=True)]
        self.twin, self.readable = Targets(page.device, copies), readable
        self.loader = copier(page.device, [[copy for copy in copies if copy.source.buffer in readable]])
        self.patches: list[bytes] = []
        self.arrived: dict[int, torch.Tensor] = {}
        self.kept: dict[int, torch.Tensor] = {}
        """The base of the parts that the module doesn't show."""
        self.nonfinite: list[str] = []


class Journal(Landing, DeltaLanding):
    """It has the interface of `Slots`."""

    def __init__(self, destination: Destination, on_host: bool, timeout: float) -> None:
        self.pieces, self.scales, self.buffers = destination.pieces, destination.scales, destination.buffers
        self._on_host, self._timeout, self._devices = on_host, timeout, Devices(destination.devices())
        self.live: Slot | None = None
        self.before: Slot | None = None
        self.spare = self._old = _Entry()
        self._drafts: dict[Targets, _Draft] = {}
        self._hidden: set[int] = set()
        self._written = False
        self._sources: dict[int, torch.UntypedStorage] = {}
        """During a transfer, those of the module's storages that can be read."""
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.follow(destination)

    def targets(self) -> np.ndarray:
        """No transfer writes to any."""
        return np.zeros(len(self.buffers), dtype=np.int64)

    def follow(self, destination: Destination) -> bool:
        if (destination.pieces, destination.scales, destination.buffers) != (
            self.pieces,
            self.scales,
            self.buffers,
        ):
            return False
        self._destination, self._seen = destination, b""
        self._hidden |= destination.overwritten()
        self._look(destination.addresses)
        return True

    @contextmanager
    def arriving(self, awake: bool) -> Iterator[None]:
        """However the transfer ends, the engine is then free to let go of its memory."""
        self.before, self._sources = None, self._alive() if awake else {}
        try:
            yield
        finally:
            self._sources = {}
            for draft in self._drafts.values():
                draft.patches, draft.arrived, draft.kept = [], {}, {}

    def begin(self, pages: Sequence[Targets]) -> list[np.ndarray]:
        readable, live = self._sources.keys() - self._hidden, self.live
        last = live.pages if isinstance(live, _Entry) else {}
        known = {
            part: (checksum, values.whole.get(number))
            for page, values in last.items()
            for number, (part, checksum) in enumerate(zip(page.copies, values.sums.tolist(), strict=True))
        }
        old, drafts, unknown, intact = _Entry(), {}, False, live is not None
        for page in pages:
            draft = self._drafts.get(page)
            draft = drafts[page] = draft if draft and draft.readable == readable else _Draft(page, readable)
            draft.patches, draft.arrived, draft.kept = [], {}, {}
            sums = self._sum(draft, self._load(draft))
            for number, part in enumerate(page.copies):
                checksum, values = known.get(part, (None, None))
                if part.target.buffer not in readable or checksum not in (None, int(sums[number])):
                    intact &= values is not None
                    if values is not None:
                        draft.kept[number], sums[number] = values, checksum
                    elif part.target.buffer not in readable:
                        sums[number] = 0
                unknown |= checksum is None
            old.pages[page] = _Values(sums, dict(draft.kept))
        if intact and unknown:  # a new plan has cut the parts differently
            intact = all(self._shows(page, values, readable) for page, values in last.items())
        old.version = live.version if live else None
        self._drafts, self._old, self.spare, self.live = drafts, old, _Entry(), old if intact else None
        return [values.sums for values in old.pages.values()]

    def patch(self, page: Targets, data: bytes) -> None:
        self._drafts[page].patches.append(data)

    def replace(self, page: Targets, number: int, data: bytes) -> None:
        self._drafts[page].arrived[number] = tensor_of(data)

    def read_back(self, page: Targets) -> None:
        draft, old = self._drafts[page], self._old.pages[page]
        scratch, twin, new = self._load(draft), draft.twin, _Values(old.sums, dict(draft.arrived))
        at, home = np.array([scratch.data_ptr()]), "cpu" if self._on_host else page.device
        for number in draft.arrived.keys() - old.whole.keys() if self.live else ():
            old.whole[number] = twin.read_whole(at, number)
        old.sparse = []
        for data in draft.patches:
            positions, moves = decode(data, page.elements, page.unit, page.device)
            values = twin.read(at, positions)
            twin.write(at, positions, moves := values + moves)
            old.sparse.append((positions := positions.to(home), values.to(home)))
            new.sparse.append((positions, moves.to(home)))
        _Values(old.sums, draft.arrived).write(twin, at)
        new.sums = self._sum(draft, scratch)
        for number, part in enumerate(page.copies):
            if number not in new.whole and (number in draft.kept or part.target.buffer not in draft.readable):
                new.whole[number] = twin.read_whole(at, number)
        suspects = {c: tensor_at(at, c.target, (c.rows, c.columns), page.device) for c in twin.suspects}
        draft.nonfinite = [t for c, values in suspects.items() if not is_finite(values) for t in c.tensors]
        self.spare.pages[page] = new

    def checksums(self, page: Targets) -> np.ndarray:
        return self.spare.pages[page].sums

    def suspects(self, page: Targets) -> list[Copy]:
        return []

    def nonfinite(self, suspects: Collection[str]) -> list[str]:
        """Tensors that were merged into one copy are named together."""
        return sorted({name for draft in self._drafts.values() for name in draft.nonfinite})

    def read_out(self, sources: np.ndarray) -> Slot | None:
        """What the module began with, if the transfer saw that: not if it was asleep, or packed."""
        if self._written or self._hidden:
            return None
        for page, old in self._old.pages.items():
            if not np.array_equal(page.read_back(sources, self._devices, self._timeout), old.sums):
                return None
            old.whole = {number: page.read_whole(sources, number) for number in self.spare.pages[page].whole}
        return self._old

    def write(self, slot: Slot, targets: np.ndarray) -> None:
        assert isinstance(slot, _Entry)
        self._written, wrong = True, list[Copy]()
        self._look(targets)
        for page, values in slot.pages.items():
            values.write(page, targets)
            differs = page.read_back(targets, self._devices, self._timeout) != values.sums
            wrong += [page.copies[number] for number in np.flatnonzero(differs).tolist()]
        if names := dict.fromkeys(name for part in wrong for name in part.tensors):
            raise VerificationError(
                f"{some(list(names))} changed in the engine after the delta for it had been checked; make "
                "sure that nothing else writes to the engine's weights, and sync again",
                tensors=names,
            )

    def _look(self, addresses: np.ndarray) -> None:
        """While the engine is still. Its other thread may later read these storages, if they are alive."""
        if (seen := addresses.tobytes()) != self._seen or not all(
            ref() is not None for ref in self._storages.values()
        ):
            self._storages = {n: weakref.ref(storage) for n, storage in self._destination.storages().items()}
            self._seen = seen

    def _alive(self) -> dict[int, torch.UntypedStorage]:
        found = ((n, ref()) for n, ref in self._storages.items())
        return {n: one for n, one in found if one is not None and one.nbytes() >= self.buffers[n].nbytes}

    def _load(self, draft: _Draft) -> torch.Tensor:
        """Scratch memory with the page's base."""
        scratch = torch.empty(draft.nbytes, dtype=torch.uint8, device=draft.twin.device)
        sources, at = self.targets(), np.array([scratch.data_ptr()])
        sources[list(self._sources)] = [storage.data_ptr() for storage in self._sources.values()]
        draft.loader.bind(sources, at)
        draft.loader.run(0)
        _Values(sources, draft.kept).write(draft.twin, at)
        return scratch

    def _sum(self, draft: _Draft, scratch: torch.Tensor) -> np.ndarray:
        return draft.twin.read_back(np.array([scratch.data_ptr()]), self._devices, self._timeout)

    def _shows(self, page: Targets, values: _Values, readable: Collection[int]) -> bool:
        draft = _Draft(page, readable)
        return np.array_equal(self._sum(draft, self._load(draft)), values.sums)
