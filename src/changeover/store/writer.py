"""One trainer rank's files of a version. A file is a page, whose tiles are packed and compared together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from changeover.deltas import bases
from changeover.deltas.coding import Changes, encode
from changeover.deltas.page import differ
from changeover.deltas.steps import Steps, finished
from changeover.kernels.program import checksummer, copier
from changeover.layout.boxes import Box, counts, dense_strides, volume
from changeover.layout.records import Piece, View, dtype_named, itemsize
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy, copies_of
from changeover.plan.pages import runs
from changeover.plan.quantising import transformed
from changeover.progress import progress
from changeover.sources.shards import Shards
from changeover.store import tiles
from changeover.store.format import file_path, safetensors_header
from changeover.store.objects import Store

FILE_BYTES, FILE_TILES = 64 << 20, 1 << 14


class Part(NamedTuple):
    """A tile, and the trainer's piece that it lies in."""

    source: Piece
    box: Box
    dtype: str

    @property
    def nbytes(self) -> int:
        return volume(self.box) * itemsize(self.dtype)


class Wrote(msgspec.Struct):
    """One rank's share of an `Index`."""

    sums: list[int] = []
    lengths: list[int] = []
    headers: list[int] = []
    nonfinite: list[str] = []


class Page:
    def __init__(self, device: torch.device, parts: Sequence[Part]) -> None:
        self.device, self.parts, self._unit = device, parts, itemsize(parts[0].dtype)
        self.starts = np.cumsum([0, *(volume(part.box) for part in parts)])
        self.nbytes = int(self.starts[-1]) * self._unit
        self.copies: list[Copy] = []
        packed, apart = [], []
        for number, ((source, box, dtype), start) in enumerate(
            zip(parts, self.starts.tolist(), strict=False)
        ):
            target = View(0, dtype, start, dense_strides(counts(box)))
            if source.delta:
                self.copies += transformed(source, box, target)
            else:
                self.copies += copies_of(source.tensor, counts(box), source.view_of(box), target)
            packed.append(flat(source.tensor, volume(box), View(0, dtype, start, (0, 1))))
            apart.append(flat(source.tensor, volume(box), View(number, dtype, 0, (0, 1))))
        self._packer, self._differ = copier(device, [self.copies]), differ(device, packed)
        self._summer, self._base_summer = (checksummer(device, c, read_back=True) for c in (packed, apart))
        self.header = safetensors_header([(part.source.tensor, part.box, part.dtype) for part in parts])

    def pack(
        self, sources: np.ndarray, scratch: torch.Tensor, wait: Callable[[], None]
    ) -> tuple[np.ndarray, list[str]]:
        """Returns each tile's checksum, and the tensors that aren't finite."""
        at = np.array([scratch.data_ptr()])
        self._packer.bind(sources, at)
        self._packer.run(0)
        self._summer.bind(at, at)
        self._summer.run(0)
        wait()
        sums, nonfinite = self._summer.checksums(), []
        for number in self._summer.suspects:
            values = self._bytes(scratch, number).view(dtype_named(self.parts[number].dtype))
            if not (values.half() if self._unit == 1 else values).isfinite().all():
                nonfinite.append(self.parts[number].source.tensor)
        return sums, nonfinite

    def compare(
        self, scratch: torch.Tensor, base: np.ndarray, known: np.ndarray | None, wait: Callable[[], None]
    ) -> list[bytes]:
        """Bring the base up to date, and return each tile's entry in the delta. `known` has the checksums of
        the version before. A base that doesn't have them, after a failed send or damage, isn't used."""
        fresh = np.ones(len(self.parts), dtype=bool)
        if known is not None:
            self._base_summer.bind(base, base)
            self._base_summer.run(0)
            wait()
            fresh = self._base_summer.checksums() != known
        entries = [b""] * len(self.parts)

        def emit(changes: Changes) -> Steps[None]:
            yield
            positions, moves = (part.cpu() for part in changes)
            for number, (first, end) in enumerate(
                pairwise(np.searchsorted(positions.numpy(), self.starts).tolist())
            ):
                if first < end:
                    progress()
                    entries[number] = encode(
                        Changes(positions[first:end] - int(self.starts[number]), moves[first:end])
                    )

        found = finished(self._differ.run(np.array([scratch.data_ptr()]), base, fresh, emit), wait)
        for number, part in enumerate(self.parts) if known is not None else ():
            if found.whole[number] or len(entries[number]) >= part.nbytes:
                entries[number] = self._bytes(scratch, number).cpu().numpy().tobytes()
        return entries

    def as_safetensors(self, scratch: torch.Tensor) -> bytearray:
        data = bytearray(len(self.header) + self.nbytes)
        data[: len(self.header)] = self.header
        torch.frombuffer(data, dtype=torch.uint8)[len(self.header) :].copy_(scratch[: self.nbytes])
        return data

    def _bytes(self, scratch: torch.Tensor, number: int) -> torch.Tensor:
        return scratch[int(self.starts[number]) * self._unit : int(self.starts[number + 1]) * self._unit]


def flat(tensor: str, elements: int, view: View) -> Copy:
    """A tile as one row, which is how its checksum is taken."""
    return Copy((tensor,), 1, elements, view, view)


class Writer:
    """`base` is where the base of deltas is kept, if there are any."""

    def __init__(self, store: Store, base: str | None) -> None:
        self._store, self._base = store, base
        self.pages: list[Page] = []
        self._bases: dict[torch.device, list[bases.Base]] = {}
        self._addresses: list[np.ndarray] = []
        self._form: object = None

    def plan(self, shards: Shards, parts: Sequence[Part]) -> None:
        """Bases outlast a plan whose tiles have the same sizes, as when tensors have only moved."""
        kinds: dict[tuple[torch.device, int], list[Part]] = defaultdict(list)
        for part in sorted(parts, key=lambda part: tiles.order(part.source.tensor, part.box)):
            kinds[shards.devices[part.source.view.buffer], itemsize(part.dtype)].append(part)
        self.pages = []
        for (device, _), found in kinds.items():
            sizes = {n: max(part.nbytes, FILE_BYTES // FILE_TILES) for n, part in enumerate(found)}
            for run in runs(sizes, FILE_BYTES):
                progress()
                self.pages.append(Page(device, [found[n] for n in run]))
        form = [(page.device, [part.nbytes for part in page.parts]) for page in self.pages]
        if self._base and form != self._form:
            self._form, self._bases = None, {}
            for device in dict(form):
                sizes_ = [size for own, found_ in form if own == device for size in found_]
                self._bases[device] = bases.allocate(device, sizes_, self._base == "host")
            left = {device: iter(found_) for device, found_ in self._bases.items()}
            self._addresses = [np.array([next(left[d]).address for _ in found_]) for d, found_ in form]
            self._form = form

    def write(
        self, sources: np.ndarray, folder: str, first: int, full: bool, known: Sequence[int] | None
    ) -> Wrote:
        """`first` is the number of this rank's first file. With `known` checksums it writes a delta."""
        wrote, store, devices = Wrote(), self._store, Devices({page.device for page in self.pages})
        sizes = {d: max(page.nbytes for page in self.pages if page.device == d) for d in devices.names}
        scratch = {
            device: torch.empty(size, dtype=torch.uint8, device=device) for device, size in sizes.items()
        }
        store.done_bytes, store.total_bytes = 0, full * sum(page.nbytes for page in self.pages)

        def wait() -> None:
            devices.wait(store.timeout)

        def files() -> Iterator[tuple[str, bytes | bytearray]]:
            for number, page in enumerate(self.pages):
                progress()
                own = slice(len(wrote.sums), len(wrote.sums) + len(page.parts))
                sums, nonfinite = page.pack(sources, scratch[page.device], wait)
                entries = [b""] * len(page.parts)
                if self._base:
                    before = None if known is None else np.array(known[own], dtype=np.uint64)
                    entries = page.compare(scratch[page.device], self._addresses[number], before, wait)
                wrote.sums += sums.tolist()
                wrote.lengths += map(len, entries)
                wrote.headers.append(full * len(page.header))
                wrote.nonfinite = list(dict.fromkeys(wrote.nonfinite + nonfinite))
                if delta := b"".join(entries):
                    store.total_bytes += len(delta)
                    yield file_path(folder, first + number, full=False), delta
                if full:
                    yield (
                        file_path(folder, first + number, full=True),
                        page.as_safetensors(scratch[page.device]),
                    )

        with torch.inference_mode():
            store.write(files())
        return wrote

    def close(self) -> None:
        self.pages, self._bases, self._form = [], {}, None
