"""Weights whose rows or columns an engine's loader puts in another order, as Llama 4's does for its rotary
kernel. The engines load an adapter as it is, so its product would be added to the wrong elements."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise

from changeover.engines.base.adapter import EngineAdapter
from changeover.layout.boxes import counts, extent
from changeover.layout.inventory import Inventory
from changeover.layout.records import Piece, Spec
from changeover.tracing.check import families_of
from changeover.tracing.sandbox import Engine
from changeover.tracing.trace import Trace


def rearranged_by(adapter: EngineAdapter, weights: Mapping[str, Spec]) -> set[str]:
    """Also those that the loader repeats, or computes on. It changes nothing in the engine.

    The loader may fail on a layer that is quantised or repacked, which then passes. So that this hides no
    other layer, each family has a trace of its own.
    """
    assert adapter.load_weights is not None
    engine = Engine(adapter.module, adapter.load_weights, Inventory(adapter.module, ["*"], attributes=True))
    families: dict[str, dict[str, Spec]] = defaultdict(dict)
    for name, family in families_of(weights).items():
        families[family][name] = weights[name]
    found: set[str] = set()
    placed: dict[tuple[str, int], list[Piece]] = defaultdict(list)
    for tensors in families.values():
        trace = Trace(engine, tensors)
        with suppress(Exception):
            trace.record()
        found.update(map(str, trace.symbols.untraceable))
        for piece in trace.recipe.layout.pieces:
            placed[piece.tensor, piece.view.buffer].append(piece)
    return found | {name for (name, _), pieces in placed.items() if not _in_order(pieces)}


def _in_order(pieces: list[Piece]) -> bool:
    if any(count > 1 and step != 1 for piece in pieces for _, count, step in piece.box):
        return False
    return all(
        first.box != second.box  # as where keys serve as values too
        and first.view.offset + extent(counts(first.box), first.view.strides) <= second.view.offset
        for first, second in pairwise(sorted(pieces, key=lambda piece: piece.box))
    )
