"""What a storage-less tensor stands for: boxes of other tensors, constants, or something unknown."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from msgspec import Struct
from msgspec.structs import replace

from changeover.layout.boxes import Box, Shape, Strides, counts, intersect, locate, restrict, subtract

Scalar = bool | int | float | complex
_WIDER = {
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
}


class Origin(Struct, frozen=True, gc=False):
    """Strided elements of a root: a checkpoint tensor, or a buffer."""

    root: Hashable
    dtype: torch.dtype
    offset: int
    strides: Strides
    rounded: torch.dtype | None = None
    """The dtype that the values have been rounded to on the way, if they have."""


class Constant(Struct, frozen=True, gc=False):
    value: Scalar


class Unknown(Struct, frozen=True, gc=False):
    """Values that depend on these roots in a way that no copy expresses."""

    roots: frozenset[Hashable] = frozenset()


Content = Origin | Constant | Unknown


class Move(NamedTuple):
    """`content` goes to the view (`size`, `offset`, `strides`) of some memory."""

    size: Shape
    offset: int
    strides: Strides
    content: Content


def roots_of(content: Content) -> frozenset[Hashable]:
    if isinstance(content, Origin):
        return frozenset([content.root])
    return content.roots if isinstance(content, Unknown) else frozenset()


def cast(content: Content, dtype: torch.dtype, was: torch.dtype) -> Content:
    """The content once converted. A copy rounds once, so values that are rounded twice are unknown."""
    if dtype == was or isinstance(content, Unknown):
        return content
    if isinstance(content, Constant):
        return Constant(torch.tensor(content.value, dtype=was).to(dtype).item())
    holds = content.rounded or content.dtype
    if dtype == holds or dtype in _WIDER.get(holds, ()):
        return content
    return replace(content, rounded=dtype) if content.rounded is None else Unknown(roots_of(content))


def _part(content: Content, box: Box, inner: Box) -> Content:
    if not isinstance(content, Origin) or inner == box:
        return content
    offset, strides = restrict(box, content.offset, content.strides, inner)
    return Origin(content.root, content.dtype, offset, strides, content.rounded)


class Node:
    """The contents of one imaginary storage, as disjoint boxes of a contiguous `frame`.

    Elements that are in no box are holes: other ranks hold them.
    """

    __slots__ = ("dtype", "frame", "spans")

    def __init__(self, frame: Shape, dtype: torch.dtype, spans: list[tuple[Box, Content]]) -> None:
        self.frame, self.dtype, self.spans = frame, dtype, spans

    def roots(self) -> frozenset[Hashable]:
        return frozenset().union(*(roots_of(content) for _, content in self.spans))

    def read(self, size: Shape, offset: int, strides: Strides, to: int, steps: Strides) -> Iterator[Move]:
        """The moves that copy a view of this storage to the view (`size`, `to`, `steps`) of another."""
        for box, at, along in locate(self.frame, size, offset, strides, to, steps):
            for span, content in self.spans:
                if (inner := intersect(box, span)) is not None:
                    yield Move(counts(inner), *restrict(box, at, along, inner), _part(content, span, inner))

    def write(self, move: Move, *, fresh: bool) -> None:
        """Apply a move. `fresh` promises that it overwrites nothing, which saves a search."""
        content = move.content
        origin = content if isinstance(content, Origin) else None
        to, steps = (origin.offset, origin.strides) if origin else (0, move.strides)
        for box, offset, strides in locate(self.frame, move.size, move.offset, move.strides, to, steps):
            if not fresh:
                self._erase(box)
            placed = replace(origin, offset=offset, strides=strides) if origin else content
            self.spans.append((box, placed))

    def _erase(self, box: Box) -> None:
        kept = []
        for span, content in self.spans:
            inner = intersect(span, box)
            if inner is None:
                kept.append((span, content))
            else:
                kept += [(rest, _part(content, span, rest)) for rest in subtract(span, inner)]
        self.spans = kept
