"""How a trainer's tensors are cut into tiles, and which rank writes each. Readers assume none of this.

A tile is the least that an engine reads. Engines shard by rows or by columns, in powers of two, so tiles lie
on an even grid over both.
"""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from typing import Any

import torch

from changeover.errors import ChangeoverError, UnsupportedError
from changeover.layout.boxes import Box, Shape, dense_strides, intersect, volume, whole
from changeover.layout.records import WIDE, Piece, Spec, View, dtype_name, itemsize
from changeover.plan.manifest import Manifest
from changeover.plan.planner import sources_of
from changeover.store.format import DTYPES, MAX_TILE_ELEMENTS, Tensor

_CUTS = ((1 << 22, 8), (1 << 20, 4), (1 << 14, 2), (0, 1))
"""From this many elements on, a tensor has this many parts each way. A tile adds some 30 bytes to a delta."""


def rounding(dtype: Any) -> dict[str, str]:
    """From `Sender(dtype=...)` to dtypes by pattern."""
    given = {} if dtype is None else dtype if isinstance(dtype, Mapping) else {"*": dtype}
    if not all(
        isinstance(k, str) and isinstance(v, torch.dtype) and dtype_name(v) in WIDE for k, v in given.items()
    ):
        raise ChangeoverError(
            f"dtype is {dtype!r:.200}; give torch.bfloat16 or torch.float16, or dtypes by glob pattern, "
            'such as {"*.gate.weight": torch.float32, "*": torch.bfloat16}'
        )
    return {pattern: dtype_name(one) for pattern, one in given.items()}


def stored_tensors(manifest: Manifest, dtypes: Mapping[str, str]) -> list[Tensor]:
    """Only matrices are rounded. Vectors are small, and are what engines most often keep in float32."""
    found = []
    for name, spec in manifest.tensors.items():
        if spec.dtype not in DTYPES:
            raise UnsupportedError(
                f"{name} is {spec.dtype}, which a store can't hold; cast it, or list it in "
                "Sender(ignore=...)",
                tensors=[name],
            )
        first = manifest.aliases.get(name)
        asked = next(
            (one for pattern, one in dtypes.items() if fnmatchcase(first or name, pattern)), spec.dtype
        )
        rounds = spec.dtype in WIDE and len(spec.shape) > 1 and itemsize(asked) < itemsize(spec.dtype)
        found.append(Tensor(name, spec.shape, asked if rounds else spec.dtype, spec.dtype, first))
    return found


def shares(manifest: Manifest, ranks: int) -> list[list[tuple[str, Box, Box]]]:
    """For each rank, what it writes: a tensor, the box of it that the rank holds, and the part of that. What
    several ranks hold goes to the least loaded."""
    wanted = [_whole(name, spec) for name, spec in manifest.tensors.items() if name not in manifest.aliases]
    wanted = sorted((piece for piece in wanted if volume(piece.box)), key=lambda piece: -volume(piece.box))
    found: list[list[tuple[str, Box, Box]]] = [[] for _ in range(ranks)]
    for piece, box, rank, source in sources_of(manifest, wanted, lambda *_: 0, 0, {}):
        found[rank].append((piece.tensor, source.box, box))
    return found


def _whole(name: str, spec: Spec) -> Piece:
    return Piece(name, whole(spec.shape), View(0, spec.dtype, 0, dense_strides(spec.shape)))


@lru_cache(maxsize=1024)
def cut(shape: Shape, box: Box) -> list[Box]:
    """The tiles of one rank's box of a tensor."""
    parts = next(count for least, count in _CUTS if prod(shape) >= least)
    runs = []
    for dim, length in enumerate(shape):
        count = parts if dim == 0 or dim >= len(shape) - 2 else 1
        edges = sorted({length * n // count for n in range(count + 1)})
        runs.append([(start, end - start, 1) for start, end in pairwise(edges)])
    return [
        tile
        for cell in product(*runs)
        if (part := intersect(box, cell)) is not None
        for tile in _halved(part)
    ]


def _halved(box: Box) -> Iterator[Box]:
    if volume(box) <= MAX_TILE_ELEMENTS:
        yield box
        return
    dim = max(range(len(box)), key=lambda dim: box[dim][1])
    start, count, step = box[dim]
    for first, length in ((0, count // 2), (count // 2, count - count // 2)):
        yield from _halved(
            (*box[:dim], (start + first * step, length, step if length > 1 else 1), *box[dim + 1 :])
        )


def order(name: str, box: Box) -> tuple[object, ...]:
    """Puts the same tile of every layer side by side, so that an engine rank reads a few long ranges."""
    parts = re.split(r"([0-9]+)", name)
    return parts[::2], box, [int(number) for number in parts[1::2]], name
