"""Offload: one model's training state, which leaves the GPU and comes back to the same addresses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from changeover.arguments import seconds
from changeover.errors import ChangeoverError
from changeover.interrupts import held
from changeover.memory import deepspeed, fsdp1, megatron
from changeover.memory.arrivals import Arrivals, in_order
from changeover.memory.chunk import Chunk, chunk_at
from changeover.memory.flat_gradients import FlatGradients
from changeover.memory.gradients import Gradients, parameters_of
from changeover.memory.named_tensors import named_tensors, storages_of
from changeover.memory.room import Room, memory
from changeover.memory.tag import Sleep, Tag, wake

_RESERVED = 0.05
"""A guess at the share of a GPU that contexts and libraries keep."""


class Offload:
    """The parts of a plain, DDP, FSDP, DeepSpeed or Megatron model that leave the GPU.

    Args:
        model: an nn.Module, a Megatron model's chunks, or a mapping of names to tensors.
        optimizer: its optimizer, or several.
        parameters: offload its parameters and buffers. Those that no optimizer has, or that need no gradient,
            count as frozen, and are copied again only if they have changed.
        gradients: drop its dead gradients, and offload the others.
        optimizer_state: offload the optimizers' state.
        timeout: the longest wait, in seconds, for the GPU's queued work or for one chunk's copy.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Mapping[str, torch.Tensor],
        optimizer: Any = None,
        *,
        parameters: bool = True,
        gradients: bool = True,
        optimizer_state: bool = True,
        timeout: float = 60,
    ) -> None:
        chunks = megatron.chunks_of(model)
        if not chunks and not isinstance(model, nn.Module | Mapping):
            raise ChangeoverError(f"can't offload a {type(model).__name__}; give an nn.Module")
        zero = deepspeed.wrappers_of(model)  # its gradients are DeepSpeed's to drop
        self._model = model
        self._optimizers = list(dict.fromkeys(optimizers_in(optimizer) + optimizers_in(zero)))
        self._with_parameters, self._with_state = bool(parameters), bool(optimizer_state)
        self._gradients = Gradients(self._optimizers) if gradients and not zero else None
        flat: Any = chunks or (zero and [model])
        self._flat = FlatGradients(flat, self._optimizers) if gradients and flat else None
        timeout, name = seconds("timeout", timeout), type(chunks[0] if chunks else model).__name__
        self._buffers = Tag(f"the offloaded gradient buffers of {name}", timeout)
        self._weights = Tag(f"the offloaded parameters of {name}", timeout)
        self._state = Tag(f"the offloaded optimizer state and gradients of {name}", timeout)
        self._arrivals = Arrivals()
        self._join(object())
        if parameters:
            for module in [model, *(chunks or ())]:
                self._weights.watch(module)
        for one in self._optimizers if optimizer_state else ():
            self._state.watch(one)

    def sleep(self) -> None:
        """Move the chosen parts to the host, and give their memory and torch's cache back to the driver."""
        self._sleep(None)

    @held()
    def wake(self) -> None:
        """Bring them back. If there is no room they sleep on, and this can be called again."""
        wake_all([self])

    @held()
    def _sleep(self, room: Room | None) -> None:
        """With `room`, only as much leaves as that needs, and nothing that an engine keeps mapped."""
        self._gather()
        empty_cache()
        chunks = [chunk for tag in reversed(self._tags) for chunk in tag.chunks]
        mapped = {chunk for chunk in chunks if chunk.mapped_elsewhere}
        staying = mapped | room.staying(c for c in chunks if c not in mapped) if room else ()
        Sleep(self._tags, staying).finish()

    @property
    def _tags(self) -> list[Tag]:
        return [self._buffers, self._state, self._weights]

    def _join(self, group: object) -> None:
        for tag in self._tags:
            tag.group = group

    def _gather(self) -> None:
        """Drop the dead gradients, and adopt whatever has appeared since the last sleep."""
        self._arrivals.finish()
        if not self._weights.asleep:
            megatron.finish_gathers(self._model)
        if self._flat is not None and not self._buffers.asleep:
            buffers = megatron.gradient_buffers(self._model) + deepspeed.gradient_buffers(self._model)
            self._flat.gather(buffers, self._buffers)
        weights = [named.tensor for named in named_tensors(self._model, attributes=False)]
        stepped = {id(p): p for optimizer in self._optimizers for p in parameters_of(optimizer)}
        live = deepspeed.accumulated_gradients(self._model) if self._flat else []
        if self._gradients is not None:
            trainable = {id(w): w for w in weights if w.requires_grad and w.is_leaf} | stepped
            live = self._gradients.drop_dead(trainable.values())
            fsdp1.drop_flat_gradients(self._model)
        own = {storage._cdata: storage for storage in _on_device(weights)}
        if self._with_parameters and not self._weights.asleep:
            trained = [
                *(p for p in stepped.values() if p.requires_grad),
                *filter(megatron.is_trained, weights),
                *deepspeed.trained_weights(self._model),
            ]
            self._weights.adopt((s for s in _on_device(trained) if s._cdata in own), keep=True)
            self._weights.adopt(own.values(), keep=True, frozen=True)
        if not self._state.asleep:
            state = named_tensors(self._optimizers if self._with_state else [], attributes=False)
            self._state.adopt(_on_device(named.tensor for named in state), keep=True)
            self._state.adopt(_on_device(live), keep=True)
            # An optimizer may have master copies that the model doesn't. No sync reads those.
            copies = [*stepped.values(), *deepspeed.master_weights(self._model)]
            masters = _on_device(copies if self._with_state else ())
            self._state.adopt((storage for storage in masters if storage._cdata not in own), keep=True)

    def _close(self) -> None:
        self._arrivals.finish()
        for part in (*self._tags, self._gradients, self._flat):
            if part is not None:
                part.close()


def pin_ahead(offloads: Sequence[Offload], room: Room | None) -> None:
    """Start pinning what their first sleep will need, by a guess: Adam's state is twice its parameters."""
    tags: list[tuple[Tag, list[torch.UntypedStorage]]] = []
    seen: set[int] = set()
    for offload in offloads if torch.cuda.is_initialized() else ():
        weights = named_tensors(offload._model, attributes=False) if offload._with_parameters else []
        own = {s._cdata: s for s in _on_device(one.tensor for one in weights) if not chunk_at(s.data_ptr())}
        tags.append((offload._weights, [storage for key, storage in own.items() if key not in seen]))
        seen |= own.keys()
    for offload in offloads if tags else ():
        state = []
        for optimizer in offload._optimizers if offload._with_state else ():
            tensors = [one.tensor for one in named_tensors(optimizer, attributes=False)]
            moments = [p for p in parameters_of(optimizer) if p.requires_grad for _ in range(2)]
            found = _on_device(tensors or (moments if "betas" in optimizer.defaults else []))
            state += [s for s in found if not (tensors and chunk_at(s.data_ptr()))]
        tags.append((offload._state, state))
    for device in {storage.device for _, storages in tags for storage in storages}:
        total = memory(device)[1]
        may_stay = total * (1 - _RESERVED) - room.wanted(total) if room else 0
        for tag, storages in tags:
            sizes = [storage.nbytes() for storage in storages if storage.device == device]
            may_stay -= tag.expect(device, sizes, may_stay)


def wake_all(offloads: Sequence[Offload], *, in_background: bool = False) -> None:
    later: list[Chunk] = []
    for offload in offloads:
        offload._arrivals.finish()
        if in_background:
            model = offload._model if offload._with_parameters else None
            later += offload._arrivals.choose(offload._tags[::-1], _guardable(model), offload._optimizers)
    try:
        wake([tag for offload in offloads for tag in reversed(offload._tags)], in_order(later))
    except BaseException:
        for offload in offloads:
            offload._arrivals.forget()
        raise
    for offload in offloads:
        offload._arrivals.begin()
    for offload in offloads:
        for gradients in (offload._flat, offload._gradients):
            if gradients is not None:
                gradients.bring_back()


def _guardable(model: Any) -> nn.Module | None:
    """The model, unless its trainer works on flat buffers behind its parameters."""
    flat = megatron.chunks_of(model) or fsdp1.units_of(model) or deepspeed.wrappers_of(model)
    return model if isinstance(model, nn.Module) and not flat else None


def unwrapped(value: Any) -> list[Any]:
    """The optimizers that step inside Megatron's, DeepSpeed's or Accelerate's, or else the value itself."""
    for trainer in (megatron, deepspeed):
        if (inner := trainer.inner_optimizers(value)) is not None:
            return inner
    within = vars(value).get("optimizer") if isinstance(value, Optimizer) else None
    wraps = isinstance(within, Optimizer) or deepspeed.inner_optimizers(within) is not None
    return unwrapped(within) if wraps else [value]


def optimizers_in(value: Any) -> list[Optimizer]:
    given = [] if value is None else list(value) if isinstance(value, Iterable) else [value]
    found = []
    for one in given:
        found += unwrapped(one)
    for one in found:
        if not isinstance(one, Optimizer):
            raise ChangeoverError(
                f"optimizer is a {type(one).__name__}; give one of torch's, Megatron's or DeepSpeed's, or a "
                "list of them"
            )
    return found


def empty_cache() -> None:
    """The driver first waits for everything that is queued, so call this before starting copies."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _on_device(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """In a process that uses a GPU, what is on the host is out of the way already."""
    kind = "cuda" if torch.cuda.is_initialized() else "cpu"
    return [storage for tensor in tensors for storage in storages_of(tensor) if storage.device.type == kind]
