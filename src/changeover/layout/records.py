"""The records that a layout is made of."""

from functools import cache
from typing import cast

import msgspec
import torch

from changeover.errors import ChangeoverError
from changeover.layout.boxes import Box, Shape, Strides, restrict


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


class Piece(Record, frozen=True):
    """A box of a checkpoint tensor, and the local view that holds it."""

    tensor: str
    box: Box
    view: View

    def view_of(self, inner: Box) -> View:
        offset, strides = restrict(self.box, self.view.offset, self.view.strides, inner)
        return View(self.view.buffer, self.view.dtype, offset, strides)


class Region(Record, frozen=True):
    """Local elements that belong to no checkpoint tensor in particular."""

    size: Shape
    view: View


class Layout(Record, frozen=True):
    """Which boxes of which checkpoint tensors one rank holds."""

    tensors: dict[str, Spec]
    pieces: list[Piece]


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ChangeoverError(f"this torch has no dtype {name[:40]!r}; use one torch release on both sides")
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
