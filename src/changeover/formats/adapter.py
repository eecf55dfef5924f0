"""A LoRA adapter as a checkpoint of its own: two tensors for each linear layer that it adapts.

They are called `LAYER.lora_A` and `LAYER.lora_B*SCALE`. The scale is in the name so that it is part of the
layout: a change of it makes a new plan, and no engine can pair a version with another's scale.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from changeover.errors import MismatchError, some
from changeover.layout.records import WIDE, Spec


class Pair(NamedTuple):
    """What an adapter adds to one layer's weight: `scale` times the tensor `b` times the tensor `a`."""

    a: str
    b: str
    scale: float
    rank: int
    inputs: int
    outputs: int


def factor_names(layer: str, scale: float) -> tuple[str, str]:
    return f"{layer}.lora_A", f"{layer}.lora_B*{scale!r}"


def pairs_in(tensors: Mapping[str, Spec]) -> dict[str, Pair]:
    """By layer. Raises unless every tensor is half of a pair."""
    pairs = {}
    for b, spec in tensors.items():
        layer, _, text = b.rpartition(".lora_B*")
        try:
            scale, (outputs, rank), a = float(text), spec.shape, factor_names(layer, 0)[0]
            same_rank, inputs = tensors[a].shape
        except (KeyError, ValueError):
            continue
        if rank == same_rank > 0 and math.isfinite(scale) and {spec.dtype, tensors[a].dtype} <= {*WIDE}:
            pairs[layer] = Pair(a, b, scale, rank, inputs, outputs)
    odd = sorted(tensors.keys() - {name for pair in pairs.values() for name in pair[:2]})
    if odd or not pairs:
        raise MismatchError(
            f"the trainer sends {some(odd) if odd else 'nothing'}, where the engine expects both factors of "
            "each layer's adapter, in float32, bfloat16 or float16, with a finite scale; check the adapter, "
            "and that ignore= leaves out no single factor",
            tensors=odd,
        )
    return pairs
