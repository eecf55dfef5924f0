"""Run the Triton kernels of deltas. Triton's interpreter runs the same code on the host."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton.language as tl

from changeover.deltas import coding_tiles, tiles
from changeover.deltas.coding import (
    HEADER,
    INTEGERS,
    MAX_CHANGES,
    MAX_ELEMENTS,
    Bytes,
    Changes,
    Header,
    damaged,
    tensor_of,
)
from changeover.deltas.differ import MOST_CHANGED, Differ, Difference, Emit, densely
from changeover.deltas.steps import Steps
from changeover.kernels.launcher import Table
from changeover.kernels.program import copier, summing_copier
from changeover.kernels.table import has_kernel
from changeover.layout.records import View, itemsize
from changeover.plan.copies import Copy
from changeover.plan.pages import starts_of
from changeover.progress import progress

_BLOCK, _MARK_WARPS, _COLLECT_WARPS = 256, 8, 2


def _on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _fetched(tensor: torch.Tensor) -> Steps[np.ndarray]:
    with _on(tensor.device):
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        host.copy_(tensor, non_blocking=True)
    yield
    return host.numpy()


def _uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through pinned memory, since the driver waits for the GPU before it copies any other."""
    with _on(device):
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=device.type == "cuda")
        host.numpy()[:] = tensor.numpy()  # on a busy host, torch's threads take ten times as long
        return host.to(device, non_blocking=True)


def _counts(changes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(3, -(-changes // coding_tiles.BLOCK), dtype=torch.int32, device=device)


def encode(changes: Changes) -> Steps[memoryview]:
    """As `coding.encode`. The patch is in pinned memory, which the GPU writes several times as fast."""
    count, unit, device = len(changes.moves), changes.moves.element_size(), changes.moves.device
    ends = _counts(count, device)
    with _on(device):
        coding_tiles.count_moves[ends.shape[1:]](*changes, ends, count)
    smalls, larges, last = (yield from _fetched(ends.cumsum_(1)[:, -1])).tolist()
    header = Header.of(count, smalls, larges, last, unit)
    small_at, planes_at, *_, marks_at = header.starts()
    nbytes = marks_at + -(-((last >> header.low) + count) // 8)
    with _on(device):
        words = torch.zeros(-(-nbytes // 4), dtype=torch.int32, device=device)
        coding_tiles.write[ends.shape[1:]](
            *changes, ends, words, count, header.low, small_at, planes_at, unit
        )
        patch = torch.empty(HEADER.size + nbytes, dtype=torch.uint8, device="cpu", pin_memory=words.is_cuda)
        patch[HEADER.size :].copy_(words.view(torch.uint8)[:nbytes], non_blocking=True)
    yield
    HEADER.pack_into(data := patch.numpy().data, 0, *header)
    return data


def decode(data: Bytes, elements: int, unit: int, device: torch.device) -> Changes:
    """As `coding.decode`."""
    count, smalls, larges, low, _ = header = Header.read(data, elements, unit)
    (small_at, planes_at, *_, marks_at), ends = header.starts(), _counts(count, device)
    body, grid = _uploaded(tensor_of(data)[HEADER.size :], device), ends.shape[1:]
    highs, faults = ends.new_empty(count), ends.new_zeros(1)
    changes = Changes(ends.new_empty(count), ends.new_empty(count, dtype=INTEGERS[unit]))
    with _on(device):
        coding_tiles.count_fields[grid](body, ends, count, low, planes_at, marks_at, len(body))
        coding_tiles.list_marks[grid](body, ends.cumsum_(1), highs, count, marks_at, len(body))
        sizes = count, low, small_at, planes_at, smalls, larges, min(elements, MAX_ELEMENTS)
        coding_tiles.read[grid](body, ends, highs, *changes, faults, *sizes)
    if faults.item():
        raise damaged("its moves or its positions don't suit the weights")
    return changes


def _in_vectors(copy: Copy, address: int) -> bool:
    source = copy.source
    ragged = (copy.columns | (source.strides[0] if copy.rows > 1 else 0)) % tiles.VECTOR
    aligned = not (address + source.offset * itemsize(source.dtype)) % 16
    return copy.transform is None and has_kernel(copy) and source.strides[1] == 1 and aligned and not ragged


class GpuDiffer(Differ):
    """It reads aligned rows where they lie. Any other copy is first packed into scratch memory."""

    _alignment = b""

    def _empty(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(length, dtype=dtype, device=self._device)

    def _build(self, sources: list[int]) -> None:
        integer, packing, plain = f"int{8 * self._unit}", [], []
        rows: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
        self._packed, self._scratch_bytes, self._bound = list[int](), 0, b""
        for number, copy in enumerate(self._copies):
            size = copy.rows * copy.columns
            if not _in_vectors(copy, sources[copy.source.buffer]):
                offset = self._scratch_bytes // self._unit
                packing.append(densely(copy, 0, offset))
                self._packed.append(number)
                self._scratch_bytes += -(-copy.nbytes // 64) * 64
                view = View(len(sources), copy.target.dtype, offset, (0, 1))
                copy = Copy(copy.tensors, 1, size, view, view)
            plain.append([densely(copy, number)])
            source, columns = copy.source, -(-copy.columns // tiles.VECTOR)
            kind = (integer,) * 2 if source.dtype == copy.target.dtype else (source.dtype, copy.target.dtype)
            offsets = source.offset * itemsize(source.dtype), 0
            geometry = source.strides[0] // tiles.VECTOR, copy.rows, columns, size, int(self._starts[number])
            count = -(-copy.rows * columns // tiles.HEIGHT)
            rows[kind[0], kind[1]].append([*offsets, *geometry, number, count, source.buffer, number])
        self._packer, self._replacer = summing_copier(self._device, packing), copier(self._device, plain)
        self._tables = {
            tuple(getattr(tl, name) for name in (*kind, integer)): Table(self._device, [found], tiles.FIELDS)
            for kind, found in rows.items()
        }

    def run(self, sources: np.ndarray, bases: np.ndarray, fresh: np.ndarray, emit: Emit) -> Steps[Difference]:
        with torch.inference_mode(False), _on(self._device):  # the tables outlast the caller's mode
            if (alignment := (sources % 16).tobytes()) != self._alignment:
                self._build(sources.tolist())
                self._alignment = alignment
            scratch = self._empty(self._scratch_bytes, torch.uint8)
            self._packer.bind(sources, np.array([scratch.data_ptr()]))
            self._packer.run(0)
            sources = np.append(sources, scratch.data_ptr())
            if (bound := sources.tobytes() + bases.tobytes()) != self._bound:
                for table in self._tables.values():
                    table.bind(sources, bases)
                self._bound = bound
            marked, totals = self._mark()
        found = yield from _fetched(totals)
        sums, counts = found[0::2].astype(np.uint64), found[1::2].copy()
        sums[self._packed] = self._packer.checksums()
        whole = fresh | (counts > MOST_CHANGED * np.diff(self._starts))
        if whole.any():
            self._replacer.bind(sources, bases)
            for number in np.flatnonzero(whole).tolist():
                self._replacer.run(number)
            yield
        counts[whole] = 0
        left = counts.copy()
        while left.any():
            progress()
            ends = np.cumsum(left)
            due = (left > 0) & (ends <= MAX_CHANGES)
            yield from emit(self._collect(marked, np.where(due, ends - left, -1), int(left[due].sum())))
            left[due] = 0
        return Difference(sums, counts > 0, whole)

    def _mark(self) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], torch.Tensor]:
        """Each table's marks and the changes before each of its tiles; each copy's checksum and changes."""
        totals, marked = self._empty(2 * len(self._copies), torch.int64).zero_(), []
        for types, table in self._tables.items():
            count = table.bounds[-1]
            marks, counts = self._empty(count * tiles.HEIGHT, torch.uint8), self._empty(count, torch.int32)
            tiles.mark[(count,)](
                table.table, table.owners, marks, counts, totals, *types, num_warps=_MARK_WARPS
            )
            marked.append((marks, counts.cumsum(0, dtype=torch.int32) - counts))
        return marked, totals

    def _collect(
        self, marked: list[tuple[torch.Tensor, torch.Tensor]], places: np.ndarray, count: int
    ) -> Changes:
        changes = Changes(self._empty(count, torch.int32), self._empty(count, INTEGERS[self._unit]))
        where = _uploaded(torch.from_numpy(places.astype(np.int32)), self._device)
        with _on(self._device):
            for (types, table), (marks, before) in zip(self._tables.items(), marked, strict=True):
                arguments = table.table, table.owners, marks, before, where, *changes, *types
                tiles.collect[(len(before),)](*arguments, num_warps=_COLLECT_WARPS)
        return changes


class GpuScatter:
    def __init__(self, device: torch.device, copies: Sequence[Copy]) -> None:
        self._device, self._bound = device, b""
        self._starts = torch.from_numpy(starts_of(copies)[:-1].astype(np.int32)).to(device)
        self._buffers = [copy.target.buffer for copy in copies]
        self._rows = np.array(
            [(c.target.offset * itemsize(c.target.dtype), c.columns, *c.target.strides) for c in copies]
        )

    def run(self, targets: np.ndarray, action: str, positions: torch.Tensor, values: torch.Tensor) -> None:
        if (bound := targets.tobytes()) != self._bound:
            rows = self._rows.copy()
            rows[:, 0] += targets[self._buffers]
            self._table, self._bound = torch.from_numpy(rows).to(self._device), bound
        count, table = len(positions), (self._table, self._starts, len(self._rows))
        with _on(self._device):
            tiles.scatter[(-(-count // _BLOCK),)](*table, positions, values, count, action, _BLOCK)
