"""The tensors that a module or mapping holds on this rank, and the buffers behind them."""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import nn

from changeover.errors import ChangeoverError, UnsupportedError, some
from changeover.layout.attributes import Attributes, Nest, Slot
from changeover.layout.boxes import Box, Shape, Strides, whole
from changeover.layout.dtensor import local_boxes
from changeover.layout.records import Layout, Piece, Region, Spec, View, region_of

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_REGISTRIES = ("_parameters", "_buffers", "_modules")
Holder = nn.Module | Mapping[str, torch.Tensor]


@dataclass(frozen=True, slots=True)
class Entry:
    """One named tensor. It says where to find the tensor, and doesn't keep it alive."""

    name: str
    container: Any
    key: str | int
    saved: bool
    """A parameter or persistent buffer: what a checkpoint holds."""
    shape: Shape
    """The shape of the whole tensor, across ranks."""
    local: Region
    boxes: tuple[tuple[Box, int, Strides], ...]
    """The boxes that this rank holds, each with its offset and strides in the buffer."""


@dataclass(frozen=True, slots=True)
class Buffer:
    device: torch.device
    nbytes: int


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes a second, and nobody holds one before it has been imported.
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(value, package.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def _wrapped_name(module: nn.Module) -> str | None:
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", nn.DataParallel)
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel, engine)):
        return "module"
    return next((name for name in _WRAPPER_NAMES if name in module._modules), None)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any DDP, FSDP1, DeepSpeed, compile and activation-checkpointing wrappers."""
    while (name := _wrapped_name(module)) is not None:
        module = module.get_submodule(name)
    return module


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under every name it has, with the wrappers' names left out of the prefix."""
    yield prefix, module
    wrapped = _wrapped_name(module)
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, prefix if name == wrapped else f"{prefix}{name}.")


class Inventory:
    """A snapshot of names, geometry and addresses. With `attributes`, of unsaved tensors too.

    What isn't a plain tensor is refused, unless its name is `excused`.
    """

    def __init__(
        self,
        holder: Holder,
        excused: Sequence[str] = (),
        *,
        attributes: bool = False,
    ) -> None:
        self.holder, self._excused = holder, excused
        self.entries: list[Entry] = []
        self.buffers: list[Buffer] = []
        self.containers: list[Any] = []
        """Adding a parameter, buffer or module makes one of these longer."""
        self.fixtures: list[Slot] = []
        """The slots that hold None, or lead to tensors as a submodule does."""
        self.nests: list[Nest] = []
        self._numbers: dict[int, int] = {}
        self._addresses: list[int] = []
        self._odd: dict[str, str] = {}
        if isinstance(holder, nn.Module):
            for prefix, module in walk(holder):
                self._add_module(prefix, module, attributes)
            if attributes:
                self._add_attributes(Attributes(walk(holder)))
        else:
            self._add_mapping(holder)
        if self._odd:
            (name, kind), *others = self._odd.items()
            more = f", also for {some([other for other, _ in others], 3)}" if others else ""
            raise UnsupportedError(
                f"{name} is a sparse, quantised, lazily negated or subclassed tensor ({kind}), whose memory "
                f"isn't its values; use a plain dense tensor{more}",
                tensors=self._odd,
            )
        self.addresses = np.array(self._addresses, dtype=np.int64)

    def number(self, tensor: torch.Tensor) -> int | None:
        """The buffer behind a tensor. Only meaningful while nothing has changed since the snapshot."""
        return self._numbers.get(tensor.untyped_storage()._cdata)

    def expect_assignments(self, slots: list[Slot]) -> None:
        """Every sync assigns to these slots, so a change there says nothing about the module."""
        assigned = {(id(container), key) for container, key in slots}
        growing = {id(container) for container, key in slots if key not in container}
        self.fixtures = [(c, key) for c, key in self.fixtures if (id(c), key) not in assigned]
        self.containers = [container for container in self.containers if id(container) not in growing]

    def with_entries(self, entries: list[Entry]) -> "Inventory":
        other = copy.copy(self)
        other.entries = entries
        return other

    def storages(self) -> dict[int, torch.UntypedStorage]:
        return {e.local.view.buffer: local_of(e.container[e.key]).untyped_storage() for e in self.entries}

    def layout(self) -> Layout:
        """The layout in which checkpoint names are state-dict names."""
        tensors, pieces = {}, []
        for entry in self.entries:
            if entry.saved:
                buffer, dtype = entry.local.view.buffer, entry.local.view.dtype
                tensors[entry.name] = Spec(entry.shape, dtype)
                for box, offset, strides in entry.boxes:
                    pieces.append(Piece(entry.name, box, View(buffer, dtype, offset, strides)))
        return Layout(tensors, pieces)

    def _add_mapping(self, mapping: Mapping[str, torch.Tensor]) -> None:
        self.containers.append(mapping)
        for key, value in mapping.items():
            if isinstance(key, str) and not isinstance(value, torch.Tensor) and matches(key, self._excused):
                continue
            if not isinstance(key, str) or not isinstance(value, torch.Tensor):
                raise ChangeoverError(
                    f"{key!r} maps to {type(value).__name__}; "
                    "a mapping of weights needs names for keys and tensors for values"
                )
            name = ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)
            self._add(name, mapping, key, value, saved=True)

    def _add_module(self, prefix: str, module: nn.Module, attributes: bool) -> None:
        self.containers += [module._parameters, module._buffers, module._modules]
        self.fixtures += [(vars(module), name) for name in _REGISTRIES if name in vars(module)]
        self.fixtures += [(module._modules, name) for name in module._modules]
        for container in (module._parameters, module._buffers):
            for name, value in container.items():
                saved = name not in module._non_persistent_buffers_set
                if value is None:
                    self.fixtures.append((container, name))
                elif saved or (attributes and _is_plain(value)):
                    self._add(prefix + name, container, name, value, saved)

    def _add_attributes(self, found: Attributes) -> None:
        self.containers += found.open
        self.fixtures += found.fixtures
        self.nests = found.nests
        for name, (container, key) in found.tensors:
            if _is_plain(container[key]):
                self._add(name, container, key, container[key], saved=False)

    def _add(self, name: str, container: Any, key: str | int, tensor: Any, saved: bool) -> None:
        if hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "ds_tensor"):
            raise UnsupportedError(
                f"{name} has been flattened by FSDP1 or ZeRO-3, and can only be sent with its model; "
                "make the Sender or the link after wrapping the model, and give it the outermost wrapper",
                tensors=[name],
            )
        local = local_of(tensor)
        if not _is_plain(local):
            if not matches(name, self._excused):
                self._odd[name] = type(local).__name__
            return
        storage = local.untyped_storage()
        number = self._numbers.setdefault(storage._cdata, len(self.buffers))
        if number == len(self.buffers):
            self.buffers.append(Buffer(local.device, storage.nbytes()))
            self._addresses.append(0 if local.is_meta else storage.data_ptr())
        region, shape = region_of(local, number), tuple(tensor.shape)
        offset, strides = region.view.offset, region.view.strides
        if local is tensor:
            boxes = ((whole(shape), offset, strides),) if local.numel() else ()
            self.entries.append(Entry(name, container, key, saved, shape, region, boxes))
            return
        shards = tuple(
            (box, offset + sum(i * s for i, s in zip(index, strides, strict=True)), strides)
            for box, index in local_boxes(name, tensor)
        )
        self.entries.append(Entry(name, container, key, saved, shape, region, shards))


def _is_plain(tensor: torch.Tensor) -> bool:
    odd = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    subclassed = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not odd and not subclassed


def reshard(holder: object) -> None:
    """After a forward pass FSDP2 may leave gathered, down-cast copies where the parameters were."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package is not None and isinstance(holder, nn.Module):
        for module in holder.modules():
            if isinstance(module, package.FSDPModule):
                module.reshard()
