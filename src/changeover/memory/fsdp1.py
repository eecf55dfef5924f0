"""What FSDP1 keeps beside its shards: gathered parameters, and flat gradients.

Its private names are used here and in `sources/fsdp1.py`. Checked against torch 2.11 and 2.13.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from changeover.errors import ChangeoverError


def units_of(model: object) -> list[Any]:
    """The FullyShardedDataParallel modules that have a flat parameter."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package is None or not isinstance(model, nn.Module):
        return []
    kind = package.FullyShardedDataParallel
    return [module for module in model.modules() if isinstance(module, kind) and module._handle is not None]


@torch.inference_mode(False)
def reshard(units: Iterable[Any]) -> None:
    """After a forward pass the root keeps its gathered parameters, as all do under SHARD_GRAD_OP."""
    for unit in units:
        handle = unit._handle
        if (state := handle._training_state.name) != "IDLE":
            where = "summon_full_params" if state == "SUMMON_FULL_PARAMS" else "a forward or backward pass"
            raise ChangeoverError(
                f"the FSDP1 module around {type(unit.module).__name__} is inside {where}, where its shards "
                "may be out of date; call changeover outside it, since nothing needs to be gathered"
            )
        has_run = hasattr(handle.flat_param, "_local_shard")
        if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
            sys.modules["torch.distributed.fsdp._runtime_utils"]._reshard(unit, handle, True)


def drop_flat_gradients(model: object) -> None:
    """With use_orig_params, a flat gradient outlives its views until the next forward pass."""
    for unit in units_of(model):
        unit._handle._reset_flat_param_grad_info_if_needed()
