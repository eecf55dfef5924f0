"""Keep through vLLM's deepest sleep whatever a sync won't rewrite.

That sleep discards all that was allocated while the model loaded, and vLLM itself brings back only buffers.
Much else is there that can't be reached from the model: kernels' scales and workspaces, the runner's tables.
So nothing is searched for. We keep every byte of that pool that isn't a parameter which the sync will fill.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from changeover.engines.vllm import private
from changeover.layout.records import storage_at

Range = tuple[int, int]
Rewritten = Callable[[Sequence[str]], Mapping[str, torch.UntypedStorage]]


class PoolState:
    """It has the interface of `remote.static.StaticState`."""

    def __init__(self, rewritten: Rewritten, device: torch.device) -> None:
        self._rewritten, self._device = rewritten, device
        self._held: list[Range] | None = None
        self._copy = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.dropped: list[str] = []

    def keep(self, frozen: Sequence[str]) -> None:
        """Harmless to repeat: until `restore`, the first copy is the only good one."""
        if self._held is not None:
            return
        rewritten = self._rewritten(frozen)
        pool = [(one.start, one.end) for one in private.pool_allocations("weights")]
        ranges = outside(pool, [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in rewritten.values()])
        if (total := sum(end - start for start, end in ranges)) != len(self._copy):
            self._copy = torch.empty(total, dtype=torch.uint8, device="cpu", pin_memory=self._on_gpu)
        self._transfer(ranges, out=True)
        self._held, self.dropped = ranges, list(rewritten)

    def restore(self) -> None:
        self._transfer(self._held or [], out=False)
        self._held = None

    @property
    def _on_gpu(self) -> bool:
        return self._device.type == "cuda"

    def _transfer(self, ranges: list[Range], *, out: bool) -> None:
        offset = 0
        for start, end in ranges:
            live = torch.empty(0, dtype=torch.uint8, device=self._device)
            live.set_(storage_at(start, end - start, self._device))
            copy = self._copy[offset : (offset := offset + end - start)]
            (copy if out else live).copy_(live if out else copy, non_blocking=True)
        if self._on_gpu:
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
