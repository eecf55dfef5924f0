"""A module or a mapping of tensors as a source. DTensors say where their shards lie, and a transformers
model goes under the names of its checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from torch import nn

from changeover.layout.inventory import Holder, Inventory, reshard, unwrap
from changeover.layout.records import Layout
from changeover.sources.adapter import no_adapter
from changeover.sources.base import Source, open_source
from changeover.sources.shards import Shards
from changeover.tracing.conversion import converted_layout
from changeover.tracing.transformers import conversions
from changeover.tracing.transformers_tp import place_shards

_VALUE_HEADS = [("pretrained_model", "v_head"), ("policy", "value_model")]
"""What TRL's two wrappers for PPO call the policy, and the part that estimates values."""


class ModuleSource(Source):
    accepts = "an nn.Module, or a mapping of checkpoint names to tensors"
    precedence = -1  # most other kinds of model are modules too
    takes_adapter = True  # it may be given one later

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        return cls(model, ignore) if isinstance(model, nn.Module | Mapping) else None

    def layout(self, inventory: Inventory) -> Layout:
        return checkpoint_layout(self.model, inventory)

    def learn(self) -> Shards:
        reshard(self.model)
        inventory = place_shards(self.model, Inventory(self.model, self.ignore), self.ignore)
        return module_shards(self.model, inventory, self.ignore, self.adapter)

    def shards(self, inventory: Inventory) -> Shards:
        if self.adapter is not None:
            raise no_adapter(self.model)
        return Shards(inventory, self.layout(inventory), self.ignore, plain_is_whole=True)


def module_shards(model: Holder, inventory: Inventory, ignore: Sequence[str], adapter: str | None) -> Shards:
    """From a model's inventory, however it is sharded. A value head is left out, since no engine has one."""
    while isinstance(model, nn.Module) and (name := _policy_in(unwrap(model))) is not None:
        model, prefix = unwrap(model).get_submodule(name), f"{name}."
        inner = [entry for entry in inventory.entries if entry.name.startswith(prefix)]
        inventory = inventory.with_entries([replace(e, name=e.name.removeprefix(prefix)) for e in inner])
    # It may have been changed in place since it was opened, as by adding adapters.
    return cast(ModuleSource, open_source(model, None, ignore, ModuleSource, adapter)).shards(inventory)


def _policy_in(module: nn.Module) -> str | None:
    return next((policy for policy, value in _VALUE_HEADS if {policy, value} <= module._modules.keys()), None)


def checkpoint_layout(holder: Holder, inventory: Inventory) -> Layout:
    convert = next(conversions(holder), None)
    # If a conversion does arithmetic, state-dict names still reach another transformers model.
    return (convert and converted_layout(inventory, convert)) or inventory.layout()
