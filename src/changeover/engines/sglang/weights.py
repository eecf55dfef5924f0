"""A scheduler's models as one module with one loader, and the repacking that surrounds a sync."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn

from changeover.engines.base.derived import refuse_derived
from changeover.engines.base.drafts import Drafts
from changeover.engines.sglang import releases
from changeover.errors import ChangeoverError, UnsupportedError
from changeover.formats.fp8_block import Fp8Block
from changeover.layout.attributes import tensors_within
from changeover.layout.inventory import matches, walk
from changeover.layout.records import Spec, dtype_name
from changeover.sync.destination import Excused, Sources


class Weights:
    """It is also the loader that a Receiver is given."""

    def __init__(
        self, target: nn.Module, drafts: Drafts | None = None, tokens: torch.Tensor | None = None
    ) -> None:
        """The drafts propose only these `tokens`, if there is such a list."""
        self._target: Any = target
        self.drafts = drafts or Drafts(target)
        self.models = [target, *self.drafts.models]
        self._declared: Sequence[str] = ()
        self._unwritten: set[_Layer] = set()
        self.module: Any = self.drafts.module
        self._tokens = tokens
        self._cut_heads = [] if tokens is None else releases.cut_heads(self.drafts.models)
        """Each has a copy of those tokens' rows of the target's head."""
        names = {id(module): prefix for prefix, module in reversed(list(walk(self.module)))}
        # These may rearrange their weights after loading. A LoRA wrapper only borrows its layer's method.
        packed = [
            (names[id(module)], module, module.quant_method)
            for module in self.module.modules()
            if getattr(module, "quant_method", None) is not None and "base_layer" not in module._modules
        ]
        self._layers = [_Layer(*layer) for layer in packed]
        fp8 = [layer for layer in packed if _is_fp8(layer[2])]
        self.quantize: str | None = Fp8Block.name if fp8 else None
        self.frozen: tuple[str, ...] = releases.KV_SCALES if fp8 else ()
        if fp8:
            releases.HOOKS.require(releases.FP8)
        self._misfits = [f"{name[:-1]} {why}" for name, m, how in packed if (why := _misfit(m, how))]

    @cached_property
    def gpu_bytes(self) -> int:
        storages = (parameter.untyped_storage() for parameter in self.module.parameters())
        return sum({s.data_ptr(): s.nbytes() for s in storages if s.device.type == "cuda"}.values())

    def check(self) -> None:
        if self._misfits:
            raise ChangeoverError(self._misfits[0])

    def excuse(self, sources: Sources, tensors: Mapping[str, Spec], spare: Collection[str]) -> Excused:
        return self.drafts.excuse(sources, tensors, spare)

    def review(self, sources: Sources) -> Iterable[str]:
        """See `sync.destination.Reviewer`."""
        for prefix, module in walk(self.module):
            packed = any(vars(module).get(flag) for flag in releases.PACKED_ONCE)
            if packed and any(sources(parameter) is not None for parameter in module.parameters()):
                raise UnsupportedError(
                    f"{prefix[:-1]} is packed for Mega-MoE, which SGLang does only once, so it can't take "
                    "new weights; choose another MoE back end"
                )
        casts = (f"*.{cast}" for cast in releases.CASTS)
        refuse_derived(self.module, lambda tensor: sources(tensor) is not None, [*self._declared, *casts])
        kept = [*self._declared, *self.drafts.own()]
        self._unwritten = {layer for layer in self._layers if layer.is_spared(kept, sources)}
        return ()

    def __call__(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for_target, for_drafts = self.drafts.divide(weights)
        self._target.load_weights(for_target)
        if for_drafts:
            with self._whole_heads(), self.drafts.sparing_target():
                for draft in self.drafts.models:
                    draft.load_weights(for_drafts)

    @contextmanager
    def _whole_heads(self) -> Iterator[None]:
        """A cut head is no parameter, and a loader may look for one."""
        try:
            for head in self._cut_heads:
                head._parameters["weight"] = releases.head_of(self._target)
            yield
        finally:
            for head in self._cut_heads:
                head._parameters.pop("weight", None)

    @contextmanager
    def unpacked(self, frozen: Sequence[str], wrote: Callable[[], bool]) -> Iterator[None]:
        """What SGLang's update session does, but for two things. It repacks only what was written, since
        packing twice scrambles; and it keeps the addresses that CUDA graphs have captured."""
        # As a table on the module, a change of placement makes the Receiver trace the loader again.
        placement = releases.EXPERT_MAP.get()()
        self.module.expert_slots = [] if placement is None else placement.physical_to_logical_map_cpu.tolist()
        for module in self.module.modules():  # Kimi-VL's tower keeps these for each size of image it has seen
            vars(module).get("_interpolated_pos_emb_cache", {}).clear()
        opened, self._declared = [], frozen
        try:
            for layer in self._layers:
                layer.unpack()
                opened.append(layer)
            with self.drafts.updating(wrote):
                yield
        finally:
            written = wrote()
            for layer in opened:
                layer.repack(written and layer not in self._unwritten)
        with torch.inference_mode():
            for head in self._cut_heads:
                head.weight.copy_(releases.head_of(self._target)[self._tokens])
        for module in self.module.modules():
            _derive_again(module)
        for model in self.models:  # after a failed update of its own, SGLang would raise at a forward pass
            if vars(model).get("_weights_invalid_error"):
                vars(model)["_weights_invalid_error"] = None


class _Layer:
    def __init__(self, prefix: str, module: nn.Module, method: Any) -> None:
        self._prefix, self._module, self._method = prefix, module, method
        self._before: list[tuple[dict[str, Any], str, torch.Tensor, torch.Tensor]] = []
        self._nests: list[tuple[str, Any]] = []
        """Attributes that hold several tensors, such as an activation's constants for a kernel."""
        self._undone = False

    def is_spared(self, kept: Sequence[str], sources: Sources) -> bool:
        """A layer that may be kept is written all the same if it has a source."""
        parameters = self._module.named_parameters()
        return bool(kept) and all(
            matches(self._prefix + n, kept) and sources(p) is None for n, p in parameters
        )

    def unpack(self) -> None:
        module = self._module
        self._before = [
            (container, key, value, value.data)
            for container in (module._parameters, module._buffers, vars(module))
            for key, value in container.items()
            if isinstance(value, torch.Tensor)
        ]
        self._nests = [(key, value) for key, value in vars(module).items() if isinstance(value, tuple | list)]
        if hasattr(self._method, "restore_weights_before_loading"):
            self._method.restore_weights_before_loading(module)
        self._undone = not all(_same(container.get(key), data) for container, key, _, data in self._before)

    def repack(self, wrote: bool) -> None:
        if wrote or self._undone:
            self._method.process_weights_after_loading(self._module)
        before, self._before = self._before, []
        for container, key, tensor, data in before:
            if not _same(new := container.get(key), data):
                self._overwrite(key, data, new)
                tensor.data, container[key] = data, tensor
        nests, self._nests = self._nests, []
        for key, old in nests:
            if (made := vars(self._module).get(key)) is not old and (tensors := tensors_within(old)):
                for path, tensor in tensors.items():
                    self._overwrite(key, tensor, tensors_within(made).get(path))
                vars(self._module)[key] = old

    def _overwrite(self, key: str, old: torch.Tensor, new: object) -> None:
        if not isinstance(new, torch.Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise UnsupportedError(
                f"{type(self._method).__name__} gave {self._prefix}{key} another shape or dtype than it "
                "had at start-up, so it can't be updated in place. Choose another kernel back end.",
                tensors=[f"{self._prefix}{key}"],
            )
        with torch.inference_mode():
            old.copy_(new)


def _derive_again(module: nn.Module) -> None:
    for cast, source in releases.CASTS.items():
        if (kept := module._buffers.get(cast)) is not None:
            with torch.inference_mode():
                kept.copy_(getattr(module, source))
    for flag, method in releases.FOLDS.items():
        if vars(module).get(flag):
            with torch.inference_mode():
                getattr(module, method)()


def _is_fp8(method: Any) -> bool:
    return type(getattr(method, "quant_config", None)).__name__ == "Fp8Config"


def _misfit(layer: nn.Module, method: Any) -> str | None:
    if _is_fp8(method) and (why := _fp8_misfit(layer, method)):
        return (
            f"{why}, and only FP8 with a float32 scale for each 128 x 128 block can be synced. Start "
            "it from such a checkpoint, with a back end that keeps the format."
        )
    experts = layer._parameters.get("w13_weight")
    if (
        experts is not None
        and experts.dim() > 3
        and "restore_weights_before_loading" not in vars(type(method))
    ):
        return (
            "keeps its experts in a kernel's blocks, which this release of SGLang can't unpack. Start it "
            "with --moe-runner-backend triton, or install SGLang 0.5.23 or later."
        )
    return None


def _fp8_misfit(layer: nn.Module, method: Any) -> str | None:
    """Why an FP8 layer doesn't hold a checkpoint's blocks and scales as they are, if it doesn't."""
    config, parameters = method.quant_config, dict(layer.named_parameters(recurse=False))
    if list(config.weight_block_size or ()) != list(Fp8Block.block):
        blocks = config.weight_block_size
        return f"has blocks of {blocks}" if blocks else "has a scale for each tensor or channel"
    requantised = any(getattr(parameter, "format_ue8m0", False) for parameter in parameters.values())
    if requantised or getattr(config, "scale_fmt", None) == "ue8m0":
        return "has power-of-two scales (UE8M0)"
    if getattr(method, "use_marlin", False):
        return "is packed for Marlin"
    for name, parameter in parameters.items():
        if name + Fp8Block.suffix in parameters and dtype_name(parameter.dtype) != Fp8Block.dtype:
            return f"keeps {name} as {dtype_name(parameter.dtype)}"
    return None


def _same(new: object, old: torch.Tensor) -> bool:
    return (
        isinstance(new, torch.Tensor)
        and new.data_ptr() == old.data_ptr()
        and (new.shape, new.stride(), new.dtype) == (old.shape, old.stride(), old.dtype)
    )
