"""A mirror as a Sender's model, which is how `changeover push` passes a store's versions on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from changeover.layout.inventory import Holder, Inventory
from changeover.layout.records import Layout, Piece
from changeover.plan.copies import Copy
from changeover.sources.base import Source
from changeover.store.mirror import Mirror, refuse_rounded


class MirrorSource(Source):
    def __init__(self, mirror: Mirror, ignore: Sequence[str]) -> None:
        super().__init__(mirror, ignore)
        self._tensors = {"the store's weights": mirror.values}

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        return cls(model, ignore) if isinstance(model, Mirror) else None

    def tensors(self) -> Holder:
        return self._tensors

    def layout(self, inventory: Inventory) -> Layout:
        manifest, tiles = self.model.contents.manifest, defaultdict(list)
        for tile in self.model.pieces:
            tiles[tile.tensor].append(tile)
        names = [*tiles, *manifest.aliases]
        pieces = [Piece(n, tile.box, tile.view) for n in names for tile in tiles[manifest.aliases.get(n, n)]]
        return Layout(manifest.tensors, pieces)

    def admit(self, copies: Iterable[Copy], measured: bool) -> None:
        # Scales are float32 whatever their matrix is, and have names of their own.
        refuse_rounded(self.model.contents, ((name, c.target.dtype) for c in copies for name in c.tensors))
