"""Copies of weights that an engine's layers make outside its loader, at start-up or at a forward pass.

No trace sees them, and CUDA graphs keep their addresses, so a sync would leave them stale. A tensor is taken
for one if no sync writes it and it has the shape of a weight in its layer. Values aren't read, because the
weights may have been dropped in sleep, and a cache may have no memory.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import nn

from changeover.errors import UnsupportedError, some
from changeover.layout.attributes import Attributes
from changeover.layout.inventory import matches, walk

_HARMLESS = re.compile(
    r"(^|[._])(kv_cache|rope|rotary|cos|sin|freqs?|slopes|mask|ones|zeros?|dummy|lora|workspace|scratch|bufs?"
    r"|buffers?|states?|inputs?|outputs?|embeds|embeddings|logits|topk)\d*($|[._])"
)
"""Words in the names of tables, constants, adapters and activations. An unknown name is refused."""
_PACKED = (torch.uint8, torch.int8)


def refuse_derived(
    model: nn.Module,
    written: Callable[[torch.Tensor], bool],
    frozen: Sequence[str],
    renewed: Collection[nn.Module] = (),
) -> None:
    """Call it with each new recipe: a layer that gains a tensor makes the Receiver learn one.

    The engine derives the tensors of the `renewed` layers again after every sync.
    """
    found: dict[str, str] = {}
    skipped = set(renewed)
    for prefix, layer in walk(model):
        if layer in skipped:
            continue
        skipped.add(layer)
        suspects = {
            prefix + name: tensor
            for name, tensor in _unsaved(layer)
            if _could_be_copy(name, tensor) and not written(tensor) and not matches(prefix + name, frozen)
        }
        if suspects:
            weights = {
                tensor.shape: path + name
                for path, part in walk(layer, prefix)
                for name, tensor in (*part._parameters.items(), *part._buffers.items(), *_unsaved(part))
                if tensor is not None and tensor.layout == torch.strided and written(tensor)
            }
            for name, tensor in suspects.items():
                if like := next((weights[shape] for shape in weights if _alike(tensor.shape, shape)), None):
                    found[name] = like
    if found:
        name, like = next(iter(found.items()))
        raise UnsupportedError(
            f"no sync rewrites {some(list(found))}, and {name} is shaped like a copy of {like}, which would "
            "go stale; start the engine without the option or kernel back end that makes it, or restart it "
            "on each new checkpoint. Only if the engine's source shows that a tensor isn't computed from "
            "weights, list it in connect(frozen=...)",
            tensors=found,
        )


def refuse_random_scales(model: nn.Module, attributes: Sequence[str]) -> None:
    """For an engine with dummy weights whose KV cache has scales. They have become Python numbers."""
    if any(vars(layer).get(name) not in (None, 1.0) for layer in model.modules() for name in attributes):
        raise UnsupportedError(
            "The scales of its KV cache are dummy weights, which no sync can replace. Start the "
            "engine on a real checkpoint. Under verl, set actor_rollout_ref.rollout.load_format=auto."
        )


def _unsaved(layer: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name in layer._non_persistent_buffers_set:
        if (buffer := layer._buffers.get(name)) is not None:
            yield name, buffer
    for name, (container, key) in Attributes([("", layer)]).tensors:
        yield name, container[key]


def _could_be_copy(name: str, tensor: torch.Tensor) -> bool:
    if isinstance(tensor, nn.Parameter):  # another layer's, which may be frozen
        return False
    holds_values = tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 1
    return (
        holds_values
        and (tensor.is_floating_point() or tensor.dtype in _PACKED)
        and not _HARMLESS.search(name)
    )


def _alike(copy: torch.Size, weight: torch.Size) -> bool:
    """Whether it could be the weight rearranged, or gathered, stacked, padded or cut along one axis."""
    ours, theirs = (Counter(size for size in shape if size > 1) for shape in (copy, weight))
    along_one = (
        ours.total() > 1 and ours & theirs and max((ours - theirs).total(), (theirs - ours).total()) <= 1
    )
    return copy.numel() == weight.numel() or bool(along_one)
