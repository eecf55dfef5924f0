"""A worker's model as its loader expects it, which is not how vLLM leaves it.

After loading, vLLM processes each layer for its kernels: it may permute, pad, quantise or hide the weights.
For a sync, such layers get their original parameters back, in the processed ones' own memory where that is
large enough. The copies land there, and each layer is then processed again, by vLLM's own code.
"""

import logging
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import product
from typing import Any

import torch
from torch import nn

from changeover.engines.base.derived import refuse_derived
from changeover.engines.base.drafts import Drafts
from changeover.engines.vllm import processing, releases
from changeover.engines.vllm.layer import Layer
from changeover.errors import MismatchError, some
from changeover.layout.inventory import matches, walk
from changeover.layout.records import Spec
from changeover.sync.destination import Excused, Sources

log = logging.getLogger("changeover")


class Weights:
    """It is also the loader that a Receiver is given."""

    obstacle: str | None = None
    """See `sync.destination.Reviewer`."""

    def __init__(self, target: Any, draft: Any, config: Any, device: torch.device) -> None:
        self._target, self._draft, self._config, self._device = target, draft, config, device
        from_target, dummy = releases.draft_origin(config)
        self.drafts = Drafts(
            target,
            [] if draft is None else [draft],
            layers=getattr(config.model_config.hf_text_config, "num_hidden_layers", None),
            one_checkpoint=from_target,
            dummy=dummy,
            elsewhere=from_target and draft is None,
        )
        self.module = target if draft is None else self.drafts.module
        self._repacked: list[Layer] | None = None
        self._rewrapped: list[Layer] = []
        """Processing has left their values alone, in new parameters that the loader can't use."""
        self._attention: list[Layer] = []
        self._written: list[Layer] = []
        self._declared: Sequence[str] = ()
        for model in [target] if draft is None else [target, draft]:
            processing.refuse_own_steps(model)
        scaled = {
            name: one._parameters
            for name, one in self._modules().items()
            if processing.is_attention(one) and one._parameters.keys() & releases.KV_SCALES
        }
        self._scaled, leaves = list(scaled.values()), sorted({name.rpartition(".")[2] for name in scaled})
        self.frozen = tuple(f"*.{leaf}.{scale}" for leaf, scale in product(leaves, releases.KV_SCALES))
        self._head_packings = list(filter(None, map(releases.head_packing, self.module.modules())))

    def __call__(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for_target, for_draft = self.drafts.divide(weights)
        _load(self._target, for_target)
        if not for_draft:
            return
        with self.drafts.sparing_target():
            if self.drafts.brings_own(for_draft):
                _load(self._draft, for_draft)
            else:  # it may have copies of the target's tensors, and may end by missing its own layers
                with releases.through_lora(self._draft), suppress(ValueError):
                    self._draft.load_weights(for_draft)

    def excuse(self, sources: Sources, tensors: Mapping[str, Spec], spare: Collection[str]) -> Excused:
        return self.drafts.excuse(sources, tensors, spare)

    def study(self) -> list[Layer]:
        """The layers that need repacking. The first call needs the weights awake, and changes nothing."""
        if self._repacked is None:
            with processing.as_when_loading(self._config, self._device), self._loadable():
                self._repacked, self._rewrapped, self._attention = self._sort_layers()
        return self._repacked

    @contextmanager
    def unpacked(self, frozen: Sequence[str]) -> Iterator[None]:
        """If the block succeeds, what it wrote is repacked. Nothing live is written before it."""
        repacked, self._declared = self.study(), frozen
        try:
            with releases.SET_CONFIG.get()(self._config), self._loadable(), self._as_built(repacked):
                yield
            with processing.as_when_loading(self._config, self._device):
                for layer in (*self._written, *self._attention):
                    layer.repack(self._config.model_config.dtype)
                for pack in self._head_packings:
                    pack()
        finally:
            for layer in repacked:
                layer.release()

    def review(self, sources: Sources) -> Iterable[str]:
        """See `sync.destination.Reviewer`."""
        for name, parameter in self.module.named_parameters():
            wanted = processing.unpadded(parameter)
            arriving = sources(parameter) if wanted < parameter.numel() else None
            if arriving is not None and (found := sum(arriving.values())) < wanted:
                raise MismatchError(
                    f"the trainer sends {found} of the {wanted} elements of {name}, which vLLM pads; send "
                    "them all",
                    tensors=[name],
                )
        written = []
        staged: set[str] = set()
        for layer in self.study():
            own = {n: sources(p) for n, p in layer.module.named_parameters(recurse=False) if p.numel()}
            packed = {name: own[name] for name in own if name in layer.inlets or name == "bias"}
            missing = [f"{layer.name}.{name}" for name, found in packed.items() if found is None]
            if len(missing) == len(packed):
                continue
            if missing:
                raise MismatchError(
                    f"{some(missing)} can't be frozen alone, because vLLM repacks a layer's tensors "
                    "together; send all of that layer, or freeze it all if none of it is trained",
                    tensors=missing,
                )
            written.append(layer)
            staged.update(*(packed.get(name) or () for name, home in layer.homes.items() if home is None))
        renewed = [layer.module for layer in (*written, *self._attention)]
        refuse_derived(self.module, lambda tensor: sources(tensor) is not None, self._declared, renewed)
        if staged:
            log.warning(
                "vLLM keeps %s in a format that has no room for the checkpoint's, so every sync will hold "
                "this rank's share of them in extra memory while vLLM converts it",
                some(sorted(staged)),
            )
        self._written = written
        return staged

    def rewritten(self, frozen: Sequence[str]) -> dict[str, torch.UntypedStorage]:
        """The storages that every sync fills, by their parameters' names."""
        found, kept, frozen = {}, set(), [*frozen, *self.drafts.own()]
        for prefix, module in self._modules().items():
            if processing.is_attention(module):
                continue  # its parameters are small, or views of another layer's
            prefix += "." if prefix else ""
            own = dict(module.named_parameters(recurse=False))
            if any(matches(prefix + name, frozen) for name in (*own, *processing.as_built(module)[0])):
                kept |= {parameter.untyped_storage().data_ptr() for parameter in own.values()}
                continue
            for name, parameter in own.items():
                whole = 0 < parameter.nbytes == parameter.untyped_storage().nbytes()
                if whole and not name.endswith(releases.CONSTANT):
                    found[prefix + name] = parameter.untyped_storage()
        return {name: storage for name, storage in found.items() if storage.data_ptr() not in kept}

    def _sort_layers(self) -> tuple[list[Layer], list[Layer], list[Layer]]:
        modules = self._modules()
        methods = {id(processing.method_of(module)) for module in modules.values()}
        others = {id(module) for module in modules.values()} - methods
        plain: dict[Hashable, bool] = {}
        repacked, rewrapped, attention = [], [], []
        for name, module in modules.items():
            if processing.is_attention(module):
                if processing.derives_weights(module):
                    attention.append(Layer(name, module, others, self._device))
            elif processing.method_of(module) is not None:
                layer = Layer(name, module, others, self._device)
                if (pattern := layer.pattern()) not in plain:
                    plain[pattern] = layer.is_plain(self._config.model_config.dtype)
                if not plain[pattern]:
                    repacked.append(layer)
                elif not layer.is_loadable():
                    rewrapped.append(layer)
        return repacked, rewrapped, attention

    def _modules(self) -> dict[str, nn.Module]:
        """Each under its first name, so what a draft borrows is the target's."""
        first: dict[nn.Module, str] = {}
        for prefix, module in walk(self.module):
            first.setdefault(module, prefix[:-1])
        return {name: module for module, name in first.items()}

    def _loadable(self) -> AbstractContextManager[None]:
        return nullcontext() if self._draft is None else releases.loadable(self._draft)

    @contextmanager
    def _as_built(self, repacked: list[Layer]) -> Iterator[None]:
        layers = [*repacked, *self._rewrapped, *self._attention]
        with_buffers: list[nn.Module] = [module for module in self.module.modules() if module._buffers]
        registries: list[Any] = [module._non_persistent_buffers_set for module in with_buffers]
        registries += [held for layer in layers for held in (layer.module._parameters, layer.module._buffers)]
        registries += self._scaled
        saved = [registry.copy() for registry in registries]
        try:
            for module in with_buffers:
                module._non_persistent_buffers_set.update(processing.own_buffers(module))
            for layer in layers:
                layer.provide()
                layer.unpack(layer.inlets)
            for parameters, name in product(self._scaled, releases.KV_SCALES):
                parameters.pop(name, None)  # they have become Python numbers, which no sync can change
            yield
        finally:
            for registry, before in zip(registries, saved, strict=True):
                registry.clear()
                registry.update(before)


def _load(model: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    _zero_padding(model)
    with releases.through_lora(model):
        model.load_weights(weights)


def _zero_padding(model: nn.Module) -> None:
    for parameter in model.parameters():
        if processing.unpadded(parameter) < parameter.numel():
            parameter.data.zero_()
