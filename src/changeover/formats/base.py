"""A format says how an engine stores a matrix in fewer bits: narrow values, and a scale for each block."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import torch

from changeover.errors import UnsupportedError
from changeover.layout.boxes import Box, Shape
from changeover.layout.records import WIDE, Spec
from changeover.plugins import import_all

_formats: dict[str, "Format"] = {}


class Format(ABC):
    """To add one, subclass this in a file beside it: set the four attributes, and write the two methods.

    The planner then works out which rank holds which part of each block, the trainer's ranks find each
    block's largest value together, and every transport carries the result.
    """

    name: str
    """What `Receiver(quantize=...)` calls it."""
    dtype: str
    """Of the stored values."""
    suffix: str
    """A checkpoint holds the float32 scales of `X` as `X` + suffix."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    fused = False
    """The Triton kernel computes this very format, so it isn't inherited. Others run as torch operations."""

    def __init_subclass__(cls) -> None:
        cls.fused = vars(cls).get("fused", False)
        _formats[cls.name] = cls()

    @abstractmethod
    def scales(self, maxima: torch.Tensor) -> torch.Tensor:
        """Each block's scale, from the largest absolute value in it. Both are float32."""

    @abstractmethod
    def encode(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The float32 numbers that are then cast to `dtype`. `scales` has one for each column."""

    def applies_to(self, spec: Spec) -> bool:
        return spec.dtype in WIDE and len(spec.shape) > 1 and 0 not in spec.shape

    def checkpoint(self, tensors: Mapping[str, Spec], names: Collection[str]) -> dict[str, Spec]:
        """The one in which these tensors are quantised."""
        found = {}
        for name, spec in tensors.items():
            if name in names:
                found[name] = Spec(spec.shape, self.dtype)
                found[name + self.suffix] = Spec(self.grid(spec.shape), "float32")
            else:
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
    return _formats


def format_named(name: object) -> Format:
    if not isinstance(name, str) or name not in formats():
        known = ", ".join(f'"{one}"' for one in formats())
        raise UnsupportedError(f"quantize is {name!r:.80}; give {known} or None")
    return _formats[name]
