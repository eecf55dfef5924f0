"""Copy a mirror into an engine rank. It stands where the transports do on the other routes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from changeover.control.messages import Lost, Schedule
from changeover.errors import Fault, VerificationError, some
from changeover.formats.base import Format
from changeover.kernels.program import check_bounds, checksummer, measurer, summing_copier
from changeover.layout.boxes import Box, volume
from changeover.layout.inventory import Buffer
from changeover.layout.records import Piece, View
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.plan.manifest import Manifest
from changeover.plan.packing import elements_of
from changeover.plan.quantising import Planner, transformed
from changeover.plan.scales import Table
from changeover.store.format import Contents
from changeover.store.mirror import Mirror

_TABLE = 1
"""The buffer of the scales. The mirror is buffer 0."""


def needs(
    contents: Contents, pieces: Iterable[Piece], scales: Iterable[Piece], format_: Format | None
) -> dict[str, list[Box]]:
    """The boxes that fill the pieces, and the whole blocks of which the scales are taken."""
    found = defaultdict(list)
    for piece in pieces:
        found[piece.tensor].append(elements_of(contents.manifest, format_, piece).box)
    for piece in scales:
        assert format_ is not None
        spans = tuple((first, (count - 1) * step + 1, 1) for first, count, step in piece.box)
        found[piece.tensor].append(format_.elements(spans, contents.manifest.tensors[piece.tensor].shape))
    return {name: [box for box in boxes if volume(box)] for name, boxes in found.items()}


class Loader:
    usable = prepared = True

    def __init__(
        self,
        mirror: Mirror,
        pieces: list[Piece],
        scales: Sequence[Piece],
        buffers: Sequence[Buffer],
        format_: Format | None,
        timeout: float,
    ) -> None:
        self._mirror, self._format, self._timeout = mirror, format_, timeout
        holders: dict[str, dict[Box, list[tuple[int, Piece]]]] = defaultdict(dict)
        for tile in mirror.pieces:
            holders[tile.tensor][tile.box] = [(0, tile)]
        manifest = Manifest(mirror.contents.manifest.tensors, dict(holders), {})
        planner = Planner(manifest, format_, lambda *_: 0, {}, lambda *_: _TABLE, lambda *_: False)
        copies = planner.plan([piece for piece in pieces if volume(piece.box)], scales, 0).get(0, [])
        check_bounds(copies, "target", [buffer.nbytes for buffer in buffers])
        self._copies: dict[torch.device, list[Copy]] = defaultdict(list)
        for copy in copies:
            self._copies[buffers[copy.target.buffer].device].append(copy)
        self._devices = Devices(self._copies)
        self._programs = {
            device: (summing_copier(device, found), checksummer(device, found, read_back=True))
            for device, found in self._copies.items()
        }
        self._measurers = {}
        if format_ is not None and planner.measured:
            table, measured = Table(format_, manifest.held[0]), list[Copy]()
            for tile in (tile for tile in mirror.pieces if tile.tensor in planner.measured):
                nowhere = View(0, format_.dtype, 0, (0,) * len(tile.box))
                measured += transformed(tile, tile.box, nowhere, format_, table.piece(tile.tensor, _TABLE))
            for device in self._copies:
                maxima = torch.empty(table.length, dtype=torch.float32, device=device)
                self._measurers[device] = measurer(device, measured), maxima
        self.suspects: list[Copy] = []
        self._targets = np.zeros(0, dtype=np.int64)

    def bind(self, targets: np.ndarray) -> None:
        self._targets = targets

    def transfer(self, absent: Iterable[int]) -> None:
        for device, (copier, checker) in self._programs.items():
            copier.bind(self._sources(device), self._targets)
            copier.run(0)
            checker.bind(self._targets, self._targets)
            checker.run(0)
        self._devices.wait(self._timeout)
        self.suspects, wrong = [], []
        for device, (copier, checker) in self._programs.items():
            copies = self._copies[device]
            wrong += [
                t
                for n in np.flatnonzero(copier.checksums() != checker.checksums())
                for t in copies[n].tensors
            ]
            self.suspects += [copies[number] for number in checker.suspects]
        if names := list(dict.fromkeys(wrong)):
            raise VerificationError(
                f"the checksum of {some(names)} in the engine differs from what was read from the store; "
                "make sure that nothing writes to the engine during a sync, then receive again",
                tensors=names,
            )

    def _sources(self, device: torch.device) -> np.ndarray:
        sources = np.array([self._mirror.address(device), 0])
        if self._format is not None and self._measurers:
            program, table = self._measurers[device]
            sources[_TABLE] = table.data_ptr()
            with torch.inference_mode():
                table.zero_()
                program.bind(sources, sources)
                program.run(0)
                table.copy_(self._format.scales(table))
        return sources

    def written(self) -> dict[str, int]:
        return {"store": sum(copy.nbytes for copies in self._copies.values() for copy in copies)}

    def wire_bytes(self) -> int:
        return self._mirror.store.done_bytes

    def prepare(self, schedule: Schedule) -> Lost:
        return {}

    # No other process has a part in these copies, so there is nothing to take, give back or call off.

    def acquire(self) -> None: ...

    def release(self) -> None: ...

    def fail(self, fault: Fault) -> None: ...

    def abort(self) -> None: ...

    def close(self) -> None: ...
