"""The layout of each rank of an engine that is only described: a loader on meta tensors, really traced."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from changeover.cli.layouts import Parallelism
from changeover.cli.plan.model import Model, Tensor, share
from changeover.errors import ChangeoverError
from changeover.layout.boxes import Box, counts
from changeover.layout.inventory import Inventory
from changeover.layout.records import Layout, dtype_named
from changeover.tracing.sandbox import Engine
from changeover.tracing.trace import Trace

KINDS = {kind: ["tp", "ep"] for kind in ("sglang", "vllm")}
_PADDING = 64


class Described:
    def __init__(self, model: Model, given: Parallelism, gpus: int) -> None:
        self._model, self.tp, self._ep = model, given.sizes["tp"], given.sizes["ep"]
        checks = [
            (f"tp={self.tp}", self.tp, gpus, "GPUs"),
            (f"tp={self.tp}", self.tp, model.heads, "attention heads"),
        ]
        checks += [(f"ep={self._ep}", self._ep, self.tp, "ranks of tp")]
        if self._ep > 1 and not model.experts:
            raise ChangeoverError("--engine: ep is for a model with experts, and this one has none.")
        for what, size, whole, of in (*checks, (f"ep={self._ep}", self._ep, model.experts, "experts")):
            if whole % size:
                raise ChangeoverError(f"--engine: {what} doesn't divide the {whole} {of}.")
        model.require_whole_heads("--engine", self.tp)

    def held(self, rank: int) -> list[tuple[Tensor, Box]]:
        return [(tensor, box) for tensor in self._model.tensors for box in self._boxes(tensor, rank)]

    def layout(self, rank: int) -> Layout:
        module = _Shard(self.held(rank))
        engine = Engine(module, module.load_weights, Inventory(module, attributes=True))
        trace = Trace(engine, {tensor.name: tensor.spec for tensor in self._model.tensors})
        trace.record()
        return trace.recipe.layout

    def _boxes(self, tensor: Tensor, rank: int) -> list[Box]:
        size = self.tp
        if tensor.expert is not None:
            size //= self._ep
            if tensor.expert * self._ep // self._model.experts != rank // size:
                return []
            rank %= size
        elif tensor.role in ("k", "v"):
            heads = min(self._model.attention[tensor.layer or 0].kv_heads, size)
            rank, size = rank * heads // size, heads  # a head isn't cut, but repeated
        return share(tensor, rank, size, max(_PADDING, size), "--engine: tp")


class _Shard(nn.Module):
    """Each layer's experts are stacked, as in serving engines."""

    def __init__(self, held: list[tuple[Tensor, Box]]) -> None:
        super().__init__()
        stacks = defaultdict(list)
        for tensor, box in held:
            stacks[re.sub(r"(?<=experts\.)\d+|\[\d+\]", "", tensor.name), box, tensor.spec.dtype].append(
                tensor.name
            )
        self.stacks, places = nn.ParameterList(), {}
        for (_, box, dtype), names in stacks.items():
            stack = torch.empty(len(names), *counts(box), dtype=dtype_named(dtype), device="meta")
            self.stacks.append(nn.Parameter(stack, requires_grad=False))
            places.update({name: (stack, number, box) for number, name in enumerate(names)})
        self._place = places.get  # a function, so that the module holds no more tensors than an engine's does

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            if place := self._place(name):
                stack, number, box = place
                for dim, (start, count, _) in enumerate(box):
                    tensor = tensor.narrow(dim, start, count) if count < tensor.shape[dim] else tensor
                stack[number].copy_(tensor)
