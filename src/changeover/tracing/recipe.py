"""How an engine rank gets from checkpoint tensors to its own weights."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from changeover.layout.attributes import tensors_within
from changeover.layout.boxes import Box
from changeover.layout.records import Layout, Region, tensor_on
from changeover.progress import progress
from changeover.tracing.contents import Scalar

Storages = Callable[[int], torch.UntypedStorage]


@dataclass(frozen=True)
class Ref:
    """A tensor in the epilogue. A negative buffer number is a temporary."""

    region: Region


@dataclass(frozen=True)
class Step:
    """One recorded operation, whose tensors are Refs or constants."""

    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: frozenset[int]
    writes: frozenset[int]
    results: tuple[int, ...] = ()
    """The temporaries that its results become."""


@dataclass
class Assign:
    """The operation that sets an attribute: to a tensor where the module had none, to None or to a flag."""

    container: Any
    key: Any
    parameter: bool = False
    _made: Callable[[], torch.Tensor | None] = lambda: None

    def __call__(self, value: torch.Tensor | bool | None) -> None:
        made = self._made()
        if not isinstance(value, torch.Tensor):
            self.container[self.key] = value
        elif made is not None and made is self.container.get(self.key) and made.shape == value.shape:
            made.copy_(value)  # a CUDA graph may have captured its address by now
        else:
            made = nn.Parameter(value.clone(), requires_grad=False) if self.parameter else value.clone()
            self.container[self.key], self._made = made, weakref.ref(made)


@dataclass
class Recipe:
    """A sync runs the fills, then the layout's copies, then the epilogue, then the loader on `fallback`."""

    layout: Layout
    fills: list[tuple[Region, Scalar]] = field(default_factory=list)
    epilogue: list[Step] = field(default_factory=list)
    fallback: list[str] = field(default_factory=list)
    """Tensors to assemble whole and give to the real loader."""
    covered: list[Region] = field(default_factory=list)
    """What the fills, the epilogue and the real loader overwrite."""
    discarded: list[tuple[str, Box]] = field(default_factory=list)
    """The parts of its input that the loader overwrites, and so means not to use."""
    consulted: set[int] = field(default_factory=set)
    """Buffers whose values steered the loader, such as an expert map. The recipe lasts as long as they do."""

    def buffers(self) -> set[int]:
        """Every buffer that the recipe depends on."""
        used = {item.view.buffer for item in self.layout.pieces} | {r.view.buffer for r in self.covered}
        return used.union(self.consulted, *({b for b in s.reads | s.writes if b >= 0} for s in self.epilogue))

    def assigned(self) -> list[torch.Tensor]:
        """The tensors now in the attributes that the epilogue sets, such as a cache that it empties."""
        held = (s.op.container.get(s.op.key) for s in self.epilogue if isinstance(s.op, Assign))
        return [tensor for value in held for tensor in tensors_within(value).values()]


def run_fills(fills: list[tuple[Region, Scalar]], storages: Storages) -> None:
    for region, value in fills:
        tensor_on(storages(region.view.buffer), region.size, region.view).fill_(value)


def prune(steps: list[Step]) -> list[Step]:
    """The steps that the module's state depends on."""
    needed: set[int] = set()
    kept = []
    for step in reversed(steps):
        if isinstance(step.op, Assign) or any(b >= 0 or b in needed for b in (*step.writes, *step.results)):
            needed |= step.reads
            kept.append(step)
    return kept[::-1]


def run_epilogue(steps: list[Step], storages: Storages) -> None:
    temporaries: dict[int, torch.UntypedStorage] = {}
    last_use = {buffer: index for index, step in enumerate(steps) for buffer in step.reads | step.writes}

    def resolve(value: Any) -> Any:
        if not isinstance(value, Ref):
            return value
        buffer = value.region.view.buffer
        storage = temporaries[buffer] if buffer < 0 else storages(buffer)
        return tensor_on(storage, value.region.size, value.region.view)

    for index, step in enumerate(steps):
        progress()
        result = step.op(*tree_map(resolve, step.args), **tree_map(resolve, step.kwargs))
        if step.results:
            outputs = [result] if isinstance(result, torch.Tensor) else result
            temporaries.update(zip(step.results, (t.untyped_storage() for t in outputs), strict=True))
        for buffer in (*step.reads, *step.results):
            if last_use.get(buffer, index) == index:
                temporaries.pop(buffer, None)
