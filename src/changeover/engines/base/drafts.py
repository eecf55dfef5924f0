"""The models that draft tokens for a speculative engine: what they are given, and what they keep.

A draft that is stale or lost changes no answer, only how many of its tokens are accepted. So nothing else
would show a mistake here.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from changeover.errors import MismatchError, some
from changeover.layout.inventory import walk
from changeover.layout.records import Spec
from changeover.sync.destination import Excused, Sources

PREFIX = "draft."
Named = list[tuple[str, torch.Tensor]]
_LAYER = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d+)\.")
_MTP = re.compile(r"(?:[^.]+\.)*?(?:mtp|nextn)(?:_[a-z_]+)?\.(?:(?:layers\.)?\d+\.)?")


class Drafts:
    """Every engine rank has one. Without any draft, it only tells which tensors are MTP layers."""

    def __init__(
        self,
        target: nn.Module,
        models: Sequence[nn.Module] = (),
        *,
        layers: int | None = None,
        one_checkpoint: bool = True,
        dummy: bool = False,
        elsewhere: bool = False,
    ) -> None:
        """The target has so many `layers`. With `elsewhere`, another pipeline stage holds the drafts."""
        self.models: list[Any] = list(models)
        self._target, self._layers, self._one_checkpoint = target, layers, one_checkpoint
        self._speculates = bool(models) or elsewhere
        self._unfit = "dummy weights" if dummy else None
        """What the drafts' own weights are, if they can't be kept."""
        self._sent = False
        # Under the name that torch.compile gives it, the target keeps its own names for its tensors.
        self.module = nn.ModuleDict({"_orig_mod": target})
        if models:
            self.module[PREFIX[:-1]] = models[0] if len(models) == 1 else nn.ModuleList(models)

    def divide(self, weights: Iterable[tuple[str, torch.Tensor]]) -> tuple[Iterable[Any], Named]:
        """For the target's loader, and for each draft's."""
        if not self.models:
            return weights, []
        given = list(weights)
        plain = [(name, tensor) for name, tensor in given if not name.startswith(PREFIX)]
        marked = [(name.removeprefix(PREFIX), tensor) for name, tensor in given if name.startswith(PREFIX)]
        # A draft from another checkpoint uses its target's names for different tensors.
        return plain, marked or [pair for pair in plain if self._one_checkpoint or self.layer_of(pair[0])]

    def brings_own(self, weights: Named) -> bool:
        """Whether a draft's share of the weights has more than the target's tensors."""
        return not self._one_checkpoint or any(self.layer_of(name) for name, _ in weights)

    def layer_of(self, name: str) -> str | None:
        """The MTP layer that a checkpoint's tensor is in: one that says so, or comes after the target's."""
        if found := _MTP.match(name):
            return found[0]
        found = _LAYER.match(name)
        return found[0] if found and self._layers is not None and int(found[1]) >= self._layers else None

    @contextmanager
    def sparing_target(self) -> Iterator[None]:
        """Surrounds a draft's loader. At start-up, what it loads into an embedding or a head is replaced by
        the target's. By now the two are one tensor, which the draft's copy must not overwrite."""
        before = [(vars(parameter), vars(parameter).get("weight_loader")) for parameter in self._borrowed()]
        try:
            for attributes, _ in before:
                attributes["weight_loader"] = lambda *_, **__: None
            yield
        finally:
            for attributes, loader in before:
                attributes["weight_loader"] = loader
                if loader is None:
                    del attributes["weight_loader"]

    def own(self) -> list[str]:
        """Patterns for what the drafts don't borrow. Sleep always keeps it: the next sync may not send it."""
        borrowed = set(map(id, self._borrowed()))

        def within(module: nn.Module, prefix: str) -> Iterator[str]:
            if borrowed.isdisjoint(map(id, module.parameters())):
                yield f"{prefix}*"
                return
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if id(tensor) not in borrowed:
                    yield prefix + name
            for name, child in module._modules.items():
                if child is not None:
                    yield from within(child, prefix if name == "_orig_mod" else f"{prefix}{name}.")

        return list(within(self.module[PREFIX[:-1]], PREFIX)) if self.models else []

    def excuse(self, sources: Sources, tensors: Mapping[str, Spec], spare: Collection[str]) -> Excused:
        """See `sync.destination.Excuser`."""
        shared = {name for parameter in self._borrowed() for name in sources(parameter) or ()}
        layers = {name: layer for name in tensors if (layer := self.layer_of(name))}
        theirs = {name for name in tensors if name in layers or name.startswith(PREFIX)} - shared
        left = theirs.intersection(spare)
        self._sent = bool(self.models and theirs - left)
        if not self._sent:
            self._check_kept(sources)
        shapes = {tensors[name].shape for name in shared if name in tensors}
        # Copies of what is shared, and the mask of a draft's vocabulary, which only its training uses.
        unneeded = {name for name in left if tensors[name].shape in shapes or tensors[name].dtype == "bool"}
        # If a draft takes none of the MTP layers, they may be meant for it under names that it doesn't know.
        if self._sent or not self._speculates:
            idle = _idle(layers, left, tensors)
            unneeded |= {name for name, layer in layers.items() if layer in idle}
        return Excused([] if self._sent else self.own(), unneeded)

    @contextmanager
    def updating(self, wrote: Callable[[], bool]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._sent and wrote():
                self._unfit = "what a failed sync has left"
            raise
        if self._sent:
            self._unfit = None

    def _check_kept(self, sources: Sources) -> None:
        if self._unfit is None or not self.models:
            return
        borrowed = set(map(id, self._borrowed()))
        unsent = [
            prefix + name
            for prefix, module in walk(self.module[PREFIX[:-1]], PREFIX)
            for name, parameter in module.named_parameters(recurse=False)
            if id(parameter) not in borrowed and parameter.numel() > 1 and sources(parameter) is None
        ]
        if unsent:
            raise MismatchError(
                f"the trainer sends nothing for the engine's draft, and {some(unsent)} hold {self._unfit}, "
                "so its tokens would be rejected; send the draft, or restart the engine on a real "
                "checkpoint (under verl, with actor_rollout_ref.rollout.load_format=auto)",
                tensors=unsent,
            )

    def _borrowed(self) -> list[nn.Parameter]:
        """The drafts' parameters whose memory is the target's."""
        if not self.models:
            return []
        targets = {parameter.untyped_storage()._cdata for parameter in self._target.parameters()}
        drafts = self.module[PREFIX[:-1]].parameters()
        return [parameter for parameter in drafts if parameter.untyped_storage()._cdata in targets]


def _idle(layers: Mapping[str, str], left: Collection[str], tensors: Iterable[str]) -> set[str]:
    """The MTP layers of which the engine takes nothing.

    One that has only what the target's layers have is no MTP layer: the trainer's model is deeper.
    """
    usual = {name[found.end() :] for name in tensors if name not in layers and (found := _LAYER.match(name))}
    predicting = {
        layer for name, layer in layers.items() if _MTP.match(name) or name.removeprefix(layer) not in usual
    }
    return predicting - {layer for name, layer in layers.items() if name not in left}
