"""What a sync has to know of tensors that live in an arena."""

from collections.abc import Collection

import numpy as np

from changeover.errors import ChangeoverError, some
from changeover.layout.inventory import Inventory
from changeover.memory.chunk import Chunk, any_asleep, chunks_at


def asleep(addresses: np.ndarray, buffers: Collection[int]) -> dict[int, Chunk]:
    return {b: chunk for b, chunk in chunks_at(addresses, lambda c: not c.awake).items() if b in buffers}


def readable(inventory: Inventory, addresses: np.ndarray, sleeping: dict[int, Chunk]) -> np.ndarray:
    """Where a trainer's buffers can be read. Those that sleep are in their host buffers."""
    found = addresses.copy() if sleeping else addresses
    for buffer, chunk in sleeping.items():
        if (contents := chunk.contents()) is None:
            raise ChangeoverError(
                f"{_names(inventory, [buffer])} was dropped when its arena went to sleep, so there is "
                "nothing to send; adopt the trainer's tensors with keep=True"
            )
        found[buffer] += contents - chunk.location
    return found


def require_awake(
    inventory: Inventory, addresses: np.ndarray, buffers: Collection[int] | None = None
) -> None:
    """Of an engine's `buffers`; by default, of all that a checkpoint holds."""
    if not any_asleep():
        return
    if sleeping := asleep(addresses, _saved(inventory) if buffers is None else buffers):
        raise ChangeoverError(
            f"{_names(inventory, sleeping)} is asleep in its arena; wake it before receive()"
        )


def dropped(inventory: Inventory, addresses: np.ndarray, since: int) -> set[int]:
    """The buffers of a checkpoint's tensors that have lost their contents since `losses_so_far` was that."""
    lost = chunks_at(addresses, lambda chunk: chunk.lost_at > since).keys()
    return lost & _saved(inventory) if lost else set()


def require_rewritten(inventory: Inventory, addresses: np.ndarray, rewritten: set[int]) -> None:
    lost = chunks_at(addresses, lambda chunk: chunk.lost_at).keys() - rewritten
    if lost and (lost := lost & _saved(inventory)):
        raise ChangeoverError(
            f"{_names(inventory, lost)} was dropped in sleep, and no sync rewrites it; "
            "name it in Arena.adopt(keep=[...]), and load it again"
        )


def _saved(inventory: Inventory) -> set[int]:
    return {entry.local.view.buffer for entry in inventory.entries if entry.saved}


def _names(inventory: Inventory, buffers: Collection[int]) -> str:
    return some([entry.name for entry in inventory.entries if entry.local.view.buffer in buffers])
