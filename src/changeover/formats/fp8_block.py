"""Block FP8, as checkpoints hold it: `X` in E4M3, and `X_scale_inv` with a float32 for each block of it."""

from collections.abc import Collection, Mapping
from typing import Literal

from changeover.layout.boxes import Box, Shape
from changeover.layout.records import Spec

Format = Literal["fp8-block"]
FORMAT: Format = "fp8-block"
FP8 = "float8_e4m3fn"
SUFFIX = "_scale_inv"
BLOCK = 128
"""The side of a block, in a tensor's last two dimensions."""


def grid(shape: Shape) -> Shape:
    """The shape of a tensor's scales."""
    return (*shape[:-2], *(-(-length // BLOCK) for length in shape[-2:]))


def quantised(tensors: Mapping[str, Spec], names: Collection[str]) -> dict[str, Spec]:
    """The checkpoint in which these tensors are quantised."""
    found = {}
    for name, spec in tensors.items():
        if name in names:
            found[name], found[name + SUFFIX] = Spec(spec.shape, FP8), Spec(grid(spec.shape), "float32")
        else:
            found.setdefault(name, spec)
    return found


def touched(box: Box) -> Box:
    """The blocks from a box's first to its last, as a box of the scales."""
    ends = ((start // BLOCK, (start + (count - 1) * step) // BLOCK) for start, count, step in box[-2:])
    return (*box[:-2], *((first, last + 1 - first, 1) for first, last in ends))


def covered(box: Box, shape: Shape) -> Box | None:
    """The blocks that lie wholly in a box, if any."""
    runs = []
    for (start, count, step), length in zip(box[-2:], shape[-2:], strict=True):
        first = -(-start // BLOCK)
        end = -(-length // BLOCK) if start + count == length else (start + count) // BLOCK
        if step > 1 or end <= first:
            return None
        runs.append((first, end - first, 1))
    return (*box[:-2], *runs)


def elements(blocks: Box, shape: Shape) -> Box:
    """The elements of some adjacent blocks."""
    runs = zip(blocks[-2:], shape[-2:], strict=True)
    return (*blocks[:-2], *((a * BLOCK, min(n * BLOCK, length - a * BLOCK), 1) for (a, n, _), length in runs))
