"""A trainer and an engine that have a model's shapes and layouts, and don't compute."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from changeover.cli.bench.blueprint import Blueprint, Weights
from changeover.layout.inventory import is_dtensor, local_of

_ROW_PARALLEL = re.compile(r"\.(o_proj|out_proj|down_proj|w2|fc2|dense|dense_4h_to_h)\.weight$")
_REPLICATED = re.compile(r"norm|\.(gate|router)\.|_a_proj")
_EXPERT = re.compile(r"(?<=experts\.)\d+\.")


class PlainTrainer:
    """Each checkpoint tensor on its own, in a dict."""

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self._blueprint, self._device = blueprint, device
        self.model = {
            n: torch.empty(t.shape, dtype=t.dtype, device=device) for n, t in blueprint.checkpoint()
        }

    def train_to(self, version: int) -> None:
        for name, tensor in self._blueprint.version(version, self._device):
            self.model[name].copy_(tensor)

    def gathered(self) -> Weights:
        return iter(self.model.items())


class ShardedTrainer:
    """The model itself, under FSDP2."""

    def __init__(self, blueprint: Blueprint, device: torch.device, rank: int, ranks: int) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        self._blueprint, self._device, self._rank, self._ranks = blueprint, device, rank, ranks
        self.model, mesh = blueprint.module, init_device_mesh(device.type, (ranks,))
        for module in list(self.model.modules()):
            if type(module).__name__ in (getattr(self.model, "_no_split_modules", None) or ()):
                fully_shard(module, mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self._state = self.model.to_empty(device=device).state_dict()

    def train_to(self, version: int) -> None:
        for name in self._blueprint.names():
            tensor, whole = self._state[name], self._blueprint.values(name, version, self._device)
            if local_of(tensor).numel():
                local_of(tensor).copy_(whole.chunk(self._ranks)[self._rank] if is_dtensor(tensor) else whole)
            del whole  # or each rank holds two at a time

    def gathered(self) -> Weights:
        """Whole checkpoint tensors, as tools that all-gather need them."""
        return self._blueprint.checkpoint(self._gather)

    def _gather(self, name: str) -> torch.Tensor:
        """As FSDP2 gathers. DTensor's own `full_tensor` crashes on CUDA tensors over gloo."""
        tensor, shard = self._state[name], local_of(self._state[name])
        if not is_dtensor(tensor):
            return tensor
        rows = -(-len(tensor) // self._ranks)
        if len(shard) < rows:
            shard = torch.cat([shard, shard.new_empty(rows - len(shard), *tensor.shape[1:])])
        whole = shard.new_empty(rows * self._ranks, *tensor.shape[1:])
        torch.distributed.all_gather(list(whole.chunk(self._ranks)), shard)
        return whole[: len(tensor)]


Trainer = PlainTrainer | ShardedTrainer


class Engine(nn.Module):
    """A tensor-parallel rank, cut as serving engines cut it, with each layer's experts in 3-D parameters."""

    def __init__(self, blueprint: Blueprint, device: torch.device, rank: int, ranks: int) -> None:
        super().__init__()
        stacks = defaultdict(list)
        for name, tensor in blueprint.checkpoint():
            stacks[_EXPERT.sub("", name), tensor.shape, tensor.dtype].append(name)
        self.stacks = nn.ParameterList()
        slots: dict[str, tuple[torch.Tensor, tuple[int, int, int] | None]] = {}
        for (key, shape, dtype), names in stacks.items():
            local, dim, cut = list(shape), int(bool(_ROW_PARALLEL.search(key))), None
            if ranks > 1 and len(shape) > 1 and shape[dim] % ranks == 0 and not _REPLICATED.search(key):
                local[dim] //= ranks
                cut = dim, rank * local[dim], local[dim]
            stack = torch.empty([len(names), *local], dtype=dtype, device=device)
            self.stacks.append(nn.Parameter(stack, requires_grad=False))
            slots.update({name: (stack[n], cut) for n, name in enumerate(names)})
        # Functions, so that the module holds no more tensors than an engine's does.
        self._slot, self._weights = slots.get, lambda version: blueprint.version(version, device)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            if slot := self._slot(name):  # else it is a tied tensor's second name
                target, cut = slot
                target.copy_(tensor if cut is None else tensor.narrow(*cut))

    def poison(self) -> None:
        for stack in self.stacks:
            stack.data.view(torch.uint8).fill_(0xFF)

    def first_wrong(self, version: int) -> str | None:
        for name, whole in self._weights(version):
            target, cut = self._slot(name) or (whole[:0], None)
            if not torch.equal(target, whole if cut is None else whole.narrow(*cut)):
                return name
        return None
