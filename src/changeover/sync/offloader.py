"""The trainer's part in a hand-over: which state leaves the GPU, and when."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from changeover.errors import ChangeoverError
from changeover.memory.chunk import Chunk
from changeover.memory.gradients import parameters_of
from changeover.memory.megatron import chunks_of, master_of
from changeover.memory.offload import Offload, empty_cache, optimizers_in, pin_ahead, unwrapped, wake_all
from changeover.memory.room import Room, memory
from changeover.memory.tag import Sleep

SPARE_SHARE = 0.05
"""Of a GPU. It must stay free beside all that the engine has been seen to take."""


def _is_model(value: object) -> bool:
    return isinstance(value, nn.Module) or chunks_of(value) is not None


class TrainerOffloader:
    """The actor, whose weights the sync reads, and everything else that the trainer has on the GPU."""

    def __init__(
        self, model: Any, optimizer: Any, offload: Any, timeout: float, room: Room | None = None
    ) -> None:
        single = isinstance(offload, nn.Module | Optimizer | Offload) or not isinstance(offload, Iterable)
        items = [] if offload is None else [offload] if single else list(offload)
        items = [one for item in items for one in unwrapped(item)]
        for item in items:
            if not _is_model(item) and not isinstance(item, Optimizer | Offload):
                raise ChangeoverError(
                    f"offload holds a {type(item).__name__}; list modules, optimizers or changeover.Offloads"
                )
        given = [item for item in items if isinstance(item, Offload)]
        spare = [item for item in items if isinstance(item, Optimizer)]
        optimizers = optimizers_in(optimizer)
        self._made: list[Offload] = []

        def make(holder: Any, own: list[Optimizer]) -> Offload:
            modules = chunks_of(holder) or ([holder] if isinstance(holder, nn.Module) else [])
            ids = {id(one) for module in modules for p in module.parameters() for one in (p, master_of(p))}
            theirs = [one for one in spare if not ids.isdisjoint(map(id, parameters_of(one)))]
            spare[:] = [one for one in spare if one not in theirs]
            self._made.append(Offload(holder, dict.fromkeys(own + theirs), timeout=timeout))
            return self._made[-1]

        actor = next((one for one in given if one._model is model), None)
        if actor is None:
            actor = make(model if _is_model(model) or isinstance(model, Mapping) else {}, optimizers)
        elif any(one not in actor._optimizers for one in optimizers):
            raise ChangeoverError("the model has an Offload of its own, so give its optimizer to that")
        for item in items:
            if _is_model(item) and all(item is not one._model for one in given + self._made):
                make(item, [])
        if spare:
            make({}, list(spare))
        self._actor = actor
        # The actor is first, so that it has the weights that it shares with another model.
        self._all = list(dict.fromkeys([actor, *given, *self._made]))
        self._sleep: Sleep | None = None
        self.away = False
        """Some of it may be on the host."""
        self._room = room
        self._free: dict[torch.device, int] = {}
        """Before the engine's weights woke."""
        self._granted: dict[torch.device, int] = {}
        self._taken: dict[torch.device, int] = {}
        """What those have taken, and the most that they and a sync ever have."""
        pin_ahead(self._all, room)

    def leave_but_weights(self) -> None:
        """Everything else leaves. The actor's weights stay readable, and their copy to the host is under way,
        so that the link to the host is busy while the engine wakes and syncs."""
        self.away = True
        group = object()
        for offload in self._all:
            offload._join(group)
        for offload in self._all:
            offload._gather()
        tags = [tag for one in self._all for tag in one._tags if tag is not self._actor._weights]
        empty_cache()
        chunks = self._chunks()
        staying = self._room.staying(chunks) if self._room else set()
        for chunk in chunks:
            chunk.stays = chunk in staying
        self._sleep = Sleep([*tags, self._actor._weights], staying)
        if not (self._taken and all(self._fits(*one) for one in self._taken.items())):
            self._sleep.finish(tags)
        self._free = {
            device: memory(device)[0] for device in {chunk.device for chunk in chunks if self._room}
        }

    def weights_woke(self) -> None:
        self._granted = {device: max(free - memory(device)[0], 0) for device, free in self._free.items()}

    def leave(self) -> None:
        assert self._sleep is not None
        for device, free in self._free.items():
            self._taken[device] = max(free - memory(device)[0], self._taken.get(device, 0))
        self._sleep.finish()
        empty_cache()
        self.make_room()  # for whatever the sync has kept, such as a staging ring

    @property
    def leaves_some(self) -> bool:
        return self._room is not None

    def make_room(self, more: float = 0) -> None:
        """After a sync, with `more` of the GPU than before."""
        if self._room is None:
            return
        self._room.more += more
        chunks = self._chunks()
        staying = self._room.staying((c for c in chunks if not c.mapped_elsewhere), self._granted)
        staying |= {chunk for chunk in chunks if chunk.mapped_elsewhere}
        if any(chunk.awake and chunk not in staying for chunk in chunks):
            self._sleep = Sleep([tag for one in self._all for tag in one._tags], staying)
            self._sleep.finish()

    def land(self) -> None:
        """Wait for whatever is still on its way back."""
        for offload in self._all:
            offload._arrivals.finish()

    def abandon(self) -> None:
        """Stop a copy to the host that is still under way."""
        for chunk in (chunk for offload in self._all for chunk in offload._weights.chunks):
            chunk.stays = False
        sleep, self._sleep = self._sleep, None
        if sleep is not None:
            sleep.abandon()

    def come_back(self) -> None:
        self.abandon()
        wake_all(self._all, in_background=self._room is not None)
        self.away = False

    def close(self) -> None:
        self.land()
        for offload in self._made:
            offload._close()

    def _chunks(self) -> list[Chunk]:
        """In the order in which training needs them."""
        tags = [one._weights for one in self._all] + [tag for one in self._all for tag in one._tags]
        return [chunk for tag in dict.fromkeys(tags) for chunk in tag.chunks]

    def _fits(self, device: torch.device, nbytes: int) -> bool:
        """If the engine's weights do, they wake and sync while the rest of the trainer is still leaving."""
        free, total = memory(device)
        return nbytes + SPARE_SHARE * total <= free
