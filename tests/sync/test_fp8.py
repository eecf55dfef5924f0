"""A 16-bit trainer into a block-FP8 engine, against quantising whole tensors with torch."""

from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import changeover
from changeover import Receiver, Sender
from tests.support.formats import FP8, quantise, quantised_checkpoint
from tests.support.processes import Side, fails, run
from tests.support.weights import (
    VERSIONS,
    Tensors,
    assert_same,
    checkpoint,
    loaded,
    overwrite,
    poison,
    refused_here,
    step,
    syncs,
)

BF16 = torch.bfloat16


def receiver(module, address, **options):
    return Receiver(module, address, quantize="fp8-block", **options)


def engine_for(spec, device="cpu", chosen=lambda name: name.startswith("w")):
    return Tensors(quantised_checkpoint(checkpoint(spec, 0, device), chosen))


@pytest.mark.parametrize("route", ["direct", "network"])
def test_blocks_that_straddle_shards_get_the_bits_of_the_whole_tensor(address, device, route):
    spec = {"weight": ((384, 256), BF16)}

    def weights(version):
        found = checkpoint(spec, version, device)
        found["weight"][128:256, :128] = 0
        return found

    def train(rank):
        mesh = init_device_mesh(device, (4,))

        def shards(version):
            return {
                "weight": distribute_tensor(weights(version)["weight"], mesh, [Shard(0)], src_data_rank=None)
            }

        with Sender(model := shards(0), address, route=route) as sender:
            for version in VERSIONS:
                overwrite(model, shards(version))
                report = sender.send()
                assert (report.bytes, report.planned) == (384 * 256 + 6 * 4, version == 1)
                assert_same(model, shards(version))
        assert set(report.routes) == {"network" if route == "network" else "staged"}

    def serve(rank):
        with receiver(engine := engine_for(spec, device), address) as receiving:
            for version in VERSIONS:
                poison(engine)
                receiving.receive()
                assert_same(engine, quantised_checkpoint(weights(version), bool))
                assert engine.weight.float().isfinite().all() and engine.weight_scale_inv.gt(0).all()

    run(Side(train, 4), Side(serve))


class Fusing(nn.Module):
    """Like an engine's: q and a ragged kv in one parameter, stacked experts, and a router that stays wide."""

    SPEC: ClassVar = {
        "q": ((128, 200), BF16),
        "kv": ((144, 200), BF16),
        "experts": ((2, 130, 128), torch.float16),
        "router": ((4, 200), BF16),
        "norm": ((200,), BF16),
    }  # fmt: skip
    QUANTISED = ("q", "kv", "experts")

    def __init__(self, quirk):
        super().__init__()
        self.quirk = quirk
        for name, shape in (("qkv", (272, 200)), ("experts", (2, 130, 128))):
            for suffix, tensor in zip(("", "_scale_inv"), quantise(torch.zeros(shape)), strict=True):
                self.register_buffer(name + suffix, torch.empty(tensor.shape, dtype=tensor.dtype))
        self.register_buffer("router", torch.empty(4, 200, dtype=BF16))
        self.register_buffer("norm", torch.empty(200, dtype=BF16))

    def load_weights(self, weights):
        for name, tensor in weights:
            stem, _, rest = name.partition("_")
            target = getattr(self, ("qkv" if stem in ("q", "kv") else stem) + (rest and f"_{rest}"))
            target = {"q": target[: len(tensor)], "kv": target[-len(tensor) :]}.get(stem, target)
            assert self.quirk != "allows no cast" or target.dtype == tensor.dtype
            if self.quirk == "computes" and name == "experts":
                tensor = tensor.float().mul(0.5).to(FP8)
            target.copy_(tensor)


@pytest.mark.parametrize("quirk", [None, "allows no cast", "computes"])
def test_the_loader_decides_what_is_quantised(address, device, route, quirk):
    with torch.device(device):
        engine, fresh = Fusing(quirk), Fusing(quirk)
    for model, (report, _) in syncs(
        address, Fusing.SPEC, poison(engine), device, quantize="fp8-block", route=route
    ):
        assert_same(engine, loaded(fresh, quantised_checkpoint(model, Fusing.QUANTISED.__contains__)))
        poison(engine)
        assert report.routes == {route: sum(buffer.nbytes for buffer in engine.buffers())}
        assert report.fallback == (quirk == "computes")


def test_replicas_of_both_formats_take_one_sync(address, device):
    spec = {"w": ((256, 128), BF16), "head": ((256, 128), BF16)}
    model = checkpoint(spec, 1, device)
    model["head"] = model["w"]
    engines = [poison(engine_for(spec, device, name.__eq__)) for name in ("w", "head", "neither")]
    receivers = [receiver(engine, address, replica=n) for n, engine in enumerate(engines)]
    with Sender(model, address, receivers=3) as sender, receivers[0], receivers[1], receivers[2]:
        step(sender, *receivers)
    for engine, name in zip(engines, ("w", "head", "neither"), strict=True):
        assert_same(engine, quantised_checkpoint(model, name.__eq__))


def test_a_quantised_checkpoint_is_copied_as_it_is(address):
    spec = {"w": ((130, 128), BF16)}
    model, engine = quantised_checkpoint(checkpoint(spec, 1), bool), poison(engine_for(spec))
    with Sender(model, address) as sender, receiver(engine, address) as receiving:
        step(sender, receiving)
    assert_same(engine, model)


class Half(nn.Module):
    def __init__(self, rows, scales):
        super().__init__()
        self.rows, self.scales = rows, scales
        self.register_buffer("w", torch.zeros(rows, 128, dtype=FP8))
        self.register_buffer("scale", torch.zeros(scales, 1), persistent=False)

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "w":
                self.w.copy_(tensor[-self.rows :])
            elif self.scales:
                self.scale.copy_(tensor[-self.scales :])


@pytest.mark.parametrize(
    ("engine", "quantize", "parts"),
    [
        (Half(192, 2), "fp8-block", ["w[192:384, 0:128]", "cuts through its 128 x 128 blocks"]),
        (Half(384, 0), "fp8-block", ["w[0:384, 0:128] in fp8-block", "w_scale_inv"]),
        (engine_for({"w": (384, 128)}), None, ["a plain cast", 'quantize="fp8-block"']),
        (
            Tensors({"w": torch.zeros(384, 128, dtype=FP8), "w_scale_inv": torch.zeros(6, 2)}),
            "fp8-block",
            ["w_scale_inv", "[3, 1]", "[6, 2]"],
        ),
    ],
    ids=["a cut block", "no scales", "not asked for", "other blocks"],
)
def test_an_engine_that_cannot_be_filled_is_refused_by_name(address, engine, quantize, parts):
    refused_here(address, {"w": torch.ones(384, 128)}, engine, *parts, quantize=quantize)


def test_an_unknown_format_is_refused(address):
    with fails("'fp8'", '"fp8-block"'):
        changeover.Receiver(nn.Linear(1, 1), address, quantize="fp8")
