"""Copies of weights that an engine's layers make once, outside its loader, and never make again.

No trace sees them, and CUDA graphs keep their addresses. A sync would leave them stale.
"""

from collections.abc import Sequence, Set

from torch import nn

from changeover.errors import UnsupportedError
from changeover.layout.attributes import tensors_within
from changeover.layout.inventory import matches, walk


def refuse_derived(model: nn.Module, attributes: Set[str], frozen: Sequence[str]) -> None:
    """`attributes` hold such copies, or are flags that say a layer has made them. Most appear at a forward
    pass, so ask before every sync."""
    for prefix, module in walk(model):
        for name in (attributes & vars(module).keys()) | (attributes & module._buffers.keys()):
            held, own = getattr(module, name), dict(module.named_parameters(prefix[:-1]))
            live = {parameter.untyped_storage().data_ptr() for parameter in own.values()}
            copies = {tensor.untyped_storage().data_ptr() for tensor in tensors_within(held).values()} - live
            if (held is True or copies) and not (own and all(matches(one, frozen) for one in own)):
                raise UnsupportedError(
                    f"{prefix[:-1]} ({type(module).__name__}) has made its own copy of its weights ({name}), "
                    "which a sync would leave stale. Choose another kernel back end, or restart the engine "
                    "on the new checkpoint."
                )
