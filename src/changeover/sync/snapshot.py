"""A copy of a trainer rank's weights, which is sent while training overwrites the weights themselves."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from changeover.control.waits import Waits
from changeover.errors import ChangeoverError, MismatchError, VerificationError, some
from changeover.kernels.program import Program, checksummer, summing_copier
from changeover.layout.boxes import counts, dense_strides, volume
from changeover.layout.inventory import Inventory
from changeover.layout.records import WIDE, Layout, Piece, View, itemsize
from changeover.memory.chunk import round_up
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy, copies_of
from changeover.plan.quantising import transformed
from changeover.sources.base import Source
from changeover.sources.shards import Shards
from changeover.sync import residence
from changeover.sync.samples import Samples
from changeover.sync.workspace import Workspace

_names = count()


class Snapshot(Source):
    """It has adapters merged, and each tensor in the dtype that the engines have all asked for so far.

    Only `capture` touches the model or its process groups.
    """

    def __init__(self, live: Source, waits: Waits, *, with_samples: bool) -> None:
        super().__init__({}, ())
        self._live, self._waits, self._with_samples = live, waits, with_samples
        self.sampled: dict[str, int] = {}
        """Of the model's replicated tensors, as they were captured."""
        self._shards: Shards | None = None
        self._asked: dict[str, set[str]] = defaultdict(set)
        self._measured = self._outdated = False
        self._narrowed: dict[str, str] = {}
        self._failure: Exception | None = None

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> None:
        return None

    def capture(self) -> None:
        """A failure is kept for the sync that follows, in which the other ranks hear of it."""
        try:
            self._failure = ChangeoverError("the capture of the weights was interrupted; sync again")
            self._capture()
            self._failure = None
        except Exception as error:
            self._failure, self._shards = error, None

    def refresh(self, *, settled: bool) -> None:
        if self._failure is not None:
            raise self._failure

    def learn(self) -> Shards:
        memory, inventory = self.model, Inventory(self.model, ())
        assert [inventory.number(one) for one in memory.values()] == list(range(len(memory)))
        return Shards(inventory, self._layout, (), holds=lambda: self.model is memory)

    def admit(self, copies: Iterable[Copy], measured: bool) -> None:
        before = self._measured, {name: len(dtypes) for name, dtypes in self._asked.items()}
        self._measured |= measured
        for copy in copies:
            for name in copy.tensors:
                self._asked[name].add(copy.target.dtype)
        self._outdated |= before != (self._measured, {name: len(one) for name, one in self._asked.items()})
        if rounded := [n for n, dtype in self._narrowed.items() if measured or self._asked[n] - {dtype}]:
            raise MismatchError(
                f"{some(rounded)} was captured as {self._narrowed[rounded[0]]} for the earlier engines, and "
                "a new one needs the trainer's own values; sync again",
                tensors=rounded,
            )

    def confirm(self) -> None:
        """Training ran beside the transfer, and a stray write could have reached the snapshot."""
        addresses = self._addresses()
        for _, checker in self._programs:
            checker.bind(addresses, addresses)
            checker.run(0)
        self._devices.wait(self._waits.timeout)
        for (_, checker), sums, copies in zip(self._programs, self._sums, self._copies, strict=True):
            if names := [copies[n].tensors[0] for n in np.flatnonzero(checker.checksums() != sums)]:
                raise VerificationError(
                    f"the captured copy of {some(names)} has changed since; check the hardware, and sync "
                    "again",
                    tensors=names,
                )

    def _capture(self) -> None:
        self._live.refresh(settled=False)
        own = None if self._shards is None else self._shards.addresses()
        if self._shards is None or own is None:
            self._shards = shards = self._live.learn()
            self._devices = Devices({b.device for b in shards.inventory.buffers if b.device.type != "meta"})
            self._workspace, own = Workspace(shards, self._devices, self._waits), shards.inventory.addresses
            self._samples = Samples(shards) if self._with_samples else None
            self._lay_out(shards, self._dtypes(shards))
        elif self._outdated and (dtypes := self._dtypes(self._shards)) != self._chosen:
            self._lay_out(self._shards, dtypes)
        shards, timeout, self._outdated = self._shards, self._waits.timeout, False
        with self._devices.current():
            self._devices.wait(timeout, all_streams=True)
            sources = residence.readable(shards.inventory, own, residence.asleep(own, shards.buffers))
            sources = self._workspace.locate(sources)
            if self._samples is not None:
                self.sampled = dict(zip(self._samples.names, self._samples.take(sources), strict=True))
            if shards.factors:
                self._workspace.measure()
            for copier, _ in self._programs:
                copier.bind(sources, self._addresses())
                copier.run(0)
            self._devices.wait(timeout)
            self._sums = [copier.checksums() for copier, _ in self._programs]
        self._workspace.release()

    def _addresses(self) -> np.ndarray:
        """On the host, sharing moves the memory."""
        return np.array([memory.data_ptr() for memory in self.model.values()], dtype=np.int64)

    def _dtypes(self, shards: Shards) -> list[str]:
        """For each piece. Tensors of one shape go together, since they may be tied."""
        asked, specs = defaultdict[object, set[str]](set), shards.layout.tensors
        for name, dtypes in self._asked.items():
            asked[specs.get(name)] |= dtypes
        found = []
        for piece in shards.layout.pieces:
            own, (*theirs,) = piece.view.dtype, asked[specs[piece.tensor]]
            narrower = (
                len(theirs) == 1 and {own, *theirs} <= set(WIDE) and itemsize(theirs[0]) < itemsize(own)
            )
            found.append(theirs[0] if narrower and not self._measured else own)
        return found

    def _lay_out(self, shards: Shards, dtypes: list[str]) -> None:
        self.model.clear()
        self._chosen, self._narrowed = dtypes, {}
        devices = list(dict.fromkeys(shards.devices[piece.view.buffer] for piece in shards.layout.pieces))
        sizes, places, pieces = [0] * len(devices), dict[object, View](), []
        self._copies = [list[Copy]() for _ in devices]
        for piece, dtype in zip(shards.layout.pieces, dtypes, strict=True):
            size, buffer = counts(piece.box), devices.index(shards.devices[piece.view.buffer])
            if (key := (piece.box, piece.view, piece.delta)) not in places:
                view = places[key] = View(
                    buffer, dtype, sizes[buffer] // itemsize(dtype), dense_strides(size)
                )
                sizes[buffer] += round_up(volume(piece.box) * itemsize(dtype), 256)
                if volume(piece.box):
                    plain = copies_of(piece.tensor, size, piece.view, view)
                    self._copies[buffer] += transformed(piece, piece.box, view) if piece.delta else plain
            pieces.append(Piece(piece.tensor, piece.box, places[key]))
            if dtype != piece.view.dtype:
                self._narrowed[piece.tensor] = dtype
        self._layout = Layout(shards.layout.tensors, pieces)
        # Under names of their own, or they would pass for tensors that move, which are staged.
        self.model = {
            f"snapshot {next(_names)}": _allocate(n, d) for d, n in zip(devices, sizes, strict=True)
        }
        self._programs: list[tuple[Program, Program]] = []
        for device, copies in zip(devices, self._copies, strict=True):
            self._programs.append(
                (summing_copier(device, copies), checksummer(device, copies, read_back=True))
            )


def _allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    try:
        with torch.inference_mode(False):
            return torch.empty(max(nbytes, 1), dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        raise ChangeoverError(
            f"no room on {device} for a copy of this rank's weights, {nbytes >> 20:,} MiB; leave out "
            "wait=False"
        ) from None
