"""Storage-less tensors, and the torch operations on them that only move values around."""

from collections.abc import Hashable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map

from changeover.layout.boxes import Box, Shape, TooScattered, dense_frame, dense_strides, whole
from changeover.tracing.contents import Constant, Content, Move, Node, Unknown, cast, roots_of

aten = torch.ops.aten
META = torch.device("meta")
SHAPE_ONLY = frozenset(
    getattr(aten, name).default
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"{kind}_like", f"new_{kind}")
) | {aten.new_empty_strided.default}
"""Operations that read a tensor's shape and none of its values."""
MAX_SPANS = 4096
"""The most boxes in a storage that is written in place: each such write searches them all."""


@cache
def is_composite(op: OpOverload) -> bool:
    """Autograd decomposes these before we see them, except in inference mode. `reshape` may copy."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def is_view(op: OpOverload) -> bool:
    return op.is_view or op is aten._unsafe_view.default


def tensors_in(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


@cache
def _outputs(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(n, one.name) for n, one in arguments if one.alias_info is not None and one.alias_info.is_write]


def written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_in([args[n] if n < len(args) else kwargs.get(name) for n, name in _outputs(op)])


def as_if_run(op: OpOverload, written: list[torch.Tensor]) -> Any:
    """What an in-place operation returns."""
    return {0: None, 1: written[0]}.get(len(op._schema.returns), tuple(written))


def uniform(tensor: torch.Tensor) -> Constant | None:
    """The value of a real tensor whose elements all have the same bits."""
    if tensor.is_meta or not tensor.numel():
        return None
    flat = tensor.contiguous().reshape(-1)
    raw = flat.view(torch.uint8).reshape(flat.numel(), -1)
    return Constant(flat[0].item()) if torch.equal(raw, raw[:1].expand_as(raw)) else None


class Symbolic(torch.Tensor):
    """A view of a Node. It has a shape, strides, a dtype and a device, and no memory."""

    twin: torch.Tensor
    """The same view of a meta tensor, on which torch works out further views for us."""
    node: Node
    symbols: "Symbols"
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, twin: torch.Tensor, node: Node, symbols: "Symbols", device: torch.device) -> "Symbolic":
        self = torch.Tensor._make_wrapper_subclass(
            cls, twin.shape, twin.stride(), twin.storage_offset(), dtype=twin.dtype, device=device
        )
        self.twin, self.node, self.symbols = twin, node, symbols
        return self

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_composite(op):
            return op.decompose(*args, **kwargs)
        first = next(t for t in tensors_in([*args, *kwargs.values()]) if isinstance(t, Symbolic))
        return first.symbols.apply(op, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


class Symbols:
    """Evaluates operations on storage-less tensors, and notes the roots whose use it can't follow."""

    def __init__(self) -> None:
        self.untraceable: set[Hashable] = set()
        self.frames: dict[int, Shape] = {}
        """The shapes with which real temporaries were made, by storage."""
        self._adopted: dict[int, tuple[StorageWeakRef, Node]] = {}
        self._twin = cache(partial(torch.empty, device=META))  # nothing changes a twin, so equals share one

    def tensor(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, spans: list[tuple[Box, Content]]
    ) -> Symbolic:
        return Symbolic(self._twin(shape, dtype=dtype), Node(shape, dtype, spans), self, device)

    def node_of(self, tensor: torch.Tensor) -> Node | None:
        if isinstance(tensor, Symbolic):
            return tensor.node
        adopted = self._adopted.get(tensor.untyped_storage()._cdata) if self._adopted else None
        return adopted[1] if adopted else None

    def moves(self, source: torch.Tensor, target: torch.Tensor) -> list[Move]:
        """What `target.copy_(source)` puts where in the target's storage."""
        size, to, steps = tuple(target.shape), int(target.storage_offset()), target.stride()
        node = self.node_of(source)
        if node is None:
            moves = [Move(size, to, steps, uniform(source) or Unknown())] if target.numel() else []
        else:
            view = source.twin if isinstance(source, Symbolic) else source
            view = view if view.shape == size else view.expand(size)
            try:
                if source.dtype != node.dtype:
                    raise TooScattered  # reinterpreted bits
                moves = list(node.read(size, int(view.storage_offset()), view.stride(), to, steps))
            except TooScattered:
                moves = [Move(size, to, steps, Unknown(node.roots()))]
        if source.dtype == target.dtype:
            return moves
        return [move._replace(content=cast(move.content, target.dtype, source.dtype)) for move in moves]

    def apply(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation that has a storage-less argument. Its other tensors are taken as constants."""
        first = args[0] if args else None
        if is_view(op) and isinstance(first, Symbolic):
            views = op(first.twin, *args[1:], **kwargs)
            if isinstance(views, torch.Tensor):
                return Symbolic(views, first.node, self, first.device)
            return [Symbolic(view, first.node, self, first.device) for view in views]
        if op in SHAPE_ONLY:
            like = torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device=META)
            return op(like, *args[1:], **{**kwargs, "device": kwargs.get("device") or args[0].device})
        try:
            if op in (aten.clone.default, aten._to_copy.default):
                return self._copy_of(args[0], kwargs)
            if op in (aten.cat.default, aten.stack.default):
                dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
                return self._join([t.unsqueeze(dim) if op is aten.stack.default else t for t in args[0]], dim)
            if op is aten.constant_pad_nd.default and min(args[1], default=0) >= 0:
                return self._pad(*args, **kwargs)
            if op is aten.copy_.default:
                return self._overwrite(args[0], self.moves(args[1], args[0]))
            if op in (aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor):
                value = args[1] if len(args) > 1 else 0
                if not isinstance(value, torch.Tensor):
                    value = torch.empty((), dtype=args[0].dtype).fill_(value)
                return self._overwrite(args[0], self.moves(value, args[0]))
        except TooScattered:
            pass
        return self.give_up(op, args, kwargs)

    def give_up(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Mark the arguments' roots untraceable, and return something that lets the caller carry on."""
        tensors = tensors_in([*args, *kwargs.values()])
        roots = frozenset().union(*(node.roots() for node in map(self.node_of, tensors) if node))
        self.untraceable |= roots
        if written := written_by(op, args, kwargs):
            return as_if_run(op, written)
        if op is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if op in (aten.equal.default, aten.allclose.default):
            return True

        def to_meta(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return torch.empty(value.shape, dtype=value.dtype, device=META)
            return META if isinstance(value, torch.device) else value

        def unknown(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            shape = tuple(value.shape)
            return self.tensor(shape, value.dtype, tensors[0].device, [(whole(shape), Unknown(roots))])

        return tree_map(unknown, op(*tree_map(to_meta, args), **tree_map(to_meta, kwargs)))

    def _copy_of(self, source: torch.Tensor, kwargs: dict[str, Any]) -> Symbolic:
        shape, dtype = tuple(source.shape), kwargs.get("dtype") or source.dtype
        frame, strides = dense_frame(shape, source.stride()), source.stride()
        if frame is None or kwargs.get("memory_format") not in (None, torch.preserve_format):
            frame, strides = shape, dense_strides(shape)
        twin = torch.empty_strided(shape, strides, dtype=dtype, device=META)
        copy = Symbolic(twin, Node(frame, dtype, []), self, kwargs.get("device") or source.device)
        for move in self.moves(source, twin):
            copy.node.write(move, fresh=True)
        return copy

    def _join(self, parts: list[torch.Tensor], dim: int) -> Symbolic:
        parts = [part for part in parts if part.shape != (0,)] or parts  # torch.cat skips these too
        shape, dtype = list(parts[0].shape), parts[0].dtype
        shape[dim] = sum(part.shape[dim] for part in parts)
        for part in parts:
            dtype = torch.promote_types(dtype, part.dtype) if part.dtype != dtype else dtype
        joined, start = self.tensor(tuple(shape), dtype, parts[0].device, []), 0
        for part in parts:
            place = joined.twin.narrow(dim, start, part.shape[dim])
            if place.shape != part.shape:
                raise RuntimeError(f"can't concatenate shapes {[list(p.shape) for p in parts]} along {dim}")
            for move in self.moves(part, place):
                joined.node.write(move, fresh=True)
            start += part.shape[dim]
        return joined

    def _pad(self, source: torch.Tensor, pad: Sequence[int], value: float = 0) -> Symbolic:
        shape = list(source.shape)
        for dim in range(len(pad) // 2):
            shape[-1 - dim] += pad[2 * dim] + pad[2 * dim + 1]
        filler = Constant(torch.full((), value, dtype=source.dtype).item())
        padded = self.tensor(tuple(shape), source.dtype, source.device, [(whole(tuple(shape)), filler)])
        place = padded.twin
        for dim in range(len(pad) // 2):
            place = place.narrow(-1 - dim, pad[2 * dim], source.shape[-1 - dim])
        for move in self.moves(source, place):
            padded.node.write(move, fresh=False)
        return padded

    def _overwrite(self, target: torch.Tensor, moves: list[Move]) -> torch.Tensor:
        node = self.node_of(target) or self._adopt(target)
        for move in moves:
            if target.dtype != node.dtype or len(node.spans) > MAX_SPANS:
                self.untraceable.update(*(roots_of(m.content) for m in moves))
                raise TooScattered
            node.write(move, fresh=False)
        return target

    def _adopt(self, tensor: torch.Tensor) -> Node:
        """Start to follow a real temporary, such as a padded buffer, that is about to get traced values."""
        storage = tensor.untyped_storage()
        elements = storage.nbytes() // tensor.element_size()
        frame = self.frames.get(storage._cdata, ())
        frame = frame if prod(frame) == elements else (elements,)
        before = uniform(tensor.as_strided((elements,), (1,), 0)) or Unknown()
        node = Node(frame, tensor.dtype, [(whole(frame), before)])
        # The weak reference frees the memory as usual, but keeps the storage's identity from being reused.
        self._adopted[storage._cdata] = (StorageWeakRef(storage), node)
        return node
