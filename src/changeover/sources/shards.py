"""The trainer's weights on this rank: their layout, and whether they have changed since it was learned."""

from collections.abc import Callable, Sequence

import numpy as np

from changeover.formats.lora import Adapters
from changeover.layout.flat import is_trained
from changeover.layout.inventory import Inventory, is_dtensor, matches, reshard
from changeover.layout.records import Layout, Piece, Region
from changeover.layout.watch import Watch


class Shards:
    """`holds` says whether all that the layout depends on, other than the tensors, is as it was."""

    def __init__(
        self,
        inventory: Inventory,
        layout: Layout,
        ignore: Sequence[str],
        *,
        holds: Callable[[], bool] = lambda: True,
        plain_is_whole: bool = False,
        adapters: Adapters | None = None,
    ) -> None:
        self.inventory, self._holds, self._plain_is_whole = inventory, holds, plain_is_whole
        self.factors = dict(adapters.factors) if adapters else {}
        self.factor_buffers = adapters.buffers if adapters else {}
        self.devices = [*(buffer.device for buffer in inventory.buffers), *self.factor_buffers]
        """Each buffer's: the model's own, then one a device for any factors, then one for its `tables`."""
        self.tables = {device: len(self.devices) + n for n, device in enumerate(dict.fromkeys(self.devices))}
        self.devices += self.tables
        tensors = {name: spec for name, spec in layout.tensors.items() if not matches(name, ignore)}
        self.layout = Layout(tensors, [piece for piece in layout.pieces if piece.tensor in tensors])
        self.buffers = {piece.view.buffer for piece in self.layout.pieces}
        self.buffers |= {shard.view.buffer for one in self.factors.values() for shard, _ in one.shards}
        empty = {entry.local.view.buffer for entry in inventory.entries if not entry.boxes}
        self._watch = Watch(inventory, self.buffers | empty)
        self.writes = self._watch.writes

    def addresses(self) -> np.ndarray | None:
        """Where the buffers are now, or None if the layout no longer holds."""
        if not self._holds():
            return None
        addresses = self._watch.addresses()
        if addresses is None:
            reshard(self.inventory.holder)
            addresses = self._watch.addresses()
        return addresses

    def replicated(self) -> dict[str, Region]:
        """The plain matrices, which should be the same on every rank that has them.

        Vectors are left out because some, such as running statistics, differ between true replicas.
        """
        return {
            entry.name: entry.local
            for entry in (self.inventory.entries if self._plain_is_whole else ())
            if len(entry.shape) > 1 and entry.local.view.buffer in self.buffers and 0 not in entry.shape
            if entry.shape == entry.local.size and not is_dtensor(entry.container[entry.key])
        }

    def steady_pieces(self) -> list[Piece]:
        """Those of an adapted model's tensors that may well not change. Only their digests can say so."""
        if not self.factor_buffers:
            return []
        trained = {e.local.view.buffer for e in self.inventory.entries if is_trained(e)}
        moving = {p.tensor for p in self.layout.pieces if p.delta or p.view.buffer in trained}
        return [piece for piece in self.layout.pieces if piece.tensor not in moving]

    def names_on(self, buffers: set[int]) -> set[str]:
        return {entry.name for entry in self.inventory.entries if entry.local.view.buffer in buffers}
