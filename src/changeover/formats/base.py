"""A format says how an engine stores a matrix in fewer bits: narrow values, and a scale for each block."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from changeover.errors import UnsupportedError
from changeover.layout.boxes import Box, Shape
from changeover.layout.inventory import matches
from changeover.layout.records import WIDE, Spec, dtype_named
from changeover.plugins import import_all

WHOLE = 1 << 40
"""As a side of a block: the whole length of the matrix."""
_formats: dict[str, "Format"] = {}
_kinds: list[type["Format"]] = []
"""Those whose variants have yet to be made."""
_lock = threading.Lock()


class Format(ABC):
    """To add one, subclass this in a file beside it: set the first four attributes, and write two methods.

    The planner then works out which rank holds which part of each block, the trainer's ranks find each
    block's largest value together, and every transport carries the result.
    """

    name: str
    """What `Receiver(quantize=...)` calls it."""
    dtype: str
    """Of the stored values."""
    suffix: str
    """A checkpoint holds the scales of `X` as `X` + suffix."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    scale_dtype = "float32"
    """The narrowest that holds its scales exactly."""
    pack = 1
    """How many of a row's values share one stored integer. The first is in its lowest bits."""
    stored_suffix = ""
    """A checkpoint holds the values of `X` as `X` + stored_suffix."""
    constants: tuple[str, ...] = ()
    """Glob patterns of what else an engine keeps for this format, which no training changes."""
    fused = False
    """A Triton kernel computes this very format, so it isn't inherited. Others run as torch operations."""

    def __init_subclass__(cls) -> None:
        cls.fused = vars(cls).get("fused", False)
        _kinds.append(cls)

    @classmethod
    def variants(cls) -> Iterator["Format"]:
        """The formats that the class stands for, if it has several or none."""
        yield cls()

    def suits(self, config: Mapping[str, Any], dtype: str) -> bool:
        """Whether it is what an engine of this dtype has, given a checkpoint's `quantization_config`."""
        return False

    @abstractmethod
    def scales(self, maxima: torch.Tensor) -> torch.Tensor:
        """Each block's scale, from the largest absolute value in it. Both are float32."""

    @abstractmethod
    def encode(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The float32 numbers that are then cast to `dtype`. `scales` can be broadcast to `values`."""

    def packed(self, values: torch.Tensor) -> torch.Tensor:
        """From what `encode` gives, or those numbers as integers, to stored integers."""
        dtype = dtype_named(self.dtype)
        bits = 8 * dtype.itemsize
        shifts = torch.arange(0, bits, bits // self.pack, dtype=dtype, device=values.device)
        return (values.to(dtype).unflatten(-1, (-1, self.pack)) << shifts).sum(-1, dtype=dtype)

    def stored(self, spec: Spec) -> Spec:
        return Spec((*spec.shape[:-1], spec.shape[-1] // self.pack), self.dtype)

    def applies_to(self, spec: Spec) -> bool:
        return spec.dtype in WIDE and len(spec.shape) > 1 and 0 not in spec.shape

    def checkpoint(self, tensors: Mapping[str, Spec], names: Collection[str]) -> dict[str, Spec]:
        """The one in which these tensors are quantised, and which has no constants."""
        found = {}
        for name, spec in tensors.items():
            if name in names:
                found[name + self.stored_suffix] = self.stored(spec)
                found[name + self.suffix] = Spec(self.grid(spec.shape), "float32")
            elif not matches(name, self.constants):
                found.setdefault(name, spec)
        return found

    def grid(self, shape: Shape) -> Shape:
        """The shape of a tensor's scales."""
        return (
            *shape[:-2],
            *(-(-length // side) for length, side in zip(shape[-2:], self.block, strict=True)),
        )

    def touched(self, box: Box) -> Box:
        """The blocks from a box's first to its last, as a box of the scales."""
        runs = zip(box[-2:], self.block, strict=True)
        ends = ((start // side, (start + (count - 1) * step) // side) for (start, count, step), side in runs)
        return (*box[:-2], *((first, last + 1 - first, 1) for first, last in ends))

    def covered(self, box: Box, shape: Shape) -> Box | None:
        """The blocks that lie wholly in a box, if any."""
        runs = []
        for (start, count, step), length, side in zip(box[-2:], shape[-2:], self.block, strict=True):
            first = -(-start // side)
            end = -(-length // side) if start + count == length else (start + count) // side
            if step > 1 or end <= first:
                return None
            runs.append((first, end - first, 1))
        return (*box[:-2], *runs)

    def elements(self, blocks: Box, shape: Shape) -> Box:
        """The elements of some adjacent blocks."""
        runs = zip(blocks[-2:], shape[-2:], self.block, strict=True)
        return (*blocks[:-2], *((a * s, min(n * s, length - a * s), 1) for (a, n, _), length, s in runs))


def formats() -> Mapping[str, Format]:
    import_all("changeover.formats")
    with _lock:
        while _kinds:
            _formats.update({one.name: one for one in _kinds.pop(0).variants()})
    return _formats


def format_for(config: Mapping[str, Any], dtype: str) -> Format | None:
    return next((one for one in formats().values() if one.suits(config, dtype)), None)


def format_named(name: object) -> Format:
    if isinstance(name, str) and name in _formats:
        return _formats[name]
    if not isinstance(name, str) or name not in formats():
        known = ", ".join(f'"{one}"' for one in formats())
        raise UnsupportedError(f"quantize is {name!r:.80}; give {known} or None")
    return _formats[name]
