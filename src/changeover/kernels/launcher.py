"""What the Triton kernels share: a table for each kind of copy, and one launch for each table."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch

from changeover.plan.copies import Copy

Kind = TypeVar("Kind")
"""What a kernel is compiled for."""


class Table:
    """The copies of one kind, and for each tile the row that it belongs to.

    A row starts with its offsets in bytes, has its count of tiles ninth, and after its `fields` has the
    buffer of each offset.
    """

    def __init__(self, device: torch.device, batches: Sequence[Sequence[Sequence[int]]], fields: int) -> None:
        rows = np.array([row for batch in batches for row in batch], dtype=np.int64)
        tiles = rows[:, 8].copy()
        starts = np.concatenate([[0], np.cumsum(tiles)])
        rows[:, 8] = starts[:-1]
        self._rows = rows
        self.bounds: list[int] = starts[np.cumsum([0, *map(len, batches)])].tolist()
        numbers = np.arange(len(rows), dtype=np.int16 if len(rows) < 1 << 15 else np.int32)
        self.owners = torch.from_numpy(np.repeat(numbers, tiles)).to(device)
        self.table = torch.empty((len(rows), fields), dtype=torch.int64, device=device)

    def bind(self, *addresses: np.ndarray | None) -> None:
        """For each offset, the addresses of its side's buffers, or None if the kernel doesn't use it."""
        fields = self.table.shape[1]
        table = self._rows[:, :fields].copy()
        for column, found in enumerate(addresses):
            if found is not None:
                table[:, column] += found[self._rows[:, fields + column]]
        self.table.copy_(torch.from_numpy(table))


class Launcher(ABC, Generic[Kind]):
    fields: ClassVar[int]

    def __init__(
        self, device: torch.device, batches: Sequence[Sequence[Copy]], store: bool, sums: int
    ) -> None:
        """`sums` is how many checksums it takes."""
        self._device, self._batches, self._store = device, batches, store
        self._sums_up = sums > 0
        self._native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
        """Whether the GPU converts to FP8 by itself."""
        self._tables: dict[Kind, Table] = {}
        self._compiled: dict[Kind, tuple[Any, tuple[Any, ...]]] = {}
        self._bound: tuple[np.ndarray, np.ndarray] | None = None
        with torch.inference_mode(False):
            # Cleared by a plain copy: a process's first torch kernel makes the driver keep 90 MiB.
            self._zeros = torch.zeros(max(sums, 1), 2, dtype=torch.int64, device="cpu").to(device)
            self._sums = torch.empty_like(self._zeros)

    @abstractmethod
    def _rows(self, sources: list[int], targets: list[int]) -> Iterable[tuple[int, Kind, Sequence[int]]]:
        """Each copy's batch, kind and row. They may depend on the buffers' alignment."""

    @abstractmethod
    def _addresses(self, kind: Kind, sources: np.ndarray, targets: np.ndarray) -> Sequence[np.ndarray | None]:
        """As in `Table.bind`."""

    @abstractmethod
    def _kernel(self, kind: Kind) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The kernel, its constant arguments, and the compiler's options."""

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        before = self._bound
        if before and all(map(np.array_equal, before, (sources, targets))):
            return
        self._bound = sources.copy(), targets.copy()
        with torch.inference_mode(False), self._on_device():
            realigned = not before or ((before[0] - sources) % 16).any() or ((before[1] - targets) % 16).any()
            if realigned:
                self._build(sources.tolist(), targets.tolist())
            for kind, table in self._tables.items():
                table.bind(*self._addresses(kind, sources, targets))
                if realigned:
                    self._launch(kind, table, 0, 0)  # compile now, while a failure still harms nothing

    def run(self, batch: int) -> None:
        with self._on_device():
            if self._sums_up and not batch:
                self._sums.copy_(self._zeros)
            for kind, table in self._tables.items():
                first, end = table.bounds[batch : batch + 2]
                if end > first:
                    self._launch(kind, table, first, end - first)

    def totals(self) -> np.ndarray:
        return self._sums.cpu().numpy().view(np.uint64)

    def _on_device(self) -> AbstractContextManager[Any]:
        # Triton's interpreter runs the same tables on the host.
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _build(self, sources: list[int], targets: list[int]) -> None:
        rows: dict[Kind, list[list[Sequence[int]]]] = defaultdict(lambda: [[] for _ in self._batches])
        for batch, kind, row in self._rows(sources, targets):
            rows[kind][batch].append(row)
        self._compiled.clear()
        self._tables = {kind: Table(self._device, found, self.fields) for kind, found in rows.items()}

    def _launch(self, kind: Kind, table: Table, first: int, tiles: int) -> None:
        arguments = table.table, table.owners, self._sums, first
        if kind in self._compiled:  # skip Triton's look-up of it
            compiled, constants = self._compiled[kind]
            compiled[(tiles, 1, 1)](*arguments, *constants)
            return
        kernel, constants, options = self._kernel(kind)
        if compiled := kernel[(tiles,)](*arguments, *constants, **options):
            self._compiled[kind] = compiled, constants
