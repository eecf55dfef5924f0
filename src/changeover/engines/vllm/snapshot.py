"""Everything that a layer holds, so that a step can be run on it and only the step's results be kept.

CUDA graphs have captured the addresses of a layer's tensors, wherever it keeps them: as parameters, in plain
attributes, or deep in a kernel object. Processing makes new tensors and objects. So we let it, copy each new
tensor into the one that was at the same path, and put all the old objects back.
"""

from collections.abc import Collection
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from changeover.engines.vllm.releases import NOT_STATE
from changeover.errors import ChangeoverError
from changeover.layout.attributes import items_of

MAX_DEPTH = 10
Path = tuple[Any, ...]
_LEAVES = (type, ModuleType, FunctionType, MethodType, Enum)
_REGISTRIES = ("_parameters", "_buffers")
_HOOKS = frozenset(vars(nn.Module())) - {*_REGISTRIES, "_modules", "_non_persistent_buffers_set"}


class Snapshot:
    def __init__(self, layer: nn.Module, others: Collection[int]) -> None:
        """`others` are the identities of the model's other layers, which this one may refer to."""
        self.tensors: dict[Path, torch.Tensor] = {}
        """Aliases, which stay as they are when a parameter's `data` is replaced."""
        self.numbers: dict[Path, float] = {}
        self.closures = {
            k: v for k, v in vars(layer).items() if isinstance(v, FunctionType) and v.__closure__
        }
        self.parameters = {(name,) for name, held in layer._parameters.items() if held is not None}
        self._others = others
        self._objects: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._enter((), vars(layer), frozenset([id(layer)]))

    def restore(self) -> None:
        """Containers keep their identity, since a plan watches them."""
        for container, before in self._containers.values():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        for tensor, alias in self._objects:
            if not same_view(tensor, alias):
                tensor.data = alias

    def changes(self, after: "Snapshot", *, numbers: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor of this snapshot that `after` has replaced, with its replacement."""
        pairs = {}
        for path, old in self.tensors.items():
            new = after.tensors.get(path)
            if new is None and path not in self.parameters:
                continue  # made by a forward pass, as a workspace is
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                found = "nothing" if new is None else f"{new.dtype} {list(new.shape)}"
                raise ChangeoverError(f"{_named(path)} is {old.dtype} {list(old.shape)}, and became {found}")
            if old.numel() and not old.is_meta and not same_view(old, new):
                pairs[old.data_ptr(), old.shape, old.stride()] = old, new
        for path, number in self.numbers.items() if numbers else ():
            if repr(after.numbers.get(path, number)) != repr(number):
                raise ChangeoverError(f"{_named(path)} is a Python number, which CUDA graphs would keep")
        return list(pairs.values())

    def _enter(self, path: Path, container: Any, above: frozenset[int]) -> None:
        if not isinstance(container, tuple):
            self._containers.setdefault(id(container), (container, container.copy()))
        for key, value in () if isinstance(container, set) else items_of(container):
            if value is None or isinstance(value, int | str) or key in _HOOKS:
                continue
            # A tensor has one path whether it is a parameter, a buffer or an attribute.
            self._visit(path if key in _REGISTRIES else (*path, key), value, above)

    def _visit(self, path: Path, value: Any, above: frozenset[int]) -> None:
        if isinstance(value, float):
            self.numbers[path] = value
        elif len(above) > MAX_DEPTH or id(value) in above or id(value) in self._others:
            return
        elif isinstance(value, dict | list | tuple | set):
            self._enter(path, value, above | {id(value)})
        elif not isinstance(value, _LEAVES) and not type(value).__module__.startswith(NOT_STATE):
            if isinstance(value, torch.Tensor):
                self.tensors[path] = value.data
                self._objects.append((value, self.tensors[path]))
            if isinstance(inside := getattr(value, "__dict__", None), dict):
                self._enter(path, inside, above | {id(value)})


def overwrite(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """A new tensor may be a view of memory that is about to be written, so those are copied out first."""
    targets = {old.untyped_storage().data_ptr() for old, _ in pairs}
    safe = [(old, new.clone() if new.untyped_storage().data_ptr() in targets else new) for old, new in pairs]
    with torch.inference_mode():
        for old, new in safe:
            once = tuple(slice(None if stride else 1) for stride in old.stride())  # it may be expanded
            old[once].copy_(new[once])


def same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.data_ptr(), a.dtype, a.shape, a.stride()) == (b.data_ptr(), b.dtype, b.shape, b.stride())


def _named(path: Path) -> str:
    return ".".join(str(key) for key in path if key != "_modules")
