"""Per-channel FP8 and INT4. vLLM's lane compares the reference here with compressed-tensors itself."""

import random

import peft
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from changeover import Receiver, Sender
from changeover.formats.base import format_for
from changeover.kernels import program
from tests.support.deltas import nudge
from tests.support.formats import FP8, dyadic, quantise_rows
from tests.support.processes import Side, run
from tests.support.weights import Tensors, assert_same, checkpoint, local, poison, refused_here, step
from tests.sync.test_resharding import FLOATS, scattered, shard

NAMES = ["int4-g32-bf16", "fp8-channel-bf16", "int4-g128-fp16", "fp8-channel-fp32", "int4-g64-fp32"]
RANKS = 2


def stored(weights, name):
    found = {}
    for tensor, values in weights.items():
        parts = quantise_rows(values.cpu(), name) if tensor.startswith("q") else {"": values.cpu()}
        found |= {tensor + suffix: part for suffix, part in parts.items()}
    return found


def draw(seed):
    """A format, and matrices with whole groups for each engine rank. Trainers of 3 ranks cut their words."""
    rng, name = random.Random(seed), NAMES[seed % len(NAMES)]
    unit = RANKS * (int(name.split("-")[1][1:]) if name.startswith("int4") else rng.choice([1, 5, 64]))
    shapes = [(2 * rng.choice([1, 3, 131]), unit * rng.choice([1, 2, 5])) for _ in range(4)]
    return name, {
        key: (shape, rng.choice(FLOATS))
        for key, shape in zip(("q0", "q1", "q2", "plain"), shapes, strict=True)
    }


class Engine(nn.Module):
    """One rank, with half the rows or half the columns of each matrix, in memory of odd strides."""

    def __init__(self, seed, rank, device):
        super().__init__()
        (name, spec), self.rank, backings = draw(seed), rank, []
        self.dims = {key: random.Random(f"{seed} {key}").randrange(2) for key in spec}
        for key, whole in stored(checkpoint(spec, 0), name).items():
            size = self.cut(key, whole).shape
            view, backing = scattered(random.Random(f"{seed} {key}"), size, whole.dtype, device)
            if len(set(spec[key.partition("_")[0]][0])) == 1:  # a square one may not be transposed
                view = backing = torch.zeros(size, dtype=whole.dtype, device=device)
            self.register_buffer(key, view)
            backings.append(backing)
        self.backings = lambda: dict(enumerate(backings))

    def cut(self, key, whole):
        dim = self.dims[key.partition("_")[0]]
        return whole if whole.shape[dim] == 1 else whole.chunk(RANKS, dim)[self.rank]

    def load_weights(self, weights):
        for key, whole in weights:
            getattr(self, key).copy_(self.cut(key, whole))


def versions(seed, device):
    weights = checkpoint(draw(seed)[1], seed, device)
    weights["q0"][0], weights["q1"][0, 0] = 0, -0.0
    for version in range(3):
        yield weights
        for tensor in weights.values():
            nudge(tensor, 0.05, version)


@pytest.mark.parametrize("cases", [12, pytest.param(200, marks=pytest.mark.long)])
def test_any_sharding_gives_the_bytes_of_the_whole_tensor(tmp_path, device, cases):
    ways = [{}, {"route": "staged", "staging_bytes": 4096}, {"delta": True}, {"route": "network"}]
    ways = ways if device == "cpu" else ways[:3]  # NCCL needs a GPU for each rank

    def train(rank):
        meshes = [init_device_mesh(device, (3,))] * 4 + [None]
        for seed in range(cases):
            model = {}
            with Sender(model, tmp_path / str(seed), RANKS, **ways[seed % len(ways)]) as sender:
                for weights in versions(seed, device):
                    for key, whole in weights.items():
                        part = shard(random.Random(f"{seed} {key} trainer"), whole, meshes)
                        local(model.setdefault(key, part)).copy_(local(part))
                    assert not sender.send().fallback

    def serve(rank):
        seams = 0
        for seed in range(cases):
            name, (module, fresh) = draw(seed)[0], (Engine(seed, rank, device) for _ in range(2))
            with Receiver(module, tmp_path / str(seed), quantize=name, atomic=seed % 3 == 0) as receiver:
                for weights in versions(seed, device):
                    before = {n: backing.clone() for n, backing in fresh.backings().items()}
                    receiver.receive()
                    fresh.load_weights(stored(weights, name).items())
                    assert_same(module.backings(), fresh.backings())
                seams += any(piece.view.dtype == "int8" for piece in receiver._rank._destination.pieces)
                if seed % 3 == 0:
                    receiver.rollback()
                    assert_same(module.backings(), before)
        return seams

    _, seams = run(Side(train, 3), Side(serve, RANKS, grouped=False))
    assert min(seams) > cases / 10


def engine_for(weights, name, device="cpu"):
    return poison(Tensors(stored(weights, name)).to(device))


@pytest.mark.parametrize("name", NAMES[:2])
def test_adapters_are_merged_first(address, device, name):
    model = peft.get_peft_model(
        nn.ModuleDict({"q": nn.Linear(640, 150, bias=False)}), peft.LoraConfig(r=4, target_modules=["q"])
    ).to(device)
    layer, generator = model.base_model.model.q, torch.Generator().manual_seed(0)
    a, b = (
        f.default.weight.data.copy_(dyadic(f.default.weight.shape, generator))
        for f in (layer.lora_A, layer.lora_B)
    )
    merged = {"q.weight": layer.base_layer.weight + 2 * b @ a}
    module = engine_for(merged, name, device)
    with (
        Sender(model, address, staging_bytes=10_000) as sender,
        Receiver(module, address, quantize=name) as receiver,
    ):
        step(sender, receiver)
    assert_same(module, stored(merged, name))


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_store_is_quantised_as_it_is_read(tmp_path, device, name):
    weights = checkpoint({"q": (48_000, 96)}, 1, device)  # its tiles are 12 wide
    module, address = engine_for(weights, name, device), f"file://{tmp_path}/store"
    with (
        Sender(weights, address, dtype=torch.bfloat16) as sender,
        Receiver(module, address, quantize=name) as receiver,
    ):
        sender.send()
        receiver.receive()
    assert_same(module, stored(weights, name))


def test_a_gpu_would_fuse_every_copy(address, monkeypatch):
    """The scales are float32, as vLLM's are, and the first tensor takes only 16 bytes of the ring."""
    pytest.importorskip("triton")
    weights = checkpoint({"q0": (4, 4), "q1": (8, 64)}, 1)
    parts = {n: t.float() if n.endswith("_scale") else t for n, t in stored(weights, NAMES[1]).items()}
    module, on_host, unfused = poison(Tensors({n: t.clone() for n, t in parts.items()})), program._on_host, []

    def choose(copy, store):
        if copy.tensors == ("q1",) and program._with_triton(copy, store) is program.TorchBlocks:
            unfused.append(copy)
        return on_host(copy, store)

    monkeypatch.setattr(program, "_on_host", choose)
    with Sender(weights, address) as sender, Receiver(module, address, quantize=NAMES[1]) as receiver:
        step(sender, receiver)
    assert_same(module, parts)
    assert not unfused


def test_a_new_trainer_may_cut_other_words(address):
    weights = checkpoint({"q": (4, 64)}, 1)
    module = engine_for(weights, NAMES[0])

    def train(rank):
        from torch.distributed.tensor import Shard, distribute_tensor

        if rank == 0:
            with Sender(
                weights, address, group=torch.distributed.new_group([0], use_local_synchronization=True)
            ) as sender:
                sender.send()
        torch.distributed.barrier()
        sharded = {"q": distribute_tensor(-weights["q"], init_device_mesh("cpu", (3,)), [Shard(1)])}
        with Sender(sharded, address) as sender:
            sender.send()

    def serve(rank):
        with Receiver(module, address, quantize=NAMES[0]) as receiver:
            for sign in (1, -1):
                receiver.receive()
                assert_same(module, stored({"q": sign * weights["q"]}, NAMES[0]))

    run(Side(train, 3), Side(serve))


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_nan_is_named(address, device, name):
    weights = checkpoint({"q": (4, 64), "q2": (4, 64)}, 1, device)
    module, weights["q"][1, 40] = engine_for(weights, name, device), torch.nan
    with Sender(weights, address) as sender, Receiver(module, address, quantize=name) as receiver:
        assert step(sender, receiver)[0].nonfinite == ("q",)


def test_what_would_give_other_weights_is_refused(address):
    weights = checkpoint({"q": (64, 64)}, 1)
    refused_here(
        address, weights, engine_for(weights, "int4-g32-fp16"), "scales of q in float16", quantize=NAMES[0]
    )
    refused_here(
        address, weights, engine_for(weights, "int4-g64-bf16"), "q_scale has shape", quantize=NAMES[0]
    )
    refused_here(
        address,
        weights,
        Tensors({"q": torch.zeros(64, 64, dtype=torch.int32)}),
        "a plain cast",
        quantize=NAMES[0],
    )

    class Transposing(Tensors):
        def load_weights(self, weights):
            for name, tensor in weights:
                self.get_parameter(name).data.copy_(tensor.T if name == "q" else tensor)

    module = Transposing({"q": torch.zeros(64, 64, dtype=FP8), "q_scale": torch.zeros(64, 1)})
    refused_here(address, weights, module, "transposes q", quantize="fp8-channel-bf16")

    class Twice(Tensors):
        def load_weights(self, weights):
            for name, tensor in weights:
                getattr(self, name).data.copy_(tensor)
                if name in ("q", "q_packed"):
                    self.other.data.copy_(tensor)

    for name, dtype, part in [
        (NAMES[0], torch.int64, "casts q_packed"),
        (NAMES[1], torch.int8, "a plain cast"),
    ]:
        parts = stored(weights, name)
        other = torch.zeros_like(next(iter(parts.values())), dtype=dtype)
        refused_here(address, weights, Twice(parts | {"other": other}), part, quantize=name)

    class Narrow(Tensors):
        def load_weights(self, weights):
            for name, tensor in weights:
                getattr(self, name).data.copy_(tensor[:, : getattr(self, name).shape[1]])

    module = Narrow({"q_packed": torch.zeros(64, 2, dtype=torch.int32), "q_scale": torch.zeros(64, 1)})
    refused_here(address, weights, module, "cuts through its 1 x 32 blocks", quantize=NAMES[0])


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True}
CHANNEL = {"type": "float", "num_bits": 8, "strategy": "channel"}


def config(layout, *groups, **more):
    found = {f"group_{n}": group for n, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": found} | more


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (config("pack-quantized", {"weights": INT4}), "int4-g128-bf16"),
        (config("pack-quantized", {"weights": INT4 | {"actorder": "weight"}}), "int4-g128-bf16"),
        (
            config("float-quantized", {"weights": CHANNEL, "input_activations": {"dynamic": True}}),
            "fp8-channel-bf16",
        ),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8-block"),
        (config("pack-quantized", {"weights": INT4 | {"actorder": "group"}}), None),
        (config("pack-quantized", {"weights": INT4 | {"symmetric": False}}), None),
        (config("pack-quantized", {"weights": INT4}, {"weights": INT4 | {"group_size": 32}}), None),
        (config("pack-quantized", {"weights": INT4}, transform_config={"config_groups": {"u": {}}}), None),
        (config("float-quantized", {"weights": CHANNEL, "input_activations": {"dynamic": False}}), None),
        (config("dense"), None),
        ({"quant_method": "awq", "bits": 4}, None),
    ],
)
def test_the_format_follows_from_the_checkpoints_configuration(settings, name):
    assert getattr(format_for(settings, "bfloat16"), "name", None) == name
