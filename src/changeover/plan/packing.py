"""Formats that pack several values into one word of the engine's.

An engine's piece of such a tensor counts words, and the trainer's count elements. Where a trainer's shard
ends inside a word, two ranks would have to write that word. So its values travel one to a byte, into a buffer
of their own, and the engine packs them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from changeover.errors import ChangeoverError
from changeover.formats.base import Format
from changeover.layout.boxes import Box, carve, counts, dense_strides, volume
from changeover.layout.records import Piece, View
from changeover.plan.manifest import Manifest

LOOSE = "int8"
"""The dtype of values that have yet to be packed."""


class Seam(NamedTuple):
    words: Piece
    values: Piece


def is_quantised(manifest: Manifest, format_: Format | None, piece: Piece) -> bool:
    if format_ is None or piece.view.dtype not in (format_.dtype, format_.pack > 1 and LOOSE):
        return False
    return format_.applies_to(manifest.tensors[piece.tensor])


def pack_of(format_: Format, view: View) -> int:
    """How many values each element of a quantised view holds."""
    return format_.pack if view.dtype == format_.dtype else 1


def unpacked(box: Box, pack: int) -> Box:
    start, count, step = box[-1]
    return (*box[:-1], (start * pack, count * pack, step if pack == 1 else 1))


def packed(box: Box, pack: int) -> Box:
    start, count, step = box[-1]
    if pack > 1 and (start % pack or count % pack or step > 1):
        raise ChangeoverError("a shard ends inside a packed word, which the plan didn't foresee; sync again")
    return (*box[:-1], (start // pack, count // pack, step))


def elements_of(manifest: Manifest, format_: Format | None, piece: Piece) -> Piece:
    """An engine's piece, with its box in the trainer's elements. Only the view's buffer still applies."""
    if format_ is None or format_.pack == 1 or not is_quantised(manifest, format_, piece):
        return piece
    return Piece(piece.tensor, unpacked(piece.box, pack_of(format_, piece.view)), piece.view)


def cut_words(manifest: Manifest, format_: Format | None, names: Iterable[str]) -> dict[str, set[Box]]:
    """Of these tensors, the words that some shard holds only a part of."""
    found: dict[str, set[Box]] = {}
    pack = format_.pack if format_ else 1
    for name in names if pack > 1 else ():
        for box in filter(volume, manifest.holders.get(name, ())):
            start, count, step = box[-1]
            first, last = start // pack, (start + (count - 1) * step) // pack
            edges = [(edge // pack, 1, 1) for edge in (start, start + count) if edge % pack]
            for run in edges if step == 1 or count == 1 else [(first, last + 1 - first, 1)]:
                found.setdefault(name, set()).add((*box[:-1], run))
    return found


def split_seams(piece: Piece, cuts: Iterable[Box], pack: int, loose: View) -> tuple[list[Piece], list[Seam]]:
    """The parts of a packed piece that one rank can write, and the others, whose values go to `loose` on."""
    rest, seams, offset = [piece.box], [], loose.offset
    for cut in sorted(cuts):
        inside, rest = carve(rest, cut)
        for box in inside:
            wide = unpacked(box, pack)
            view = View(loose.buffer, LOOSE, offset, dense_strides(counts(wide)))
            seams.append(Seam(Piece(piece.tensor, box, piece.view_of(box)), Piece(piece.tensor, wide, view)))
            offset += volume(wide)
    return [Piece(piece.tensor, box, piece.view_of(box)) for box in rest], seams
