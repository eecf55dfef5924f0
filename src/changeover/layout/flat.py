"""Parameters that a trainer flattens before it shards them: a rank holds one range of each one's elements."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any

from torch import nn

from changeover.errors import ChangeoverError
from changeover.layout.attributes import Slot
from changeover.layout.boxes import Located, Shape, Strides, locate
from changeover.layout.inventory import Entry, Inventory


@dataclass(frozen=True, slots=True)
class FlatShard:
    """This rank's range of the parameter `name` of `module`. Units are elements."""

    module: nn.Module
    name: str
    shape: Shape
    strides: Strides
    """Of the whole parameter, which they cover without gaps. They give the order in which it is flattened."""
    start: int
    count: int
    holder: Slot
    """Where to find the tensor that has the range. It is flat, unless it is the whole parameter."""
    length: int
    offset: int
    """That tensor's length, and the range's place in it."""
    trained: bool
    mesh: Any
    """A DeviceMesh of one dimension: the ranks that hold the other ranges. None if there are none."""

    def boxes(self, base: int) -> tuple[Located, ...]:
        """At most two for each dimension. `base` is where the holder starts in its buffer."""
        order = sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])
        frame, found = tuple(self.shape[dim] for dim in order), []
        for box, offset, _ in locate(frame, (self.count,), self.start, (1,), base + self.offset, (1,)):
            found.append((tuple(box[order.index(dim)] for dim in range(len(order))), offset, self.strides))
        return tuple(found)


@dataclass(frozen=True, slots=True, kw_only=True)
class FlatEntry(Entry):
    """Its container, key and local region are the holder's. Its name, shape and boxes are the parameter's."""

    shard: FlatShard


class FlatInventory(Inventory):
    """One in which `shards` stand for their parameters. The slots in `hidden` hold only such shards."""

    def __init__(
        self,
        model: nn.Module,
        excused: Sequence[str],
        shards: Sequence[FlatShard],
        hidden: Sequence[Slot] = (),
    ) -> None:
        self._shards: dict[int, list[FlatShard]] = defaultdict(list)
        for shard in shards:
            self._shards[id(shard.module)].append(shard)
        slots = [*hidden, *((shard.module._parameters, shard.name) for shard in shards)]
        self._replaced = {(id(container), key) for container, key in slots}
        super().__init__(model, excused)

    def _add(self, name: str, container: Any, key: str | int, tensor: Any, saved: bool) -> None:
        if (id(container), key) in self._replaced:
            self.fixtures.append((container, key))
        else:
            super()._add(name, container, key, tensor, saved)

    def _add_module(self, prefix: str, module: nn.Module, attributes: bool) -> None:
        super()._add_module(prefix, module, attributes)
        for shard in self._shards.get(id(module), ()):
            name, (container, key), before = prefix + shard.name, shard.holder, len(self.entries)
            holder = container[key].detach()  # which has none of the trainer's marks
            super()._add(name, container, key, holder, True)
            if len(self.entries) > before:
                self.entries.append(_placed(self.entries.pop(), shard))


def _placed(holder: Entry, shard: FlatShard) -> FlatEntry:
    values = {field.name: getattr(holder, field.name) for field in fields(holder)}
    if holder.shape != shard.shape or shard.count != prod(shard.shape):
        if shard.count and (holder.shape, holder.local.view.strides) != ((shard.length,), (1,)):
            raise ChangeoverError(
                f"this rank's part of {holder.name} should be in a flat tensor of {shard.length} elements, "
                f"and that has shape {list(holder.shape)}; don't replace a parameter once it is sharded",
                tensors=[holder.name],
            )
        values.update(shape=shard.shape, boxes=shard.boxes(holder.local.view.offset))
    return FlatEntry(**values, shard=shard)


def by_slot(inventory: Inventory) -> dict[tuple[int, str | int], Entry]:
    """The entries, by the id of the dict in which their module declares them, and their key there."""

    def slot(entry: Entry) -> tuple[int, str | int]:
        if isinstance(entry, FlatEntry):
            return id(entry.shard.module._parameters), entry.shard.name
        return id(entry.container), entry.key

    return {slot(entry): entry for entry in inventory.entries}


def is_trained(entry: Entry) -> bool:
    return entry.shard.trained if isinstance(entry, FlatEntry) else entry.container[entry.key].requires_grad


class Meshes(dict[tuple[Any, str], Any]):
    """By process group and device type, the mesh of that group. Making one sends nothing."""

    def __missing__(self, key: tuple[Any, str]) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        group, device_type = key
        self[key] = DeviceMesh.from_group(group, device_type) if group.size() > 1 else None
        return self[key]
