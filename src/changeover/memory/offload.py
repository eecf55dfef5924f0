"""Offload: one model's training state, which leaves the GPU and comes back to the same addresses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from changeover.arguments import seconds
from changeover.errors import ChangeoverError
from changeover.memory.gradients import Gradients, parameters_of
from changeover.memory.holdings import holdings, storages_of
from changeover.memory.tag import Sleep, Tag, wake


class Offload:
    """The parts of a plain, DDP or FSDP2 model that leave the GPU. Give it to `connect`, or call it.

    Args:
        model: an nn.Module, or a mapping of names to tensors.
        optimizer: its optimizer, or several.
        parameters: offload its parameters and buffers. Those that no optimizer has, or that need no gradient,
            count as frozen, and are copied again only if they have changed.
        gradients: drop its dead gradients, and offload the others.
        optimizer_state: offload the optimizers' state.
        timeout: the longest wait, in seconds, for the GPU's queued work or for one chunk's copy.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, torch.Tensor],
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        *,
        parameters: bool = True,
        gradients: bool = True,
        optimizer_state: bool = True,
        timeout: float = 60,
    ) -> None:
        if not isinstance(model, nn.Module | Mapping):
            raise ChangeoverError(f"can't offload a {type(model).__name__}; give an nn.Module")
        self._model, self._optimizers = model, optimizers_in(optimizer)
        self._with_parameters, self._with_state = bool(parameters), bool(optimizer_state)
        self._gradients = Gradients(self._optimizers) if gradients else None
        timeout, name = seconds("timeout", timeout), type(model).__name__
        self._weights = Tag(f"the offloaded parameters of {name}", timeout)
        self._state = Tag(f"the offloaded optimizer state and gradients of {name}", timeout)
        if parameters:
            self._weights.watch(model)
        for one in self._optimizers if optimizer_state else ():
            self._state.watch(one)

    def sleep(self) -> None:
        """Move the chosen parts to the host, and give their memory and torch's cache back to the driver."""
        self._gather()
        empty_cache()
        Sleep([self._state, self._weights]).finish()

    def wake(self) -> None:
        """Bring them back. If there is no room they sleep on, and this can be called again."""
        wake_all([self])

    def _gather(self) -> None:
        """Drop the dead gradients, and adopt whatever has appeared since the last sleep."""
        weights = [holding.tensor for holding in holdings(self._model, attributes=False)]
        stepped = {id(p): p for optimizer in self._optimizers for p in parameters_of(optimizer)}
        live = []
        if self._gradients is not None:
            trainable = {id(w): w for w in weights if w.requires_grad and w.is_leaf} | stepped
            live = self._gradients.drop_dead(trainable.values())
        if self._with_parameters and not self._weights.asleep:
            trained = {key for key, parameter in stepped.items() if parameter.requires_grad}
            # An optimizer may have master copies that the model doesn't.
            self._weights.adopt(_on_device(stepped[key] for key in stepped if key in trained), keep=True)
            self._weights.adopt(
                _on_device(w for w in weights if id(w) not in trained), keep=True, frozen=True
            )
        if not self._state.asleep:
            state = holdings(self._optimizers if self._with_state else [], attributes=False)
            self._state.adopt(_on_device(holding.tensor for holding in state), keep=True)
            self._state.adopt(_on_device(live), keep=True)

    def _close(self) -> None:
        self._weights.close()
        self._state.close()
        if self._gradients is not None:
            self._gradients.close()


def wake_all(offloads: Sequence[Offload]) -> None:
    wake([tag for offload in offloads for tag in (offload._weights, offload._state)])
    for offload in offloads:
        if offload._gradients is not None:
            offload._gradients.bring_back()


def optimizers_in(value: Any) -> list[Optimizer]:
    found = [] if value is None else list(value) if isinstance(value, Iterable) else [value]
    for one in found:
        if not isinstance(one, Optimizer):
            raise ChangeoverError(
                f"optimizer is a {type(one).__name__}; give a torch.optim.Optimizer, or a list of them"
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
