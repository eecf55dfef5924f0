"""Record what a loader does with storage-less tensors: copies, fills and an epilogue."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map

from changeover.errors import MismatchError
from changeover.layout.boxes import TooScattered, dense_frame, dense_strides, extent, locate, restrict, whole
from changeover.layout.inventory import is_dtensor
from changeover.layout.records import (
    Layout,
    Piece,
    Region,
    Spec,
    View,
    dtype_name,
    dtype_named,
    itemsize,
    region_of,
)
from changeover.tracing.contents import Constant, Content, Origin, Scalar, roots_of
from changeover.tracing.recipe import Assign, Recipe, Ref, Step, prune
from changeover.tracing.sandbox import Engine, Sandbox
from changeover.tracing.symbolic import (
    SHAPE_ONLY,
    Symbolic,
    Symbols,
    as_if_run,
    aten,
    is_view,
    tensors_in,
    uniform,
    written_by,
)

_OVERWRITES = (aten.copy_.default, aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A trace makes many objects that all last to its end, which Python would search again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Extents:
    """The byte ranges of each buffer that have been touched. Coarse, but it only errs towards caution."""

    def __init__(self) -> None:
        self._ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)

    @staticmethod
    def _range(region: Region) -> tuple[int, int]:
        view, unit = region.view, itemsize(region.view.dtype)
        return view.offset * unit, (view.offset + extent(region.size, view.strides)) * unit

    def add(self, region: Region) -> None:
        self._ranges[region.view.buffer].append(self._range(region))

    def overlaps(self, region: Region) -> bool:
        if region.view.buffer not in self._ranges:
            return False
        low, high = self._range(region)
        return any(start < high and low < end for start, end in self._ranges[region.view.buffer])


class Trace(Sandbox):
    """One pass of a loader over `tensors`. Operations on live tensors are run only if they write nothing."""

    def __init__(self, engine: Engine, tensors: Mapping[str, Spec]) -> None:
        super().__init__(engine)
        self.symbols = Symbols()
        self.recipe = Recipe(Layout({}, []))
        self.suspect: set[int] = set()
        """Buffers whose recorded history can't be replayed: all that feeds them needs the real loader."""
        self.error: MismatchError | None = None
        """Kept here as well as raised, because loaders catch exceptions."""
        self._tensors = tensors
        self._copied, self._in_epilogue = Extents(), Extents()
        self._temporaries: dict[int, tuple[StorageWeakRef, int]] = {}
        self._sources: dict[int, frozenset[int]] = {}  # temporary -> the buffers it was computed from
        self._pointed_at: set[int | None] = set()  # whose addresses the loader took, as `_number` gives them

    @_collector_paused()
    def record(self) -> None:
        device, weights = self.engine.device, []
        with torch.inference_mode():
            for name, spec in self._tensors.items():
                dtype = dtype_named(spec.dtype)
                origin: Content = Origin(name, dtype, 0, dense_strides(spec.shape))
                weights.append(
                    (name, self.symbols.tensor(spec.shape, dtype, device, [(whole(spec.shape), origin)]))
                )
        self.run(weights)
        recipe = self.recipe
        recipe.epilogue = prune(recipe.epilogue)
        for name, tensor in weights:
            shape = tensor.node.frame
            for box, content in tensor.node.spans:
                place = restrict(whole(shape), 0, dense_strides(shape), box)
                if not (isinstance(content, Origin) and (content.root, content.offset) == (name, place[0])):
                    recipe.discarded.append((name, box))
        copied = {piece.view.buffer for piece in recipe.layout.pieces}
        written = copied.union(*(step.writes for step in recipe.epilogue))
        self.suspect |= (recipe.consulted & written) | self.altered()
        # A kernel outside torch, such as Triton's, takes the addresses of a weight and of somewhere to put
        # its result. A test for tied weights takes only the weights'.
        if self._pointed_at - copied:
            self.suspect |= self._buffers_behind(self._pointed_at) & written
        self.strayed = self.strayed or self._kept_elsewhere(written)

    def _kept_elsewhere(self, written: set[int]) -> bool:
        """Whether something computed from the weights has outlived the loader and its assignments."""
        derived = [ref for ref, number in self._temporaries.values() if self._sources[number] & written]
        if all(ref.expired() for ref in derived):
            return False
        gc.collect()
        return not all(ref.expired() for ref in derived)

    def operate(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        symbols = self.symbols
        if is_view(op) or op in SHAPE_ONLY:
            if isinstance(args[0], Symbolic):
                return self._made(op, symbols.apply(op, args, kwargs))
            return self._made(op, op(*args, **kwargs))
        tensors = tensors_in([*args, *kwargs.values()])
        tracked = any(self._number(t) is not None for t in tensors)
        if not any(symbols.node_of(t) for t in tensors):
            return self._derive(op, args, kwargs, tensors) if tracked else self._made(op, op(*args, **kwargs))
        if not tracked:
            result = symbols.apply(op, args, kwargs)
            if torch.Tag.inplace_view in op.tags:  # or its old shape would pass for the trainer's mistake
                raise NotImplementedError(f"{op} can't reshape a storage-less tensor")
            return result
        if op in (aten.copy_.default, aten.fill_.Tensor) and self.is_live(args[0]):
            return self._copy(args[0], args[1])
        return symbols.give_up(op, args, kwargs)

    def copy_symbolic(self, target: torch.Tensor, source: Symbolic) -> torch.Tensor | None:
        return self._copy(target, source) if self.is_live(target) else None

    def escape(self, tensor: torch.Tensor, *, reads: bool) -> torch.Tensor:
        if node := self.symbols.node_of(tensor):
            self.symbols.untraceable |= node.roots()
            return torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if reads:
            self.recipe.consulted |= self._computed_from([tensor])
        else:
            self._pointed_at.add(self._number(tensor))
        return self.redirect(tensor)

    def reshape(self, old: torch.Tensor, new: torch.Tensor) -> None:
        if node := self.symbols.node_of(new):
            if old.shape != new.shape and old.numel():
                self._mismatch(old, new)
            self.symbols.untraceable |= node.roots()
        self.suspect |= self._computed_from([old, new])

    def introduce(self, container: Any, key: Any, new: torch.Tensor | bool | None) -> None:
        if not isinstance(new, torch.Tensor):
            self._record(Assign(container, key), (new,), {}, [], [])
        elif is_dtensor(new):
            self.strayed = True
        elif node := self.symbols.node_of(new):
            self.symbols.untraceable |= node.roots()
        elif (number := self._number(new)) is None or number < 0:
            self._record(Assign(container, key, isinstance(new, nn.Parameter)), (new,), {}, [new], [])
        elif new.numel():
            self.suspect.add(number)  # a new alias of live memory, which only the real loader can make

    def _made(self, op: OpOverload, result: Any) -> Any:
        if type(result) is torch.Tensor and not is_view(op) and result.layout == torch.strided:
            frame = dense_frame(tuple(result.shape), result.stride())
            self.symbols.frames[result.untyped_storage()._cdata] = frame or ()
        return result

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        # Broadcasting a scalar is meant. Broadcasting anything else hides a wrong shape.
        if source.dim() and (source.numel() != target.numel() or not _broadcasts(source, target)):
            self._mismatch(target, source)
        buffer, dtype = cast(int, self.buffer_of(target)), dtype_name(target.dtype)
        for size, offset, strides, content in self.symbols.moves(source, target):
            region = Region(size, View(buffer, dtype, offset, strides))
            if isinstance(content, Constant):
                self._fill(region, content.value)
            elif isinstance(content, Origin) and content.rounded in (None, target.dtype):
                self._place(region, content)
            else:
                self.symbols.untraceable |= roots_of(content)
                self.suspect.add(buffer)
        return target

    def _place(self, region: Region, origin: Origin) -> None:
        name, view, layout = str(origin.root), region.view, self.recipe.layout
        if self._in_epilogue.overlaps(region):  # the epilogue would run after this copy, not before it
            self.suspect.add(view.buffer)
        self._copied.add(region)
        spec = layout.tensors[name] = self._tensors[name]
        try:
            found = locate(spec.shape, region.size, origin.offset, origin.strides, view.offset, view.strides)
        except TooScattered:
            self.symbols.untraceable.add(name)
            return
        for box, offset, strides in found:
            layout.pieces.append(Piece(name, box, View(view.buffer, view.dtype, offset, strides)))

    def _fill(self, region: Region, value: Scalar) -> None:
        self.recipe.covered.append(region)
        if self._copied.overlaps(region) or self._in_epilogue.overlaps(region):
            self._in_epilogue.add(region)
            buffers = frozenset([region.view.buffer])
            self.recipe.epilogue.append(Step(aten.fill_.Scalar, (Ref(region), value), {}, buffers, buffers))
        else:
            self.recipe.fills.append((region, value))

    def _derive(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        """An operation on the module's own tensors, or on values computed from them."""
        written = written_by(op, args, kwargs)
        live = [t for t in written if self.is_live(t)]
        if live and (torch.Tag.inplace_view in op.tags or op is aten.set_.source_Tensor):
            self.suspect |= self._computed_from(tensors)
            return args[0]
        if live and op in _OVERWRITES:
            value = args[1] if len(args) > 1 else 0
            if not isinstance(value, torch.Tensor):
                value = torch.empty((), dtype=args[0].dtype).fill_(value)
            if self._number(value) is None and (constant := uniform(value.to(args[0].dtype))):
                if args[0].numel():
                    self._fill(self._region(args[0]), constant.value)
                return args[0]
        if op in _OVERWRITES or "out" in kwargs:
            for target in live:
                # What is computed from its own old values still needs a source.
                inputs = [t for t in tensors_in(args[op in _OVERWRITES :]) if not self._beside(t, target)]
                if self._number(target) not in self._computed_from(inputs):
                    self.recipe.covered.append(self._region(target))
        for tensor in written:
            if self._number(tensor) is None:  # a constant turns into a temporary
                before = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
                    tensor.untyped_storage()
                )
                self._record(aten.clone.default, (before,), {}, [], [], results=[tensor])
        if written:
            self._record(op, args, kwargs, tensors, written)
            if live:
                return as_if_run(op, written)
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        results = tensors_in([result])
        if not results or torch.Tag.dynamic_output_shape in op.tags:
            steering = tensors[1:] if op is aten.index.Tensor else tensors
            self.recipe.consulted |= self._computed_from(steering)
        if results:
            self._record(op, args, kwargs, tensors, [], results)
        return result

    def _record(
        self,
        op: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        written: list[torch.Tensor],
        results: Sequence[torch.Tensor] = (),
    ) -> None:
        def keep(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if self._number(value) is None:
                return value.clone()
            if value.is_conj() or value.is_neg():  # a region has no such flags
                self.suspect |= self._computed_from([value])
            if self.is_live(value):
                self._in_epilogue.add(self._region(value))
            return Ref(self._region(value))

        with torch._C._DisableTorchDispatch():
            args, kwargs = tree_map(keep, tuple(args)), tree_map(keep, kwargs)
        sources = self._computed_from(tensors)
        reads, writes = (
            frozenset(n for n in map(self._number, ts) if n is not None) for ts in (tensors, written)
        )
        made = []
        for result in results:
            storage, number = result.untyped_storage(), -1 - len(self._sources)
            self._temporaries[storage._cdata] = (StorageWeakRef(storage), number)
            self._sources[number] = sources
            made.append(number)
        for number in writes & self._sources.keys():
            self._sources[number] |= sources
        self.recipe.epilogue.append(Step(op, args, kwargs, reads, writes, tuple(made)))

    def _beside(self, tensor: torch.Tensor, target: torch.Tensor) -> bool:
        """Whether a tensor is another part of the target's buffer, such as a row that pads copy."""
        return (
            self.is_live(tensor)
            and self._number(tensor) == self._number(target)
            and (tensor.storage_offset() != target.storage_offset())
        )

    def _number(self, tensor: torch.Tensor) -> int | None:
        """A live tensor's buffer, a temporary's negative number, or None for a constant or a source."""
        if isinstance(tensor, Symbolic) or tensor.layout != torch.strided:
            return None
        buffer = self.buffer_of(tensor)
        temporary = self._temporaries.get(tensor.untyped_storage()._cdata)
        return temporary[1] if buffer is None and temporary else buffer

    def _region(self, tensor: torch.Tensor) -> Region:
        number = self._number(tensor)
        assert number is not None
        return region_of(tensor, number)

    def _computed_from(self, tensors: Sequence[torch.Tensor]) -> frozenset[int]:
        return self._buffers_behind(map(self._number, tensors))

    def _buffers_behind(self, numbers: Iterable[int | None]) -> frozenset[int]:
        return frozenset().union(*(self._sources[n] if n < 0 else {n} for n in numbers if n is not None))

    def _mismatch(self, target: torch.Tensor, source: torch.Tensor) -> None:
        node, buffer = self.symbols.node_of(source), self.buffer_of(target)
        names = sorted(map(str, node.roots())) if node else []
        sent = ", ".join(f"{name} has shape {list(self._tensors[name].shape)}" for name in names[:3])
        entry = next(e for e in self.engine.inventory.entries if e.local.view.buffer == buffer)
        self.error = MismatchError(
            f"{sent} on the trainer, and the engine's loader copies {list(source.shape)} of that into "
            f"{list(target.shape)} of {entry.name} (shape {list(entry.local.size)}); "
            "build both sides from the same configuration",
            tensors=names,
        )
        raise self.error


def _broadcasts(source: torch.Tensor, target: torch.Tensor) -> bool:
    padding = target.dim() - source.dim()
    return padding >= 0 and (1,) * padding + tuple(source.shape) == tuple(target.shape)
