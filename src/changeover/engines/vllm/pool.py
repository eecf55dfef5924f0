"""vLLM's sleep allocator, and keeping through its deepest sleep whatever a sync won't rewrite.

That sleep discards what was allocated while the model loaded, and most releases bring back only buffers.
Much else is there that can't be reached from the model: kernels' scales and workspaces, the runner's tables.
So nothing is searched for. We keep every byte of that pool that isn't a parameter which the sync will fill.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import torch

from changeover.engines.base.state import WEIGHTS
from changeover.engines.vllm import releases
from changeover.layout.records import storage_at

Range = tuple[int, int]
Rewritten = Callable[[Sequence[str]], Mapping[str, torch.UntypedStorage]]
Allocations = dict[int, Any]
"""vLLM's record of each, by address."""


class Pool:
    def __init__(self, allocator: Any, asleep: Set[str]) -> None:
        """An engine that can't sleep has no allocator."""
        self._allocator = allocator
        if allocator is not None:
            releases.track_allocations(allocator, asleep)

    @property
    def _all(self) -> Allocations:
        return {} if self._allocator is None else self._allocator.pointer_to_data

    def awake(self, tags: Set[str] | None = None) -> Allocations:
        return {
            at: one for at, one in self._all.items() if not one.is_asleep and (not tags or one.tag in tags)
        }

    def has_dropped_weights(self) -> bool:
        asleep = (one for one in self._all.values() if one.tag == WEIGHTS and one.is_asleep)
        return any(one.cpu_backup_tensor is None for one in asleep)

    @contextmanager
    def showing(self, shown: Allocations) -> Iterator[None]:
        """The allocator sees only these. Older ones would map or unmap an allocation twice."""
        records = self._all
        hidden = {at: records.pop(at) for at in records.keys() - shown.keys()}
        try:
            yield
        finally:
            records.update(hidden)

    @contextmanager
    def waking(self) -> Iterator[None]:
        """If the block fails, whatever it has mapped is given up again, with the values that it had."""
        asleep = {at: one for at, one in self._all.items() if one.is_asleep}
        kept = {at for at, one in asleep.items() if one.cpu_backup_tensor is not None}
        try:
            with self.showing(asleep):
                yield
        except Exception:
            woken = {at: one for at, one in asleep.items() if not one.is_asleep}
            for keep in (True, False):
                self.unmap({at: one for at, one in woken.items() if (at in kept) == keep}, keep=keep)
            raise

    def unmap(self, chosen: Allocations, *, keep: bool) -> None:
        """Unlike the worker's own sleep, it reads no other weights, and so works when some have no memory."""
        if chosen:
            with self.showing(chosen):
                self._allocator.sleep(
                    offload_tags=tuple({one.tag for one in chosen.values()} if keep else ())
                )


class PoolState:
    """An adapter's `static`."""

    def __init__(self, pool: Pool, rewritten: Rewritten, device: torch.device) -> None:
        self._pool, self._rewritten, self._device = pool, rewritten, device
        self._ranges: list[Range] = []
        self._live: list[torch.Tensor] = []
        self._copies: Sequence[torch.Tensor] = ()
        self._held = False
        self.dropped: list[str] = []

    def keep(self, frozen: Sequence[str]) -> None:
        """Harmless to repeat: until `restore`, the first copy is the only good one."""
        if self._held:
            return
        rewritten = self._rewritten(frozen)
        pool = [(start, start + one.handle[1]) for start, one in self._pool.awake({WEIGHTS}).items()]
        ranges = outside(pool, [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in rewritten.values()])
        if ranges != self._ranges:
            self._make_room(ranges)
        self._transfer(self._copies, self._live)
        self._held, self.dropped = True, list(rewritten)

    def restore(self) -> None:
        if self._held:
            self._transfer(self._live, self._copies)
        self._held = False

    @torch.inference_mode(False)
    def _make_room(self, ranges: list[Range]) -> None:
        device, sizes = self._device, [end - start for start, end in ranges]
        copy = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self._live = [
            torch.empty(0, dtype=torch.uint8, device=device).set_(storage_at(start, end - start, device))
            for start, end in ranges
        ]
        self._copies, self._ranges = copy.split(sizes), ranges

    def _transfer(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def outside(allocations: Iterable[Range], holes: Iterable[Range]) -> list[Range]:
    """The parts of `allocations` that aren't in `holes`. No part spans two allocations."""
    waiting, parts = sorted(set(holes), reverse=True), []
    for start, end in sorted(allocations):
        while waiting and waiting[-1][0] < end:
            low, high = waiting.pop()
            if low > start:
                parts.append((start, low))
            start = max(start, high)
        if start < end:
            parts.append((start, end))
    return parts
