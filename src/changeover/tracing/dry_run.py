"""Run the real loader on real values, with scratch memory standing in for the engine's."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map

from changeover.layout.inventory import local_of
from changeover.layout.records import Region, View, region_of
from changeover.tracing.sandbox import Engine, Sandbox
from changeover.tracing.symbolic import SHAPE_ONLY, as_if_run, aten, is_view, tensors_in, written_by

_OVERWRITES = ("copy_", "fill_", "zero_")
_INDEXED = (aten.index_copy_.default, aten.index_put_.default, aten._index_put_impl_.default)


class DryRun(Sandbox):
    """Writes to the buffers in `kept` go to scratch copies. Other writes are only noted."""

    def __init__(self, engine: Engine, kept: Iterable[int] = ()) -> None:
        super().__init__(engine)
        self.kept = frozenset(kept)
        self.scratch = {buffer: self.storages[buffer].clone() for buffer in self.kept}
        self.overwritten: list[Region] = []
        self.written: set[int] = set()
        """The buffers that the loader wrote to."""
        self.inputs: set[int] = set()
        """The buffers that it read before it wrote to them."""
        self.taken: set[str] = set()
        """The tensors whose values the loader read."""
        self.introduced: dict[tuple[int, Any], torch.Tensor | bool | None] = {}
        """What it gave to attributes that had no tensor, by their container's identity and their key."""
        self._names: dict[int, str] = {}
        self._indexed: dict[Region, torch.Tensor] = {}  # which elements have been written by index

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        def noted() -> Iterable[tuple[str, torch.Tensor]]:
            for name, tensor in weights:
                self._names[tensor.untyped_storage()._cdata] = name
                # Holding the storage's identity, and not its memory, keeps it from being reused.
                held.append(StorageWeakRef(tensor.untyped_storage()))
                yield name, tensor

        held: list[object] = []
        self._names.clear()
        self.run(noted())
        for region, marks in self._indexed.items():
            self.overwritten += _marked(region, marks)
        for buffer in self.altered() - self.kept:  # written from outside torch
            self.written.add(buffer)
            self.overwritten += [
                e.local for e in self.engine.inventory.entries if e.local.view.buffer == buffer
            ]

    def operate(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_view(op) or op in SHAPE_ONLY:
            return op(*args, **kwargs)
        written = written_by(op, args, kwargs)
        live = [(t, buffer) for t in written if (buffer := self.buffer_of(t)) is not None]
        self.written.update(buffer for _, buffer in live)
        self.note(tensors_in([*args, *kwargs.values()]))
        if not live:
            return op(*tree_map(self._stand_in, args), **tree_map(self._stand_in, kwargs))
        if op.__name__.partition(".")[0] in _OVERWRITES or "out" in kwargs or op is aten.set_.source_Tensor:
            self.overwritten += [region_of(tensor, buffer) for tensor, buffer in live]
        elif op in _INDEXED and not self.kept:
            self._mark(op, region_of(*live[0]), args)
        if all(buffer in self.scratch for _, buffer in live):
            op(*tree_map(self._stand_in, args), **tree_map(self._stand_in, kwargs))
        elif op is aten.copy_.default:
            args[1].expand(args[0].shape)  # the error that the real copy would raise
        return as_if_run(op, written)

    def escape(self, tensor: torch.Tensor, *, reads: bool) -> torch.Tensor:
        self.note([tensor])
        return self.redirect(tensor)

    def reshape(self, old: torch.Tensor, new: torch.Tensor) -> None:
        self.note([old, new])
        buffer = self.buffer_of(old)
        if buffer is not None:
            self.written.add(buffer)
            self.overwritten.append(region_of(old, buffer))

    def introduce(self, container: Any, key: Any, new: torch.Tensor | bool | None) -> None:
        self.note([local_of(tensor) for tensor in tensors_in([new])])
        self.introduced[id(container), key] = new

    def _mark(self, op: OpOverload, region: Region, args: Sequence[Any]) -> None:
        """On the host, because a synthetic index that is out of range would be fatal on a GPU."""
        if region not in self._indexed:
            self._indexed[region] = torch.zeros(region.size, dtype=torch.bool, device="cpu")
        marks = self._indexed[region]
        with suppress(IndexError):
            if op is aten.index_copy_.default:
                marks.index_fill_(args[1], args[2].cpu(), True)
            elif not any(args[3:4]):  # else it accumulates
                indices = [None if index is None else index.cpu() for index in args[1]]
                aten.index_put_.default(marks, indices, marks.new_ones(()))

    def _stand_in(self, value: Any) -> Any:
        kept = isinstance(value, torch.Tensor) and self.buffer_of(value) in self.scratch
        return self.redirect(value) if kept else value

    def note(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if (buffer := self.buffer_of(tensor)) is not None:
                self.inputs |= {buffer} - self.written
            elif (name := self._names.get(tensor.untyped_storage()._cdata)) is not None:
                self.taken.add(name)


def _marked(region: Region, marks: torch.Tensor) -> list[Region]:
    """The marked part of a region, if it is one box."""
    if not marks.any():
        return []
    view, offset = region.view, region.view.offset
    for dim, stride in enumerate(view.strides):
        found = marks.movedim(dim, 0).reshape(marks.shape[dim], -1).any(1).nonzero()
        first, last = int(found[0]), int(found[-1])
        marks, offset = marks.narrow(dim, first, last + 1 - first), offset + first * stride
    box = Region(tuple(marks.shape), View(view.buffer, view.dtype, offset, view.strides))
    return [box] if marks.all() else []
