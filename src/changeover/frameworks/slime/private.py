"""All that touches slime's names. Checked against its commit 624b824, of 21 August 2026."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from changeover.errors import UnsupportedError
from changeover.frameworks.slime.releases import ACTOR, COMMON, CONVERT, REMEDY, UPDATERS, misfit
from changeover.sources.export import Alone, Exported

_SHARDING = ("tensor_model_parallel", "partition_dim", "partition_stride", "parallel_mode")


def replace_updaters(updater: type) -> None:
    """The actor looks its updater's class up by name, after it has called our hook."""
    if reason := misfit():
        raise UnsupportedError(f"{reason} {REMEDY}")
    for name in UPDATERS:
        setattr(import_module(ACTOR), name, updater)


def urls_of(engines: list[Any]) -> list[Any]:
    return list(import_module("ray").get([engine.get_url.remote() for engine in engines], timeout=600))


class Weights:
    """The actor's shards, as a model whose export is slime's own gather and conversion.

    slime keeps a copy of them on the host. That is read if the model is off the GPU, or holds another's
    weights just now, such as the reference's.
    """

    def __init__(
        self, args: Any, chunks: Any, copies: Callable[[], Mapping[str, torch.Tensor]], kind: str
    ) -> None:
        self._args, self._chunks, self._copies, self._kind = args, chunks, copies, kind
        self._actor = inspect.getclosurevars(copies).nonlocals.get("self")
        self._sharding = {
            name: {key: getattr(tensor, key) for key in _SHARDING if hasattr(tensor, key)}
            for name, tensor in self._live().items()
            # The last stage has a copy of a tied embedding.
            if args.untie_embeddings_and_output_weights or not name.endswith("output_layer.weight")
        }
        gather = import_module(COMMON).all_gather_param
        alone = gather.__globals__ | {"dist": SimpleNamespace(all_gather=_gather_alone)}
        self._gather = FunctionType(gather.__code__, alone)
        self._held = nn.Module()
        self.model = Exported([self._held], lambda: self._export, self._choose)

    def _live(self) -> dict[str, torch.Tensor]:
        return dict(import_module(COMMON).named_params_and_buffers(self._args, self._chunks))

    def _choose(self) -> None:
        is_actor = getattr(self._actor, "_active_model_tag", None) == "actor"
        tensors = self._live() if is_actor and not self._args.offload_train else self._copies()
        self._held._buffers.update({name.replace(".", "/"): tensors[name] for name in self._sharding})

    def _export(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for key, tensor in tensors.items():
            name, shard = key.partition(".")[2].replace("/", "."), tensor.detach()
            vars(shard).update(self._sharding[name])
            # With no quantisation: the sync does that, as the engine asks for it.
            yield from import_module(CONVERT).convert_to_hf(
                self._args, self._kind, name, self._gather(name, shard)
            )


def _gather_alone(outputs: list[torch.Tensor], own: torch.Tensor, group: Any) -> None:
    Alone(dist.get_rank(group), len(outputs)).allgather([outputs], [own])
