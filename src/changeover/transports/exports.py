"""The trainer's side of shared memory: its sources for the direct route, rings, and probes."""

import os
import secrets
from bisect import bisect_right, insort
from collections.abc import Collection, Mapping

import torch

from changeover.control.messages import Probe, Segment
from changeover.layout.records import storage_at
from changeover.memory import cuda, host
from changeover.memory.chunk import Chunk, chunk_at

_NONCE = secrets.token_hex(8)


def process_name() -> str:
    """Unique even among containers that number their processes alike."""
    return f"{_NONCE}-{os.getpid()}"


def bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage_at(address, nbytes, device))


class Parcel:
    """The segments that one reader is told of, without repeats, and the descriptors that go with them."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.descriptors: list[int] = []
        self._numbers: dict[tuple[Segment, int | None], int] = {}

    def add(self, segment: Segment, fd: int | None) -> int:
        number = self._numbers.setdefault((segment, fd), len(self.segments))
        if number == len(self.segments):
            self.segments.append(segment)
            if fd is not None:
                self.descriptors.append(fd)
        return number


class Ring:
    """Memory of our own, on a GPU or on the host, that `user` writes and another process can map."""

    def __init__(self, nbytes: int, user: torch.device, *, on_host: bool) -> None:
        self._user, self._block = user, None
        self.fd: int | None = None
        if on_host or user.type == "cpu":
            self._block = host.Block(nbytes)
            self.fd, self.segment = self._block.fd, Segment(nbytes)
            self.address = self._block.storage.data_ptr()
            if user.type == "cuda":
                self.address = cuda.pin(user, self.address, nbytes)
        else:
            self.address = cuda.allocate(user, nbytes)
            with cuda.current(user):
                try:
                    handle = cuda.export_handle(self.address)
                except cuda.DriverError:  # no IPC on this platform: the probe fails, and nobody reads this
                    handle = b"none"
            self.segment = Segment(nbytes, handle, self.address)

    def part(self, start: int, nbytes: int) -> torch.Tensor:
        """On the host, the tensor keeps the memory alive."""
        if self._block is None:
            return bytes_at(self.address + start, nbytes, self._user)
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._block.storage)
        return whole[start : start + nbytes]

    def close(self) -> None:
        if self._user.type == "cuda" and self._block is not None:
            cuda.unpin(self._user, self._block.storage.data_ptr())
        elif self._user.type == "cuda":
            cuda.free(self._user, self.address)
        self._block = None


def make_probe(device: torch.device) -> tuple[Ring, Probe]:
    # The driver packs allocations under 2 MiB together, and would share their neighbours too.
    ring, content = Ring(2 << 20, device, on_host=False), secrets.token_bytes(16)
    bytes_at(ring.address, len(content), device).copy_(torch.tensor(list(content), dtype=torch.uint8))
    return ring, Probe(ring.segment, content)


class Exports:
    """Which of a rank's buffers an engine can map, and where each lies once it has been shared."""

    def __init__(self) -> None:
        self.places: dict[int, tuple[Segment, int | None, int]] = {}
        """By buffer: its segment, the segment's descriptor, and the offset."""
        self.chunks: dict[Segment, Chunk] = {}
        """The arenas' chunks, which are lent for one step at a time so that they can sleep."""
        self._in_chunks: dict[int, tuple[Segment, int]] = {}
        self._allocations: dict[int, tuple[Segment, int | None]] = {}
        self._starts: list[int] = []
        self._on_gpu: dict[int, tuple[Segment, int]] = {}
        self._frees: dict[torch.device, int] = {}
        self._held: list[torch.UntypedStorage] = []

    def survey(self, storages: Mapping[int, torch.UntypedStorage], *, insist: bool) -> set[int]:
        """The buffers that can be shared. Nothing is moved yet."""
        homes = {buffer: chunk_at(storage.data_ptr()) for buffer, storage in storages.items()}
        for buffer, chunk in homes.items():
            if chunk is not None and chunk.awake and chunk.shareable:
                lent = Segment(chunk.nbytes, address=chunk.address, lent=True)
                self.chunks[lent] = chunk
                self._in_chunks[buffer] = lent, storages[buffer].data_ptr() - chunk.address
        storages = {buffer: storage for buffer, storage in storages.items() if homes[buffer] is None}
        on_host = {b: s for b, s in storages.items() if s.device.type == "cpu"}
        allowed = host.shareable(list(on_host.values()), insist=insist)
        for device in {s.device for s in storages.values() if s.device.type == "cuda"}:
            self._frees[device] = cuda.frees_so_far(device)
            with cuda.current(device):
                for buffer, storage in storages.items():
                    if storage.device == device and (segment := self._allocation_around(storage)):
                        self._on_gpu[buffer] = segment, storage.data_ptr() - segment.address
        movable = {buffer for buffer, ok in zip(on_host, allowed, strict=True) if ok}
        return movable | self._on_gpu.keys() | self._in_chunks.keys()

    def share(self, storages: Mapping[int, torch.UntypedStorage], buffers: Collection[int]) -> None:
        in_place = self._on_gpu | self._in_chunks
        on_host = sorted(buffer for buffer in buffers if buffer not in in_place)
        # Holding these keeps their descriptors open, and their addresses from being reused.
        self._held = [storages[buffer] for buffer in on_host]
        for buffer, place in zip(on_host, host.share(self._held), strict=True):
            self.places[buffer] = Segment(place.file_bytes), place.fd, place.offset
        for buffer in in_place.keys() & buffers:
            segment, offset = in_place[buffer]
            self.places[buffer] = segment, None, offset

    def recycled(self, *, thorough: bool = False) -> Collection[int]:
        """Shared buffers whose allocation has been freed. A new one may be at the very same address,
        while the engine's mapping still shows the old. Unless `thorough`, it goes by torch's count of
        frees."""
        frees = {device: cuda.frees_so_far(device) for device in self._frees}
        stale = {chunk.address for chunk in self.chunks.values() if chunk.closed}
        if thorough or frees != self._frees:
            stale |= {at for at, (_, number) in self._allocations.items() if cuda.allocation_id(at) != number}
        if not stale:
            self._frees = frees
            return ()
        found = [buffer for buffer, (segment, _, _) in self.places.items() if segment.address in stale]
        if not found:
            self._frees = frees
        return found

    def _allocation_around(self, storage: torch.UntypedStorage) -> Segment | None:
        address, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        if before := bisect_right(self._starts, address):
            segment, _ = self._allocations[self._starts[before - 1]]
            if end <= segment.address + segment.nbytes:
                return segment
        try:
            start, nbytes = cuda.allocation_at(address)
            segment = Segment(nbytes, cuda.export_handle(start), start)
        except cuda.DriverError:  # expandable segments, or another allocator built on virtual memory
            return None
        self._allocations[start] = segment, cuda.allocation_id(start)
        insort(self._starts, start)
        return segment if end <= start + nbytes else None
