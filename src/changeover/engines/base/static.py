"""Keep through an engine's sleep whatever a sync won't rewrite.

A sync is proved to write every parameter and persistent buffer that isn't frozen. The rest is static: rotary
tables, scales, frozen towers, and tensors in plain attributes, which engines' own sleep forgets.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import prod

import torch
from torch import nn

from changeover.layout.inventory import Inventory, matches
from changeover.layout.records import itemsize


class StaticState:
    def __init__(self, module: nn.Module, kept: Callable[[], Sequence[str]] = tuple) -> None:
        """`kept` gives patterns for what is saved as if it were frozen."""
        self._module, self._kept = module, kept
        self._held: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._spare: list[torch.Tensor] = []
        self.dropped: list[str] = []
        """The parameters and persistent buffers that the last `keep` left out."""

    def keep(self, frozen: Sequence[str]) -> None:
        """Harmless to repeat: until `restore`, the first copy is the only good one."""
        if self._held is not None:
            return
        inventory, frozen = Inventory(self._module, ["*"], attributes=True), [*frozen, *self._kept()]
        saved = [entry for entry in inventory.entries if entry.saved]
        rewritten: Counter[int] = Counter()
        for region in {entry.local for entry in saved}:
            rewritten[region.view.buffer] += prod(region.size) * itemsize(region.view.dtype)
        # One frozen name excuses a tied tensor from having a source, so it has to be kept.
        pinned = {entry.local.view.buffer for entry in saved if matches(entry.name, frozen)}
        skipped = {b for b, nbytes in rewritten.items() if nbytes >= inventory.buffers[b].nbytes} - pinned
        dropped = [e.name for e in saved if e.local.view.buffer in skipped]
        sources = [
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for buffer, storage in inventory.storages().items()
            if buffer not in skipped and storage.device.type != "meta"
        ]
        if any(source.is_cuda for source in sources):
            sources = [source for source in sources if source.is_cuda]  # the host's memory doesn't sleep
        if [len(source) for source in sources] != [len(copy) for copy in self._spare]:
            self._spare = [
                torch.empty(len(source), dtype=torch.uint8, device="cpu", pin_memory=source.is_cuda)
                for source in sources
            ]
        held = list(zip(sources, self._spare, strict=True))
        _copy((copy, source) for source, copy in held)
        self._held, self.dropped = held, dropped

    def restore(self) -> None:
        _copy(self._held or ())
        self._held = None


@torch.inference_mode()
def _copy(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    devices = set()
    for target, source in pairs:
        target.copy_(source, non_blocking=True)
        devices |= {tensor.device for tensor in (target, source) if tensor.is_cuda}
    for device in devices:
        torch.cuda.synchronize(device)
