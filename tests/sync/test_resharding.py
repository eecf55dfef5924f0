"""Random shapes, dtypes, strides and shardings, between real processes. The seed is in each failure."""

import random

import peft
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import changeover
from tests.support.formats import FP8, dyadic, quantised_checkpoint
from tests.support.processes import Side, run
from tests.support.weights import VERSIONS, bits, checkpoint, local

CASES = 60
ENGINE_RANKS = 3
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
OTHERS = [torch.float64, torch.int64, torch.uint8, torch.bool]


def draw_spec(rng):
    lengths = [0, 1, 1, 2, 3, 5, 8, 8, 13, 16, 24, 32]
    return {
        f"t{n}": (
            tuple(rng.choices(lengths, k=rng.choice([0, 1, 2, 2, 2, 3, 4]))),
            rng.choice(FLOATS + FLOATS + OTHERS),
        )
        for n in range(rng.randint(1, 6))
    }


def scattered(rng, shape, dtype, device):
    """A view of the given shape, permuted, stepped and offset at random; and the memory around it."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    margins = [rng.choice([(0, 1), (0, 1), (0, 1), (1, 1), (2, 2), (0, 3)]) for _ in shape]
    backing = torch.full(
        [start + shape[d] * step for d, (start, step) in zip(order, margins, strict=True)],
        1,
        dtype=dtype,
        device=device,
    )
    view = backing[tuple(slice(start, None, step) for start, step in margins)]
    return view.permute([order.index(d) for d in range(len(shape))]), backing


def shard(rng, whole, meshes):
    mesh = rng.choice(meshes)
    choices = [Replicate(), *map(Shard, range(whole.dim()))]
    if mesh is None:
        return scattered(rng, whole.shape, whole.dtype, whole.device)[0].copy_(whole)
    spread = distribute_tensor(whole, mesh, rng.choices(choices, k=mesh.ndim), src_data_rank=None)
    mine = scattered(random.Random(rng.random()), local(spread).shape, whole.dtype, whole.device)[0]
    mine.copy_(local(spread))
    return DTensor.from_local(mine, mesh, spread.placements, shape=whole.shape, stride=whole.stride())


def draw_cut(rng, shape, rank):
    """What one engine rank takes of a tensor. Between them the ranks take all of it."""
    dim = rng.randrange(len(shape)) if shape else None
    kind = rng.choice(["whole", "chunk", "chunk", "interleave", "flat"]) if shape else "whole"
    flip, low, high = rng.random() < 0.3, *sorted(rng.random() for _ in range(2))
    edges = [0, low, high, 1][rank : rank + 2]

    def cut(tensor):
        if kind == "flat":
            return tensor.reshape(-1)[int(edges[0] * tensor.numel()) : int(edges[1] * tensor.numel())]
        if kind == "interleave":
            tensor = tensor[(slice(None),) * dim + (slice(rank, None, ENGINE_RANKS),)]
        if kind == "chunk":
            start, end = (int(edge * shape[dim]) for edge in edges)
            tensor = tensor.narrow(dim, start, end - start)
        return tensor.transpose(0, -1) if flip and shape else tensor

    return cut


class RandomEngine(nn.Module):
    def __init__(self, seed, spec, rank, device):
        super().__init__()
        rng, self.cuts, backings = random.Random(f"engine {seed}"), {}, []
        for name, (shape, dtype) in spec.items():
            self.cuts[name] = draw_cut(rng, shape, rank)
            kept = rng.choice(FLOATS) if dtype.is_floating_point else dtype
            part = self.cuts[name](torch.empty(shape)).shape
            view, backing = scattered(random.Random(f"{seed} {name} {rank}"), part, kept, device)
            self.register_buffer(name, view)
            backings.append(backing)
        self.backings = lambda: backings

    def load_weights(self, weights):
        for name, tensor in weights:
            getattr(self, name).copy_(self.cuts[name](tensor))


def test_random_reshardings_are_exact(tmp_path, device, route):
    def train(rank):
        meshes = [None, init_device_mesh(device, (4,)), init_device_mesh(device, (2, 2))]
        for seed in range(CASES):
            rng = random.Random(seed)
            spec, staging = draw_spec(rng), rng.choice([4096, 10_000, None])

            def weights(version, seed=seed, spec=spec):
                wholes = checkpoint(spec, (seed, version), device)
                return {name: shard(random.Random(f"{seed} {name}"), t, meshes) for name, t in wholes.items()}

            model = weights(0)
            with changeover.Sender(
                model, tmp_path / str(seed), ENGINE_RANKS, route=route, staging_bytes=staging
            ) as sender:
                for version in VERSIONS:
                    for old, new in zip(model.values(), weights(version).values(), strict=True):
                        local(old).copy_(local(new))
                    report = sender.send()
                    assert set(report.routes) <= {route} and not report.fallback, seed

    def serve(rank):
        for seed in range(CASES):
            spec = draw_spec(random.Random(seed))
            module, fresh = (RandomEngine(seed, spec, rank, device) for _ in range(2))
            with changeover.Receiver(module, tmp_path / str(seed)) as receiver:
                for version in VERSIONS:
                    for buffer in module.buffers():
                        buffer.fill_(torch.nan if buffer.is_floating_point() else 0)
                    receiver.receive()
                    fresh.load_weights(checkpoint(spec, (seed, version), device).items())
                    assert all(map(torch.equal, module.backings(), fresh.backings())), seed

    run(Side(train, 4), Side(serve, ENGINE_RANKS, grouped=False))


FORMAT_CASES = 9
ROUTES = ["direct", "staged", "network"]
FORMATS = [("fp8",), ("lora",), ("fp8", "lora")]


def draw_layers(seed):
    """The formats of a case; its matrices; and the (rank, alpha) of those that have an adapter."""
    rng, formats = random.Random(f"layers {seed}"), FORMATS[seed % 3]
    lengths = [1, 5, 48, 128, 130, 256, 272, 384, 512]
    spec = {f"l{n}.weight": (tuple(rng.choices(lengths, k=2)), rng.choice(FLOATS)) for n in range(3)}
    adapters = {name[:2]: (rng.choice([1, 4, 18]), rng.randint(1, 9)) for name in list(spec)[1:]}
    return formats, spec, adapters if "lora" in formats else {}


def draw_weights(seed, version, device):
    """(the trainer's whole tensors, the checkpoint that they make). With adapters, the base is frozen."""
    _, spec, adapters = draw_layers(seed)
    merged = checkpoint(spec, (seed, 0 if adapters else version), device)
    held, generator = dict(merged), torch.Generator().manual_seed(version)
    for layer, (rank, alpha) in adapters.items():
        base = held[f"{layer}.base_layer.weight"] = held.pop(f"{layer}.weight")
        b = held[f"{layer}.lora_B.default.weight"] = dyadic((len(base), rank), generator).to(device)
        a = held[f"{layer}.lora_A.default.weight"] = dyadic((rank, base.shape[1]), generator).to(device)
        merged[f"{layer}.weight"] = (base + (b @ a) * (alpha / rank)).to(base.dtype)
    return held, merged


def draw_trainer(seed, meshes, device):
    _, spec, adapters = draw_layers(seed)
    model = nn.ModuleDict(
        {name[:2]: nn.Linear(*shape[::-1], bias=False) for name, (shape, _) in spec.items()}
    )
    if adapters:
        ranks, alphas = ({layer: pair[n] for layer, pair in adapters.items()} for n in range(2))
        config = peft.LoraConfig(target_modules=list(adapters), rank_pattern=ranks, alpha_pattern=alphas)
        peft.inject_adapter_in_model(config, model)
    for name, tensor in draw_shards(seed, 0, meshes, device).items():
        module = model.get_submodule(name.removesuffix(".weight"))
        module.weight = nn.Parameter(tensor, module.weight.requires_grad)
    return model


def draw_shards(seed, version, meshes, device):
    held, _ = draw_weights(seed, version, device)
    return {name: shard(random.Random(f"{seed} {name}"), whole, meshes) for name, whole in held.items()}


class BlockEngine(nn.Module):
    """Its ranks split each matrix between blocks, and may transpose it or reorder the rows of their part."""

    def __init__(self, seed, rank, device):
        super().__init__()
        (formats, spec, _), rng = draw_layers(seed), random.Random(f"engine {seed}")
        self.quantised = {name for name in spec if "fp8" in formats and rng.random() < 0.8}
        self.cuts, backings = {}, []
        for name, (shape, _) in spec.items():
            dim, kind = rng.randrange(2), rng.choice(["plain", "plain", "transposed", "shuffled"])
            blocks = -(-shape[dim] // 128)
            edges = [0, *sorted(rng.choices(range(blocks + 1), k=2)), blocks][rank : rank + 2]
            edges = [0, blocks] if rng.random() < 0.3 else edges
            forms = {name: (shape, rng.choice(FLOATS), 128, kind)}
            if name in self.quantised:
                grid = tuple(-(-length // 128) for length in shape)
                forms = {
                    name: (shape, FP8, 128, kind),
                    f"{name}_scale_inv": (grid, torch.float32, 1, "plain"),
                }
            for tensor, (whole, dtype, unit, order) in forms.items():
                self.cuts[tensor] = (slice(None),) * dim + (slice(edges[0] * unit, edges[1] * unit),), order
                size, own = (
                    self.cut(tensor, torch.empty(whole)).shape,
                    random.Random(f"{seed} {tensor} {rank}"),
                )
                view, backing = scattered(own, size, dtype, device)
                self.register_buffer(tensor.replace(".", "_"), view)
                backings.append(backing)
        self.backings = lambda: [bits(backing) for backing in backings]

    def cut(self, name, tensor):
        where, order = self.cuts[name]
        part = tensor[where]
        return {"transposed": part.T, "shuffled": torch.cat([part[::2], part[1::2]])}.get(order, part)

    def load_weights(self, weights):
        for name, tensor in weights:
            getattr(self, name.replace(".", "_")).copy_(self.cut(name, tensor))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.long
def test_random_reshardings_are_exact_in_fp8_with_lora_and_with_both(tmp_path, device, route):
    seeds = range(FORMAT_CASES * ROUTES.index(route), FORMAT_CASES * (ROUTES.index(route) + 1))

    def train(rank):
        meshes = [None, init_device_mesh(device, (4,)), init_device_mesh(device, (2, 2))]
        for seed in seeds:
            model, staging = draw_trainer(seed, meshes, device), random.Random(seed).choice([100_000, None])
            options = {"route": route, "staging_bytes": staging}
            with changeover.Sender(model, tmp_path / str(seed), ENGINE_RANKS, **options) as sender:
                for version in VERSIONS:
                    shards = draw_shards(seed, version, meshes, device)
                    for name, new in shards.items():
                        local(model.get_parameter(name)).copy_(local(new))
                    report = sender.send()
                    assert all(bits(model.get_parameter(n)).equal(bits(t)) for n, t in shards.items()), seed
                    assert not report.fallback, seed
                    assert bool(report.skipped_bytes) == (version == 3 and "lora" in FORMATS[seed % 3]), seed

    def serve(rank):
        for seed in seeds:
            module, fresh = (BlockEngine(seed, rank, device) for _ in range(2))
            quantize = "fp8-block" if "fp8" in FORMATS[seed % 3] else None
            with changeover.Receiver(module, tmp_path / str(seed), quantize=quantize) as receiver:
                for version in VERSIONS:
                    for name, buffer in module.named_buffers():
                        if version < 3 or not name.startswith("l0"):  # or nothing could be skipped
                            buffer.fill_(torch.nan)
                    receiver.receive()
                    _, merged = draw_weights(seed, version, device)
                    fresh.load_weights(quantised_checkpoint(merged, module.quantised.__contains__).items())
                    assert all(map(torch.equal, module.backings(), fresh.backings())), seed

    run(Side(train, 4), Side(serve, ENGINE_RANKS, grouped=False))
