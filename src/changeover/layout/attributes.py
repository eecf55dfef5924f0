"""Where a module keeps things besides its parameters and buffers.

Engines put derived weights in plain attributes, in lists and dicts, on a parameter, or in a helper object
such as an attention back end. A helper's own helpers are left alone: they lead to the rest of the program.
"""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from operator import getitem
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

MAX_DEPTH = 3
"""How many containers may lie between a module's attribute and a tensor."""
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_NOT_HELPERS = (nn.Module, torch.Tensor, type, ModuleType, FunctionType, MethodType)

Slot = tuple[Any, Any]
"""A container and a key."""


@dataclass(frozen=True, slots=True)
class Nest:
    container: Any
    shared: bool
    """It belongs to a helper, which other threads may be changing for reasons of their own."""


def items_of(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def tensors_within(value: Any, depth: int = MAX_DEPTH) -> dict[tuple[Any, ...], torch.Tensor]:
    """The tensors in a value of any kind, by the keys that lead to them."""
    if isinstance(value, torch.Tensor):
        return {(): value}
    if isinstance(value, nn.Module):
        return {(name,): tensor for name, tensor in (*value.named_parameters(), *value.named_buffers())}
    inside = (
        _attributes_of(value) if depth == MAX_DEPTH and not isinstance(value, dict | list | tuple) else value
    )
    if not depth or not isinstance(inside, dict | list | tuple):
        return {}
    return {
        (key, *path): tensor
        for key, item in items_of(inside)
        for path, tensor in tensors_within(item, depth - 1).items()
    }


def _attributes_of(value: Any) -> dict[str, Any] | None:
    found = None if isinstance(value, _NOT_HELPERS) else getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else None


def _is_table(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether it maps whole numbers to whole numbers, as a placement of experts does."""
    if not (depth and type(value) in (list, tuple, dict) and value):
        return False
    return all(type(k) is int and (type(v) is int or _is_table(v, depth - 1)) for k, v in items_of(value))


class _Tables:
    """Tables may steer a loader. As a container, its every item is whether they are all as they were."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = [container for container, _ in slots], [key for _, key in slots]
        self._before = deepcopy(list(map(getitem, *self._slots)))

    def __getitem__(self, key: str) -> bool:
        try:
            return list(map(getitem, *self._slots)) == self._before
        except (RuntimeError, ValueError):  # an array or a tensor has taken a table's place
            return False


class Attributes:
    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self.tensors: list[tuple[str, Slot]] = []
        self.nests: list[Nest] = []
        """Every container that a loader could change."""
        self.fixtures: list[Slot] = []
        """The slots that lead to a tensor, hold None and so may be waiting for one, or hold a flag."""
        self.open: list[Any] = []
        """The containers that would be longer if a tensor were added."""
        self._holds_tensors: dict[int, bool] = {}
        self._tables: list[Slot] = []
        for prefix, module in modules:
            if id(vars(module)) in self._holds_tensors:
                continue
            self._visit(prefix, vars(module), MAX_DEPTH, shared=False)
            self.open.append(vars(module))
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    self._visit(f"{prefix}{name}.", vars(parameter), MAX_DEPTH - 1, shared=False)
        if self._tables:
            self.fixtures.append((_Tables(self._tables), "unchanged"))

    def _visit(self, prefix: str, container: Any, depth: int, *, shared: bool) -> bool:
        """Whether there is a tensor in it."""
        if id(container) in self._holds_tensors:
            return self._holds_tensors[id(container)]
        self._holds_tensors[id(container)] = holds = False
        if not isinstance(container, tuple):
            self.nests.append(Nest(container, shared))
        for key, value in () if isinstance(container, set) else items_of(container):
            if depth == MAX_DEPTH and key in _MODULE_INTERNALS:
                continue
            if depth == MAX_DEPTH and _is_table(value):
                self._tables.append((container, key))
            if isinstance(value, torch.Tensor):
                self.tensors.append((f"{prefix}{key}", (container, key)))
                holds = True
            elif depth == MAX_DEPTH and (value is None or isinstance(value, bool)):
                self.fixtures.append((container, key))
            elif depth and self._enter(f"{prefix}{key}.", value, depth, shared):
                self.fixtures.append((container, key))
                holds = True
        self._holds_tensors[id(container)] = holds
        return holds

    def _enter(self, prefix: str, value: Any, depth: int, shared: bool) -> bool:
        known = id(value) in self._holds_tensors
        if isinstance(value, dict | list | tuple | set):
            holds = self._visit(prefix, value, depth - 1, shared=shared)
            if isinstance(value, dict | list) and not (known or shared) and (holds or not value):
                self.open.append(value)
            return holds
        helper = _attributes_of(value) if depth == MAX_DEPTH else None
        if helper is None:
            return False
        if id(helper) not in self._holds_tensors:
            self.fixtures += [(helper, name) for name, held in helper.items() if held is None]
        return self._visit(prefix, helper, depth - 1, shared=True)
