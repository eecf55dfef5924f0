"""Random shapes, dtypes, strides and shardings, between real processes. The seed is in each failure."""

import random

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import changeover
from tests.support.processes import Side, run
from tests.support.weights import VERSIONS, checkpoint, local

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
