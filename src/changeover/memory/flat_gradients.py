"""Gradients that live in flat buffers of their own, as Megatron's do. They can't be set to None."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from changeover.memory.chunk import chunk_at
from changeover.memory.tag import Tag


class FlatGradients:
    """They are dead if no backward pass has run since an optimizer stepped, or if they are all
    zeros. Fused kernels write to them unseen, so their version counters say nothing."""

    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._stepped = False
        self._dropped: list[torch.Tensor] = []
        ours = weakref.ref(self)

        def stepped(*arguments: object) -> None:
            if (gradients := ours()) is not None:
                gradients._stepped = True

        def ran(*arguments: object) -> None:
            if (gradients := ours()) is not None:
                gradients._stepped = False

        hooks: list[Any] = [optimizer.register_step_post_hook(stepped) for optimizer in optimizers]
        trained = (p for module in modules for p in module.parameters() if p.requires_grad)
        hooks += [parameter.register_post_accumulate_grad_hook(ran) for parameter in trained]
        self.close = weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

    def gather(self, buffers: Sequence[torch.Tensor], tag: Tag) -> None:
        """Put them in a tag that holds nothing else, and have its next sleep drop them if they are dead."""
        tag.adopt((buffer.untyped_storage() for buffer in buffers if buffer.numel()), keep=False)
        live = not self._stepped and any(buffer.any() for buffer in buffers)
        for chunk in tag.chunks:
            chunk.keep = live
        ours = [b for b in buffers if (home := chunk_at(b.data_ptr())) is not None and home.owner() is tag]
        self._dropped = [] if live else ours

    def bring_back(self) -> None:
        while self._dropped:
            if (buffer := self._dropped.pop()).is_cuda:  # the host's new pages are zeros already
                buffer.zero_()
