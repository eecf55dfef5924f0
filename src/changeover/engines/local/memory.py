"""One LocalEngine rank's memory: its weights, the static state beside them, and its KV cache."""

import os
from collections.abc import Mapping

import torch
from torch import nn

from changeover.memory import cuda
from changeover.memory.chunk import GRANULE, NoRoom
from changeover.memory.holdings import holdings, storages_of
from changeover.memory.offload import empty_cache
from changeover.memory.tag import Sleep, Tag, wake

CACHE_SHARE = 0.8
"""Of the memory that is free once the trainer has left. Activations and logits need the rest."""
_HOST_CACHE_BYTES = 4 << 30


class Memory:
    def __init__(
        self, model: nn.Module, device: torch.device, cache_bytes: int | None, timeout: float
    ) -> None:
        self._model, self._device, self._cache_bytes = model, device, cache_bytes
        self._weights, self._static = Tag("the engine's weights", timeout), Tag("its static state", timeout)
        self._cache = Tag("the engine's KV cache", timeout)
        self._adopted = False
        self._neighbours = 0
        """The engine ranks on this device, if hand-overs will clear it for them."""
        self.slab: torch.Tensor | None = None
        """The KV cache's bytes. Without them, torch allocates it as it grows."""
        if cache_bytes is not None:
            self._allocate(cache_bytes)

    def share(self, ranks_on: Mapping[str, int]) -> None:
        self._neighbours = ranks_on[cuda.uuid(self._device.index)] if self._device.type == "cuda" else 1

    def adopt(self) -> None:
        """A sync rewrites all that a checkpoint holds, so only the rest is kept."""
        if not self._adopted:
            found = holdings(self._model, attributes=True)
            for tag, static in ((self._weights, False), (self._static, True)):
                storages = (s for held in found if held.static == static for s in storages_of(held.tensor))
                tag.adopt((s for s in storages if s.device == self._device), keep=static)
            self._adopted = True

    def sleep(self) -> None:
        Sleep([self._cache, self._weights, self._static]).finish()
        empty_cache()

    def wake_weights(self) -> None:
        wake([self._weights])

    def restore(self) -> None:
        wake([self._static])

    def wake_cache(self) -> None:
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
        weights = sum(chunk.nbytes for chunk in self._weights.chunks)
        return min(free, max(total // self._neighbours - weights, 0))

    def _allocate(self, nbytes: int) -> None:
        try:
            chunk = self._cache.new_chunk(self._device, nbytes, keep=False)
        except NoRoom as error:
            raise NoRoom(f"No room for the KV cache: {error}. Lower kv_cache_bytes.") from None
        chunk.used = nbytes
        self.slab = torch.empty(0, dtype=torch.uint8, device=self._device).set_(chunk.storage()[:nbytes])
