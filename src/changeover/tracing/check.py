"""The check at first contact: the real loader and the replay of its trace must give the same bytes."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import torch

from changeover.layout.boxes import counts
from changeover.layout.records import Layout, Piece, Spec, dtype_named, tensor_on
from changeover.tracing.dry_run import DryRun
from changeover.tracing.recipe import Assign, Recipe, run_epilogue, run_fills
from changeover.tracing.sandbox import Engine, same_bytes

Weights = Iterator[tuple[str, torch.Tensor]]
_PERIOD = 1_000_003
"""Synthetic values repeat, because drawing them is slow. No misplaced slice is off by this prime."""
_FEW = 4


@dataclass
class Group:
    """Tensors and buffers that depend on each other and on nothing else, such as all that a fused
    parameter needs, with their share of a recipe."""

    recipe: Recipe = field(default_factory=lambda: Recipe(Layout({}, [])))
    buffers: set[int] = field(default_factory=set)
    families: Mapping[str, str] = field(default_factory=dict)

    def pattern(self) -> Hashable:
        """Equal for groups that differ only in the numbers in their names, as layers do."""
        recipe = self.recipe
        copies = [
            (self.families[p.tensor], recipe.layout.tensors[p.tensor], p.box, p.view.dtype, p.view.strides)
            for p in recipe.layout.pieces
        ]
        fills = [(region.size, repr(value)) for region, value in recipe.fills]
        return tuple(copies), tuple(fills), tuple(str(step.op) for step in recipe.epilogue if step.writes)


def unnumbered(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


def families_of(names: Iterable[str]) -> dict[str, str]:
    """Each name without the numbers that count layers or experts.

    A number that is part of a word counts them if it takes many values: `expert_12` does, and `w2` doesn't.
    """
    plain = {name: unnumbered(name) for name in names}
    split = {name: re.split(r"(\d+)", name) for name in set(plain.values())}
    values: dict[Hashable, set[str]] = defaultdict(set)
    for parts in split.values():
        for at in range(1, len(parts), 2):
            values[at, *parts[::2]].add(parts[at])
    families = {
        name: "".join("#" if len(values[at, *parts[::2]]) > _FEW else part for at, part in enumerate(parts))
        for name, parts in split.items()
    }
    return {name: families[one] for name, one in plain.items()}


def groups_of(recipe: Recipe) -> list[Group]:
    parents: dict[Hashable, Hashable] = {}

    def find(item: Hashable) -> Hashable:
        while (parent := parents.setdefault(item, item)) != item:
            parents[item] = item = parents.setdefault(parent, parent)
        return item

    def join(first: Hashable, *others: Hashable) -> None:
        for other in others:
            parents[find(other)] = find(first)

    for piece in recipe.layout.pieces:
        join(piece.view.buffer, piece.tensor)
    steps = [step for step in recipe.epilogue if step.reads or step.results]
    for step in steps:
        join(*step.reads, *step.results)

    groups: dict[Hashable, Group] = defaultdict(partial(Group, families=families_of(recipe.layout.tensors)))
    for piece in recipe.layout.pieces:
        layout = groups[find(piece.tensor)].recipe.layout
        layout.pieces.append(piece)
        layout.tensors[piece.tensor] = recipe.layout.tensors[piece.tensor]
    for region, value in recipe.fills:
        groups[find(region.view.buffer)].recipe.fills.append((region, value))
    for step in steps:
        groups[find(next(iter((*step.reads, *step.results))))].recipe.epilogue.append(step)
    for group in groups.values():
        group.buffers = group.recipe.buffers() | {region.view.buffer for region, _ in group.recipe.fills}
    return list(groups.values())


class Samples:
    """Synthetic checkpoint tensors. A name always gives the same values, and so do its tied aliases."""

    def __init__(self, tensors: Mapping[str, Spec], aliases: Mapping[str, str], device: torch.device) -> None:
        self.tensors, self._aliases, self._device = tensors, aliases, device
        self._order = {name: position for position, name in enumerate(tensors)}

    def real(self, names: Iterable[str]) -> Weights:
        for name in sorted(names, key=self._order.__getitem__):
            yield name, self._values(name)

    def among_blanks(self, names: Iterable[str]) -> Weights:
        """Every tensor, for a loader that insists on them all. The others are never-touched host memory."""
        chosen = set(names)
        for name, spec in self.tensors.items():
            blank = name not in chosen
            yield (
                name,
                torch.empty(spec.shape, dtype=dtype_named(spec.dtype)) if blank else self._values(name),
            )

    def _values(self, name: str) -> torch.Tensor:
        spec, seed = self.tensors[name], zlib.crc32(self._aliases.get(name, name).encode())
        dtype = dtype_named(spec.dtype)
        with torch._C._DisableTorchDispatch():
            generator = torch.Generator(self._device).manual_seed(seed)
            elements = prod(spec.shape)
            drawn = torch.empty(min(elements, _PERIOD), device=self._device)
            if dtype.is_floating_point or dtype.is_complex:
                drawn.uniform_(-1, 1, generator=generator)
            else:
                drawn.random_(0, 2 if dtype == torch.bool else 100, generator=generator)
            return drawn.to(dtype).repeat(-(-elements // _PERIOD))[:elements].view(spec.shape)


def agrees(engine: Engine, group: Group, samples: Samples, fallback: list[str]) -> bool:
    """Whether a sync would leave this group's buffers as one call of the real loader does.

    `fallback` is what a sync gives to the real loader afterwards, if that can affect the group.
    """
    # The group's own tensors usually do. But a loader may insist on all, or fill when another goes by.
    offers = [samples.real, samples.among_blanks]
    # The fallback comes last in a sync, and so may come after work that another tensor sets off in a load.
    reordered = bool(fallback and (group.recipe.epilogue or group.recipe.fills))
    for offer in offers[::-1] if reordered else offers:
        try:
            if (same := _compare(engine, group, offer, samples, fallback)) or reordered:
                return same
        except torch.OutOfMemoryError:
            raise
        except Exception:
            continue
    return False


def _compare(
    engine: Engine,
    group: Group,
    offer: Callable[[Iterable[str]], Weights],
    samples: Samples,
    fallback: list[str],
) -> bool:
    real, replayed = DryRun(engine, group.buffers), DryRun(engine, group.buffers)
    recipe, scratch = group.recipe, replayed.scratch.__getitem__
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for piece in recipe.layout.pieces:
        pieces[piece.tensor].append(piece)

    def to_both() -> Weights:
        """Replay each tensor's copies as it goes by, so that one tensor is in memory at a time."""
        for name, tensor in offer([*pieces, *fallback]):
            with torch._C._DisableTorchDispatch():
                for piece in pieces.get(name, ()):
                    part = tensor[tuple(slice(a, a + (n - 1) * s + 1, s) for a, n, s in piece.box)]
                    tensor_on(scratch(piece.view.buffer), counts(piece.box), piece.view).copy_(part)
            yield name, tensor

    run_fills(recipe.fills, scratch)
    real.load(to_both())
    steps = [
        replace(s, op=partial(replayed.introduce, s.op.container, s.op.key))
        if isinstance(s.op, Assign)
        else s
        for s in recipe.epilogue
    ]
    run_epilogue(steps, scratch)
    if fallback:
        # The epilogue has made these from the fallback's old values, so the loader has to make them again.
        made = list(replayed.introduced)
        replayed.load(samples.real(fallback))
        if not all(_same_values(real.introduced.get(slot), replayed.introduced[slot]) for slot in made):
            return False
    return all(same_bytes(real.scratch[buffer], scratch(buffer)) for buffer in group.buffers)


def _same_values(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return a is b
    return same_bytes(*(t.clone(memory_format=torch.contiguous_format).untyped_storage() for t in (a, b)))
