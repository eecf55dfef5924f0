"""The layout of a trainer that has its own way to export a checkpoint: by gathering shards and rearranging.

The export runs on this rank alone, on storage-less tensors. A gather marks the other ranks' shards as
being elsewhere, and the rest of each checkpoint tensor is the part that this rank holds.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._ops import OpOverload

from changeover.errors import ChangeoverError, UnsupportedError, describe, some
from changeover.layout.boxes import Box, Strides, TooScattered, dense_strides, locate, whole
from changeover.layout.inventory import Inventory, matches
from changeover.layout.records import Layout, Piece, Spec, View, dtype_name
from changeover.progress import progress
from changeover.sources.base import Source
from changeover.sources.shards import Shards
from changeover.tracing.contents import Constant, Origin
from changeover.tracing.symbolic import META, Symbolic, Symbols, aten, tensors_in

Export = Callable[[Mapping[str, torch.Tensor]], Iterable[tuple[str, torch.Tensor]]]
"""From any of the module's tensors, by name, to the checkpoint tensors that they are part of."""
_COMPUTED = "computed"
_ELSEWHERE = "other ranks"


class Alone:
    """Stands in for a process group. Gathering in it takes no other rank."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = lambda: rank, lambda: size

    def allgather(self, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], *_: object) -> None:
        for rank, output in enumerate(outputs[0]):
            if rank == self.rank():
                output.copy_(inputs[0])
            elif not isinstance(output, Symbolic):
                output.zero_()


class _Symbols(Symbols):
    def __init__(self) -> None:
        super().__init__()
        self.computed: set[object] = set()
        """Roots whose elements have had arithmetic done on them, each on its own."""

    def apply(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = args[0]
        if not isinstance(first, Symbolic):
            return super().apply(op, args, kwargs)
        if op is aten.empty_like.default:
            shape, dtype = tuple(first.shape), kwargs.get("dtype") or first.dtype
            elsewhere = Origin(_ELSEWHERE, dtype, 0, dense_strides(shape))
            return self.tensor(shape, dtype, first.device, [(whole(shape), elsewhere)])
        if op is aten.index_select.default:
            op, args = aten.index.Tensor, (first, [None] * (args[1] % first.dim()) + [args[2]])
        if op is aten.index.Tensor and all(index is None for index in args[1][:-1]):
            index, dim = args[1][-1], len(args[1]) - 1
            if type(index) is torch.Tensor and index.dim() == 1 and index.dtype == torch.int64 and len(index):
                slices = _slices((index % first.shape[dim]).tolist())
                parts = [aten.slice.Tensor(first.twin, dim, *one) for one in slices]
                return self._join([Symbolic(part, first.node, self, first.device) for part in parts], dim)
        alone = not tensors_in([*args[1:], *kwargs.values()])
        if torch.Tag.pointwise in op.tags and op is not aten.clone.default and alone:
            self.computed |= first.node.roots()
            if op._schema.is_mutable:
                return first
            return self._copy_of(first, {"dtype": op(first.twin, *args[1:], **kwargs).dtype})
        return super().apply(op, args, kwargs)


def _slices(indices: list[int]) -> Iterator[tuple[int, int, int]]:
    """(start, stop, step) of each rising run."""
    at = 0
    while at < len(indices):
        end = at + 1
        step = max(indices[end] - indices[at], 1) if end < len(indices) else 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        yield indices[at], indices[end - 1] + 1, step
        at = end


class _Part(NamedTuple):
    """A box of a checkpoint tensor, and where it lies in one of the module's tensors."""

    tensor: str
    box: Box
    owner: str
    offset: int
    strides: Strides


class Exported(nn.Module):
    """A trainer's modules, and beside them the few checkpoint tensors that take arithmetic to make.

    `prepare` gives the export for the modules as they are now. `settle` brings their weights up to date.
    """

    def __init__(
        self, modules: Sequence[nn.Module], prepare: Callable[[], Export], settle: Callable[[], None]
    ) -> None:
        super().__init__()
        for number, module in enumerate(modules):
            self.add_module(str(number), module)
        self._prepare, self.settle = prepare, settle
        self._traced: object = None
        self._export: Export = lambda _: ()
        self._specs: dict[str, Spec] = {}
        self._parts: list[_Part] = []
        self._results: dict[str, torch.Tensor] = {}
        self._inputs: set[str] = set()

    def learn(self, ignore: Sequence[str]) -> None:
        """Trace the export, unless the tensors have only moved."""
        entries = [e for e in Inventory(self, ignore).entries if not e.name.startswith(_COMPUTED)]
        tensors = {entry.name: entry.container[entry.key] for entry in entries}
        geometry = {name: (t.shape, t.stride(), t.dtype, t.device) for name, t in tensors.items()}
        if geometry == self._traced:
            return
        self._traced, self._export = None, self._prepare()
        self._specs, self._parts, self._results, self._inputs = {}, [], {}, set()
        self.add_module(_COMPUTED, nn.Module())
        symbols, state = _Symbols(), {}
        for name, tensor in tensors.items():
            shape, origin = tuple(tensor.shape), Origin(name, tensor.dtype, 0, tensor.stride())
            state[name] = symbols.tensor(shape, tensor.dtype, tensor.device, [(whole(shape), origin)])
        name = "the first tensor"
        try:
            with torch.no_grad():
                for name, tensor in self._export(state):
                    progress()
                    # A real tensor isn't made of the trainer's, and a rotary table is no weight.
                    if isinstance(tensor, Symbolic) and not matches(name, ignore):
                        self._add(symbols, name, tensor)
        except ChangeoverError:
            raise
        except Exception as error:
            raise _untraceable(f"what follows {name} ({describe(error)})") from error
        self._traced = geometry
        self.compute()

    def compute(self) -> None:
        if self._inputs:
            found = {**dict(self.named_parameters(remove_duplicate=False)), **dict(self.named_buffers())}
            with torch.no_grad():
                for name, tensor in self._export({name: found[name] for name in self._inputs}):
                    if name in self._results:
                        self._results[name].copy_(tensor)

    def layout(self, inventory: Inventory) -> Layout:
        views = {entry.name: entry.local.view for entry in inventory.entries}
        pieces = []
        for part in self._parts:
            view = views[part.owner]
            place = View(view.buffer, view.dtype, view.offset + part.offset, part.strides)
            pieces.append(Piece(part.tensor, part.box, place))
        return Layout(self._specs, pieces)

    def _add(self, symbols: _Symbols, name: str, tensor: Symbolic) -> None:
        shape = tuple(tensor.shape)
        moves = symbols.moves(tensor, torch.empty(shape, dtype=tensor.dtype, device=META))
        moves = [m for m in moves if not (isinstance(m.content, Origin) and m.content.root == _ELSEWHERE)]
        origins = [move.content for move in moves if isinstance(move.content, Origin)]
        roots = {origin.root for origin in origins}
        if roots & symbols.untraceable or not all(isinstance(m.content, Origin | Constant) for m in moves):
            raise _untraceable(
                f"{name}, which is made of {some(sorted(map(str, tensor.node.roots())))}", name
            )
        if not origins:
            return
        moved = len(origins) == len(moves) and all(o.dtype == tensor.dtype and not o.rounded for o in origins)
        self._specs[name], owner = Spec(shape, dtype_name(tensor.dtype)), None
        if not moved or roots & symbols.computed:
            key = str(len(self._results))
            owner = f"{_COMPUTED}.{key}"
            with torch.inference_mode(False):
                self._results[name] = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
            self.get_submodule(_COMPUTED).register_buffer(key, self._results[name])
            self._inputs |= set(map(str, tensor.node.roots())) - {_ELSEWHERE}
        for size, offset, strides, content in moves:
            at, steps, root = offset, strides, owner
            if root is None:
                assert isinstance(content, Origin)
                at, steps, root = content.offset, content.strides, str(content.root)
            try:
                found = locate(shape, size, offset, strides, at, steps)
            except TooScattered:
                raise _untraceable(f"{name}, whose parts are too scattered", name) from None
            self._parts += [_Part(name, box, root, start, along) for box, start, along in found]


class ExportSource(Source):
    """Its model is an `Exported`, which a subclass makes from the trainer's own objects."""

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        return cls(model, ignore) if isinstance(model, Exported) else None

    def layout(self, inventory: Inventory) -> Layout:
        return self.model.layout(inventory)

    def refresh(self, *, settled: bool) -> None:
        if not settled:
            self.model.settle()
        self.model.compute()

    def learn(self) -> Shards:
        self.model.learn(self.ignore)
        return super().learn()


def _untraceable(what: str, *tensors: str) -> UnsupportedError:
    return UnsupportedError(
        f"the trainer's export can't be followed for {what}; list it in Sender(ignore=...) if it has no "
        "effect on the logits, or send a mapping of tensors that you export again before each sync",
        tensors=tensors,
    )
