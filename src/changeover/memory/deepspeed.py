"""Where DeepSpeed keeps a model's partitions, gradients and optimizer state.

It never resizes their storages, so `Offload` moves them all, whichever optimizer steps them. DeepSpeed's
private names are used here and in `sources/deepspeed.py`. Checked against 0.20.4. Nothing here imports it.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from changeover.errors import ChangeoverError


def engines_in(model: object) -> list[Any]:
    package = sys.modules.get("deepspeed.runtime.engine")
    if package is None or not isinstance(model, nn.Module):
        return []
    return [module for module in model.modules() if isinstance(module, package.DeepSpeedEngine)]


def partition_of(tensor: torch.Tensor) -> torch.Tensor:
    """Under ZeRO-3 a parameter is empty, or a gathered copy, and its values are in this other tensor."""
    partition = getattr(tensor, "ds_tensor", None)
    return tensor if partition is None else partition


def inner_optimizers(optimizer: object) -> list[Any] | None:
    """The torch optimizers in one of DeepSpeed's. None for anything else."""
    package = sys.modules.get("deepspeed.runtime.base_optimizer")
    if package is None:
        return None
    if isinstance(optimizer, sys.modules["deepspeed.runtime.zero.parameter_offload"].DeepSpeedZeRoOffload):
        return []  # what a ZeRO-3 engine that isn't trained has in an optimizer's place
    if not isinstance(optimizer, package.DeepSpeedOptimizer):
        return None
    inner = (vars(optimizer).get(name) for name in ("optimizer", "backup_optimizer"))
    return [one for one in inner if isinstance(one, torch.optim.Optimizer)]


def wrappers_of(model: object) -> list[Any]:
    """DeepSpeed's optimizers of a model, which may have been taken out of its engine."""
    if "deepspeed.runtime.engine" not in sys.modules or not isinstance(model, nn.Module):
        return []
    found = [engine.optimizer for engine in engines_in(model)]
    found += (vars(p).get(name) for p in model.parameters() for name in ("_z3_optimizer", "_zero_optimizer"))
    return [one for one in dict.fromkeys(found) if inner_optimizers(one) is not None]


def range_of(parameter: Any) -> tuple[int, int]:
    """(start, count). The last ranks' partitions end in padding."""
    size = parameter.ds_tensor.ds_numel
    start = min(size * torch.distributed.get_rank(parameter.ds_process_group), parameter.ds_numel)
    return start, min(size, parameter.ds_numel - start)


def compare_gathered(parameters: dict[str, Any]) -> None:
    """Inside GatheredParameters, a write reaches only the gathered copy, and a sync reads the partition."""
    if not parameters:
        return
    gathered = sys.modules["deepspeed.runtime.zero.partition_parameters"].ZeroParamStatus.AVAILABLE
    for name, parameter in parameters.items():
        if parameter.ds_status is gathered and parameter.numel() == parameter.ds_numel:
            start, count = range_of(parameter)
            copy = parameter.detach().reshape(-1)[start : start + count]
            own = parameter.ds_tensor[:count].to(copy)
            if not torch.equal(copy.view(torch.uint8), own.view(torch.uint8)):
                raise ChangeoverError(
                    f"{name} is gathered, and has been changed since, so its partition is out of date; sync "
                    "outside GatheredParameters, and leave adapters unmerged, since the sync merges them",
                    tensors=[name],
                )


def release_gathered(model: nn.Module) -> None:
    """ZeRO-3 keeps small parameters gathered, and others that it expects to need soon."""
    for wrapper in wrappers_of(model):
        if hasattr(wrapper, "empty_partition_cache"):
            compare_gathered({name: p for name, p in model.named_parameters() if partition_of(p) is not p})
            wrapper.empty_partition_cache()


def trained_weights(model: object) -> list[torch.Tensor]:
    """Its optimizers step flat copies of the parameters, and not the parameters themselves."""
    if not isinstance(model, nn.Module) or not any(map(inner_optimizers, wrappers_of(model))):
        return []
    return [partition_of(parameter) for parameter in model.parameters() if parameter.requires_grad]


def master_weights(model: object) -> list[torch.Tensor]:
    """Those that the torch optimizer doesn't list. ZeRO-3 shows it one at a time, during a step."""
    return list(_held(model, "fp32_partitioned_groups_flat", "fp32_groups_flat"))


def gradient_buffers(model: object) -> list[torch.Tensor]:
    """The buffers that outlive a step, and that the next backward pass overwrites or expects to be zeros."""
    found = list(_held(model, "grad_partitions_flat_buffers", "fp32_groups_gradients_flat"))
    for wrapper in wrappers_of(model):
        if hasattr(wrapper, "fp32_partitioned_groups_flat"):  # only ZeRO-3 keeps its buckets
            found += _tensors([bucket.buffer for bucket in wrapper.ipg_buckets.values()])
    return [buffer for buffer in found if buffer.is_cuda or not torch.cuda.is_initialized()]


def accumulated_gradients(model: object) -> list[torch.Tensor]:
    """What ZeRO-1 and 2 hold between a backward pass and a step. A step frees them all."""
    if not isinstance(model, nn.Module) or not wrappers_of(model):
        return []
    on_parameters = [[p.grad, vars(p).get("grad_accum")] for p in model.parameters()]
    return [*_tensors(on_parameters), *_held(model, "averaged_gradients", "all_grad_tensors")]


def _held(model: object, *names: str) -> Iterator[torch.Tensor]:
    return _tensors([vars(wrapper).get(name) for wrapper in wrappers_of(model) for name in names])


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
