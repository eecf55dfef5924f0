"""Where a DTensor's local shard lies in the whole tensor."""

from itertools import product
from math import prod
from typing import TYPE_CHECKING

from changeover.errors import UnsupportedError
from changeover.layout.boxes import Box

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_Runs = list[tuple[int, int]]  # (start, count), in local order


def _chunk(runs: _Runs, parts: int, index: int) -> _Runs:
    """One of `parts` chunks, cut as torch.chunk cuts: the last ones are short or empty."""
    size = -(-sum(count for _, count in runs) // parts)
    low, high = index * size, (index + 1) * size
    taken, position = [], 0
    for start, count in runs:
        first, end = max(low, position), min(high, position + count)
        if first < end:
            taken.append((start + first - position, end - first))
        position += count
    return taken


def shard_runs(length: int, cuts: list[tuple[int, int, int]]) -> _Runs:
    """Apply the (ranks, this rank, split factor) of each mesh dimension that shards one dimension."""
    runs, deferred = [(0, length)], []
    for position, (ranks, rank, factor) in enumerate(cuts):
        if factor > 1 and factor == prod(cut[0] for cut in cuts[position + 1 :]):
            # FSDP2 over tensor parallelism: it chunks what the inner mesh dimensions have left.
            deferred.append((ranks, rank))
        else:
            runs = [run for part in range(factor) for run in _chunk(_chunk(runs, factor, part), ranks, rank)]
    for ranks, rank in reversed(deferred):
        runs = _chunk(runs, ranks, rank)
    return runs


def local_boxes(name: str, tensor: "DTensor") -> list[tuple[Box, tuple[int, ...]]]:
    """This rank's boxes, each with the index in the local tensor at which it starts."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        dim = getattr(placement, "dim", None)
        if dim is None or placement.is_partial():
            raise UnsupportedError(
                f"{name} has the placement {placement}, so no rank holds its values; "
                "redistribute it to Shard or Replicate first",
                tensors=[name],
            )
        cuts[dim].append((mesh.size(axis), coordinate[axis], int(getattr(placement, "split_factor", 1))))

    shards = [shard_runs(length, along) for length, along in zip(tensor.shape, cuts, strict=True)]
    expected, actual = [sum(count for _, count in runs) for runs in shards], tensor._local_tensor.shape
    if expected != list(actual) and not (0 in expected and 0 in actual):
        raise UnsupportedError(
            f"{name} has a local shard of shape {list(actual)}, but its placements {tensor.placements} "
            f"give {expected}; shard it as torch.chunk does",
            tensors=[name],
        )
    placed = [
        [((start, count, 1), sum(n for _, n in runs[:i])) for i, (start, count) in enumerate(runs)]
        for runs in shards
    ]
    return [(tuple(run for run, _ in parts), tuple(at for _, at in parts)) for parts in product(*placed)]
