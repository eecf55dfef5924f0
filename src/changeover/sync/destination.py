"""The engine's weights on this rank: their recipe, its proof, and the parts of a sync that aren't copies."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from changeover.errors import ChangeoverError, describe, some
from changeover.formats.base import Format
from changeover.formats.probe import kept_narrow
from changeover.kernels.views import tensor_at
from changeover.layout.boxes import Box, counts, dense_strides, volume, whole
from changeover.layout.inventory import Buffer, Inventory, reshard
from changeover.layout.records import Layout, Piece, Region, Spec, View, dtype_named, itemsize, storage_at
from changeover.layout.watch import Watch
from changeover.plan.coverage import prove_written, refuse_bare_casts
from changeover.plan.manifest import Manifest
from changeover.plan.planner import wanted_pieces
from changeover.progress import progress
from changeover.sync import residence
from changeover.sync.quantised import Quantised, narrowed
from changeover.tracing.conversion import converted_layout
from changeover.tracing.learn import learn
from changeover.tracing.recipe import Recipe, run_epilogue, run_fills
from changeover.tracing.sandbox import Engine, Loader, same_bytes
from changeover.tracing.trace import Extents
from changeover.tracing.transformers import conversions
from changeover.tracing.transformers_tp import place_shards


class _Progressing(TorchFunctionMode):
    """Each torch call that the real loader makes is a sign of progress."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        progress()
        return function(*args, **(kwargs or {}))


Sources = Callable[[torch.Tensor], Mapping[str, int] | None]
"""How many elements each checkpoint tensor copies into a tensor's storage. None if nothing writes there."""


@runtime_checkable
class Reviewer(Protocol):
    """A loader whose engine converts the weights afterwards, and so has to know which of them will arrive.

    It may also have an `obstacle`, which is told as the cause if the trainer's tensors turn out not to fit.
    """

    def review(self, sources: Sources) -> Iterable[str]:
        """Called with each new recipe, before any write, and may refuse it. It returns the checkpoint
        tensors that can't go straight to the engine's memory, which the report counts as fallback."""


class Elastic(nn.Module, ABC):
    """A module that has no tensors until it knows what the trainer sends."""

    @abstractmethod
    def fit(self, tensors: Mapping[str, Spec]) -> None:
        """Called before each new recipe, and may refuse the tensors."""


class Excused(NamedTuple):
    frozen: Sequence[str] = ()
    """Patterns of the engine's tensors that need no source."""
    unneeded: Collection[str] = ()
    """The trainer's tensors that count as taken."""


@runtime_checkable
class Excuser(Protocol):
    """A loader that can tell, from what is sent, which tensors of either side the other may lack."""

    def excuse(self, sources: Sources, tensors: Mapping[str, Spec], spare: Collection[str]) -> Excused:
        """Called with each new recipe, before its proofs. This rank takes nothing under the `spare` names,
        though it may take a tensor that is tied to one."""


class Landing(ABC):
    """Where a transfer puts the weights."""

    pieces: list[Piece]
    scales: list[Piece]
    buffers: list[Buffer]

    @abstractmethod
    def targets(self) -> np.ndarray:
        """Every buffer's address for this sync."""

    def nonfinite(self, suspects: Collection[str]) -> list[str]:
        """Straight after the copies: those of these tensors that have a NaN or an infinity."""
        found = set()
        for piece in (*self.pieces, *self.scales) if suspects else ():
            if piece.tensor in suspects and piece.tensor not in found and volume(piece.box):
                progress()
                device = self.buffers[piece.view.buffer].device
                if not is_finite(tensor_at(self.targets(), piece.view, counts(piece.box), device)):
                    found.add(piece.tensor)
        return sorted(found)


def is_finite(values: torch.Tensor) -> bool:
    values = values.half() if values.element_size() == 1 else values  # FP8 has no reductions
    return not values.is_floating_point() or bool(values.max().isfinite() and values.min().isfinite())


class Destination(Landing):
    """Making one changes nothing in the module."""

    def __init__(
        self,
        module: nn.Module,
        load: Loader | None,
        manifest: Manifest,
        frozen: Sequence[str],
        format_: Format | None = None,
    ) -> None:
        reshard(module)
        if isinstance(module, Elastic):
            module.fit(manifest.tensors)
        frozen = (*frozen, *format_.constants) if format_ else frozen
        self._load = load
        self._learned_for = manifest.tensors, manifest.aliases
        inventory = Inventory(module, frozen, attributes=load is not None)
        residence.require_awake(inventory, inventory.addresses)
        if load is None:
            placed = place_shards(module, inventory, frozen)
            self._recipe = Recipe(_closest_layout(module, placed, manifest))
            self._device = torch.device("cpu")
            narrow = narrowed(self._recipe.layout.pieces, format_, manifest.tensors)
        else:
            engine = Engine(module, load, inventory)
            self._device = engine.device
            narrow = kept_narrow(engine, format_, manifest.tensors) if format_ else set()
            while True:
                offered = manifest.quantised(format_, narrow)
                self._recipe = learn(engine, offered.tensors, offered.aliases)
                if not (missed := narrowed(self._recipe.layout.pieces, format_, offered.tensors) - narrow):
                    break
                narrow |= missed
            if self._device.type == "cuda":
                torch.cuda.empty_cache()  # the check's scratch memory
        recipe, self._quantised = self._recipe, Quantised(manifest, format_, narrow)
        offered = self._quantised.offered
        self.pieces = wanted_pieces(offered, recipe.layout)
        saved = [(entry.name, entry.local) for entry in inventory.entries if entry.saved]
        taken = {piece.tensor for piece in self.pieces}.union(recipe.fallback, manifest.aliases)
        spare = [name for name in manifest.tensors if name not in taken and name not in narrow]
        refuse_bare_casts(manifest, filter(self._quantised.is_plain, self.pieces))
        self._in_inference_mode = any(
            entry.container[entry.key].is_inference() for entry in inventory.entries
        )
        self._inventory, self._used = inventory, recipe.buffers()
        self._rewritten = {r.view.buffer for r in recipe.covered} | {p.view.buffer for p in self.pieces}
        excused = Excused()
        if isinstance(load, Excuser):
            loaded = {piece.tensor for piece in recipe.layout.pieces}.union(recipe.fallback, narrow)
            excused = load.excuse(self._sources(), manifest.tensors, manifest.tensors.keys() - loaded)
        prove_written(saved, self.pieces, recipe.covered, (*frozen, *excused.frozen), spare)
        # A tied tensor is proved under its first name, so all its names have to be excused.
        needed = {first for name, first in manifest.aliases.items() if name not in excused.unneeded}
        self._unneeded = {n: [whole(manifest.tensors[n].shape)] for n in excused.unneeded if n not in needed}
        self._check_residence(inventory.addresses)
        self._diverted: set[str] = set(load.review(self._sources()) if isinstance(load, Reviewer) else ())
        self._watch = Watch(inventory, self._used)
        storages = inventory.storages()
        self._consulted = {buffer: storages[buffer].clone() for buffer in recipe.consulted}

        # The tensors for the real loader are further buffers, which exist only during a sync.
        self.buffers = list(inventory.buffers)
        self._specs = {name: offered.tensors[name] for name in recipe.fallback}
        for name, spec in self._specs.items():
            if 0 not in spec.shape:
                view = View(len(self.buffers), spec.dtype, 0, dense_strides(spec.shape))
                self.pieces.append(Piece(offered.aliases.get(name, name), whole(spec.shape), view))
            self.buffers.append(Buffer(self._device, torch.Size(spec.shape).numel() * itemsize(spec.dtype)))
        self._assembled: dict[str, torch.Tensor] = {}

        self.pieces, self.scales = self._quantised.asked(self.pieces, self.buffers)
        """Where scales go, each under the name of the tensor that it scales."""
        self.addresses = inventory.addresses

    @property
    def fallback(self) -> int:
        return len(self._diverted.union(self._specs))

    def suits(self, manifest: Manifest) -> bool:
        return self._learned_for == (manifest.tensors, manifest.aliases) and self._quantised.suits(manifest)

    def devices(self) -> set[torch.device]:
        used = self._recipe.buffers() | {piece.view.buffer for piece in (*self.pieces, *self.scales)}
        return {self.buffers[buffer].device for buffer in used}

    def taken(self) -> dict[str, list[Box]]:
        return self._quantised.taken(self.pieces, self._recipe.discarded) | self._unneeded

    def lasting(self) -> dict[str, list[Piece]]:
        """All the pieces of each tensor that nothing wipes out before the copies of a sync."""
        pieces, wiped = defaultdict(list), {piece.tensor for piece in self._wiped()}
        for piece in (*self.pieces, *self.scales):
            pieces[piece.tensor].append(piece)
        return {name: found for name, found in pieces.items() if name not in wiped}

    def overwritten(self) -> set[int]:
        """The buffers in which what the copies write is gone by the time that they write again."""
        written = {piece.view.buffer for piece in (*self.pieces, *self.scales)}
        computed = written.intersection(buffer for step in self._recipe.epilogue for buffer in step.writes)
        return computed | {piece.view.buffer for piece in self._wiped()}

    def storages(self) -> dict[int, torch.UntypedStorage]:
        return self._inventory.storages()

    def holds(self) -> bool:
        """Whether the recipe is still right. Tensors may have moved."""
        addresses = self._watch.addresses()
        if addresses is None:
            return False
        self.addresses = addresses
        self._check_residence(addresses)
        return all(same_bytes(before, self._storage(buffer)) for buffer, before in self._consulted.items())

    def targets(self) -> np.ndarray:
        if len(self.buffers) == len(self.addresses):
            return self.addresses
        # New each time, because a loader may keep what it is given.
        self._assembled = self._assembled or {
            name: torch.empty(spec.shape, dtype=dtype_named(spec.dtype), device=self._device)
            for name, spec in self._specs.items()
        }
        further = [tensor.data_ptr() for tensor in self._assembled.values()] + self._quantised.addresses()
        return np.concatenate([self.addresses, further])

    def before_copies(self) -> None:
        run_fills(self._recipe.fills, self._storage)

    @property
    def reversible(self) -> bool:
        """Whether the module still shows what the copies wrote, so that its weights can be read back out."""
        written = {piece.view.buffer for piece in (*self.pieces, *self.scales)}
        return len(self.buffers) == len(self.addresses) and all(
            written.isdisjoint(step.writes) for step in self._recipe.epilogue
        )

    def count_write(self) -> None:
        self._watch.count_write()

    def after_copies(self) -> None:
        self._quantised.join_seams(self.targets())
        if self._recipe.epilogue:
            with torch.inference_mode():
                run_epilogue(self._recipe.epilogue, self._storage)
        if self._load is not None and self._specs:
            try:
                with torch.inference_mode(self._in_inference_mode), torch.no_grad(), _Progressing():
                    self._load(self._hand_over())
            except Exception as error:
                raise ChangeoverError(
                    f"the engine's loader failed on {some(list(self._specs))} ({describe(error)}); "
                    "check those weights, then sync again"
                ) from error

    def release(self) -> None:
        self._assembled = {}

    def _wiped(self) -> Iterator[Piece]:
        filled = Extents()
        for region, _ in self._recipe.fills:
            filled.add(region)
        for piece in (*self.pieces, *self.scales):
            assembled = piece.view.buffer >= len(self._inventory.buffers)
            if assembled or filled.overlaps(Region(counts(piece.box), piece.view)):
                yield piece

    def _sources(self) -> Sources:
        found: dict[int | None, Counter[str]] = {buffer: Counter() for buffer in self._rewritten}
        found |= {n: Counter() for n in map(self._inventory.number, self._recipe.assigned()) if n is not None}
        for piece in self.pieces:
            found[piece.view.buffer][piece.tensor] += volume(piece.box)
        return lambda tensor: found.get(self._inventory.number(tensor))

    def _check_residence(self, addresses: np.ndarray) -> None:
        residence.require_awake(self._inventory, addresses, self._used)
        residence.require_rewritten(self._inventory, addresses, self._rewritten)

    def _hand_over(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name in self._specs:
            yield name, self._assembled.pop(name)

    def _storage(self, buffer: int) -> torch.UntypedStorage:
        return storage_at(
            int(self.addresses[buffer]), self.buffers[buffer].nbytes, self.buffers[buffer].device
        )


def _closest_layout(module: nn.Module, inventory: Inventory, manifest: Manifest) -> Layout:
    """Of the ways to name this module's tensors, the one that the trainer uses."""
    candidates = []
    for layout in _layouts(module, inventory):
        common = layout.tensors.keys() & manifest.tensors.keys()
        misshapen = sum(layout.tensors[name].shape != manifest.tensors[name].shape for name in common)
        candidates.append(((-len(common), misshapen), layout))
        if len(common) == len(manifest.tensors) and not misshapen:
            break
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _layouts(module: nn.Module, inventory: Inventory) -> Iterator[Layout]:
    yield from filter(None, (converted_layout(inventory, convert) for convert in conversions(module)))
    yield inventory.layout()
