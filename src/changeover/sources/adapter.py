"""One LoRA adapter of a trainer, without its base, as the layout to send."""

from collections.abc import Mapping
from dataclasses import replace

from changeover.errors import ChangeoverError
from changeover.formats.adapter import factor_names
from changeover.formats.lora import Term
from changeover.layout.flat import by_slot
from changeover.layout.inventory import Inventory
from changeover.layout.records import Layout


def adapter_layout(terms: Mapping[str, Term], inventory: Inventory) -> Layout:
    """`terms` are by layer. The factors are sent as they lie, so no rank gathers anything."""
    entries = by_slot(inventory)
    factors = [
        replace(entries[id(held), key], name=name)
        for layer, term in terms.items()
        for name, (held, key) in zip(factor_names(layer, term.scale), (term.a, term.b), strict=True)
    ]
    return inventory.with_entries(factors).layout()


def no_adapter(model: object) -> ChangeoverError:
    return ChangeoverError(
        f"adapter= is for a model with LoRA, and this {type(model).__name__} has none; leave it out"
    )
