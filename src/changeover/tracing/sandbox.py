"""Run an engine's loader so that it sees the live module and changes nothing in it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any, cast

import torch
from torch import nn
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from changeover.layout.attributes import tensors_within
from changeover.layout.inventory import Inventory, is_dtensor, local_of
from changeover.layout.records import region_of, tensor_on
from changeover.progress import progress
from changeover.tracing.assignments import Assignments, Change
from changeover.tracing.rebinding import Rebindings, overlap
from changeover.tracing.symbolic import (
    SHAPE_ONLY,
    Symbolic,
    as_if_run,
    aten,
    is_composite,
    is_view,
    tensors_in,
    written_by,
)
from changeover.tracing.threads import followed

Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], object]

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_T = torch.Tensor
_ESCAPES = frozenset([_T.numpy, _T.tolist, _T.__array__, _T.__dlpack__, _T.data_ptr])
_CONSTRUCTORS = frozenset([torch.tensor, torch.as_tensor, torch.asarray, _T.new_tensor])
"""They read the tensors in a list with the dispatcher off."""
_GET_DATA = _T.data.__get__  # type: ignore[attr-defined]
_VIEWS = frozenset([_GET_DATA, _T.__getitem__, _T.narrow, _T.select, _T.t, _T.transpose, _T.unsqueeze])
"""Given only plain indices, they never copy."""
_NOTABLE = frozenset([_SET_DATA, _T.copy_, *_ESCAPES, *_CONSTRUCTORS, *_VIEWS])
_ORDINARY = (_T, nn.Parameter)


@dataclass(frozen=True)
class Engine:
    """A module and its loader, as they are now."""

    module: nn.Module
    load: Loader
    inventory: Inventory

    @property
    def device(self) -> torch.device:
        """Where most of the weights are."""
        buffers = [buffer for buffer in self.inventory.buffers if buffer.device.type != "meta"]
        largest = max(buffers, key=lambda b: (b.device.type != "cpu", b.nbytes), default=None)
        return largest.device if largest else torch.device("cpu")


class _Operations(TorchDispatchMode):
    def __init__(self, sandbox: "Sandbox") -> None:
        super().__init__()
        self._sandbox = sandbox

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports Dynamo, which takes seconds

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(
            kind is not Symbolic and kind.__torch_dispatch__ is not _T.__torch_dispatch__ for kind in types
        ):
            return NotImplemented  # a DTensor unwraps itself, and we then see its local operations
        if not self._sandbox.running:
            return op(*args, **kwargs)
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is torch.ops.aten._foreach_copy_.default:
            for pair in zip(args[0], args[1], strict=True):
                self.__torch_dispatch__(torch.ops.aten.copy_.default, (), pair)
            return None
        with self._sandbox.lock:
            progress()
            return self._sandbox.intercept(op, args, kwargs)


class _Functions(TorchFunctionMode):
    """Catches what never reaches the dispatcher: `x.data = y`, and memory leaving torch.

    It also takes the slicing and copying that most of a load consists of, because a trip through the
    dispatcher and back into Python costs more than all that we do there.
    """

    def __init__(self, sandbox: "Sandbox") -> None:
        super().__init__()
        self._sandbox = sandbox

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sandbox = self._sandbox
        if function not in _NOTABLE or not sandbox.running:
            return function(*args, **(kwargs or {}))
        if not (kwargs or sandbox.rebindings) and (result := self._shortcut(function, *args)) is not None:
            return result
        if function == _SET_DATA and sandbox.is_live(local_of(args[0])):
            return sandbox.replace(args[0], args[1])
        if function in _ESCAPES and not is_dtensor(args[0]):
            with sandbox.lock, torch._C._DisableTorchDispatch():
                stand_in = sandbox.escape(args[0], reads=function is not _T.data_ptr)
                return function(stand_in, *args[1:], **(kwargs or {}))
        if function in _CONSTRUCTORS:
            with sandbox.lock, torch._C._DisableTorchDispatch():
                args = [self._listed(value) for value in args]
                kwargs = {key: self._listed(value) for key, value in (kwargs or {}).items()}
        return function(*args, **(kwargs or {}))

    def _shortcut(self, function: Any, first: Any = None, *rest: Any) -> Any:
        sandbox, kind = self._sandbox, type(first)
        if function in _VIEWS and (kind is Symbolic or kind in _ORDINARY) and all(map(_is_index, rest)):
            with torch._C._DisableTorchDispatch():
                if kind is Symbolic:
                    return Symbolic(function(first.twin, *rest), first.node, first.symbols, first.device)
                return function(first, *rest)
        if function is _T.copy_ and kind in _ORDINARY and len(rest) == 1 and type(rest[0]) is Symbolic:
            with sandbox.lock, torch._C._DisableTorchDispatch():
                progress()
                return sandbox.copy_symbolic(first, rest[0])
        return None

    def _listed(self, value: Any) -> Any:
        if not (isinstance(value, list | tuple) and tensors_in(value)):
            return value
        return tree_map_only(_T, lambda item: self._sandbox.escape(local_of(item), reads=True), value)


class Sandbox:
    """Subclasses decide what each operation does. This class intercepts them, and undoes assignments."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.running = False
        self.lock = threading.RLock()
        self.scratch: dict[int, torch.UntypedStorage] = {}
        """Copies that stand in for live buffers."""
        self.current: str | None = None
        """The tensor that the loader took last, until it has taken them all."""
        self.storages = engine.inventory.storages()
        self.strayed = False
        """The loader did what no recipe can repeat, such as writing to another model."""
        self.parted = False
        """It assigned to a tensor whose memory another shares, which a copy would change too."""
        self.rebindings = Rebindings()
        self._held: dict[int, list[torch.Tensor]] = defaultdict(list)
        for entry in engine.inventory.entries:
            self._held[entry.local.view.buffer].append(local_of(entry.container[entry.key]))
        self._own: dict[int, StorageWeakRef] = {}  # the loader's inputs, and what it has allocated

    def intercept(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        written = written_by(op, args, kwargs)
        if any(map(self._is_foreign, written)):
            self.strayed = True
            self.note(tensors_in([*args, *kwargs.values()]))
            return as_if_run(op, written)
        result = self.operate(op, args, kwargs)
        if rebindings := self.rebindings:
            if is_view(op):
                rebindings.inherit(args[0], tensors_in([result]))
            elif op not in SHAPE_ONLY:
                self.strayed |= any(map(rebindings.is_outdated, tensors_in([*args, *kwargs.values()])))
                self.strayed |= any(map(rebindings.was_assigned, written))
        if op is aten.lift_fresh.default or not (written or is_view(op)):
            self._claim(tensors_in([result]))
        return result

    def note(self, tensors: list[torch.Tensor]) -> None:
        """The loader used these tensors for something that wasn't carried out."""

    def operate(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def copy_symbolic(self, target: torch.Tensor, source: Symbolic) -> torch.Tensor | None:
        """`target.copy_(source)`, with the dispatcher off. None sends it to `operate` after all."""
        return None

    def reshape(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """The loader replaced a live tensor by one of another shape or dtype."""
        raise NotImplementedError

    def introduce(self, container: Any, key: Any, new: torch.Tensor | bool | None) -> None:
        """The loader put a tensor where there was none, put None where there was one, or set a flag."""
        raise NotImplementedError

    def escape(self, tensor: torch.Tensor, *, reads: bool) -> torch.Tensor:
        """What to hand out in a tensor's place when its memory is about to leave torch."""
        return self.redirect(tensor)

    def buffer_of(self, tensor: torch.Tensor) -> int | None:
        return None if isinstance(tensor, Symbolic) else self.engine.inventory.number(tensor)

    def is_live(self, tensor: torch.Tensor) -> bool:
        return self.buffer_of(tensor) is not None

    def redirect(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same view of a scratch copy, if the tensor is live."""
        buffer = self.buffer_of(tensor)
        if buffer is None:
            return tensor
        if buffer not in self.scratch:
            self.scratch[buffer] = self.storages[buffer].clone()
        region = region_of(tensor, buffer)
        return tensor_on(self.scratch[buffer], region.size, region.view)

    def altered(self) -> set[int]:
        """The buffers whose scratch copies no longer equal them."""
        return {b for b, copy in self.scratch.items() if not same_bytes(copy, self.storages[b])}

    def replace(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Turn an assignment into a copy, so that the engine's addresses stay what they are."""
        old, new = local_of(old), local_of(new)
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            self.reshape(old, new)
        elif self.buffer_of(new) != self.buffer_of(old) or region_of(new, 0) != region_of(old, 0):
            neighbours = self._held[cast(int, self.buffer_of(old))]
            self.parted |= any(other is not old and overlap(other, old) for other in neighbours)
            self.rebindings.allow(old)
            old.copy_(new)
            self.rebindings.add(old, new)

    def run(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        def offered() -> Iterator[tuple[str, torch.Tensor]]:
            for self.current, tensor in weights:
                self._claim([tensor])
                yield self.current, tensor
            self.current = None

        assignments = Assignments(self.engine.module, self.engine.inventory.nests)
        self.running = True
        try:
            with followed(self._watch):
                self.engine.load(offered())
                for change in assignments.changes():
                    self._assign(change)
        finally:
            self.running = False
            assignments.undo()

    @contextmanager
    def _watch(self) -> Iterator[None]:
        # Inference mode allows in-place writes to every kind of parameter.
        with torch.inference_mode(), _Functions(self), _Operations(self):
            yield

    def _assign(self, change: Change) -> None:
        olds, news = tensors_within(change.old), tensors_within(change.new)
        live = {path for path, tensor in olds.items() if self.is_live(local_of(tensor))}
        named = isinstance(change.container, dict)
        if live and olds.keys() == news.keys() == live:
            for path, old in olds.items():
                self.replace(old, news[path])
        elif named and (change.is_flag or (() in news and not live) or (change.new is None and olds)):
            self.introduce(change.container, change.key, change.new)
        elif live or not all(self._is_parameter(tensor) for tensor in news.values()):
            self.strayed = True
            self.note([local_of(tensor) for tensor in news.values()])

    def _is_parameter(self, tensor: torch.Tensor) -> bool:
        """Loaders keep dicts of their parameters, which they can do without."""
        return isinstance(tensor, nn.Parameter) and self.is_live(local_of(tensor))

    def _claim(self, tensors: list[torch.Tensor]) -> None:
        for tensor in filter(_has_memory, tensors):
            storage = tensor.untyped_storage()
            self._own[storage._cdata] = StorageWeakRef(storage)  # keeps the identity from being reused

    def _is_foreign(self, tensor: torch.Tensor) -> bool:
        """Whether it was there before the loader ran, and isn't the module's."""
        return _has_memory(tensor) and not (
            self.is_live(tensor) or tensor.untyped_storage()._cdata in self._own
        )


def _is_index(value: Any) -> bool:
    """Whether it is made of whole numbers, slices of them, None and `...`. Anything else may gather."""
    for item in value if type(value) is tuple else (value,):
        for part in (item.start, item.stop, item.step) if type(item) is slice else (item,):
            if type(part) not in (int, NoneType, EllipsisType):
                return False
    return True


def _has_memory(tensor: torch.Tensor) -> bool:
    return not (isinstance(tensor, Symbolic) or tensor.is_meta) and tensor.layout == torch.strided


def same_bytes(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
    dtype = torch.int64 if a.nbytes() % 8 == 0 else torch.uint8
    return torch.equal(*(torch.empty(0, dtype=dtype, device=s.device).set_(s) for s in (a, b)))
