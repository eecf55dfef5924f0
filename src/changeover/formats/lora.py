"""The layout of a trainer with LoRA adapters: the base's pieces, each with the factors to add to it.

Merging a shard takes more of the factors than its rank holds, so they are gathered whole into a further
buffer for each device. The pieces' deltas lie there.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import nn

from changeover.errors import UnsupportedError
from changeover.layout.attributes import Slot
from changeover.layout.boxes import Shape, Strides, dense_strides, whole
from changeover.layout.flat import FlatEntry, by_slot
from changeover.layout.inventory import Entry, Inventory, is_dtensor, walk
from changeover.layout.records import WIDE, Delta, Layout, Piece, Region, View


class Term(NamedTuple):
    """One active adapter on one parameter: `scale` times B @ A, for each expert if it has them."""

    a: Slot
    b: Slot
    scale: float
    transposed: bool
    """The parameter is [in, out]."""


@dataclass
class Factors:
    """What one device's buffer of factors holds. Units are elements."""

    dtype: str
    """The adapters' own, if they have one and need no scaling. Otherwise float32."""
    length: int = 0
    shards: list[tuple[Piece, Piece]] = field(default_factory=list)
    """This rank's boxes of the adapters, each with its whole tensor's place in the buffer."""
    exchanges: list[tuple[int, int, Any, int]] = field(default_factory=list)
    """(start, end, mesh, dimension): the ranks along that dimension hold other parts of that range."""
    scalings: list[tuple[int, int, float]] = field(default_factory=list)
    """(start, end, scale), for parameters that have several adapters and so no one scale."""


class Adapters:
    def __init__(self, bare: nn.Module, adapted: Mapping[str, list[Term]], inventory: Inventory) -> None:
        """`inventory` is the whole model's. `bare` has no adapters, and `adapted` names its parameters."""
        self._inventory, devices = inventory, dict.fromkeys(buffer.device for buffer in inventory.buffers)
        self.buffers = {device: len(inventory.buffers) + n for n, device in enumerate(devices)}
        """The number of each device's buffer of factors."""
        self._entries, declared = by_slot(inventory), defaultdict(list)
        for (container, key), entry in self._entries.items():
            declared[container].append((key, entry))
        self._base = [
            replace(entry, name=f"{prefix}{key}")
            for prefix, module in walk(bare)
            for key, entry in (*declared[id(module._parameters)], *declared[id(module._buffers)])
        ]
        dtypes = {
            entry.local.view.dtype if len(terms) == 1 else "float32"
            for terms in adapted.values()
            for pair in self._pairs(terms)
            for entry in pair
        }
        self._dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        self.factors: dict[torch.device, Factors] = defaultdict(lambda: Factors(self._dtype))
        self._deltas: dict[str, Delta] = {}
        """For the whole of each adapted parameter."""
        by_name = {entry.name: entry for entry in self._base}
        alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for name, terms in adapted.items():
            if name not in by_name:
                raise UnsupportedError(
                    f"{name} has an adapter, but is no plain parameter; make it one", tensors=[name]
                )
            pairs = self._pairs(terms)
            for a, b in pairs:
                self._check(by_name[name], a, b, _sizes(by_name[name], terms[0].transposed), len(pairs) > 1)
            along = (
                tuple(dict.fromkeys(one for entry in side for one in _sharded_along(entry)))
                for side in zip(*pairs, strict=True)
            )
            alike[self._device(by_name[name]), *along].append(name)
        for (device, *sides), names in alike.items():
            # Tied weights that share their adapters stay tied.
            ties = {name: (by_name[name].local, *map(self._identity, adapted[name])) for name in names}
            first = {tie: name for name, tie in reversed(ties.items())}
            factors, starts = self.factors[device], defaultdict(list)
            # Only a factor that is sharded is exchanged. The other may be this rank's own, as Megatron's is.
            for side, dimensions in enumerate(sides):
                start = factors.length
                for name in reversed(first.values()):
                    starts[name].append(self._place(adapted[name], side, device))
                factors.exchanges += [(start, factors.length, mesh, dim) for mesh, dim in dimensions]
            for name in names:
                own = first[ties[name]]
                self._deltas[name] = self._delta(by_name[own], adapted[own], starts[own], device)

    def layout(self, learn: Callable[[Inventory], Layout]) -> Layout:
        """`learn` gives the layout of a model with no adapters.

        It is shown each adapted parameter as a dense buffer of its own, so that the places which it finds
        say which of the parameter's elements a piece has.
        """
        entries = []
        adapted: dict[int, Entry] = {}
        for entry in self._base:
            if entry.name in self._deltas:
                adapted[number := -1 - len(adapted)] = entry
                units = dense_strides(entry.shape)
                boxes = tuple(
                    (box, _offset([run[0] for run in box], units), units) for box, *_ in entry.boxes
                )
                view = View(number, entry.local.view.dtype, 0, units)
                entry = replace(entry, local=Region(entry.local.size, view), boxes=boxes)
            entries.append(entry)
        layout = learn(self._inventory.with_entries(entries))
        pieces = [
            self._with_delta(p, adapted[p.view.buffer]) if p.view.buffer < 0 else p for p in layout.pieces
        ]
        return Layout(layout.tensors, pieces)

    def _identity(self, term: Term) -> object:
        """Equal for terms that are the same product of the same memory, whichever factor is called A."""
        a, b = (self._entries[id(held), key] for held, key in (term.a, term.b))
        if any(len(one.shape) != 2 or one.local.size != one.shape for one in (a, b)):
            return a.name, b.name
        views = a.local.view, b.local.view
        flipped = views[0].buffer, views[0].offset, views[0].strides[::-1], a.shape[::-1]
        factors = flipped, (views[1].buffer, views[1].offset, views[1].strides, b.shape)
        return factors[:: 1 if term.transposed else -1], term.scale

    def _device(self, entry: Entry) -> torch.device:
        return self._inventory.buffers[entry.local.view.buffer].device

    def _pairs(self, terms: list[Term]) -> list[list[Entry]]:
        return [[self._entries[id(held), key] for held, key in (term.a, term.b)] for term in terms]

    def _place(self, terms: list[Term], side: int, device: torch.device) -> int:
        """Where a parameter's A's start, one below the other, or its B's, transposed: so the ranks add."""
        factors, buffer = self.factors[device], self.buffers.get(device, 0)
        factors.length += -factors.length % 8
        first = factors.length
        for pair, term in zip(self._pairs(terms), terms, strict=True):
            entry, start, own = pair[side], factors.length, pair[side].local.view
            strides = (1, entry.shape[0]) if side else (entry.shape[1], 1)
            home = Piece(entry.name, whole(entry.shape), View(buffer, self._dtype, start, strides))
            for box, offset, steps in entry.boxes:
                factors.shards.append(
                    (Piece(entry.name, box, View(own.buffer, own.dtype, offset, steps)), home)
                )
            factors.length += prod(entry.shape)
            if side and len(terms) > 1:
                factors.scalings.append((start, factors.length, term.scale))
        return first

    def _delta(self, base: Entry, terms: list[Term], starts: list[int], device: torch.device) -> Delta:
        buffer, transposed, pairs = self.buffers.get(device, 0), terms[0].transposed, self._pairs(terms)
        experts, outputs, inputs = _sizes(base, transposed)
        # A's rows go expert by expert, and B's columns rank by rank.
        rank, lead = sum(a.shape[0] for a, _ in pairs) // experts, len(base.shape) - 2
        along = ((1, 0), (0, 1)) if transposed else ((0, 1), (1, 0))
        a_view = View(buffer, self._dtype, starts[0], (*[rank * inputs] * lead, *along[0], inputs))
        b_view = View(buffer, self._dtype, starts[1], (*[outputs] * lead, *along[1], experts * outputs))
        left, right = (a_view, b_view) if transposed else (b_view, a_view)
        return Delta(left, right, rank, terms[0].scale if len(terms) == 1 else 1.0)

    def _check(self, base: Entry, a: Entry, b: Entry, sizes: Shape, several: bool) -> None:
        (experts, outputs, inputs), rank = sizes, a.shape[0]
        if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)) or rank % experts:
            raise UnsupportedError(
                f"{base.name} has shape {list(base.shape)}, and its adapter {list(b.shape)} times "
                f"{list(a.shape)}; a plain tensor counts as a whole one, so give shards as DTensors",
                tensors=[base.name, a.name, b.name],
            )
        if several and experts > 1:
            raise UnsupportedError(
                f"{base.name} is a stack of experts with several adapters; activate only one",
                tensors=[base.name],
            )
        for entry in (base, a, b):
            if entry.local.view.dtype not in WIDE:
                raise UnsupportedError(
                    f"{entry.name} is {entry.local.view.dtype}, so its adapter can't be merged; train on "
                    "float32, bfloat16 or float16",
                    tensors=[entry.name],
                )
            if self._device(entry) != self._device(base):
                raise UnsupportedError(
                    f"{base.name} is on {self._device(base)} and {entry.name} on {self._device(entry)}; "
                    "put them on one device",
                    tensors=[base.name, entry.name],
                )

    def _with_delta(self, piece: Piece, base: Entry) -> Piece:
        units, delta = dense_strides(base.shape), self._deltas[base.name]
        index = [piece.view.offset // unit % length for unit, length in zip(units, base.shape, strict=True)]
        # How far one step along each of the piece's dimensions goes along each of the parameter's.
        walks = [
            [stride * (count > 1) // unit % length for unit, length in zip(units, base.shape, strict=True)]
            for (_, count, _), stride in zip(piece.box, piece.view.strides, strict=True)
        ]
        last = [
            first + sum((run[1] - 1) * along[axis] for run, along in zip(piece.box, walks, strict=True))
            for axis, first in enumerate(index)
        ]

        def followed(view: View, origin: list[int]) -> View:
            steps = (*(_offset(along, view.strides) for along in walks), *view.strides[len(units) :])
            return View(view.buffer, view.dtype, view.offset + _offset(origin, view.strides), steps)

        left, right = followed(delta.left, index), followed(delta.right, index)
        if len(walks) > 1 and (left.strides[-2] or right.strides[-3]):
            left, right = right, left
        for box, offset, strides in base.boxes if len(walks) > 1 else ():
            within = all(a <= i and j < a + n for (a, n, _), i, j in zip(box, index, last, strict=True))
            if within and not (left.strides[-2] or right.strides[-3]):
                own = View(base.local.view.buffer, piece.view.dtype, offset, strides)
                view = followed(own, [i - run[0] for i, run in zip(index, box, strict=True)])
                return Piece(piece.tensor, piece.box, view, Delta(left, right, delta.rank, delta.scale))
        raise UnsupportedError(
            f"the adapter of {base.name} can't be merged, because the checkpoint's {piece.tensor} mixes its "
            "rows and columns; leave it out of the adapter's targets",
            tensors=[piece.tensor],
        )


def _sizes(base: Entry, transposed: bool) -> Shape:
    """Its experts, outputs and inputs."""
    return prod(base.shape[:-2]), *base.shape[-2:][:: -1 if transposed else 1]


def _offset(index: list[int], strides: Strides) -> int:
    return sum(map(mul, index, strides))


def _sharded_along(entry: Entry) -> list[tuple[Any, int]]:
    """Each mesh and dimension along which other ranks hold other parts of a tensor."""
    if isinstance(entry, FlatEntry):
        return [] if entry.shard.mesh is None else [(entry.shard.mesh, 0)]
    if not is_dtensor(tensor := entry.container[entry.key]):
        return []
    return [
        (tensor.device_mesh, dimension)
        for dimension, placement in enumerate(tensor.placements)
        if not placement.is_replicate() and tensor.device_mesh.size(dimension) > 1
    ]
