"""The tensors that a module, an optimizer or a collection holds."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from changeover.errors import ChangeoverError
from changeover.layout.attributes import Attributes
from changeover.layout.inventory import local_of, reshard, walk
from changeover.memory import deepspeed, fsdp1

MAX_DEPTH = 16


class NamedTensor(NamedTuple):
    name: str
    tensor: torch.Tensor
    static: bool = False
    """It lies beside a module's weights and is in no checkpoint, as a rotary table does."""


def named_tensors(holder: Any, *, attributes: bool) -> list[NamedTensor]:
    """With `attributes`, also the tensors that a module has in plain attributes."""
    if not isinstance(holder, nn.Module | torch.optim.Optimizer | torch.Tensor | Mapping | list | tuple):
        raise ChangeoverError(
            f"can't adopt a {type(holder).__name__}; give a module, an optimizer, a tensor, or a list or "
            "mapping of those"
        )
    return list(_within(holder, "", attributes, MAX_DEPTH))


def users_in(holder: Any, depth: int = MAX_DEPTH) -> Iterator[nn.Module | torch.optim.Optimizer]:
    if isinstance(holder, nn.Module | torch.optim.Optimizer):
        yield holder
    elif depth and isinstance(holder, Mapping | list | tuple):
        for item in holder.values() if isinstance(holder, Mapping) else holder:
            yield from users_in(item, depth - 1)


def _within(value: Any, prefix: str, attributes: bool, depth: int) -> Iterator[NamedTensor]:
    if isinstance(value, torch.Tensor):
        yield NamedTensor(prefix[:-1], value)
    elif isinstance(value, nn.Module):
        yield from _of_module(value, prefix, attributes)
    elif isinstance(value, torch.optim.Optimizer):
        yield from _within(list(value.state.values()), prefix, attributes, depth)
    elif isinstance(value, Mapping | list | tuple):
        if not depth:
            raise ChangeoverError(
                f"{prefix[:-1]} is nested over {MAX_DEPTH} deep; pass its tensors in a list"
            )
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _within(item, f"{prefix}{key}.", attributes, depth - 1)


def _of_module(root: nn.Module, prefix: str, attributes: bool) -> Iterator[NamedTensor]:
    reshard(root)
    fsdp1.reshard(fsdp1.units_of(root))
    deepspeed.release_gathered(root)
    modules = list(walk(root, prefix))
    saved: list[tuple[str, torch.Tensor]] = []
    others: list[tuple[str, torch.Tensor]] = []
    for path, module in modules:
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                (others if name in module._non_persistent_buffers_set else saved).append(
                    (path + name, deepspeed.partition_of(tensor))
                )
    if attributes:
        others += [(name, container[key]) for name, (container, key) in Attributes(modules).tensors]
    yield from (NamedTensor(name, tensor) for name, tensor in saved)
    yield from (NamedTensor(name, tensor, static=bool(saved)) for name, tensor in others)


def storages_of(tensor: torch.Tensor) -> Iterator[torch.UntypedStorage]:
    """Those that have memory. A subclass, such as a DTensor or a quantised weight, has its parts'."""
    local: Any = local_of(tensor)
    if hasattr(local, "__tensor_flatten__"):
        for name in local.__tensor_flatten__()[0]:
            if isinstance(part := getattr(local, name), torch.Tensor):
                yield from storages_of(part)
        return
    plain = (
        local.layout == torch.strided and type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
    if plain and (local.is_cuda or local.is_cpu) and (storage := local.untyped_storage()).nbytes():
        yield storage
