"""What a trainer rank works out before a step's copies: its adapters' whole factors, and its scales."""

import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from changeover.control.waits import PeerError, Waits
from changeover.errors import ChangeoverError, describe
from changeover.formats.base import Format, format_named
from changeover.kernels.program import Program, copier, measurer
from changeover.layout.boxes import counts, intersect
from changeover.layout.records import View, dtype_named
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy, copies_of
from changeover.plan.quantising import transformed
from changeover.plan.scales import Blocks, Table
from changeover.sources.shards import Shards

_WINDOW = 1 << 28
"""Bytes in one collective, so that `timeout` is a limit on the time without progress."""


class Workspace:
    """It owns a Source's further buffers. The factors have theirs only during a sync."""

    def __init__(self, source: Shards, devices: Devices, waits: Waits) -> None:
        self._source, self._devices, self._waits = source, devices, waits
        self._memory: dict[int, torch.Tensor] = {}
        self._gatherers: list[Program] = []
        for device, factors in source.factors.items():
            copies = [
                copy
                for shard, home in factors.shards
                for copy in copies_of(shard.tensor, counts(shard.box), shard.view, home.view_of(shard.box))
            ]
            self._gatherers.append(copier(device, [copies]))
        self._format: Format | None = None
        self._measurers: list[Program] = []
        self._tables: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each as int32, with the places of its shared blocks."""
        self._own = self._addresses = np.zeros(0, dtype=np.int64)

    @property
    def measures(self) -> bool:
        return bool(self._measurers)

    def survey(self, survey: Blocks | None) -> None:
        """Take on a new plan's blocks. `locate` has to follow."""
        source = self._source
        self._measurers, self._tables, self._own = [], [], np.zeros(0, dtype=np.int64)
        for buffer in source.tables.values():
            self._memory.pop(buffer, None)
        if survey is None or not survey.boxes:
            return
        self._format = format_ = format_named(survey.format)
        held = {piece.tensor: source.layout.tensors[piece.tensor] for piece in source.layout.pieces}
        table, shared = Table(format_, held), np.frombuffer(survey.shared, dtype=np.int64)
        if not ((shared >= 0) & (shared < table.length)).all():
            raise ChangeoverError(
                "the coordinator asked for scales that this rank has no place for; sync again"
            )
        copies: dict[torch.device, list[Copy]] = defaultdict(list)
        for piece in source.layout.pieces:
            device, shape = source.devices[piece.view.buffer], source.layout.tensors[piece.tensor].shape
            for blocks in survey.boxes.get(piece.tensor, ()):
                found, scales = copies[device], table.piece(piece.tensor, source.tables[device])
                if box := intersect(piece.box, format_.elements(blocks, shape)):
                    found += transformed(
                        piece, box, View(0, format_.dtype, 0, (0,) * len(box)), format_, scales
                    )
        for device, found in copies.items():
            memory = self._memory[source.tables[device]] = _allocate(table.length, device)
            self._tables.append((memory, torch.tensor(shared, device=device)))
            self._measurers.append(measurer(device, found))

    def locate(self, own: np.ndarray) -> np.ndarray:
        """From the addresses of the model's buffers to those of all. The same array while none moves."""
        source, fresh = self._source, own is not self._own
        for device, factors in source.factors.items():
            if (buffer := source.factor_buffers[device]) not in self._memory:
                self._memory[buffer], fresh = _allocate(factors.length, device, factors.dtype), True
        if fresh:
            extras = np.zeros(len(source.devices) - len(own), dtype=np.int64)
            self._own, self._addresses = own, np.concatenate([own, extras])
            for buffer, memory in self._memory.items():
                self._addresses[buffer] = memory.data_ptr()
            for program in (*self._gatherers, *self._measurers):
                program.bind(self._addresses, self._addresses)
        return self._addresses

    def sizes(self) -> list[int]:
        """The bytes that copies may read of each buffer."""
        source = self._source
        sizes = [0] * len(source.devices)
        for buffer in source.buffers:
            sizes[buffer] = source.inventory.buffers[buffer].nbytes
        for buffer, memory in self._memory.items():
            sizes[buffer] = memory.nbytes
        return sizes

    def measure(self) -> bytes:
        """Collective, if adapters are sharded. Returns this rank's maxima of the blocks that it shares."""
        waits = self._waits
        with torch.inference_mode():
            self._gather()
            for (table, _), program in zip(self._tables, self._measurers, strict=True):
                table.zero_()
                program.run(0)
            self._devices.wait(waits.timeout)
            maxima = [table[shared].cpu().numpy() for table, shared in self._tables]
        return np.maximum.reduce(maxima).tobytes() if maxima else b""

    def scale(self, maxima: bytes) -> None:
        """Given all ranks' maxima of the shared blocks, turn the tables into scales."""
        with torch.inference_mode():
            for table, shared in self._tables:
                table[shared] = torch.tensor(np.frombuffer(maxima, dtype=np.int32), device=table.device)
                assert self._format is not None
                table.copy_(self._format.scales(table.view(torch.float32)).view(torch.int32))

    def release(self) -> None:
        for buffer in self._source.factor_buffers.values():
            self._memory.pop(buffer, None)

    def _gather(self) -> None:
        """Each rank writes its shards among zeros, so the ranks' maximum of each byte has everyone's bits."""
        source = self._source
        for (device, factors), gatherer in zip(source.factors.items(), self._gatherers, strict=True):
            memory = self._memory[source.factor_buffers[device]]
            if factors.exchanges:
                memory.zero_()
            gatherer.run(0)
            for start, end, mesh, dimension in factors.exchanges:
                for window in (
                    memory[start:end].view(torch.uint8).split(_WINDOW) if mesh.get_coordinate() else ()
                ):
                    self._reduce(window, mesh, dimension)
            for start, end, scale in factors.scalings:
                memory[start:end].mul_(scale)

    def _reduce(self, window: torch.Tensor, mesh: Any, dimension: int) -> None:
        waits, moved = self._waits, window.to(mesh.device_type)  # an offloaded trainer keeps its GPUs' mesh
        deadline = time.monotonic() + 1.5 * waits.timeout  # the coordinator names a silent rank before that
        try:
            work = dist.all_reduce(moved, dist.ReduceOp.MAX, mesh.get_group(dimension), async_op=True)
            while not work.is_completed():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no progress for {waits.timeout:g} s")
                waits.idle(0.0002)
            work.wait()
        except (ChangeoverError, PeerError):
            raise
        except Exception as error:
            waits.idle(0.1)  # if a rank has died, the links say which
            waits.idle(0)
            raise ChangeoverError(
                f"gathering the adapters from the other trainer ranks failed ({describe(error)}); "
                "look for a rank that has stopped, or a collective that is still running"
            ) from error
        if moved is not window:
            window.copy_(moved)


def _allocate(length: int, device: torch.device, dtype: str = "int32") -> torch.Tensor:
    return torch.empty(length, dtype=dtype_named(dtype), device=device)
