"""A module or a mapping of tensors as a source. DTensors say where their shards lie, and a transformers
model goes under the names of its checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import nn

from changeover.layout.inventory import Holder, Inventory, reshard
from changeover.layout.records import Layout
from changeover.sources.base import Source, open_source
from changeover.sources.shards import Shards
from changeover.tracing.conversion import converted_layout
from changeover.tracing.transformers import conversions
from changeover.tracing.transformers_tp import place_shards


class ModuleSource(Source):
    accepts = "an nn.Module, or a mapping of checkpoint names to tensors"
    precedence = -1  # most other kinds of model are modules too

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        return cls(model, ignore) if isinstance(model, nn.Module | Mapping) else None

    def layout(self, inventory: Inventory) -> Layout:
        return checkpoint_layout(self.model, inventory)

    def learn(self) -> Shards:
        reshard(self.model)
        # A module may have been changed in place since it was opened, as by adding adapters.
        source = cast(ModuleSource, open_source(self.model, None, self.ignore, among=ModuleSource))
        return source.shards(place_shards(self.model, Inventory(self.model, self.ignore), self.ignore))

    def shards(self, inventory: Inventory) -> Shards:
        return Shards(inventory, self.layout(inventory), self.ignore, plain_is_whole=True)


def checkpoint_layout(holder: Holder, inventory: Inventory) -> Layout:
    convert = next(conversions(holder), None)
    # If a conversion does arithmetic, state-dict names still reach another transformers model.
    return (convert and converted_layout(inventory, convert)) or inventory.layout()
