"""A Megatron model with Megatron-Bridge's LoRA as a source: every name of its adapters that changeover uses.

Checked against Megatron-Bridge 0.6.2. The base is traced as any Megatron model is, without the adapters'
wrappers. An adapter adds to its layer's own shard, so where that shard lies says where the factors' lie.
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from torch import nn

from changeover.errors import UnsupportedError, some
from changeover.formats.adapter import factor_names
from changeover.formats.lora import Adapters, Term
from changeover.layout.boxes import dense_strides
from changeover.layout.flat import FlatEntry, FlatShard, Meshes, by_slot, is_trained
from changeover.layout.inventory import Entry, Inventory, matches
from changeover.layout.records import Layout, Piece, Region, Spec, View
from changeover.memory.megatron import chunks_of, finish_gathers
from changeover.sources.base import Source
from changeover.sources.megatron import MegatronSource
from changeover.sources.shards import Shards

_PACKAGE = "megatron.bridge.peft."
_PLAIN = [("LoRALinear", "ParallelLinearAdapter"), ("TEFusedLoRALinear", "ParallelLinearAdapter")]


class MegatronLoraSource(Source):
    precedence = 1
    takes_hf_config = takes_adapter = True

    def __init__(self, model: Any, ignore: Sequence[str], hf_config: Any) -> None:
        super().__init__(model, ignore)
        self._hf_config, self._meshes = hf_config, Meshes()
        self._peel()

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        if (chunks := chunks_of(model)) is None or not _wrappers(chunks):
            return None
        # It refuses what no Megatron model may be, and takes one of no known architecture for a plain module.
        plain = MegatronSource.open(chunks, hf_config, ignore)
        return cls(chunks, ignore, hf_config) if isinstance(plain, MegatronSource) else None

    def refresh(self, *, settled: bool) -> None:
        self._base.refresh(settled=settled)

    def learn(self) -> Shards:
        if _wrappers(self.model) != self._wrappers:
            self._peel()
        exported, settings = self._base.model, self._settings()
        exported.learn(self.ignore)
        inventory = Inventory(nn.ModuleList([exported, *self.model]), self.ignore)
        own, bare = by_slot(inventory), Inventory(exported, self.ignore)
        weights = by_slot(bare)
        adapted = {weights[id(one.to_wrap._parameters), "weight"].name: one for one in self._wrappers}
        base = self._parts(bare, list(adapted))

        def holds() -> bool:
            return self._settings() == settings

        if self.adapter is not None:
            trained = (entry.name for entry in bare.entries if is_trained(entry))
            if others := [name for name in trained if not matches(name, self.ignore)]:
                raise UnsupportedError(
                    f"the adapter is trained together with {some(others)}, which an engine's slot can't "
                    "hold; leave out adapter= to send the whole model"
                )
            return Shards(inventory, _alone(base, adapted, own), self.ignore, holds=holds)
        terms = {name: [_term(one.adapter)] for name, one in adapted.items() if one._adapter_enabled}
        for wrapper in self._wrappers:
            for linear, rows in _factors(wrapper):
                slot = id(linear._parameters), "weight"
                own[slot] = self._among_others(own[slot], linear, rows, wrapper.adapter.tp_group)
        adapters = Adapters(exported, terms, inventory.with_entries(list(own.values())))
        return Shards(
            inventory, adapters.layout(exported.layout), self.ignore, holds=holds, adapters=adapters
        )

    def _peel(self) -> None:
        self._wrappers = _wrappers(self.model)
        base = MegatronSource.open(list(map(_bare, self.model)), self._hf_config, self.ignore)
        assert base is not None
        base.model.settle = partial(finish_gathers, self.model)
        self._base = base

    def _settings(self) -> list[object]:
        return [(one._adapter_enabled, one.adapter.alpha, one.adapter.dim) for one in self._wrappers]

    def _parts(self, bare: Inventory, names: list[str]) -> dict[str, list[tuple[Piece, Spec]]]:
        """For each adapted weight, the parts of checkpoint tensors in it. Offsets are within the weight."""
        numbers = {name: number for number, name in enumerate(names)}
        entries = [
            replace(entry, local=Region(entry.shape, View(numbers.get(entry.name, -1), "float32", 0, ())))
            for entry in bare.entries
        ]
        layout = self._base.model.layout(bare.with_entries(entries))
        found: dict[str, list[tuple[Piece, Spec]]] = {name: [] for name in names}
        for piece in layout.pieces:
            if piece.view.buffer >= 0:
                found[names[piece.view.buffer]].append((piece, layout.tensors[piece.tensor]))
        if computed := [name for name, pieces in found.items() if not pieces]:
            raise UnsupportedError(
                f"{some(computed)} has an adapter, but is ignored, or goes into the checkpoint only through "
                "arithmetic; leave it out of the adapter's targets",
                tensors=computed,
            )
        return found

    def _among_others(self, entry: Entry, linear: nn.Module, rows: int, group: Any) -> Entry:
        """A factor as a part of the one with `rows` rows, of which the ranks of `group` hold the rest."""
        (count, columns), view = entry.shape, entry.local.view
        if count == rows:
            return entry
        first, shape, size = group.rank() * count, (rows, columns), count * columns
        mesh = self._meshes[group, linear.get_parameter("weight").device.type]
        holder = linear._parameters, "weight"
        shard = FlatShard(
            linear, "weight", shape, dense_strides(shape), first * columns, size, holder, size, 0, True, mesh
        )
        boxes = ((((first, count, 1), (0, columns, 1)), view.offset, view.strides),)
        values = {field.name: getattr(entry, field.name) for field in fields(entry)}
        values.update(shape=shape, boxes=boxes)
        return FlatEntry(**values, shard=shard)


def _wrappers(chunks: list[nn.Module]) -> list[Any]:
    found: list[Any] = []
    for chunk in chunks:
        for name, module in chunk.named_modules():
            adapter: Any = module._modules.get("adapter")
            if not type(module).__module__.startswith(_PACKAGE) or (found and module is found[-1].adapter):
                continue
            if (kinds := (type(module).__name__, type(adapter).__name__)) not in _PLAIN:
                what = f"is a {kinds[0]}" + (f" with a {kinds[1]}" if adapter is not None else "")
            elif adapter.is_expert:
                what = "has an adapter on an expert"
            elif not isinstance(adapter.activation, nn.Identity):
                what = "has an adapter with an activation"
            else:
                found.append(module)
                continue
            raise UnsupportedError(
                f"{name} {what}; of Megatron-Bridge's adapters, only the class LoRA can be sent, on linear "
                "layers other than routers and routed experts",
                tensors=[name],
            )
    return found


def _bare(module: Any) -> nn.Module:
    """A shallow copy of the module tree, on the very same parameters."""
    module = module._modules.get("to_wrap", module)
    bare = object.__new__(type(module))
    children = {name: None if child is None else _bare(child) for name, child in module._modules.items()}
    vars(bare).update(vars(module), _modules=children)
    return bare


def _term(adapter: Any) -> Term:
    a, b = ((linear._parameters, "weight") for linear in (adapter.linear_in, adapter.linear_out))
    return Term(a, b, adapter.alpha / adapter.dim, transposed=False)


def _factors(wrapper: Any) -> Iterator[tuple[nn.Module, int]]:
    """A and B, each with the rows that it takes to cover this rank's shard of the weight."""
    yield wrapper.adapter.linear_in, wrapper.adapter.dim
    yield wrapper.adapter.linear_out, len(wrapper.to_wrap.weight)


def _alone(
    base: dict[str, list[tuple[Piece, Spec]]], adapted: dict[str, Any], own: dict[Any, Entry]
) -> Layout:
    """The parts of a fused layer share its A, and each has its own rows of B."""
    tensors: dict[str, Spec] = {}
    pieces: dict[Piece, None] = {}
    for name, wrapper in adapted.items():
        adapter, (height, width) = wrapper.adapter, wrapper.to_wrap.weight.shape
        a, b = (own[id(linear._parameters), "weight"] for linear, _ in _factors(wrapper))
        rank, place = adapter.dim, adapter.tp_group.rank()
        for piece, spec in base[name]:
            view, box = piece.view, piece.box
            plain = len(box) == 2 and box[1][1:] == (width, 1) and view.strides[1] == 1
            if not plain or view.offset % width or (b.shape[0] != height and box[0] != (0, height, 1)):
                raise UnsupportedError(
                    f"the adapter of {name} can't be sent by itself, because the checkpoint's {piece.tensor} "
                    "rearranges it; leave out adapter= to send the whole model",
                    tensors=[piece.tensor],
                )
            names = factor_names(piece.tensor.removesuffix(".weight"), _term(adapter).scale)
            at_a, at_b = a.local.view, b.local.view
            tensors[names[0]] = Spec((rank, spec.shape[1]), at_a.dtype)
            tensors[names[1]] = Spec((spec.shape[0], rank), at_b.dtype)
            pieces[Piece(names[0], ((place * a.shape[0] % rank, a.shape[0], 1), box[1]), at_a)] = None
            rows = (place * b.shape[0], b.shape[0], 1)
            if b.shape[0] == height:
                down, across = at_b.strides
                offset = at_b.offset + view.offset // width * down
                rows, at_b = (
                    box[0],
                    View(at_b.buffer, at_b.dtype, offset, (view.strides[0] // width * down, across)),
                )
            pieces[Piece(names[1], (rows, (0, rank, 1)), at_b)] = None
    return Layout(tensors, list(pieces))
