"""The records that a layout is made of."""

from functools import cache
from operator import mul
from typing import cast

import msgspec
import torch

from changeover.errors import MismatchError
from changeover.layout.boxes import Box, Shape, Strides, restrict

WIDE = ("float32", "bfloat16", "float16")
"""The dtypes that can be quantised, or have an adapter merged into them."""


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Plain, immutable data that can go into a message as it is."""


class View(Record, frozen=True):
    """Strided elements of a buffer: one of a rank's storages, by number. Units are elements of `dtype`."""

    buffer: int
    dtype: str
    offset: int
    strides: Strides


class Spec(Record, frozen=True):
    """A whole checkpoint tensor."""

    shape: Shape
    dtype: str


class Delta(Record, frozen=True):
    """An adapter: `scale` times the sum of `rank` products of two factors of one dtype, in float32.

    Each factor has a stride for each dimension of the values that it is added to, and a last one for the
    sum. `left` is the same in every column, and `right` in every row.
    """

    left: View
    right: View
    rank: int
    scale: float

    def at(self, index: Shape, steps: Shape) -> "Delta":
        """For the values from `index` on, taken every so many `steps`."""

        def moved(view: View) -> View:
            offset = view.offset + sum(map(mul, index, view.strides))
            return View(view.buffer, view.dtype, offset, (*map(mul, steps, view.strides), view.strides[-1]))

        return Delta(moved(self.left), moved(self.right), self.rank, self.scale)


class Piece(Record, frozen=True, omit_defaults=True):
    """A box of a checkpoint tensor, and the local view that holds it, less any `delta`."""

    tensor: str
    box: Box
    view: View
    delta: Delta | None = None

    def view_of(self, inner: Box) -> View:
        offset, strides = restrict(self.box, self.view.offset, self.view.strides, inner)
        return View(self.view.buffer, self.view.dtype, offset, strides)

    def delta_of(self, inner: Box) -> Delta | None:
        if self.delta is None:
            return None
        pairs = list(zip(self.box, inner, strict=True))
        index = tuple((part[0] - run[0]) // run[2] for run, part in pairs)
        return self.delta.at(index, tuple(part[2] // run[2] for run, part in pairs))


class Region(Record, frozen=True):
    """Local elements that belong to no checkpoint tensor in particular."""

    size: Shape
    view: View


class Layout(Record, frozen=True):
    """Which boxes of which checkpoint tensors one rank holds."""

    tensors: dict[str, Spec]
    pieces: list[Piece]

    def without_absent(self) -> "Layout":
        """Under FSDP every rank knows every expert's tensors, and holds a few. One rank can name the rest."""
        held = {piece.tensor for piece in self.pieces}
        return Layout(
            {n: spec for n, spec in self.tensors.items() if n in held or 0 in spec.shape}, self.pieces
        )


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise MismatchError(f"this torch has no dtype {name[:40]!r}; use one torch release on both sides")
    return dtype


@cache
def itemsize(name: str) -> int:
    return dtype_named(name).itemsize


def region_of(tensor: torch.Tensor, buffer: int) -> Region:
    view = View(buffer, dtype_name(tensor.dtype), int(tensor.storage_offset()), tensor.stride())
    return Region(tuple(tensor.shape), view)


def tensor_on(storage: torch.UntypedStorage, size: Shape, view: View) -> torch.Tensor:
    empty = torch.empty(0, dtype=dtype_named(view.dtype), device=storage.device)
    return empty.set_(storage, view.offset, size, view.strides)


def storage_at(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over memory that somebody else owns. It keeps nothing alive."""
    return cast(torch.UntypedStorage, torch._C._construct_storage_from_data_pointer(address, device, nbytes))
