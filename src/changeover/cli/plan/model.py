"""A model's checkpoint tensors, each with the way that tensor parallelism customarily cuts it."""

import re
from math import prod
from typing import Literal, NamedTuple

from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.job import Job
from changeover.errors import ChangeoverError
from changeover.layout.boxes import Box, Shape, whole
from changeover.layout.records import Spec, dtype_name, itemsize

Role = Literal["vocabulary", "q", "k", "v", "rows", "columns", "whole"]
_ROLES: tuple[tuple[Role, str], ...] = (
    ("vocabulary", r"(embed_tokens|embeddings?|wte|lm_head)\.weight$"),
    ("whole", r"norm|\.(gate|router|shared_expert_gate)\.|_a_proj|\.(o_proj|down_proj|w2)\.bias$"),
    ("q", r"\.q_proj\."),
    ("k", r"\.k_proj\."),
    ("v", r"\.v_proj\."),
    ("columns", r"\.(o_proj|out_proj|down_proj|w2|fc2|dense|dense_4h_to_h)\.weight$"),
)


class Tensor(NamedTuple):
    name: str
    spec: Spec
    role: Role
    layer: int | None
    expert: int | None

    @property
    def nbytes(self) -> int:
        return prod(self.spec.shape) * itemsize(self.spec.dtype)


class Model:
    def __init__(self, name: str, layers: int | None, trust_remote_code: bool) -> None:
        blueprint = Blueprint(Job(name, layers, trust_remote_code, False, 1, 1, 1))
        if not hasattr(blueprint.module, "config"):
            raise ChangeoverError(
                f"{name} isn't a model. Give a preset, a config.json, a folder or a hub name."
            )
        config = blueprint.module.config.get_text_config()  # type: ignore[operator, union-attr]
        self.tensors = [_describe(n, tuple(t.shape), dtype_name(t.dtype)) for n, t in blueprint.checkpoint()]
        self.layers = 1 + max((t.layer for t in self.tensors if t.layer is not None), default=0)
        self.experts = 1 + max((t.expert for t in self.tensors if t.expert is not None), default=-1)
        self.heads: int = getattr(config, "num_attention_heads", 1)
        self.kv_heads: int = getattr(config, "num_key_value_heads", None) or self.heads
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self.latent: int = (getattr(config, "kv_lora_rank", 0) or 0) + getattr(config, "qk_rope_head_dim", 0)
        """The elements that MLA caches for a token in a layer. Otherwise 0."""
        self.tied = not any("lm_head" in tensor.name for tensor in self.tensors)

    def cache_bytes(self, tp: int) -> int:
        """For one token, on one engine rank, in 16 bits."""
        return 2 * self.layers * (self.latent or 2 * max(self.kv_heads // tp, 1) * self.head_size)


def _describe(name: str, shape: Shape, dtype: str) -> Tensor:
    layer, expert = re.search(r"\.(?:layers|h|blocks)\.(\d+)\.", name), re.search(r"\.experts\.(\d+)\.", name)
    if ".experts." in name and expert is None:
        raise ChangeoverError(f"{name} holds all experts in one tensor, which plan can't describe.")
    plain: Role = "rows" if len(shape) > 1 or name.endswith(".bias") else "whole"
    role = next((role for role, pattern in _ROLES if re.search(pattern, name)), plain)
    return Tensor(
        name, Spec(shape, dtype), role, int(layer[1]) if layer else None, int(expert[1]) if expert else None
    )


def rows(tensor: Tensor, start: int, stop: int) -> list[Box]:
    """Those of them that it has."""
    start, stop = max(start, 0), min(stop, tensor.spec.shape[0])
    return [((start, stop - start, 1), *whole(tensor.spec.shape[1:]))] if start < stop else []


def share(tensor: Tensor, rank: int, size: int, padding: int, option: str) -> list[Box]:
    """One of `size` equal shares. A vocabulary is first padded to a multiple of `padding`."""
    shape, dim = tensor.spec.shape, int(tensor.role == "columns")
    if tensor.role == "whole" or size == 1:
        return [whole(shape)]
    length = -(-shape[0] // padding) * padding if tensor.role == "vocabulary" else shape[dim]
    if length % size:
        raise ChangeoverError(
            f"{option}={size} doesn't divide the {length} {('rows', 'columns')[dim]} of {tensor.name}."
        )
    step = length // size
    if dim:
        return [((0, shape[0], 1), (rank * step, step, 1), *whole(shape[2:]))]
    return rows(tensor, rank * step, (rank + 1) * step)
