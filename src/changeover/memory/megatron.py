"""Where Megatron-Core keeps a model's weights, gradients and optimizer state.

Checked against Megatron-Core 0.19.2. Nothing here imports it.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from changeover.errors import UnsupportedError


def _is_a(value: object, module: str, name: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, getattr(loaded, name))


def chunks_of(model: object) -> list[nn.Module] | None:
    """A Megatron model's chunks, one for each virtual stage. None for anything else."""
    chunks: list[Any] = list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
    theirs = [_is_a(chunk, "megatron.core.transformer.module", "MegatronModule") for chunk in chunks]
    return chunks if chunks and all(theirs) else None


def inner_optimizers(optimizer: object) -> list[Any] | None:
    """The torch optimizers in one of Megatron's. None for anything else."""
    if not _is_a(optimizer, "megatron.core.optimizer.optimizer", "MegatronOptimizer"):
        return None
    if (links := getattr(optimizer, "chained_optimizers", None)) is not None:
        return [inner for link in links for inner in inner_optimizers(link) or [link]]
    inner = getattr(optimizer, "optimizer", None)  # a rank with nothing to train has none
    return [] if inner is None else [inner]


def replicators(model: object) -> Iterator[Any]:
    for chunk in chunks_of(model) or ():
        if hasattr(chunk, "expert_parallel_buffers"):
            yield chunk


def gradient_buffers(model: object) -> list[torch.Tensor]:
    """The flat buffers that `main_grad`s are views of, unless the weights live there too."""
    found = []
    for chunk in replicators(model):
        if chunk.ddp_config.nccl_ub:
            raise UnsupportedError(
                "buffers that are registered with NCCL can't be offloaded; turn nccl_ub off"
            )
        for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
            if getattr(buffer, "shared_buffer", None) is None:
                found.append(buffer.grad_data)
    return found


def is_trained(parameter: torch.Tensor) -> bool:
    """Megatron's optimizers step copies or slices of a parameter, and not the parameter itself."""
    return parameter.requires_grad and hasattr(parameter, "main_grad")


def master_of(parameter: torch.Tensor) -> torch.Tensor | None:
    return getattr(parameter, "main_param", None)


def finish_gathers(model: object) -> None:
    """With overlap_param_gather, a step leaves other ranks' updates out of the weights until the next forward
    pass. Collective."""
    for chunk in replicators(model):
        if not chunk.ddp_config.overlap_param_gather:
            continue
        if not chunk.ddp_config.use_distributed_optimizer:
            raise UnsupportedError(
                "without the distributed optimizer's layout, overlap_param_gather gathers into the gradient "
                "buffers, which may be live or asleep; turn use_distributed_optimizer on, or the overlap off"
            )
        groups = (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)
        due = [group for group in groups if not group.param_gather_dispatched]
        with torch.no_grad():
            chunk.start_param_sync(force_sync=True)
        # Only a backward pass clears this. If a step is still to come, the forward pass after it must gather.
        for group in due:
            group.param_gather_dispatched = False
