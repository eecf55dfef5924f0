"""The trainer's weights on this rank: their layout, and whether they have changed since it was learned."""

import os
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from changeover.errors import ChangeoverError
from changeover.layout.inventory import Inventory, is_dtensor, matches, reshard
from changeover.layout.records import Layout, Piece
from changeover.layout.watch import Watch
from changeover.memory.megatron import chunks_of
from changeover.sources import megatron
from changeover.sources.adapters import Adapters, Factors
from changeover.sources.export import Exported
from changeover.sources.peft import peel
from changeover.sources.safetensors import Checkpoint
from changeover.tracing.conversion import converted_layout
from changeover.tracing.transformers import conversions
from changeover.tracing.transformers_tp import place_shards

Model = nn.Module | Sequence[nn.Module] | Mapping[str, torch.Tensor] | str | os.PathLike[str]
Holder = nn.Module | Mapping[str, torch.Tensor]


def opener(model: Model, hf_config: Any, ignore: Sequence[str]) -> Callable[[], Holder]:
    """A function that gives the model's tensors as they are now."""
    if (chunks := chunks_of(model)) is not None:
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


class Shards:
    def __init__(self, current: Callable[[], Holder], ignore: Sequence[str]) -> None:
        self._current, holder = current, current()
        reshard(holder)
        self._holder = holder
        if isinstance(holder, Exported):
            holder.learn(ignore)
        self._peeled = peeled = peel(holder)
        self.inventory = inventory = place_shards(holder, Inventory(holder, ignore), ignore)
        self.devices = [buffer.device for buffer in inventory.buffers]
        """Each buffer's: the model's own, and then those of a Workspace."""
        self.tables = self._add_buffers()
        self.factor_buffers = self._add_buffers() if peeled else {}
        self.factors: dict[torch.device, Factors] = {}
        if isinstance(holder, Exported):
            layout = holder.layout(inventory)
        elif peeled:
            adapters = Adapters(peeled, inventory, self.factor_buffers)
            layout = adapters.layout(partial(_checkpoint_layout, peeled.bare))
            self.factors = dict(adapters.factors)
        else:
            layout = _checkpoint_layout(holder, inventory)
        tensors = {name: spec for name, spec in layout.tensors.items() if not matches(name, ignore)}
        self.layout = Layout(tensors, [piece for piece in layout.pieces if piece.tensor in tensors])
        self.buffers = {piece.view.buffer for piece in self.layout.pieces}
        self.buffers |= {shard.view.buffer for one in self.factors.values() for shard, _ in one.shards}
        empty = {entry.local.view.buffer for entry in self.inventory.entries if not entry.boxes}
        self._watch = Watch(self.inventory, self.buffers | empty)

    def addresses(self) -> np.ndarray | None:
        """Where the buffers are now, or None if the layout no longer holds."""
        holder = self._current()
        if holder is not self._holder or (self._peeled and not self._peeled.holds()):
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
            replicated = entry.shape == entry.local.size and not is_dtensor(tensor)
            if len(entry.shape) > 1 and entry.local.view.buffer in buffers and replicated:
                corner = tensor.detach()[tuple(slice(None, None, -(-n // 4)) for n in entry.shape)]
                hashes[entry.name] = zlib.crc32(repr(corner.tolist()).encode())
        return hashes

    def steady_pieces(self) -> list[Piece]:
        """Those of a PEFT model's tensors that may well not change. Only their digests can say so."""
        if self._peeled is None:
            return []
        trained = {e.local.view.buffer for e in self.inventory.entries if e.container[e.key].requires_grad}
        moving = {p.tensor for p in self.layout.pieces if p.delta or p.view.buffer in trained}
        return [piece for piece in self.layout.pieces if piece.tensor not in moving]

    def names_on(self, buffers: set[int]) -> set[str]:
        return {entry.name for entry in self.inventory.entries if entry.local.view.buffer in buffers}

    def _add_buffers(self) -> dict[torch.device, int]:
        """A further one on each device."""
        numbers = {device: len(self.devices) + n for n, device in enumerate(dict.fromkeys(self.devices))}
        self.devices += numbers
        return numbers


def _checkpoint_layout(holder: Holder, inventory: Inventory) -> Layout:
    convert = next(conversions(holder), None)
    # If a conversion does arithmetic, state-dict names still reach another transformers model.
    return (convert and converted_layout(inventory, convert)) or inventory.layout()
