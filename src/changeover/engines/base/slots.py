"""The interface to an engine's slots for LoRA adapters, on one rank."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Target(NamedTuple):
    """A linear layer that the engine can adapt, as a checkpoint has it: whole, and not fused."""

    name: str
    inputs: int
    outputs: int
    fused: tuple[str, ...]
    """The targets that are one layer in the engine, this one among them."""


@dataclass(frozen=True)
class Lora:
    """One version of an adapter, in host memory. All its layers have the same rank and scale."""

    rank: int
    scale: float
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]]
    """A and B, by target. A fused layer has all its parts or none."""

    def tensors(self) -> dict[str, torch.Tensor]:
        """Under the names that they have in PEFT's files."""
        return {
            f"base_model.model.{name}.lora_{side}.weight": tensor
            for name, pair in self.factors.items()
            for side, tensor in zip("AB", pair, strict=True)
        }

    def config(self) -> dict[str, Any]:
        leaves = sorted({name.rpartition(".")[2] for name in self.factors})
        alpha = self.scale * self.rank
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": alpha, "target_modules": leaves}


class Slots(ABC):
    """The engine keeps each adapter in host memory, and copies it into a slot whenever a batch needs it. So
    it is given a new host copy, and does that copying itself."""

    device: torch.device
    dtype: torch.dtype
    max_rank: int
    targets_option: str
    """The engine's option that says which layers have slots."""

    @abstractmethod
    def targets(self) -> Iterator[Target]: ...

    def check(self, name: str) -> None:  # noqa: B027
        """Raise if an adapter can't be served under this name."""

    @abstractmethod
    def load(self, name: str, lora: Lora) -> None:
        """Put it into a slot now, in place of any earlier version. It has to outlast an eviction."""

    @abstractmethod
    def unload(self, name: str) -> None:
        """Harmless to repeat, and after a `load` that failed."""


def targets_in(layer: Any, parts: Sequence[str]) -> Iterator[Target]:
    """`layer` is a linear layer of SGLang's or vLLM's, which name their sizes alike."""
    if hasattr(layer, "total_num_kv_heads"):  # its `output_sizes` count each copy of a replicated head
        heads, size = layer.total_num_kv_heads, layer.head_size
        widths = [layer.total_num_heads * size, heads * size, heads * layer.v_head_size]
    else:
        widths = list(getattr(layer, "output_sizes", None) or [layer.output_size])
    widths = [sum(widths)] if len(parts) == 1 else widths
    if len(widths) == len(parts):
        for part, width in zip(parts, widths, strict=True):
            # The engines fold MLA's kv_b_proj into attention, so its slot is bypassed when they decode.
            if not part.endswith(".kv_b_proj"):
                yield Target(part, layer.input_size, width, tuple(parts))
