"""Where an adapter lands on an engine rank: a module that takes the shape of whatever the trainer offers.

No request reads it, so a sync that fails halfway harms nothing.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from math import prod

import torch
from torch import nn

from changeover.engines.base.slots import Lora, Slots, Target
from changeover.errors import MismatchError, UnsupportedError, some
from changeover.formats.adapter import Pair, pairs_in
from changeover.layout.records import Spec, dtype_name
from changeover.sync.destination import Elastic

_MERGE = "leave out adapter= to send it merged"
_ALIGNMENT = 8
"""In elements, so that each tensor starts where the kernels copy fastest."""


class Inbox(Elastic):
    def __init__(
        self, slots: Slots, rearranged: Callable[[Mapping[str, Spec]], set[str]] = lambda _: set()
    ) -> None:
        """`rearranged` says which of some weights the engine doesn't hold in the checkpoint's order."""
        super().__init__()
        self._slots, self._rearranged = slots, rearranged
        self._pairs: dict[str, Pair] = {}
        """By target."""
        self._targets = {target.name: target for target in slots.targets()}

    @torch.inference_mode(False)
    def fit(self, tensors: Mapping[str, Spec]) -> None:
        """The engine's own sizes limit the memory that this takes."""
        self._pairs = self._placed(pairs_in(tensors))
        sizes = [prod(spec.shape) + -prod(spec.shape) % _ALIGNMENT for spec in tensors.values()]
        self._buffers.clear()
        memory = torch.zeros(sum(sizes), dtype=self._slots.dtype, device=self._slots.device)
        for (name, spec), part in zip(tensors.items(), memory.split(sizes), strict=True):
            self._buffers[name] = part[: prod(spec.shape)].view(spec.shape)

    def take(self) -> Lora:
        """A copy of what has landed. Engines have one rank and one scale for an adapter, so a smaller rank
        is padded with zeros, and another scale is multiplied into B."""
        landed = {name: tensor for name, tensor in self._buffers.items() if tensor is not None}
        memory = next(iter(landed.values()))._base
        assert memory is not None
        host = torch.empty_like(memory, device="cpu", pin_memory=memory.is_cuda).copy_(memory)
        rank = max(pair.rank for pair in self._pairs.values())
        scale = Counter(pair.scale for pair in self._pairs.values()).most_common(1)[0][0] or 1.0

        def copied(name: str) -> torch.Tensor:
            return host.as_strided(landed[name].shape, landed[name].stride(), landed[name].storage_offset())

        def factors(target: Target) -> tuple[torch.Tensor, torch.Tensor]:
            if (pair := self._pairs.get(target.name)) is None:
                return host.new_zeros(rank, target.inputs), host.new_zeros(target.outputs, rank)
            a, b = copied(pair.a), copied(pair.b)
            if missing := rank - pair.rank:
                a, b = nn.functional.pad(a, (0, 0, 0, missing)), nn.functional.pad(b, (0, missing))
            return a, b if pair.scale == scale else b * (pair.scale / scale)

        names = dict.fromkeys(part for name in self._pairs for part in self._targets[name].fused)
        return Lora(rank, scale, {name: factors(self._targets[name]) for name in names})

    def _placed(self, pairs: Mapping[str, Pair]) -> dict[str, Pair]:
        slots, counts = self._slots, Counter(map(_path, self._targets))
        by_path = {_path(name): one for name, one in self._targets.items() if counts[_path(name)] == 1}
        placed: dict[str, Pair] = {}
        homeless = []
        for layer, pair in pairs.items():
            if (target := by_path.pop(_path(layer), None)) is None:
                homeless.append(layer)
                continue
            if (pair.outputs, pair.inputs) != (target.outputs, target.inputs):
                raise MismatchError(
                    f"the adapter of {layer} is for a weight of shape {[pair.outputs, pair.inputs]}, and the "
                    f"engine's is {[target.outputs, target.inputs]}; start the engine on the trainer's base",
                    tensors=pair[:2],
                )
            if pair.rank > slots.max_rank:
                raise UnsupportedError(
                    f"the adapter of {layer} has rank {pair.rank}, and the engine's slots hold "
                    f"{slots.max_rank}; start the engine with a larger --max-lora-rank, or {_MERGE}",
                    tensors=pair[:2],
                )
            placed[target.name] = pair
        if homeless:
            leaves = ", ".join(sorted({name.rpartition(".")[2] for name in self._targets})) or "no layer"
            raise UnsupportedError(
                f"the engine has no slot for the adapter of {some(homeless)}, and has slots for {leaves}; "
                f"check its {slots.targets_option}, or {_MERGE}",
                tensors=[name for layer in homeless for name in pairs[layer][:2]],
            )
        dtype = dtype_name(slots.dtype)
        weights = {f"{layer}.weight": Spec((one.outputs, one.inputs), dtype) for layer, one in pairs.items()}
        if layers := sorted(name.removesuffix(".weight") for name in self._rearranged(weights)):
            raise UnsupportedError(
                f"the engine's loader rearranges the weight of {some(layers)}, and its slots wouldn't do the "
                f"same to an adapter; adapt other layers, or {_MERGE}",
                tensors=[name for layer in layers for name in pairs[layer][:2]],
            )
        return placed


def _path(name: str) -> tuple[str, ...]:
    """Trainers and engines nest a language model differently, above all beside a vision tower."""
    return tuple(part for part in name.split(".") if part not in ("model", "language_model"))
