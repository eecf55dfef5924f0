"""How vLLM processes a layer after loading, and what it has recorded of the layer as it was before."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from changeover.engines.vllm import releases
from changeover.engines.vllm.releases import STEP
from changeover.errors import UnsupportedError


@contextmanager
def as_when_loading(config: Any, device: torch.device) -> Iterator[None]:
    dtype = torch.get_default_dtype()  # vLLM's own helper doesn't always put it back after an error
    torch.set_default_dtype(config.model_config.dtype)
    try:
        with (
            releases.SET_CONFIG.get()(config),
            torch.cuda.device(device if device.type == "cuda" else -1),
            torch.no_grad(),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)


def is_attention(layer: nn.Module) -> bool:
    """Whether it may derive weights from other layers', and so is processed after them all."""
    return isinstance(layer, _attention_classes()) and hasattr(layer, STEP)


@cache
def _attention_classes() -> tuple[type, ...]:
    return releases.ANY_ATTENTION.get(), releases.ENCODER_ATTENTION.get()


def derives_weights(attention: Any) -> bool:
    """The step of plain attention only resets scales, unless its kernel has a step too."""
    plain, kernel = releases.ATTENTION.get(), releases.ATTENTION_KERNEL.get()
    return any(
        getattr(type(part), STEP, None) is not getattr(base, STEP)
        for part, base in ((attention, plain), (getattr(attention, "impl", None), kernel))
    )


def method_of(layer: nn.Module) -> Any:
    """What processes this layer's weights after loading, if anything does."""
    if "base_layer" in layer._modules:
        return None  # a LoRA wrapper passes its layer's attributes off as its own
    method = getattr(layer, "quant_method", None)
    return method if hasattr(method, STEP) else None


def refuse_own_steps(module: nn.Module, is_model: bool = True) -> None:
    if is_attention(module):
        return
    if releases.has_own_step(module, is_model=is_model):
        raise UnsupportedError(
            f"{type(module).__name__} has a step of its own after loading, which changeover can't repeat, "
            "so it can't take new weights. Restart the engine on the new checkpoint."
        )
    if method_of(module) is None:
        for child in module.children():
            refuse_own_steps(child, is_model=False)


def as_built(layer: nn.Module) -> tuple[dict[str, torch.Tensor], set[str]]:
    """Its parameters before processing, without values; and the other tensors that it had then."""
    layer_info, unrecorded = _records()
    parameters, buffers = layer_info(layer).restore_metadata
    emptied = {name for name, live in layer._parameters.items() if live is not None and not live.numel()}
    constants = {name for name in parameters if name.endswith(releases.CONSTANT)}
    constants |= {name for name in emptied if name.endswith(releases.GROUP_ORDER)}
    return {n: p for n, p in parameters.items() if n not in constants}, {*buffers, *unrecorded, *constants}


def own_buffers(layer: nn.Module) -> list[str]:
    """Those that no checkpoint has, though vLLM may call them persistent: private ones, attention's scales,
    maps of experts, and what processing has added. The others are weights, and need a source."""
    layer_info, unrecorded = _records()
    built = () if is_attention(layer) else layer_info(layer).restore_metadata[1]
    return [
        name
        for name, buffer in layer._buffers.items()
        if name.startswith("_")
        or not (name in built or (name in unrecorded and buffer is not None and buffer.is_floating_point()))
    ]


@cache
def _records() -> tuple[Any, set[str]]:
    return releases.LAYER_INFO.get(), releases.UNRECORDED.get()


def parameter_like(built: Any, layer: nn.Module, data: torch.Tensor) -> Any:
    """A new parameter over `data`, of the class and with the attributes that loaders expect."""
    parameter: Any = torch.Tensor._make_subclass(type(built), data, False)
    parameter.__dict__.update(built.__dict__)
    releases.RESTORE_REFERENCES.get()(parameter, layer)
    if hasattr(parameter, "weight_loader"):  # online quantisation wraps it, to process as it loads
        parameter.weight_loader = releases.ORIGINAL_LOADER.get()(parameter)
    return parameter


def unpadded(parameter: torch.Tensor) -> int:
    return getattr(parameter, releases.UNPADDED, parameter.numel())


def forget_processing(layer: nn.Module) -> None:
    """Some steps run only the first time, such as packing for a new MoE kernel."""
    state = vars(method_of(layer))
    for flag in releases.ONCE_FLAGS:
        vars(layer).pop(flag, None)
        state.pop(flag, None)
    if "moe_kernel" in state and "old_quant_method" not in state:  # LoRA's wrapper keeps its kernel
        state["moe_kernel"] = None
