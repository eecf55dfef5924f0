"""A page on the trainer: its parts and their bases, and what a reader needs to catch up with it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from changeover.deltas.bases import Base, Bases, allocate
from changeover.deltas.coding import Bytes, Changes
from changeover.deltas.page import differ, encode
from changeover.deltas.steps import Steps
from changeover.plan.copies import Copy


class Update(NamedTuple):
    """From one version of a page to the next. The arrays have an entry for each part."""

    before: np.ndarray
    sums: np.ndarray
    patched: np.ndarray
    patches: list[Bytes]

    def for_holder_of(self, held: np.ndarray) -> tuple[list[Bytes], list[int]]:
        """The patches, and then the whole parts, that bring parts with these checksums up to date."""
        stale = held != self.sums
        served = self.patched & stale & (held == self.before)
        if not served.any():
            return [], np.flatnonzero(stale).tolist()
        return self.patches, np.flatnonzero((stale | self.patched) & ~served).tolist()


class Sources:
    def __init__(self, device: torch.device, parts: Sequence[Copy]) -> None:
        self.device, self.parts, self.nbytes = device, parts, sum(part.nbytes for part in parts)
        self.bases: list[Base] = []
        self._differ = differ(device, parts)

    def compare(self, sources: np.ndarray) -> Steps[Update]:
        """The bases then have the new version."""
        before, patches = [base.checksum for base in self.bases], list[Bytes]()
        for base in self.bases:  # in case this is interrupted
            base.checksum = None
        addresses, fresh = np.array([b.address for b in self.bases]), np.array([x is None for x in before])

        def emit(changes: Changes) -> Steps[None]:
            patches.append((yield from encode(changes)))

        found = yield from self._differ.run(sources, addresses, fresh, emit)
        for base, checksum in zip(self.bases, found.sums.tolist(), strict=True):
            base.checksum = checksum
        return Update(np.array([x or 0 for x in before], np.uint64), found.sums, found.patched, patches)


def give_bases(bases: Bases, held: Mapping[Sources, Sequence[np.ndarray]]) -> None:
    """To the pages that have none, given their readers' checksums: an earlier plan's if they match, and
    otherwise new ones, once the rest of the earlier plan's have been freed."""
    found = {
        page: [
            bases.find(page.device, part.nbytes, sums)
            for part, sums in zip(page.parts, np.transpose(theirs).tolist(), strict=True)
        ]
        for page, theirs in held.items()
        if not page.bases
    }
    bases.clear()
    for page, known in found.items():
        sizes = [part.nbytes for part, base in zip(page.parts, known, strict=True) if base is None]
        new = iter(allocate(page.device, sizes, bases.on_host))
        page.bases = [base or next(new) for base in known]
