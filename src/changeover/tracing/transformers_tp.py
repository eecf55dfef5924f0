"""transformers' tensor parallelism, which is what differs most between its releases.

Up to 5.14 `from_pretrained` takes a plan itself, and from 5.15 in a DistributedConfig. Up to 5.15 a rank's
part of a weight is a plain tensor, and from 5.16 a DTensor. 5.27 ignores the mesh that it is given, and
makes one of the whole process group, on GPUs if it sees any.

Private names used, only where shards are plain: `_hf_device_mesh`, `_device_mesh`, `_tp_size` and
`integrations.tensor_parallel._get_parameter_tp_plan`.
"""

import copy
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from changeover.errors import UnsupportedError, some
from changeover.layout.boxes import Shape, whole
from changeover.layout.dtensor import shard_runs
from changeover.layout.inventory import Entry, Inventory, is_dtensor, matches, unwrap, walk

_BLOCKS = {
    **dict.fromkeys(("colwise", "colwise_gather_output", "rowwise", "rowwise_split_input"), 1),
    **dict.fromkeys(("embedding_rowwise", "embedding_colwise", "grouped_gemm"), 1),
    **dict.fromkeys(("packed_colwise", "packed_rowwise"), 2),
}
"""For each style that shards: how many blocks lie along the sharded dimension. A rank has a chunk of each."""


def sharding_options(plan: dict[str, str], mesh: Any) -> dict[str, Any]:
    """Those with which `from_pretrained` shards a model over `mesh`."""
    from transformers import PreTrainedModel
    from transformers.distributed import DistributedConfig

    options: dict[str, Any] = {"tp_size": mesh.size(), "tp_plan": plan}
    if hasattr(PreTrainedModel, "prepare_distribute_model"):
        options = {"distributed_config": DistributedConfig(**options)}
    return options | {"device_mesh": mesh}


def place_shards(holder: object, inventory: Inventory, excused: Sequence[str]) -> Inventory:
    """Say where in the whole tensor each plain shard lies. Otherwise it would pass for a whole tensor.

    A model made afresh from the configuration has the whole shapes, and the plan says how they were cut.
    """
    package: Any = sys.modules.get("transformers.integrations.tensor_parallel")
    shards_are_plain = hasattr(getattr(package, "TensorParallelLayer", None), "shard_tensor")
    if not shards_are_plain or not isinstance(holder, nn.Module):
        return inventory
    found = (vars(module) for _, module in walk(holder))
    meshes = (one.get("_device_mesh" if one.get("_tp_size") else "_hf_device_mesh") for one in found)
    if (mesh := next((mesh for mesh in meshes if mesh is not None and mesh.size() > 1), None)) is None:
        return inventory
    model: Any = unwrap(holder)
    if "_device_mesh" not in vars(model):
        raise _unplaceable(f"this {type(model).__name__}, which isn't the model that it loaded")
    with torch.device("meta"):
        shapes = {
            name: tuple(t.shape) for name, t in type(model)(copy.deepcopy(model.config)).state_dict().items()
        }
    styles = {}
    for entry in inventory.entries:  # of tied tensors, the plan may name only one
        if (style := package._get_parameter_tp_plan(entry.name, model.tp_plan)) in _BLOCKS:
            styles[entry.local] = style

    def placed(entry: Entry) -> Entry:
        if not entry.saved or entry.shape == shapes.get(entry.name):
            return entry
        if entry.name in shapes and entry.local in styles and not is_dtensor(entry.container[entry.key]):
            cut = mesh.size(), mesh.get_local_rank(), _BLOCKS[styles[entry.local]]
            if shard := _shard_of(shapes[entry.name], entry, cut):
                return shard
        if not matches(entry.name, excused):
            unplaced.append(entry.name)
        return entry

    unplaced: list[str] = []
    entries = [placed(entry) for entry in inventory.entries]
    if unplaced:
        raise _unplaceable(some(unplaced), unplaced)
    return inventory.with_entries(entries)


def _shard_of(shape: Shape, entry: Entry, cut: tuple[int, int, int]) -> Entry | None:
    """`cut` is (ranks, this rank, blocks). None unless that explains the entry's shape."""
    ranks, _, blocks = cut
    if len(shape) != len(entry.shape):
        return None
    dim, *others = (d for d, length in enumerate(shape) if length != entry.shape[d])
    # transformers loads a packed bias as one block but saves it as two, and drops what an uneven cut leaves.
    if others or (blocks > 1 and (len(shape) == 1 or shape[dim] % (blocks * ranks))):
        return None
    view, boxes, at = entry.local.view, [], 0
    for start, count in shard_runs(shape[dim], [cut]):
        box = (*whole(shape[:dim]), (start, count, 1), *whole(shape[dim + 1 :]))
        boxes.append((box, view.offset + at * view.strides[dim], view.strides))
        at += count
    return replace(entry, shape=shape, boxes=tuple(boxes)) if at == entry.shape[dim] else None


def _unplaceable(what: str, tensors: Sequence[str] = ()) -> UnsupportedError:
    return UnsupportedError(
        f"transformers has sharded the model into plain tensors, and it isn't known which elements this rank "
        f"holds of {what}; that needs transformers 5.16 or later, whose shards are DTensors",
        tensors=tensors,
    )
