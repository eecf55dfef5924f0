"""The proofs made before any write: every destination is written once, and every source is used."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import gcd, prod

from changeover.errors import MismatchError, UnsupportedError, some
from changeover.formats.base import WHOLE, Format, formats
from changeover.layout.boxes import Box, Shape, carve, counts, extent, intersect, locate, show, volume, whole
from changeover.layout.inventory import matches
from changeover.layout.records import Piece, Region, dtype_named, itemsize
from changeover.plan.manifest import Manifest


def prove_written(
    saved: Sequence[tuple[str, Region]],
    pieces: list[Piece],
    covered: list[Region],
    frozen: Sequence[str],
    spare: list[str],
) -> None:
    """Each element of the `saved` tensors is in one piece, or is `covered` otherwise, or is frozen.

    `spare` names the sources that this rank takes nothing of, in case the error is one of naming.
    """
    tensors: dict[int, list[tuple[str, Region]]] = defaultdict(list)
    copies: dict[int, list[tuple[str, Region]]] = defaultdict(list)
    others: dict[int, list[Region]] = defaultdict(list)
    for name, region in saved:
        if 0 not in region.size:
            tensors[region.view.buffer].append((name, region))
    for piece in pieces:
        copies[piece.view.buffer].append((piece.tensor, Region(counts(piece.box), piece.view)))
    for region in covered:
        others[region.view.buffer].append(region)

    # A matrix's scales can't be frozen while it is written.
    filled = [(name, region.view.dtype) for name, region in saved if region.view.buffer in copies]
    scales = {
        name.removesuffix(one.stored_suffix) + one.suffix: one.name
        for one in reversed([*formats().values()])
        for name, dtype in filled
        if dtype == one.dtype and name.endswith(one.stored_suffix)
    }
    unwritten = {}
    for buffer in sorted(tensors.keys() | copies.keys()):
        held = tensors[buffer]
        frame = _Frame([r for _, r in held], [r for _, r in copies[buffer]] + others[buffer])
        written = [(box, name) for name, region in copies[buffer] for box in frame.boxes(region)]
        if clash := _first_overlap(written):
            target = " and ".join(name for name, _ in held[:2]) or "one buffer"
            if clash[0] == clash[1]:
                raise MismatchError(
                    f"different elements of {clash[0]} go to the same memory in the engine ({target}); "
                    "check the loader's offsets, and that the engine's tensor isn't an expanded view",
                    tensors=clash[:1],
                )
            raise MismatchError(
                f"{clash[0]} and {clash[1]} are different tensors on the trainer, but both go to the same "
                f"memory in the engine ({target}), which can hold only one of them; untie them in the "
                "engine, or if they are meant to be one tensor, train them tied",
                tensors=clash,
            )
        boxes = [box for box, _ in written] + [box for r in others[buffer] for box in frame.boxes(r)]
        excused = {region for name, region in held if matches(name, frozen) and name not in scales}
        needed = [
            (box, name) for name, region in held if region not in excused for box in frame.boxes(region)
        ]
        missing: dict[str, int] = defaultdict(int)
        for box, name in _without(needed, boxes):
            missing[name] += volume(box) * frame.unit
        for name, region in held:
            if name in missing:
                total, absent = prod(region.size), missing[name] // itemsize(region.view.dtype)
                part = f" ({absent} of the {total} elements of shape {list(region.size)})"
                unwritten[name] = name + (part if absent < total else "")
    if unwritten:
        needed_formats = [scales[name] for name in unwritten if name in scales]
        remedy = (
            "list it in Receiver(frozen=...) if the engine has loaded its real values and they never change"
        )
        raise MismatchError(
            f"nothing that the trainer sends is loaded into {some([*unwritten.values()])}; send what is "
            "missing, or "
            + (f'give Receiver(quantize="{needed_formats[0]}")' if needed_formats else remedy)
            + (
                f" (sent, but not taken here: {some(spare, 3)}; if those are the same weights under a "
                "state_dict()'s names, send the module itself)"
                if spare
                else ""
            ),
            tensors=unwritten,
        )


def refuse_bare_casts(manifest: Manifest, pieces: Iterable[Piece]) -> None:
    """Quantised values mean nothing without their scales, and have the names and shapes of plain ones."""
    casts = {}
    for piece in pieces:
        spec, target = manifest.tensors[piece.tensor], piece.view.dtype
        if spec.dtype != target:
            kinds = {_kind(spec.dtype), _kind(target)}
            if "narrow" in kinds or kinds == {"wide", "integer"}:
                casts[piece.tensor] = spec.dtype, target
    if casts:
        source, target = next(iter(casts.values()))
        fitting = (one for one in formats().values() if one.dtype == target and not one.stored_suffix)
        offers = [f'Receiver(quantize="{one.name}")' for one in fitting]
        remedy = "start the engine from a checkpoint in the format that is sent"
        if _kind(source) != "wide":
            remedy = "send a model that isn't quantised, or " + remedy
        elif offers:
            remedy += f", or give {offers[0]}"
        raise UnsupportedError(
            f"{some([*casts])} is {source} on the trainer and {target} in the engine, and a plain cast would "
            f"give other weights; {remedy}",
            tensors=casts,
        )


def _kind(dtype: str) -> str:
    if dtype_named(dtype).is_floating_point:
        return "narrow" if itemsize(dtype) == 1 else "wide"
    return "integer" if "int" in dtype else "other"


def prove_used(manifest: Manifest, taken: Iterable[Mapping[str, Sequence[Box]]]) -> None:
    """Each element that the trainer sends is `taken` by some rank of a replica."""
    boxes: dict[str, set[Box]] = defaultdict(set)
    for by_rank in taken:
        for name, found in by_rank.items():
            boxes[name].update(found)
    unused = {}
    for name, spec in manifest.tensors.items():
        if name not in manifest.aliases and 0 not in spec.shape:
            total, left = prod(spec.shape), _elements_outside(spec.shape, frozenset(boxes[name]))
            if left:
                part = f" ({left} of the {total} elements of shape {list(spec.shape)})"
                unused[name] = name + (part if left < total else "")
    if unused:
        raise MismatchError(
            f"no engine rank takes {some([*unused.values()])}; check that both sides have the same "
            "configuration and that receivers= counts every engine rank, or leave out only what has no "
            "effect on the logits: whole tensors with Sender(ignore=...), parts by sending a mapping of "
            "views",
            tensors=unused,
        )


def prove_blocks(
    manifest: Manifest, format_: Format, quantised: Iterable[Piece], scales: Iterable[Piece]
) -> None:
    """An engine rank takes each block whole or not at all, and takes the scales of those that it does.

    Its kernels lay a grid of blocks over its own shard. Where that cuts the checkpoint's blocks, no scale is
    right for both parts of one of its own. A whole row's scale is right for any part of the row.
    """
    boxes: dict[str, tuple[set[Box], set[Box]]] = defaultdict(lambda: (set(), set()))
    for side, pieces in enumerate((quantised, scales)):
        for piece in pieces:
            boxes[piece.tensor][side].add(piece.box)
    for name, (values, divisors) in boxes.items():
        shape = manifest.tensors[name].shape
        if fault := _block_fault(format_, shape, frozenset(values), frozenset(divisors)):
            raise UnsupportedError(fault.format(name=name), tensors=[name])


@lru_cache(maxsize=1024)
def _block_fault(format_: Format, shape: Shape, values: frozenset[Box], scales: frozenset[Box]) -> str | None:
    size = " x ".join("all" if side == WHOLE else str(side) for side in format_.block)
    for box in sorted(values):
        needed = format_.elements(format_.touched(box), shape)
        if format_.block[1] != WHOLE and _without([(needed, "")], list(values)):
            return (
                f"this engine rank takes {{name}}{show(box)} of shape {list(shape)}, which cuts through its "
                f"{size} blocks; choose a parallel size that splits it between blocks, or leave "
                "that layer unquantised"
            )
        if _without([(format_.touched(box), "")], list(scales)):
            return (
                f"this engine rank keeps {{name}}{show(box)} in {format_.name}, but doesn't take its scales "
                f"from {{name}}{format_.suffix}; only a scale for each {size} block can be filled"
            )
    return None


@lru_cache(maxsize=1024)
def _elements_outside(shape: Shape, boxes: frozenset[Box]) -> int:
    return sum(volume(box) for box, _ in _without([(whole(shape), "")], list(boxes)))


class _Frame:
    """Common coordinates for the views of one buffer: its tensor's own if it has just one, else flat."""

    def __init__(self, tensors: list[Region], writes: list[Region]) -> None:
        regions = [region for region in tensors + writes if 0 not in region.size]
        self.unit = gcd(*(itemsize(region.view.dtype) for region in regions))
        spans = [(o, o + extent(size, strides)) for size, o, strides in map(self._in_units, regions)]
        self._start = min((start for start, _ in spans), default=0)
        length = max((end for _, end in spans), default=0) - self._start
        self._shape: Shape = (length,)
        if len(set(tensors)) == 1:
            size, _, strides = self._in_units(tensors[0])
            # Any shape that is long enough is right. This one keeps the boxes few.
            for stride in sorted({s for n, s in zip(size, strides, strict=True) if n > 1 and s > 1}):
                inner = prod(self._shape[1:])
                if stride % inner == 0:
                    self._shape = (-(-length // stride), stride // inner, *self._shape[1:])

    def _in_units(self, region: Region) -> tuple[Shape, int, tuple[int, ...]]:
        scale, view = itemsize(region.view.dtype) // self.unit, region.view
        if scale == 1:
            return region.size, view.offset, view.strides
        return (*region.size, scale), view.offset * scale, (*(s * scale for s in view.strides), 1)

    def boxes(self, region: Region) -> list[Box]:
        size, offset, strides = self._in_units(region)
        return [box for box, _, _ in locate(self._shape, size, offset - self._start, strides, 0, strides)]


def _start(box: Box) -> int:
    return box[0][0] if box else 0


def _end(box: Box) -> int:
    return box[0][0] + (box[0][1] - 1) * box[0][2] + 1 if box else 1


def _first_overlap(boxes: list[tuple[Box, str]]) -> tuple[str, str] | None:
    """A sweep along the first dimension, so that thousands of boxes don't cost their square."""
    active: list[tuple[Box, str]] = []
    for box, name in sorted(boxes):
        active = [item for item in active if _end(item[0]) > _start(box)]
        for other, other_name in active:
            if intersect(box, other) is not None:
                return other_name, name
        active.append((box, name))
    return None


def _without(needed: list[tuple[Box, str]], cuts: list[Box]) -> list[tuple[Box, str]]:
    """The parts of `needed` that no cut covers, by the same sweep."""
    waiting = sorted(needed, reverse=True)
    active: list[tuple[Box, str]] = []
    passed = []
    for cut in sorted(cuts):
        while waiting and _start(waiting[-1][0]) < _end(cut):
            active.append(waiting.pop())
        passed += [item for item in active if _end(item[0]) <= _start(cut)]
        active = [(rest, n) for box, n in active if _end(box) > _start(cut) for rest in carve([box], cut)[1]]
    return passed + active + waiting
