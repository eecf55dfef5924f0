"""The checkpoint names of a transformers model, which fuses and renames tensors as it loads them.

Private names used: `core_model_loading.revert_weight_conversion` and `_weight_conversions`. Checked against
transformers 5.17.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from changeover.layout.conversion import Convert
from changeover.layout.inventory import unwrap


def conversions(module: object) -> Iterator[Convert]:
    """Functions from a model's state dict to its checkpoint; none for any other kind of module.

    The architecture's published format comes first. The files that this instance was loaded from may have
    had another, and that comes second.
    """
    package = sys.modules.get("transformers.modeling_utils")
    if package is None or not isinstance(module, nn.Module):
        return
    model = unwrap(module)
    if not isinstance(model, package.PreTrainedModel):
        return
    from transformers.core_model_loading import revert_weight_conversion

    loaded_with = getattr(model, "_weight_conversions", None)
    for recorded in (None, loaded_with) if loaded_with else (None,):
        bare = _without_wrappers(model)
        bare._weight_conversions = recorded
        yield partial(revert_weight_conversion, bare)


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
