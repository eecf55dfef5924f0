"""The trainer's weights on this rank: their layout, and whether they have changed since it was learned."""

import os
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from changeover.errors import ChangeoverError
from changeover.layout import megatron
from changeover.layout.checkpoint import Checkpoint
from changeover.layout.conversion import converted_layout
from changeover.layout.export import Exported
from changeover.layout.inventory import Inventory, is_dtensor, matches, reshard
from changeover.layout.records import Layout
from changeover.layout.transformers import conversions
from changeover.layout.watch import Watch

Model = nn.Module | Sequence[nn.Module] | Mapping[str, torch.Tensor] | str | os.PathLike[str]
Holder = nn.Module | Mapping[str, torch.Tensor]


def opener(model: Model, hf_config: Any, ignore: Sequence[str]) -> Callable[[], Holder]:
    """A function that gives the model's tensors as they are now."""
    if (chunks := megatron.chunks_of(model)) is not None:
        model = megatron.exported(chunks, hf_config, ignore) or (
            model if isinstance(model, nn.Module) else chunks[0]
        )
    elif hf_config is not None:
        raise ChangeoverError(f"hf_config is for a Megatron model, and this is a {type(model).__name__}")
    if isinstance(model, str | os.PathLike):
        checkpoint = Checkpoint(Path(model).absolute())
        checkpoint.tensors()
        return checkpoint.tensors
    if not isinstance(model, nn.Module | Mapping):
        raise ChangeoverError(
            f"can't send a {type(model).__name__}; give an nn.Module, a Megatron model's chunks, a mapping "
            "of checkpoint names to tensors, or the path of a safetensors file or folder"
        )
    return lambda: model


def bring_up_to_date(holder: Holder, *, settled: bool) -> None:
    """At the start of each send, on every rank. `settled` is as in `Sender._send`."""
    if isinstance(holder, Exported):
        if not settled:
            holder.settle()
        holder.compute()


class Source:
    def __init__(self, holder: Holder, ignore: Sequence[str], tick: Callable[[], None]) -> None:
        reshard(holder)
        self._holder = holder
        if isinstance(holder, Exported):
            holder.learn(ignore, tick)
        self.inventory = Inventory(holder, ignore)
        if isinstance(holder, Exported):
            layout = holder.layout(self.inventory)
        else:
            convert = next(conversions(holder), None)
            # If a conversion does arithmetic, state-dict names still reach another transformers model.
            layout = (convert and converted_layout(self.inventory, convert, tick)) or self.inventory.layout()
        tensors = {name: spec for name, spec in layout.tensors.items() if not matches(name, ignore)}
        self.layout = Layout(tensors, [piece for piece in layout.pieces if piece.tensor in tensors])
        self.buffers = {piece.view.buffer for piece in self.layout.pieces}
        empty = {entry.local.view.buffer for entry in self.inventory.entries if not entry.boxes}
        self._watch = Watch(self.inventory, self.buffers | empty)

    def addresses(self, holder: Holder) -> np.ndarray | None:
        """Where the buffers are now, or None if the layout no longer holds."""
        if holder is not self._holder:
            return None
        addresses = self._watch.addresses()
        if addresses is None:
            reshard(holder)
            addresses = self._watch.addresses()
        return addresses

    def samples(self, asleep: Collection[int]) -> dict[str, int]:
        """A hash of a few elements of each plain matrix, which should be the same on every rank that has it.

        Vectors are left out because some, such as running statistics, differ between true replicas.
        """
        if isinstance(self._holder, Exported):  # its plain tensors are known to be shards
            return {}
        hashes, buffers = {}, self.buffers.difference(asleep)
        for entry in self.inventory.entries:
            tensor = entry.container[entry.key]
            if len(entry.shape) > 1 and entry.local.view.buffer in buffers and not is_dtensor(tensor):
                corner = tensor.detach()[tuple(slice(None, None, -(-n // 4)) for n in entry.shape)]
                hashes[entry.name] = zlib.crc32(repr(corner.tolist()).encode())
        return hashes

    def names_on(self, buffers: set[int]) -> set[str]:
        return {entry.name for entry in self.inventory.entries if entry.local.view.buffer in buffers}
