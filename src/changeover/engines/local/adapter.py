"""One LocalEngine rank's adapter: its weights, the static state beside them, and its KV cache."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.state import KV_CACHE, WEIGHTS
from changeover.engines.local.channel import Placement
from changeover.engines.local.messages import Load
from changeover.layout.inventory import matches
from changeover.memory import cuda
from changeover.memory.chunk import GRANULE, NoRoom
from changeover.memory.devices import identify
from changeover.memory.named_tensors import named_tensors, storages_of
from changeover.memory.offload import empty_cache
from changeover.memory.tag import Sleep, Tag, wake

CACHE_SHARE = 0.8
"""Of the memory that is free once the trainer has left. Activations and logits need the rest."""
_HOST_CACHE_BYTES = 4 << 30


class _Weights:
    """A sync rewrites all that a checkpoint holds, but for the towers. The rest is kept, in its own tag."""

    def __init__(self, model: nn.Module, device: torch.device, timeout: float) -> None:
        self._model, self._device, self._adopted = model, device, False
        self.synced, self.static = Tag("the engine's weights", timeout), Tag("its static state", timeout)
        self.dropped: list[str] = []

    def keep(self, frozen: Sequence[str]) -> None:
        if not self._adopted:
            found = named_tensors(self._model, attributes=True)
            for tag, static in ((self.synced, False), (self.static, True)):
                chosen = (held for held in found if (held.static or matches(held.name, frozen)) == static)
                storages = (storage for held in chosen for storage in storages_of(held.tensor))
                tag.adopt((s for s in storages if s.device == self._device), keep=static)
            self._adopted = True

    def restore(self) -> None:
        wake([self.static])


def _towers(module: nn.Module, used: set[nn.Module], prefix: str = "") -> Iterator[str]:
    """Patterns for the parts of a vision-language model that a prompt of text never reaches."""
    for name, child in module.named_children():
        if used.isdisjoint(child.modules()):
            yield f"{prefix}{name}.*"
        elif child not in used:
            yield from _towers(child, used, f"{prefix}{name}.")


class LocalAdapter(EngineAdapter):
    repacks = False

    def __init__(self, model: Any, device: torch.device, placement: Placement, load: Load) -> None:
        self.module, self.rank, self.group_size = model, placement.rank, placement.size
        if model.config.get_text_config(decoder=True) is not model.config:
            used = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}
            self.frozen = () if model in used else tuple(_towers(model, used))
        self.gpu = identify(device) if device.type == "cuda" else None
        self.static = self._weights = _Weights(model, device, load.timeout)
        self._device, self._cache_bytes = device, load.kv_cache_bytes
        self._cache = Tag("the engine's KV cache", load.timeout)
        self._neighbours = 0
        """The engine ranks on this device, if hand-overs will clear it for them."""
        self.slab: torch.Tensor | None = None
        """The KV cache's bytes. Without them, torch allocates it as it grows."""
        if load.kv_cache_bytes is not None:
            self._allocate(load.kv_cache_bytes)

    def share(self, ranks_on: Mapping[str, int]) -> None:
        self._neighbours = 1 if self.gpu is None else ranks_on[self.gpu]

    def release(self, tags: set[str], *, keep_weights: bool) -> None:
        weights = [self._weights.synced, self._weights.static] if WEIGHTS in tags else []
        Sleep([self._cache, *weights] if KV_CACHE in tags else weights).finish()
        empty_cache()

    def resume(self, tags: set[str]) -> None:
        if WEIGHTS in tags:
            wake([self._weights.synced])
        if KV_CACHE in tags:
            self._wake_cache()

    def _wake_cache(self) -> None:
        if self._cache_bytes is not None or not self._neighbours:
            return wake([self._cache])
        # The trainer may leave more behind than it did the first time.
        if self.slab is not None and self.slab.nbytes > self._room() * (1 + CACHE_SHARE) / 2:
            self.slab = None
        wake([self._cache])
        if self.slab is None:
            self._allocate(int(self._room() * CACHE_SHARE) // GRANULE * GRANULE or GRANULE)
        return None

    def _room(self) -> int:
        if self._device.type == "cpu":  # pages are taken only as they are touched
            return min(_HOST_CACHE_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
        # A neighbour may or may not have taken its cache yet.
        free, total = cuda.memory(self._device)
        weights = sum(chunk.nbytes for chunk in self._weights.synced.chunks)
        return min(free, max(total // self._neighbours - weights, 0))

    def _allocate(self, nbytes: int) -> None:
        try:
            chunk = self._cache.new_chunk(self._device, nbytes, keep=False)
        except NoRoom as error:
            raise NoRoom(f"No room for the KV cache: {error}. Lower kv_cache_bytes.") from None
        chunk.used = nbytes
        self.slab = torch.empty(0, dtype=torch.uint8, device=self._device).set_(chunk.storage()[:nbytes])
