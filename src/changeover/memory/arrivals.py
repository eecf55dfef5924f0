"""State that comes back to the GPU while the trainer already runs.

A chunk's tensors show its copy on the host until all of it has arrived, so no read can see part of it. A
write there would be lost, so until then each tensor is of a subclass whose first use waits for the chunk.
Hooks wait a little sooner, for code that goes by aliases, as FSDP2 does.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from changeover.interrupts import held
from changeover.layout.inventory import local_of
from changeover.memory.chunk import Chunk, chunk_at
from changeover.memory.named_tensors import named_tensors, storages_of
from changeover.memory.tag import Tag, land

_HARMLESS = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "is_cuda",
    "requires_grad",
    "grad",
    "numel",
    "size",
    "dim",
    "__hash__",
}
"""What says nothing of a tensor's values, and gives no way to them."""
_lock = threading.RLock()
_awaited: dict[int, "_Arrival"] = {}
"""By the `id` of each tensor that is on its way."""
_guards: set[type] = set()
_turns = count()
_needed: WeakKeyDictionary[Chunk, int] = WeakKeyDictionary()
"""When each chunk was last waited for."""


class _Arrival:
    def __init__(self, chunk: Chunk, tensors: list[torch.Tensor]) -> None:
        self.chunk, self._tensors = chunk, tensors
        self.landed = False

    def guard(self) -> None:
        for tensor in self._tensors:
            _awaited[id(tensor)] = self
            tensor.__class__ = _guarded(type(tensor))

    @held()
    def land(self) -> None:
        with _lock:
            if self.landed:
                return
            land(self.chunk)
            self.landed, _needed[self.chunk] = True, next(_turns)
            for tensor in self._tensors:
                if _awaited.pop(id(tensor), None) is not None:
                    tensor.__class__ = type(tensor).__bases__[0]
            self._tensors = []


@torch.compiler.disable
def _land(values: Iterable[object]) -> None:
    for value in values:
        if arrival := value if isinstance(value, _Arrival) else _awaited.get(id(value)):
            arrival.land()
        elif type(value) in _guards:  # it was made with the type of one that was on its way
            value.__class__ = type(value).__bases__[0]


@cache
def _guarded(kind: type) -> type:
    def use(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if (
            getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        ) in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        # If the tensor is in none of the usual containers, there is no telling which it is.
        _land(
            [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) in _guards] or list(_awaited.values())
        )
        return function(*args, **(kwargs or {}))

    def after_landing(name: str) -> Any:
        return lambda self, *args: (_land([self]), getattr(self, name)(*args))[1]

    copying = {name: after_landing(name) for name in ("__deepcopy__", "__reduce_ex__")}  # they copy the type
    members = {"__slots__": (), "__torch_function__": classmethod(use)} | copying
    _guards.add(guard := type(kind)(kind.__name__, (kind,), members))
    return guard


def in_order(chunks: Iterable[Chunk]) -> list[Chunk]:
    """That in which they were last needed."""
    return sorted(chunks, key=lambda chunk: _needed.get(chunk, math.inf))


class Arrivals:
    """Of one model and its optimizers."""

    def __init__(self) -> None:
        self._arrivals: dict[Chunk, _Arrival] = {}
        self._users: list[tuple[nn.Module | Optimizer, list[_Arrival]]] = []
        self._hooks: list[Any] = []

    def choose(
        self, tags: Sequence[Tag], model: nn.Module | None, optimizers: Sequence[Optimizer]
    ) -> list[Chunk]:
        """The sleeping chunks that hold nothing but the model's tensors or the optimizers'. Others, such as
        gradients, are written where no guard would see it."""
        tensors: dict[Chunk, dict[int, torch.Tensor]] = defaultdict(dict)
        stepped = (
            [p for one in optimizers for group in one.param_groups for p in group["params"]] if model else []
        )
        known = set()
        for _, tensor, _ in named_tensors([model, stepped, *optimizers], attributes=False):
            if id(tensor) not in _awaited and type(local := local_of(tensor)) in (torch.Tensor, nn.Parameter):
                for storage in storages_of(local):
                    if (chunk := chunk_at(storage.data_ptr())) is not None:
                        tensors[chunk] |= {id(tensor): tensor, id(local): local}
                        known.add(storage._cdata)
        due = [
            chunk
            for tag in tags
            for chunk in tag.chunks
            if not chunk.awake and chunk.keep and chunk in tensors
        ]
        self._arrivals = {
            chunk: _Arrival(chunk, list(tensors[chunk].values()))
            for chunk in due
            if all(storage is None or storage._cdata in known for storage in (one() for one in chunk.tenants))
        }
        self._users = [(user, list(self._of(own))) for user, own in _units(model)] if self._arrivals else []
        self._users += [(optimizer, list(self._arrivals.values())) for optimizer in optimizers]
        return list(self._arrivals)

    def begin(self) -> None:
        """Once those are on their way."""
        for arrival in self._arrivals.values():
            arrival.guard()
        for user, arrivals in self._users:
            if arrivals and isinstance(user, nn.Module):
                self._hooks.append(user.register_forward_pre_hook(_Hook(arrivals), prepend=True))
            elif arrivals and isinstance(user, Optimizer):
                self._hooks.append(user.register_step_pre_hook(_Hook(arrivals)))

    def forget(self) -> None:
        self._arrivals, self._users = {}, []

    def finish(self) -> None:
        _land(list(self._arrivals.values()))
        self.forget()
        while self._hooks:
            self._hooks.pop().remove()

    def _of(self, tensors: Iterable[torch.Tensor]) -> Iterator[_Arrival]:
        chunks = {chunk_at(s.data_ptr()): None for tensor in tensors for s in storages_of(tensor)}
        return (self._arrivals[chunk] for chunk in chunks if chunk in self._arrivals)


class _Hook:
    def __init__(self, arrivals: list[_Arrival]) -> None:
        self._arrivals = arrivals

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module waits for nothing. It gets `{}.get`, which as a hook leaves the inputs alone."""
        return getattr, ({}, "get")

    def __call__(self, *arguments: object) -> None:
        _land(self._arrivals)


def _units(model: nn.Module | None) -> list[tuple[nn.Module | Optimizer, list[torch.Tensor]]]:
    """Modules, each with the tensors that must be there when it is called. FSDP2 gathers a whole group's, and
    DDP writes to all buffers."""
    if model is None:
        return []
    found: dict[Any, list[torch.Tensor]] = defaultdict(list, {model: list(model.buffers())})

    def visit(module: Any, group: Any) -> None:
        group = module if isinstance(module, FSDPModule) else group
        found[module if group is None else group] += module.parameters(recurse=False)
        for child in module.children():
            visit(child, group)

    visit(model, None)
    return list(found.items())
