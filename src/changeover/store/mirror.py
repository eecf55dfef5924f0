"""A reader's copy, in host memory, of the tiles that it needs.

Deltas are applied here and not in the engine, which may have cast, quantised or repacked its weights. And a
version is whole and verified here before the engine's first write, so a damaged store can't break an engine.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from changeover.deltas import bases
from changeover.deltas.coding import decode
from changeover.errors import ChangeoverError, MismatchError, VerificationError, some
from changeover.kernels.program import checksummer
from changeover.layout.boxes import Box, counts, dense_strides, intersect, volume
from changeover.layout.records import Piece, View, itemsize
from changeover.progress import progress
from changeover.store import format as f
from changeover.store.history import History
from changeover.store.writer import flat

RANGE_BYTES = 16 << 20
_HOST = torch.device("cpu")


class _Step(NamedTuple):
    """Entries to read from one version's files."""

    record: f.Record
    full: bool
    tiles: np.ndarray
    """Their numbers in the mirror."""
    starts: np.ndarray
    lengths: np.ndarray


class Mirror:
    """It has the tiles that meet the `wanted` boxes, or all. For a GPU, its memory is pinned."""

    def __init__(
        self,
        history: History,
        contents: f.Contents,
        wanted: Mapping[str, Sequence[Box]] | None = None,
        device: torch.device = _HOST,
    ) -> None:
        self._history, self.contents, self.wanted, self.device = history, contents, wanted, device
        self.store, tensors, numbers = history.store, contents.tensors, []
        for name in contents.tiles_of if wanted is None else wanted:
            progress()
            for number in contents.tiles_of.get(name, ()):
                box = contents.tiles[number].box
                if wanted is None or any(intersect(box, one) is not None for one in wanted[name]):
                    numbers.append(number)
        numbers.sort()
        self._numbers = np.array(numbers, dtype=np.int64)
        self._sizes = contents.sizes[self._numbers]
        *self._starts, total = np.cumsum([0, *(-(-self._sizes // 64) * 64)]).tolist()
        try:
            (self._memory,) = bases.allocate(device, [max(total, 1)], on_host=True)
        except (RuntimeError, MemoryError) as error:
            raise ChangeoverError(
                f"no room in host memory for the {total >> 20:,} MiB that this process reads from "
                f"{history.store}; free some"
            ) from error
        self.values = self._memory.values.zero_()
        self.pieces: list[Piece] = []
        """The tiles, in buffer 0."""
        for number, start in zip(numbers, self._starts, strict=True):
            tensor, box = tensors[contents.tiles[number].tensor], contents.tiles[number].box
            view = View(0, tensor.dtype, start // itemsize(tensor.dtype), dense_strides(counts(box)))
            self.pieces.append(Piece(tensor.name, box, view))
        rows = [
            flat(p.tensor, volume(p.box), View(0, p.view.dtype, p.view.offset, (0, 1))) for p in self.pieces
        ]
        self._summer = checksummer(_HOST, rows, read_back=True)
        self.record: f.Record | None = None
        """The last version that it held whole."""
        self._index: f.Index | None = None
        self._sums: np.ndarray | None = None
        self._touched = False

    def address(self, device: torch.device) -> int:
        """For that device's kernels."""
        return self.values.data_ptr() if device.type == "cpu" else self._memory.address

    def update(self, record: f.Record) -> None:
        """By the shortest way, and if that fails, from the last full version."""
        index = self._history.index(record)
        try:
            self._take(record, index, shortest=True)
        except VerificationError:
            self._take(record, index, shortest=False)
        self.record, self._index = record, index

    def _take(self, record: f.Record, index: f.Index, *, shortest: bool) -> None:
        store = self.store
        if self._touched and self._sums is None:
            self._sums = self._checksums()
        steps = self._steps(record, index, shortest)[::-1]
        store.total_bytes = max(
            store.total_bytes, store.done_bytes + sum(int(s.lengths.sum()) for s in steps)
        )
        self._sums, self._touched = None, True
        for step in steps:
            self._apply(step)
        self._sums = self._checksums()
        if len(wrong := np.flatnonzero(self._sums != index.sums[self._numbers])):
            names = list(dict.fromkeys(self.pieces[number].tensor for number in wrong))
            raise VerificationError(
                f"the checksum of {some(names)} in version {record.version} differs from the trainer's, so "
                f"an object in {store} is damaged. The next full version won't need it, and a new Sender "
                "starts with one",
                tensors=names,
            )

    def _steps(self, record: f.Record, index: f.Index, shortest: bool) -> list[_Step]:
        """Backwards, until each tile has met a version of it that is whole, or that the mirror holds."""
        contents, own, steps = self.contents, self._numbers, []
        needed = np.ones(len(own), dtype=bool)

        def step(full: bool, chosen: np.ndarray, lengths: np.ndarray) -> None:
            starts = contents.offsets(lengths) + full * index.headers[contents.file_of]
            steps.append(
                _Step(record, full, np.flatnonzero(chosen), starts[own[chosen]], lengths[own[chosen]])
            )

        while True:
            if self._sums is not None:
                needed &= self._sums != index.sums[own]
            if record.full and not (shortest and self._is_near(record)):
                step(True, needed, contents.sizes)
                return steps
            step(False, needed & (index.lengths[own] > 0), index.lengths)
            needed &= index.lengths[own] != self._sizes
            if not needed.any():
                return steps
            if (
                self.record
                and self._index
                and (self.record.sequence + 1, self.record.id) == (record.sequence, record.parent)
            ):
                record, index = self.record, self._index  # it may have been pruned
            else:
                record = self._history.parent(record)
                index = self._history.index(record)

    def _is_near(self, full: f.Record) -> bool:
        """Whether the deltas that lead to a full version are likely to be less to read than it is."""
        behind = full.sequence - self.record.sequence if self.record and full.parent else 0
        return 0 < behind < f.MAX_CHAIN and behind * full.delta_bytes < full.full_bytes

    @torch.inference_mode()
    def _apply(self, step: _Step) -> None:
        store, memory, groups = self.store, self.values.numpy(), list(self._ranges(step))
        tiles, lengths = step.tiles.tolist(), step.lengths.tolist()
        for ((path, start, end), entries), data in zip(
            groups, store.read_ranges(one for one, _ in groups), strict=True
        ):
            store.done_bytes += len(data)
            if len(data) != end - start:
                raise f.Place(store, path).damaged("it is truncated")
            rest = memoryview(data)
            for entry in entries:
                tile, own, rest = tiles[entry], rest[: lengths[entry]], rest[lengths[entry] :]
                values = memory[self._starts[tile] : self._starts[tile] + self._sizes[tile]]
                if len(own) == len(values):
                    values[:] = np.frombuffer(own, np.uint8)
                    continue
                progress()
                unit = itemsize(self.pieces[tile].view.dtype)
                try:
                    positions, moves = decode(own, len(values) // unit, unit)
                except VerificationError as error:
                    raise f.Place(store, path).damaged(str(error).partition(": ")[2]) from None
                values.view(f"<i{unit}")[positions.numpy()] += moves.numpy()

    def _ranges(self, step: _Step) -> Iterator[tuple[tuple[str, int, int], range]]:
        """Entries that lie side by side are read together."""
        files = self.contents.file_of[self._numbers[step.tiles]].tolist()
        starts, ends, first = step.starts.tolist(), (step.starts + step.lengths).tolist(), 0
        for n in range(1, len(files) + 1):
            joins = n < len(files) and (files[n], starts[n]) == (files[first], ends[n - 1])
            if not joins or ends[n] - starts[first] > RANGE_BYTES:
                path = f.file_path(step.record.folder, files[first], full=step.full)
                yield (path, starts[first], ends[n - 1]), range(first, n)
                first = n

    def _checksums(self) -> np.ndarray:
        at = np.array([self.values.data_ptr()])
        self._summer.bind(at, at)
        self._summer.run(0)
        return self._summer.checksums()


def refuse_rounded(contents: f.Contents, taken: Iterable[tuple[str, str]]) -> None:
    """`taken` has each tensor with a dtype that an engine keeps it in. Quantised ones may be left out."""
    rounded = {tensor.name: tensor for tensor in contents.tensors if tensor.dtype != tensor.trained}
    wrong = {n: dtype for n, dtype in taken if n in rounded and dtype != rounded[n].dtype}
    if wrong:
        name, dtype = next(iter(wrong.items()))
        stored, trained = rounded[name].dtype, rounded[name].trained
        raise MismatchError(
            f"{some([*wrong])} was rounded from {trained} to {stored} for the store, and the engine takes it "
            f"as {dtype}; have the trainer store it unrounded, as with "
            f'dtype={{"{name}": torch.{trained}, "*": torch.{stored}}}',
            tensors=wrong,
        )
