"""Chunks that sleep and wake together. Arena and Offload are made of these."""

import logging
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from changeover.errors import ChangeoverError, TimedOutError
from changeover.kernels.program import Program, checksummer
from changeover.layout.records import View, storage_at
from changeover.memory import swap
from changeover.memory.chunk import GRANULE, Chunk, NoRoom, chunk_at, round_up
from changeover.memory.devices import Devices, identify
from changeover.memory.gpu_chunk import GpuChunk
from changeover.memory.host_chunk import HostChunk
from changeover.memory.pinned import Spares
from changeover.plan.copies import MAX_ELEMENTS, Copy

CHUNK_BYTES = 1 << 30
"""Storages are packed into chunks of about this size. Smaller ones cost more driver calls; larger ones need
more spare memory to adopt, and free nothing until more has been copied."""
ALIGNMENT = 512
T = TypeVar("T")
_NOWHERE = np.zeros(0, dtype=np.int64)
_log = logging.getLogger("changeover")


class Tag:
    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout = name, timeout
        self.asleep = False
        self.group: object = None
        """Offloads that sleep together have the same. One takes over the chunks of another group's."""
        self._warned = False
        self._chunks: list[Chunk] = []
        self._spares = Spares(timeout)
        self._summers: dict[Chunk, Program] = {}
        self._on_host: dict[Chunk, bytes] = {}
        """The checksums of the frozen chunks whose backups were up to date at the last wake."""
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._hooks: list[Any] = []
        self.close = weakref.finalize(self, _disown, self._chunks, self._spares)
        self.close.atexit = False

    @property
    def chunks(self) -> list[Chunk]:
        if any(chunk.closed for chunk in self._chunks):
            self._chunks[:] = [chunk for chunk in self._chunks if not chunk.closed]
            self._summers = {chunk: s for chunk, s in self._summers.items() if not chunk.closed}
            self._on_host = {chunk: s for chunk, s in self._on_host.items() if not chunk.closed}
        return list(self._chunks)

    def new_chunk(self, device: torch.device, nbytes: int, *, keep: bool, frozen: bool = False) -> Chunk:
        chunk = (GpuChunk if device.type == "cuda" else HostChunk)(device, nbytes, keep)
        chunk.frozen, chunk.owner, chunk.spares = frozen, weakref.ref(self), self._spares
        self._chunks.append(chunk)
        return chunk

    def adopt(self, storages: Iterable[torch.UntypedStorage], *, keep: bool, frozen: bool = False) -> None:
        """Move storages here, in place, unless a tag already has them."""
        strays: dict[torch.device, dict[int, torch.UntypedStorage]] = defaultdict(dict)
        foreign: dict[Chunk, set[int]] = defaultdict(set)
        for storage in storages:
            chunk = chunk_at(storage.data_ptr())
            if chunk is not None and (owner := chunk.owner()) is not None:
                if self.group is not None and owner.group is not self.group and not owner.asleep:
                    foreign[chunk].add(storage._cdata)
            else:
                if chunk is not None and not chunk.usable:
                    raise ChangeoverError(f"a tensor for {self} was left asleep by an arena that has gone")
                strays[storage.device][storage._cdata] = storage
        for chunk, wanted in foreign.items():
            self._take_over(chunk, wanted)
        for device, found in strays.items():
            for batch in _batches(found.values(), torch.UntypedStorage.nbytes):
                self._fill(device, batch, keep, frozen)

    def expect(self, device: torch.device, sizes: Iterable[int], staying: float) -> int:
        """Start pinning buffers for storages of these sizes, which will be adopted in this order. The first
        `staying` bytes need none. Returns the bytes of all."""
        totals = [sum(round_up(size, ALIGNMENT) for size in batch) for batch in _batches(sizes, int)]
        leaving = (total for total, end in zip(totals, accumulate(totals), strict=True) if end > staying)
        # Storages that weren't foreseen, such as step counts, may join a chunk.
        self._spares.prepare(device, (total + GRANULE for total in leaving))
        return sum(totals)

    def watch(self, user: object) -> None:
        """Have a module or an optimizer speak up if it is run while this tag sleeps."""
        if isinstance(user, nn.Module | torch.optim.Optimizer):
            self._users.add(user)

    def __str__(self) -> str:
        return self.name

    def _take_over(self, chunk: Chunk, wanted: set[int]) -> None:
        """Two links may offload one model in turns."""
        owner = chunk.owner()
        tenants = {storage._cdata for tenant in chunk.tenants if (storage := tenant()) is not None}
        if owner.group is not None and tenants <= wanted:
            owner._chunks.remove(chunk)
            owner._on_host.pop(chunk, None)
            owner._summers.pop(chunk, None)
            chunk.owner, chunk.spares = weakref.ref(self), self._spares
            self._chunks.append(chunk)
        elif not self._warned:
            self._warned = True
            _log.warning("Some of %s stay where they are, because they belong to %s", self, owner)

    def _fill(
        self, device: torch.device, batch: list[torch.UntypedStorage], keep: bool, frozen: bool
    ) -> None:
        devices, sizes = Devices([device]), [round_up(storage.nbytes(), ALIGNMENT) for storage in batch]
        devices.wait(self.timeout, all_streams=True)
        try:
            chunk = _with_room(lambda: self.new_chunk(device, sum(sizes), keep=keep, frozen=frozen))
        except NoRoom as error:
            raise NoRoom(
                f"no room to move tensors into {self}: {error}. Adopting needs 1 GiB spare, or the size of "
                "the largest storage; adopt earlier, or make the tensors in Arena.region"
            ) from None
        whole, places = chunk.storage(), []
        with devices.current():
            for storage, size in zip(batch, sizes, strict=True):
                places.append(whole[chunk.used : chunk.used + storage.nbytes()])
                _as_bytes(places[-1]).copy_(_as_bytes(storage))
                chunk.used += size
            devices.wait(self.timeout)
        for storage in reversed(batch):
            swap.move(storage, places.pop())
        chunk.tenants = list(map(weakref.ref, batch))
        if device.type == "cuda":
            torch.cuda.empty_cache()

    def _checksum(self, chunk: Chunk) -> bytes:
        if chunk not in self._summers:
            words = chunk.used // 4
            views = [View(0, "int32", start, (0, 1)) for start in range(0, words, MAX_ELEMENTS)]
            copies = [Copy((), 1, min(MAX_ELEMENTS, words - view.offset), view, view) for view in views]
            self._summers[chunk] = checksummer(chunk.device, copies, read_back=False)
            self._summers[chunk].bind(np.array([chunk.address], dtype=np.int64), _NOWHERE)
        self._summers[chunk].run(0)
        return self._summers[chunk].checksums().tobytes()

    def _set_asleep(self, asleep: bool) -> None:
        self.asleep = asleep
        while self._hooks:
            self._hooks.pop().remove()
        for user in self._users if asleep else ():
            usable = all(chunk.usable for chunk in self._chunks)
            is_module = isinstance(user, nn.Module)
            register = user.register_forward_pre_hook if is_module else user.register_step_pre_hook
            self._hooks.append(
                register(_Protest(str(self), usable), **{"prepend": True} if is_module else {})
            )


class _Protest:
    def __init__(self, tag: str, usable: bool) -> None:
        self._tag, self._usable, self._said = tag, usable, False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module isn't asleep. It gets `{}.get`, which as a hook returns the inputs unchanged."""
        return getattr, ({}, "get")

    def __call__(self, user: object, *arguments: object) -> None:
        if not self._usable:
            raise ChangeoverError(f"this {type(user).__name__} is asleep with {self._tag}; wake it first")
        if not self._said:
            self._said = True
            _log.warning("%s is asleep with %s, so it runs slowly", type(user).__name__, self._tag)


class Sleep:
    """Making one starts the copies to the host, and changes nothing else. Until a tag has been finished, its
    memory may be read, and must not be written."""

    def __init__(self, tags: Sequence[Tag], staying: Collection[Chunk] = ()) -> None:
        self._due = {tag: [c for c in tag.chunks if c.awake and c not in staying] for tag in tags}
        for tag in tags:
            if tag.chunks and not self._due[tag]:
                del self._due[tag]
        chunks = [(tag, chunk) for tag, found in self._due.items() for chunk in found]
        timeout = max((tag.timeout for tag in tags), default=0)
        Devices({chunk.device for _, chunk in chunks}).wait(timeout, all_streams=True)
        # A declaration isn't trusted alone: a digest costs far less than the copy that it saves.
        known = [(tag, chunk, tag._on_host.pop(chunk)) for tag, chunk in chunks if chunk in tag._on_host]
        unchanged = {chunk for tag, chunk, checksum in known if tag._checksum(chunk) == checksum}
        saved = [(tag, chunk) for tag, chunk in chunks if chunk.keep and chunk not in unchanged]
        for owner, device in {(tag, chunk.device) for tag, chunk in saved if chunk.needs_buffer}:
            lacking = (c for tag, c in saved if (tag, c.device) == (owner, device) and c.needs_buffer)
            owner._spares.prepare(device, (chunk.nbytes for chunk in lacking))
        for _, chunk in saved:
            chunk.save()
        for tag in tags:
            if tag.chunks:  # else they are for an optimizer that has yet to step
                tag._spares.clear()

    def finish(self, tags: Collection[Tag] | None = None) -> None:
        """Give each chunk back as soon as its copy has ended."""
        for tag in [tag for tag in self._due if tags is None or tag in tags]:
            try:
                # Those with no copy to wait for go first.
                for chunk in sorted(self._due.pop(tag, ()), key=lambda chunk: chunk.keep):
                    if not chunk.closed:
                        _settle(chunk, tag.timeout)
                        chunk.sleep()
            finally:
                tag._set_asleep(True)

    def abandon(self) -> None:
        """Leave the unfinished tags awake."""
        for tag, chunks in self._due.items():
            for chunk in chunks:
                _settle(chunk, tag.timeout)
        self._due = {}


def wake(tags: Sequence[Tag], later: Sequence[Chunk] = ()) -> None:
    """All of them, or after an error, none. The `later` chunks are only sent on their way, in that order and
    after the others. Each then needs `land`."""
    due = [(tag, chunk) for tag in tags for chunk in tag.chunks if not chunk.awake]
    now = [(tag, chunk) for tag, chunk in due if chunk not in later]
    # Kernels may be reading, or writing, these chunks' buffers on the host.
    devices = Devices({chunk.device for _, chunk in due if chunk.keep})
    devices.wait(max((tag.timeout for tag in tags), default=0), all_streams=True)
    try:
        # All claims come first: one may have to wait for the driver to wipe memory, which copies hold up.
        steps = [(tag, chunk, chunk.claim) for tag, chunk in due]
        steps += [(tag, chunk, chunk.acquire) for tag, chunk in sorted(now, key=lambda d: not d[1].keep)]
        steps += [(chunk.owner(), chunk, chunk.prefetch) for chunk in later]
        for tag, chunk, step in steps:
            try:
                if not chunk.closed:
                    _with_room(step)
            except NoRoom as error:
                total = sum(chunk.nbytes for _, chunk in due) >> 20
                raise NoRoom(
                    f"no room to wake {tag}: {error}, of {total:,} MiB in all. Everything that this call had "
                    "woken is asleep again, and nothing is lost; free some memory and call again"
                ) from None
        for tag, chunk in now:
            _settle(chunk, tag.timeout)
    except BaseException:
        for tag, chunk in due:
            if chunk.awake and not chunk.closed:
                _settle(chunk, tag.timeout)
                chunk.release()
            elif not chunk.closed:
                chunk.unclaim()
        raise
    for tag in tags:
        tag._set_asleep(False)
    for tag, chunk in now:
        _woken(tag, chunk)


def land(chunk: Chunk) -> None:
    """Wait for a chunk that is on its way, and point its tensors at it."""
    if not chunk.closed and not chunk.awake and (tag := chunk.owner()) is not None:
        _settle(chunk, tag.timeout)
        chunk.acquire()
        _woken(tag, chunk)


def _woken(tag: Tag, chunk: Chunk) -> None:
    if chunk.frozen and chunk.keep and not chunk.closed:
        tag._on_host[chunk] = tag._checksum(chunk)
    else:
        chunk.discard_backup(for_good=False)


def _with_room(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except NoRoom:
        if not torch.cuda.is_initialized():
            raise
        torch.cuda.empty_cache()
    return action()


def _settle(chunk: Chunk, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not chunk.settled():
        if time.monotonic() > deadline:
            raise TimedOutError(
                f"a copy between {identify(chunk.device)} and the host hasn't ended in {timeout:g} s; "
                "look for a hung GPU, or raise timeout="
            )
        time.sleep(1e-4)


def _batches(storages: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    nbytes = 0
    for storage in storages:
        if batch and nbytes + size(storage) > CHUNK_BYTES:
            yield batch
            batch, nbytes = [], 0
        batch.append(storage)
        nbytes += round_up(size(storage), ALIGNMENT)
    if batch:
        yield batch


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    borrowed = storage_at(storage.data_ptr(), storage.nbytes(), storage.device)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(borrowed)


def _disown(chunks: list[Chunk], spares: Spares) -> None:
    """Tensors stay where they are, and another tag may take them."""
    for chunk in chunks:
        chunk.owner = lambda: None
        if chunk.awake:
            chunk.discard_backup(for_good=True)
    chunks.clear()
    spares.clear()
