"""A model's checkpoint tensors, each with the way that tensor parallelism customarily cuts it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any, Literal, NamedTuple

from changeover.cli.bench.blueprint import Blueprint, require_few
from changeover.cli.bench.job import Job
from changeover.errors import ChangeoverError
from changeover.layout.boxes import Box, Shape, whole
from changeover.layout.records import Spec, dtype_name, itemsize

Role = Literal["vocabulary", "q", "k", "v", "rows", "columns", "whole", "tower"]
_ROLES: tuple[tuple[Role, str], ...] = (
    ("vocabulary", r"(embed_tokens|embeddings?|wte|lm_head)\.weight$"),
    ("whole", r"norm|\.(gate|router|shared_expert_gate)\.|_a_proj|\.(o_proj|down_proj|w2)\.bias$"),
    ("q", r"\.q_proj\."),
    ("k", r"\.k_proj\."),
    ("v", r"\.v_proj\."),
    ("columns", r"\.(o_proj|out_proj|down_proj|w2|fc2|dense|dense_4h_to_h)\.weight$"),
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_UNCACHED = ("linear_attention", "mamba", "conv", "recurrent", "moe", "mlp")
"""The types of layer that keep nothing for each token."""


class Attention(NamedTuple):
    kv_heads: int
    head_size: int
    latent: int
    """The elements that MLA caches for a token. Otherwise 0."""
    window: int | None
    """The most tokens of a sequence that the layer caches, if there is a limit."""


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
        module: Any = blueprint.module
        config = module.config.get_text_config()
        towers, stacked = _towers(module), max(getattr(config, n, 0) or 0 for n in _EXPERT_COUNTS)
        found = list(blueprint.checkpoint(names=(n for n in blueprint.names() if n not in towers)))
        require_few(name, sum(stacked if _is_stack(n, t.shape, stacked) else 1 for n, t in found))
        self.tensors = [
            Tensor(n, _spec(t), "tower", None, None)
            for n, t in blueprint.checkpoint(names=(n for n in blueprint.names() if n in towers))
        ]
        """With experts that the checkpoint stacks taken apart."""
        self.count = len(self.tensors) + len(found)
        for n, t in found:
            tensor = _describe(n, _spec(t))
            self.tensors += (
                _unstack(tensor, config.hidden_size) if _is_stack(n, t.shape, stacked) else [tensor]
            )
        self.layers = 1 + max((t.layer for t in self.tensors if t.layer is not None), default=0)
        self.experts = 1 + max((t.expert for t in self.tensors if t.expert is not None), default=-1)
        self.heads: int = getattr(config, "num_attention_heads", 1)
        self.attention = [_attention(config, layer) for layer in range(self.layers)]
        self.projections: dict[int | None, dict[Role, int]] = defaultdict(dict)
        """By layer, the rows of its queries, keys and values."""
        for tensor in self.tensors:
            if tensor.role in ("q", "k", "v"):
                self.projections[tensor.layer][tensor.role] = tensor.spec.shape[0]
        self.tied = not any("lm_head" in tensor.name for tensor in self.tensors)

    def require_whole_heads(self, option: str, tp: int) -> None:
        for heads in sorted({layer.kv_heads for layer in self.attention}):
            if heads % tp and tp % heads:
                raise ChangeoverError(
                    f"{option}: neither of tp={tp} and the {heads} KV heads divides the other."
                )

    def cache_bytes(self, tp: int, context: int) -> int:
        """For one sequence of `context` tokens, on one engine rank, in 16 bits."""
        return 2 * sum(
            (context if window is None else min(window, context)) * (latent or 2 * max(heads // tp, 1) * size)
            for heads, size, latent, window in self.attention
        )


def _towers(module: Any) -> set[str]:
    """What a multimodal model's state dict has beside its language model."""
    if module.config.get_text_config() is module.config:
        return set()
    parts = filter(None, (module.get_decoder(), module.get_output_embeddings()))
    language = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    return {name for name, tensor in module.state_dict(keep_vars=True).items() if id(tensor) not in language}


def _attention(model: Any, layer: int) -> Attention:
    """A model's layers may differ in their type, and in any field."""
    config = each[layer] if (each := getattr(model, "per_layer_config", None)) else model

    def field(name: str) -> Any:
        return getattr(config, name, None)

    heads = field("num_attention_heads")
    kinds = field("layer_types") or field("layers_block_type") or ()
    kind = kinds[layer] if layer < len(kinds) else None
    windows = {
        "sliding_attention": field("sliding_window"),
        "chunked_attention": field("attention_chunk_size"),
    }
    window = windows.get(kind or "sliding_attention") or None
    full = not each and kind == "full_attention"  # older transformers gives these layers fields of their own
    fewer = full and field("attention_k_eq_v") and field("num_global_key_value_heads")
    borrows = layer >= model.num_hidden_layers - (field("num_kv_shared_layers") or 0)
    return Attention(
        kv_heads=fewer or field("num_key_value_heads") or heads or 1,
        head_size=(full and field("global_head_dim"))
        or field("head_dim")
        or config.hidden_size // (heads or 1),
        latent=rank + (field("qk_rope_head_dim") or 0) if (rank := field("kv_lora_rank")) else 0,
        window=0 if not heads or kind in _UNCACHED or borrows else window,
    )


def _spec(tensor: Any) -> Spec:
    return Spec(tuple(tensor.shape) or (1,), dtype_name(tensor.dtype))


def _describe(name: str, spec: Spec) -> Tensor:
    layer, expert = re.search(r"\.(?:layers|h|blocks)\.(\d+)\.", name), re.search(r"\.experts\.(\d+)\.", name)
    plain: Role = "rows" if spec.shape[0] > 1 and (len(spec.shape) > 1 or name.endswith(".bias")) else "whole"
    role = next((role for role, pattern in _ROLES if re.search(pattern, name)), plain)
    return Tensor(name, spec, role, int(layer[1]) if layer else None, int(expert[1]) if expert else None)


def _is_stack(name: str, shape: Shape, experts: int) -> bool:
    """Whether it holds a matrix or a bias for each expert."""
    named = re.search(r"\.experts\.\D", name) or (len(shape) == 3 and "moe" in name)
    return bool(named) and len(shape) > 1 and shape[0] == experts


def _unstack(stack: Tensor, hidden: int) -> Iterator[Tensor]:
    """Stacks lie either way round, and the side that isn't the hidden size is cut."""
    experts, *shape = stack.spec.shape
    role: Role = "rows"
    if len(shape) == 1 and "down" in stack.name:
        role = "whole"
    elif len(shape) == 2 and shape[0] == hidden:
        role = "columns"
    spec = Spec(tuple(shape), stack.spec.dtype)
    return (Tensor(f"{stack.name}[{expert}]", spec, role, stack.layer, expert) for expert in range(experts))


def rows(tensor: Tensor, start: int, stop: int) -> list[Box]:
    """Those of them that it has."""
    start, stop = max(start, 0), min(stop, tensor.spec.shape[0])
    return [((start, stop - start, 1), *whole(tensor.spec.shape[1:]))] if start < stop else []


def share(tensor: Tensor, rank: int, size: int, padding: int, option: str) -> list[Box]:
    """One of `size` equal shares. A vocabulary is first padded to a multiple of `padding`."""
    shape, dim = tensor.spec.shape, int(tensor.role == "columns")
    if tensor.role in ("whole", "tower") or size == 1:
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
