"""The checkpoint names of a transformers model, which fuses and renames tensors as it loads them.

Private names used: `core_model_loading.revert_weight_conversion` and `PrefixChange`,
`conversion_mapping.get_model_conversion_mapping`, `_weight_conversions`, and an operation's `check_dims`.
Checked against transformers 5.5 to 5.27.
"""

import sys
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from torch import nn

from changeover.layout.inventory import unwrap
from changeover.tracing.conversion import Convert


def conversions(module: object) -> Iterator[Convert]:
    """Functions from a model's state dict to its checkpoint; none for any other kind of module.

    The architecture's published format comes first. The files that this instance was loaded from may have
    had another, and that comes second. But transformers doesn't say whether published names have the prefixes
    that it drops, such as a vision tower's `vision_model`, so files that had one are taken as the format.
    """
    package = sys.modules.get("transformers.modeling_utils")
    if package is None or not isinstance(module, nn.Module):
        return
    model = unwrap(module)
    if not isinstance(model, package.PreTrainedModel):
        return
    from transformers import core_model_loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    prefix_change = getattr(core_model_loading, "PrefixChange", ())  # a release without it drops no prefix

    def reverting(recorded: Any) -> Convert:
        bare = _without_wrappers(model)
        bare._weight_conversions = recorded or None
        return partial(core_model_loading.revert_weight_conversion, bare)

    def prefixed(recorded: Any) -> bool:
        return any(isinstance(one, prefix_change) for one in recorded)

    known = get_model_conversion_mapping(_without_wrappers(model), add_legacy=False)
    formats = [[one for one in known if not isinstance(one, prefix_change)]]
    if loaded_with := getattr(model, "_weight_conversions", None):
        formats.insert(0 if prefixed(loaded_with) else 1, loaded_with)
    if prefixed(known):
        formats.append(known)
    for recorded in formats:
        if any(map(_by_shape, recorded)):
            yield reverting(list(map(_unconditional, recorded)))
        yield reverting(recorded)


def _by_shape(conversion: Any) -> list[Any]:
    """The transposes that transformers makes only if a shape calls for them, and so never when it saves."""
    return [op for op in getattr(conversion, "operations", ()) if getattr(op, "check_dims", False)]


def _unconditional(conversion: Any) -> Any:
    """Published files have every such tensor transposed, even a square one, and engines count on that."""
    if not _by_shape(conversion):
        return conversion
    for op in _by_shape(conversion := deepcopy(conversion)):
        op.check_dims = False
    return conversion


def _without_wrappers(module: nn.Module) -> Any:
    """A shallow copy of the module tree. Conversions are looked up by class and module names, and
    FSDP2 changes the former and other wrappers the latter."""
    module = unwrap(module)
    kind = type(module)
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, fsdp.FSDPModule):
        kind = next(base for base in kind.__mro__ if issubclass(base, nn.Module) and base is not kind)
    bare = object.__new__(kind)
    vars(bare).update(vars(module))
    children = module._modules.items()
    bare._modules = {name: None if child is None else _without_wrappers(child) for name, child in children}
    return bare
