"""Arena: tagged memory that sleeps and wakes at fixed addresses."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from changeover.arguments import patterns, seconds
from changeover.errors import ChangeoverError, TimedOutError, some
from changeover.interrupts import held
from changeover.layout.inventory import matches
from changeover.memory.capture import capture, in_region
from changeover.memory.chunk import chunk_at
from changeover.memory.named_tensors import named_tensors, storages_of, users_in
from changeover.memory.tag import Sleep, Tag, wake


class Arena:
    """Memory on one device that can be given up and taken back at the same addresses.

    Args:
        device: "cuda" (the current GPU), "cuda:N" or "cpu".
        timeout: the longest wait, in seconds, for the GPU's queued work or for one chunk's copy.
    """

    def __init__(self, device: str | torch.device = "cuda", timeout: float = 60) -> None:
        self.device, self._timeout = _resolve(device), seconds("timeout", timeout)
        self._tags: dict[str, Tag] = {}
        self._optimizers: weakref.WeakKeyDictionary[Any, tuple[Tag, Any, bool]] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    def adopt(
        self, holder: Any, tag: str = "weights", keep: bool | Iterable[str] = True, *, frozen: bool = False
    ) -> None:
        """Move tensors into the arena, in place: their views and aliases follow, and their addresses change.

        Args:
            holder: a module, an optimizer, a tensor, or a list or mapping of those. Tensors on other devices,
                and those that a tag already has, are left as they are.
            keep: whether sleep keeps the contents; or glob patterns of the names whose contents it keeps. A
                module's tensors that are in no checkpoint are kept anyway, unless it has no others.
            frozen: the contents seldom change, so sleep copies them only if their checksum has.
        """
        with held(), self._turn():
            keep = keep if isinstance(keep, bool) else patterns("keep", keep)
            target = self._awake(tag)
            self._adopt(holder, target, keep, bool(frozen))
            self._tags[tag] = target
            for user in users_in(holder):
                target.watch(user)
                if isinstance(user, torch.optim.Optimizer):
                    self._optimizers[user] = target, keep, bool(frozen)

    @contextmanager
    def region(self, tag: str = "weights", keep: bool = True) -> Iterator[None]:
        """The tensors that this thread makes on the arena's device during the block belong to `tag`."""
        if not isinstance(keep, bool):
            raise ChangeoverError(
                f"keep is {keep!r}; a region's tensors have no names, so give True or False"
            )
        # Ctrl-C is held back at both ends, and not in the block, which may load a model for minutes.
        stack = ExitStack()
        try:
            with held():
                stack.enter_context(self._turn())
                target = self._tags[tag] = self._awake(tag)
                stack.enter_context(capture(target, self.device, keep))
            yield
        except BaseException as error:
            with held():
                stack.__exit__(type(error), error, error.__traceback__)
            raise
        with held():
            stack.close()

    def sleep(self, *tags: str) -> None:
        """Give up these tags' memory, or all tags'. It first waits for all of the GPU's streams."""
        with held(), self._turn():
            chosen = self._named(tags)
            for optimizer, (tag, keep, frozen) in list(self._optimizers.items()):
                if tag in chosen and not tag.asleep:  # state appears at the first step, and at a load
                    self._adopt(optimizer, tag, keep, frozen)
            Sleep(chosen).finish()

    def wake(self, *tags: str) -> None:
        """Take these tags' memory back, or all tags'. If there is no room, those that slept sleep on."""
        with held(), self._turn():
            wake(self._named(tags))

    def resident_bytes(self, *tags: str) -> int:
        """The memory that these tags, or all tags, have on the device now."""
        with self._lock:
            return sum(chunk.nbytes for tag in self._named(tags) for chunk in tag.chunks if chunk.awake)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if in_region():
            raise ChangeoverError("this thread is inside a region; end that first")
        if not self._lock.acquire(timeout=self._timeout):
            raise TimedOutError(
                f"another thread has been using this arena for {self._timeout:g} s; raise Arena(timeout=...)"
            )
        try:
            yield
        finally:
            self._lock.release()

    def _named(self, names: tuple[str, ...]) -> list[Tag]:
        for name in names:
            if not isinstance(name, str) or name not in self._tags:
                known = some([repr(known) for known in self._tags], 10) or "none"
                raise ChangeoverError(f"the arena has no tag {name!r:.80}; its tags are: {known}")
        return [self._tags[name] for name in dict.fromkeys(names or self._tags)]

    def _awake(self, name: str) -> Tag:
        if not isinstance(name, str) or not name:
            raise ChangeoverError(f'tag is {name!r:.80}; give a name, such as "weights"')
        tag = self._tags.get(name) or Tag(f"tag {name!r}", self._timeout)
        if tag.asleep:
            raise ChangeoverError(f"{tag} is asleep; wake it before adding to it")
        return tag

    def _adopt(self, holder: Any, tag: Tag, keep: bool | tuple[str, ...], frozen: bool) -> None:
        names: dict[int, str] = {}
        found: dict[int, torch.UntypedStorage] = {}
        kept, weights, elsewhere = set(), set(), set()
        for name, tensor, static in named_tensors(holder, attributes=True):
            for storage in storages_of(tensor):
                if storage.device != self.device:
                    elsewhere.add(str(storage.device))
                    continue
                found[storage._cdata] = storage
                names.setdefault(storage._cdata, name or "the tensor")
                if not static:
                    weights.add(storage._cdata)
                if keep is True or (keep and matches(name, keep)):
                    kept.add(storage._cdata)
            if tensor.is_meta:
                elsewhere.add("meta")
        if elsewhere and not found and not isinstance(holder, torch.optim.Optimizer):
            raise ChangeoverError(
                f"the tensors are on {', '.join(sorted(elsewhere))} and the arena on {self.device}; "
                "move them there first"
            )
        if not isinstance(keep, bool) and keep and not kept:
            raise ChangeoverError(f"keep={list(keep)} matches none of {some(list(names.values()))}")
        kept |= found.keys() - weights
        homes = {key: chunk_at(storage.data_ptr()) for key, storage in found.items()}
        for key, chunk in homes.items():
            if chunk is not None and chunk.owner() is tag and chunk.keep != (key in kept):
                raise ChangeoverError(f"{names[key]} is already in {tag} with keep={chunk.keep}, for good")
        owners = {chunk and chunk.owner() for chunk in homes.values()}
        if owners and not owners & {None, tag}:
            raise ChangeoverError(
                f"these tensors already belong to {some(sorted(map(str, owners)))}, and can have one tag only"
            )
        tag.adopt((s for key, s in found.items() if key in kept), keep=True, frozen=frozen)
        tag.adopt((s for key, s in found.items() if key not in kept), keep=False)


def _resolve(device: str | torch.device) -> torch.device:
    kind, colon, index = str(device).strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ChangeoverError(f'device is {device!r:.80}; give "cuda", "cuda:N" or "cpu"')
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ChangeoverError(
            f"an arena on {device} was asked for, but torch sees {torch.cuda.device_count()} GPUs; "
            'check CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or use "cpu"'
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
