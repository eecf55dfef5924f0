"""Run an engine's loader so that it sees the live module and changes nothing in it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from changeover.layout.inventory import Inventory, is_dtensor, local_of
from changeover.layout.records import region_of, tensor_on
from changeover.layout.symbolic import Symbolic, is_composite
from changeover.layout.threads import followed

Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], object]
Tick = Callable[[], None]
"""Called often by long work, so that other ranks can tell it from a hang."""

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_T = torch.Tensor
_ESCAPES = frozenset([_T.numpy, _T.tolist, _T.__array__, _T.__dlpack__, _T.data_ptr])
_HOOKS = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_non_persistent_buffers_set"}


@dataclass(frozen=True)
class Engine:
    """A module and its loader, as they are now."""

    module: nn.Module
    load: Loader
    inventory: Inventory
    tick: Tick

    @property
    def device(self) -> torch.device:
        """Where most of the weights are."""
        buffers = self.inventory.buffers
        return (
            max(buffers, key=lambda b: (b.device.type != "cpu", b.nbytes)).device if buffers else _T().device
        )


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
            self._sandbox.engine.tick()
            return self._sandbox.operate(op, args, kwargs)


class _Functions(TorchFunctionMode):
    """Catches what never reaches the dispatcher: `x.data = y`, and memory leaving torch."""

    def __init__(self, sandbox: "Sandbox") -> None:
        super().__init__()
        self._sandbox = sandbox

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sandbox = self._sandbox
        if sandbox.running and function == _SET_DATA and sandbox.is_live(local_of(args[0])):
            return sandbox.replace(args[0], args[1])
        if sandbox.running and function in _ESCAPES and not is_dtensor(args[0]):
            with sandbox.lock, torch._C._DisableTorchDispatch():
                stand_in = sandbox.escape(args[0], reads=function is not _T.data_ptr)
                return function(stand_in, *args[1:], **(kwargs or {}))
        return function(*args, **(kwargs or {}))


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

    def operate(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def reshape(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """The loader replaced a live tensor by one of another shape or dtype."""
        raise NotImplementedError

    def introduce(self, container: Any, key: Any, new: torch.Tensor) -> None:
        """The loader put a tensor where there was none."""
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
            old.copy_(new)

    def run(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        def offered() -> Iterator[tuple[str, torch.Tensor]]:
            for self.current, tensor in weights:
                yield self.current, tensor
            self.current = None

        saved = _containers(self.engine.module)
        self.running = True
        try:
            with followed(self._watch):
                self.engine.load(offered())
                self._find_assignments(saved)
        finally:
            self.running = False
            for container, before in saved:
                _restore(container, before)

    @contextmanager
    def _watch(self) -> Iterator[None]:
        # Inference mode allows in-place writes to every kind of parameter.
        with torch.inference_mode(), _Functions(self), _Operations(self):
            yield

    def _find_assignments(self, saved: list[tuple[Any, Any]]) -> None:
        for container, before in saved:
            if isinstance(container, set):
                continue
            olds = before if isinstance(before, dict) else dict(enumerate(before))
            for key, new in list(container.items() if isinstance(container, dict) else enumerate(container)):
                old = olds.get(key)
                if new is old or not isinstance(new, torch.Tensor):
                    continue
                if isinstance(old, torch.Tensor) and self.is_live(local_of(old)):
                    self.replace(old, new)
                else:
                    self.introduce(container, key, new)


def same_bytes(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
    dtype = torch.int64 if a.nbytes() % 8 == 0 else torch.uint8
    return torch.equal(*(torch.empty(0, dtype=dtype, device=s.device).set_(s) for s in (a, b)))


def _containers(module: nn.Module) -> list[tuple[Any, Any]]:
    """Each module's attributes, and the dicts, lists and sets among them, beside a shallow copy."""
    found: dict[int, Any] = {}
    for part in module.modules():
        found[id(vars(part))] = vars(part)
        for name, value in vars(part).items():
            if isinstance(value, dict | list | set) and name not in _HOOKS:
                found[id(value)] = value
    return [(c, dict(c) if isinstance(c, dict) else list(c)) for c in found.values()]


def _restore(container: Any, before: Any) -> None:
    """Other threads may be reading the module, so nothing that stays is ever absent."""
    if isinstance(container, list):
        container[:] = before
    elif isinstance(container, set):
        container.intersection_update(before)
        container.update(before)
    else:
        for key in [key for key in container if key not in before]:
            del container[key]
        for key, value in before.items():
            if container.get(key, container) is not value:
                container[key] = value
