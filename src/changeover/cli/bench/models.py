"""A trainer and an engine that have a model's shapes and layouts, and don't compute."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from ...layout.inventory import local_of
from ...layout.records import dtype_named
from .shapes import Shapes

_ROW_PARALLEL = re.compile(r"\.(o_proj|out_proj|down_proj|w2|fc2|dense|dense_4h_to_h)\.weight$")
_REPLICATED = re.compile(r"norm|\.(gate|router)\.|_a_proj")
_EXPERT = re.compile(r"(?<=experts\.)\d+\.")


def values(name: str, shapes: Shapes, version: int, device: torch.device) -> torch.Tensor:
    """A whole tensor at some version. Any process can make it, which is how results are checked."""
    shape, dtype = shapes[name]
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{version} {name}".encode()))
    drawn = dtype_named(dtype) if dtype_named(dtype).is_floating_point else torch.float32
    tensor = torch.empty(shape, dtype=drawn, device=device).uniform_(-100, 100, generator=generator)
    return tensor.to(dtype_named(dtype))


class Trainer(nn.Module):
    """One parameter for each checkpoint tensor, under FSDP2 if there are several ranks."""

    def __init__(self, shapes: Shapes, rank: int, ranks: int, device: torch.device) -> None:
        super().__init__()
        self._shapes, self._rank, self._ranks, self._device = shapes, rank, ranks, device
        for name, (shape, dtype) in shapes.items():
            *path, leaf = name.split(".")
            module: nn.Module = self
            for part in path:
                if part not in module._modules:
                    module.add_module(part, nn.Module())
                module = module.get_submodule(part)
            tensor = torch.empty(shape, dtype=dtype_named(dtype), device="meta")
            if tensor.is_floating_point() and shape:
                module.register_parameter(leaf, nn.Parameter(tensor))
            else:
                module.register_buffer(leaf, tensor)
        if ranks > 1:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            fully_shard(self, mesh=init_device_mesh(device.type, (ranks,)))
        self.to_empty(device=device)

    def train_to(self, version: int) -> None:
        for name, tensor in self.state_dict().items():
            whole, local = values(name, self._shapes, version, self._device), local_of(tensor)
            if local.numel():
                local.copy_(whole if local is tensor else whole.chunk(self._ranks)[self._rank])


class Engine(nn.Module):
    """A tensor-parallel rank, cut as serving engines cut it, with each layer's experts in 3-D parameters."""

    def __init__(self, shapes: Shapes, rank: int, ranks: int, device: torch.device) -> None:
        super().__init__()
        self._shapes, self._device = shapes, device
        stacks = defaultdict(list)
        for name, spec in shapes.items():
            stacks[_EXPERT.sub("", name), spec].append(name)
        self.stacks = nn.ParameterList()
        self._slots: dict[str, tuple[torch.Tensor, tuple[int, int, int] | None]] = {}
        for (key, (shape, dtype)), names in stacks.items():
            local, dim, cut = list(shape), int(bool(_ROW_PARALLEL.search(key))), None
            if ranks > 1 and len(shape) > 1 and shape[dim] % ranks == 0 and not _REPLICATED.search(key):
                local[dim] //= ranks
                cut = dim, rank * local[dim], local[dim]
            stack = torch.empty([len(names), *local], dtype=dtype_named(dtype), device=device)
            self.stacks.append(nn.Parameter(stack, requires_grad=False))
            self._slots.update({name: (stack[n], cut) for n, name in enumerate(names)})

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            target, cut = self._slots[name]
            target.copy_(tensor if cut is None else tensor.narrow(*cut))

    def poison(self) -> None:
        for stack in self.stacks:
            stack.data.view(torch.uint8).fill_(0xFF)

    def first_wrong(self, version: int) -> str | None:
        for name, (target, cut) in self._slots.items():
            whole = values(name, self._shapes, version, self._device)
            if not torch.equal(target, whole if cut is None else whole.narrow(*cut)):
                return name
        return None
