"""Tell dead gradients from live ones, so that only the live are moved."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from changeover.layout.inventory import local_of


class Gradients:
    """A gradient is dead if an optimizer has stepped on it and nothing has written to it since, or if it is
    all zeros. Any other may be half accumulated, and is live."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._used: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._zeroed: list[torch.Tensor] = []
        ours = weakref.ref(self)

        def stepped(optimizer: Any, *arguments: object) -> None:
            if (gradients := ours()) is not None:
                gradients._stepped(optimizer)

        hooks = [optimizer.register_step_post_hook(stepped) for optimizer in optimizers]
        self.close = weakref.finalize(self, _remove, hooks)

    def _stepped(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in parameters_of(optimizer):
            if (grad := parameter.grad) is not None:
                self._used[id(parameter)] = weakref.ref(grad), _writes(grad)

    def drop_dead(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the live gradients."""
        unsure = []
        for parameter in parameters:
            if (grad := parameter.grad) is None:
                continue
            seen, writes = self._used.get(id(parameter), (lambda: None, 0))
            if seen() is grad and writes == _writes(grad):
                parameter.grad = None
            elif not grad.is_sparse:
                unsure.append((parameter, grad, local_of(grad).any()))
        live = []
        for parameter, grad, nonzero in unsure:
            # One that is a view of a larger buffer, as DDP's can be, has to stay one.
            if nonzero or grad.dtype != parameter.dtype or local_of(grad)._base is not None:
                live.append(grad)
            else:
                self._zeroed.append(parameter)
                parameter.grad = None
        return live

    @torch.inference_mode(False)
    def bring_back(self) -> None:
        """An optimizer skips a parameter with no gradient, and steps one whose gradient is zero."""
        while self._zeroed:
            if (parameter := self._zeroed[-1]).grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._zeroed.pop()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _writes(grad: torch.Tensor) -> int:
    return int(grad._version + local_of(grad)._version)


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
