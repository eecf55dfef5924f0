"""The faults that users of other tools report, each between real processes."""

import pytest
import torch
from torch import nn

import changeover
from changeover.transports import staged
from changeover.transports.exports import Ring
from tests.support.processes import Side, run
from tests.support.weights import (
    VERSIONS,
    Loading,
    Strict,
    Tensors,
    assert_same,
    by_name,
    checkpoint,
    loaded,
    overwrite,
    poison,
    refused,
    sync_exactly,
)


def plain(spec, **changes):
    return lambda rank: Tensors(checkpoint(spec | changes, -1, torch.get_default_device()))


# Incomplete update

AB = {"a": (4, 3), "b": (5,)}


@pytest.mark.parametrize("extra", [(2,), ((2,), torch.int64)], ids=["parameter", "persistent buffer"])
def test_a_destination_without_a_source_is_named(address, extra):
    refused(address, lambda rank: checkpoint(AB, 1), plain(AB, extra=extra), "extra", "frozen", ranks=(2, 2))


def test_a_tensor_that_the_loader_skips_is_named(address):
    def engine(rank):
        return Loading(AB, lambda m, name, tensor: (name == "b" and rank == 1) or by_name(m, name, tensor))

    refused(address, lambda rank: checkpoint(AB, 1), engine, "loaded into b;", ranks=(2, 2))


def test_a_partly_loaded_parameter_is_named(address):
    def engine(rank):
        return Loading({"a": (6, 3)}, lambda m, name, tensor: m.a.data[:4].copy_(tensor))

    refused(address, lambda rank: checkpoint({"a": (4, 3)}, 1), engine, "a (6 of the 18 elements")


def test_a_source_without_a_taker_is_named(address):
    refused(
        address, lambda rank: checkpoint(AB | {"c": (1,)}, 1), plain(AB), "takes c;", "ignore", ranks=(2, 2)
    )


def test_names_that_only_differ_by_a_prefix_are_shown_side_by_side(address):
    weights = {f"module.{name}": tensor for name, tensor in checkpoint(AB, 1).items()}
    refused(address, lambda rank: weights, plain(AB), "loaded into a, b", "not taken here: module.a")


def test_declared_gaps_are_allowed_and_left_alone(address, device):
    def train(rank):
        weights = checkpoint(AB | {"value_head.w": (3,)}, 1, device)
        weights |= {"layer._extra_state": b"opaque", "value_head.mask": torch.eye(2).to_sparse()}
        changeover.Sender(weights, address, ignore=["value_head.*", "*._extra_state"]).send()

    def serve(rank):
        module = Tensors(checkpoint(AB | {"vision.w": (2,)}, 0, device))
        module.register_buffer("cache", torch.ones(2, device=device), persistent=False)
        changeover.Receiver(module, address, frozen="vision.*").receive()
        kept = checkpoint({"vision.w": (2,)}, 0) | {"cache": torch.ones(2)}
        assert_same(module, checkpoint(AB, 1) | kept)

    run(Side(train), Side(serve))


# Wrong shape


def asserting(module, name, tensor):
    parameter = module.get_parameter(name)
    assert parameter.shape == tensor.shape
    parameter.data.copy_(tensor)


@pytest.mark.parametrize(
    "engine",
    [
        plain(AB, b=(6,)),
        lambda rank: Loading(AB | {"b": (6,)}, by_name),
        lambda rank: Loading(AB | {"b": (6,)}, asserting),
        lambda rank: Strict(checkpoint(AB | {"b": (6,)}, 0)),
    ],
    ids=["state dict", "copying loader", "asserting loader", "strict loader"],
)
def test_a_wrong_shape_gives_both_shapes(address, engine):
    refused(address, lambda rank: checkpoint(AB, 1), engine, "b", "[5]", "[6]", ranks=(2, 2))


def test_a_wrong_shape_does_not_hide_behind_broadcasting(address):
    engine = lambda rank: Loading({"a": (4, 3)}, by_name)  # noqa: E731
    refused(address, lambda rank: checkpoint({"a": (1, 3)}, 1), engine, "[1, 3]", "[4, 3]")


def test_a_wrong_shape_does_not_hide_behind_slicing(address):
    def engine(rank):
        return Loading({"a": (2, 3)}, lambda m, name, tensor: m.a.data.copy_(tensor.narrow(0, 2 * rank, 2)))

    refused(
        address, lambda rank: checkpoint({"a": (5, 3)}, 1), engine, "a (3 of the 15", "[5, 3]", ranks=(1, 2)
    )


# Autograd


def test_sources_may_be_non_leaves_that_require_grad(address, device, route):
    def trainer(weights):
        return {name: tensor.requires_grad_() * 1 for name, tensor in weights.items()}

    sync_exactly(address, AB, trainer, plain(AB), device, route=route)


# Fused from several


class Concatenating(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = nn.Parameter(torch.empty(7, 8))

    def load_weights(self, weights):
        waiting = {}
        for name, tensor in weights:
            waiting[name] = tensor
            if len(waiting) == 2:
                self.fused.data.copy_(torch.cat([waiting["q_a"], waiting["kv_a"]]))


@pytest.mark.parametrize("order", [1, -1])
def test_two_sources_concatenated_in_either_order(address, device, route, order):
    spec = dict([("q_a", (4, 8)), ("kv_a", (3, 8))][::order])
    sync_exactly(address, spec, dict, lambda rank: Concatenating(), device, route=route)


# Loader arithmetic


class Deriving(nn.Module):
    """A norm that stores w + 1, Mamba's -exp(A), MLA's absorbed matrices, and a bias kept on rank 0 only."""

    SPEC = {"norm": (8,), "A_log": (6,), "kv_b": (2 * (4 + 3), 5), "bias": (4,)}  # noqa: RUF012

    def __init__(self, rank):
        super().__init__()
        self.rank = rank
        for name, shape in self.SPEC.items():
            setattr(self, name, nn.Parameter(torch.empty(shape)))
        self.register_buffer("norm_plus_one", torch.empty(8))
        self.w_kc, self.w_vc = torch.empty(2, 5, 4).transpose(1, 2), torch.empty(2, 5, 3)

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "bias" and self.rank:
                tensor.zero_()
            getattr(self, name).data.copy_(tensor)
            if name == "A_log":
                self.A_log.data.copy_(-torch.exp(self.A_log.float()))
            if name == "norm":
                torch.add(self.norm.data, 1, out=self.norm_plus_one)
        keys, values = self.kv_b.unflatten(0, (2, 7)).split([4, 3], dim=1)
        self.w_kc = keys.transpose(1, 2).contiguous().transpose(1, 2)
        self.w_vc = values.transpose(1, 2).contiguous()


def test_derived_tensors_and_writes_to_the_input(address, device, route):
    sync_exactly(address, Deriving.SPEC, dict, Deriving, device, ranks=(1, 2), route=route)


# Few KV heads


class Attention(nn.Module):
    """8 query heads and 2 KV heads of size 4, on 4 ranks."""

    def __init__(self, rank):
        super().__init__()
        self.rank, self.qkv = rank, nn.Parameter(torch.empty(16, 6))

    def load_weights(self, weights):
        for name, tensor in weights:
            start, rows, shard = {
                "q": (0, 8, self.rank),
                "k": (8, 4, self.rank // 2),
                "v": (12, 4, self.rank // 2),
            }[name]
            self.qkv.data.narrow(0, start, rows).copy_(tensor.narrow(0, shard * rows, rows))


def test_two_kv_heads_are_replicated_over_four_ranks(address, device, route):
    spec = {"q": (32, 6), "k": (8, 6), "v": (8, 6)}
    report = sync_exactly(address, spec, dict, Attention, device, ranks=(1, 4), route=route)
    assert report.bytes == 4 * 16 * 6 * 4


# Padded vocabulary


def fill_after(module, shard):
    module.embed.data[: len(shard)].copy_(shard)
    module.embed.data[len(shard) :].fill_(0)


def zero_first(module, shard):
    module.embed.data.zero_()
    module.embed.data[: len(shard)] = shard


def through_buffer(module, shard):
    padded = torch.zeros_like(module.embed)
    padded[: len(shard)] = shard
    module.embed.data.copy_(padded)


def with_pad(module, shard):
    module.embed.data.copy_(nn.functional.pad(shard, (0, 0, 0, 128 - len(shard))))


def with_cat(module, shard):
    module.embed.data = torch.cat([shard, shard.new_zeros(128 - len(shard), 4)])


@pytest.mark.parametrize("pad", [fill_after, zero_first, through_buffer, with_pad, with_cat])
def test_250_rows_padded_to_256(address, device, pad):
    def engine(rank):
        return Loading({"embed": (128, 4)}, lambda m, name, tensor: pad(m, tensor[128 * rank :][:128]))

    assert loaded(poison(engine(1)), checkpoint({"embed": (250, 4)}, 1)).embed[122:].eq(0).all()
    report = sync_exactly(address, {"embed": (250, 4)}, dict, engine, device, ranks=(1, 2))
    assert report.bytes == 250 * 4 * 4


# Tied weights


def two_ends(tied, device="cpu", version=0):
    weights = checkpoint({"embed": (6, 4), "head": (6, 4)}, version, device)
    embed = nn.Parameter(weights["embed"])
    return Tensors({"embed": embed, "head": embed if tied else weights["head"]})


@pytest.mark.parametrize("loader", [None, "both", "skips head"])
@pytest.mark.parametrize(("trainer_tied", "engine_tied"), [(True, True), (True, False), (False, False)])
def test_tied_or_not_on_either_side(address, device, trainer_tied, engine_tied, loader):
    def train(rank):
        model = two_ends(trainer_tied, device)
        sender = changeover.Sender(model, address)
        for version in VERSIONS:
            overwrite(model, two_ends(trainer_tied, device, version))
            sender.send()

    def serve(rank):
        module = two_ends(engine_tied, device)

        def load(weights):
            for name, tensor in weights:
                if not (name == "head" and engine_tied and loader == "skips head"):
                    by_name(module, name, tensor)

        receiver = changeover.Receiver(module, address, load if loader else None)
        for version in VERSIONS:
            poison(module)
            assert receiver.receive().bytes == 6 * 4 * 4 * (1 if engine_tied else 2)
            assert_same(module, two_ends(trainer_tied, device, version))

    run(Side(train), Side(serve))


@pytest.mark.parametrize("traced", [False, True])
def test_different_sources_into_one_storage_are_refused(address, traced):
    def engine(rank):
        module = two_ends(tied=True)
        if traced:
            module.load_weights = lambda weights: [by_name(module, *pair) for pair in weights]
        return module

    refused(address, lambda rank: two_ends(tied=False), engine, "embed", "head", "same memory")


# Mixed dtypes


def test_each_destination_keeps_its_dtype_and_rounds_as_torch_does(address, device, route):
    f32, f16, bf16, f64 = torch.float32, torch.float16, torch.bfloat16, torch.float64
    pairs = {
        "weight": ((33, 64), f32, bf16),
        "odd": ((7, 9), f32, bf16),
        "fp16": ((64,), f32, f16),
        "router_bias": ((8,), f32, f32),
        "up": ((24,), bf16, f32),
        "across": ((40,), bf16, f16),
        "fp64": ((5,), f64, bf16),
        "fp8": ((4, 16), torch.float8_e4m3fn, torch.float8_e4m3fn),
        "counts": ((3, 2), torch.int64, torch.int64),
        "narrowed": ((3,), torch.int64, torch.int32),
        "mask": ((5,), torch.bool, torch.bool),
        "phase": ((3,), torch.complex128, torch.complex128),
        "scalar": ((), f32, bf16),
        "steps": ((), torch.int64, torch.int64),
        "empty": ((0, 4), f32, bf16),
    }
    spec = {name: (shape, sent) for name, (shape, sent, _) in pairs.items()}
    held = {name: (shape, kept) for name, (shape, _, kept) in pairs.items()}
    sync_exactly(address, spec, dict, plain(held), device, route=route)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ties_subnormals_infinities_and_nans_are_rounded_as_torch_rounds(address, device, route, dtype):
    def edges():
        low = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
        words = (torch.arange(1 << 16)[:, None] << 16 | low).to(torch.int32).view(torch.float32).to(device)
        return {"dense": words, "stepped": words[:, ::3]}

    def serve(rank):
        module = Tensors({n: torch.zeros(t.shape, dtype=dtype, device=device) for n, t in edges().items()})
        changeover.Receiver(module, address).receive()
        for name, source in edges().items():
            got, nan = module.get_parameter(name).data, source.isnan()
            assert got.isnan().equal(nan)
            assert got[~nan].view(torch.int16).equal(source.to(dtype)[~nan].view(torch.int16))

    run(Side(lambda rank: changeover.Sender(edges(), address, route=route).send()), Side(serve))


# Strided tensors


def views_of(backing):
    return {
        "transposed": backing[:40, :32].t(),
        "stepped": backing[40:80:2, 1::3],
        "offset": backing[81:, 5:37],
        "column": backing[:40, 33],
    }


def test_strided_views_on_both_sides_leave_their_neighbours_alone(address, device, route):
    def sources(version):
        shapes = {name: tuple(view.shape) for name, view in views_of(torch.empty(120, 48)).items()}
        dense = checkpoint(shapes, version, device)
        strided = {name: torch.zeros(200, 200, device=device) for name in shapes}
        strided["transposed"] = strided["transposed"][3:35, 8:48]
        strided["stepped"] = strided["stepped"][:16, 7:27].t()
        strided["offset"] = strided["offset"][::5, ::2][:39, :32]
        strided["column"] = strided["column"].diagonal()[:40]
        overwrite(strided, dense)
        return strided

    def train(rank):
        model = sources(0)
        sender = changeover.Sender(model, address, route=route)
        for version in VERSIONS:
            overwrite(model, sources(version))
            sender.send()

    def serve(rank):
        backing, expected = torch.full((2, 120, 48), -7.0, device=device).unbind()
        receiver = changeover.Receiver(Tensors(views_of(backing)), address)
        for version in VERSIONS:
            receiver.receive()
            overwrite(views_of(expected), sources(version))
            assert backing.equal(expected)

    run(Side(train), Side(serve))


# Tensor above the staging size


@pytest.mark.parametrize("staging", [4096, 100 * 101 * 4 - 1])
def test_a_tensor_larger_than_the_ring(address, device, staging):
    spec = {"small": (3,), "large": (100, 101), "after": ((9,), torch.bfloat16)}

    rings = []

    class Counted(Ring):
        def __init__(self, nbytes, *args, **kwargs):
            rings.append(nbytes)
            assert sum(rings) <= staging
            super().__init__(nbytes, *args, **kwargs)

    def trainer(weights):
        staged.Ring = Counted  # this runs in the trainer's process
        return weights | {"large": weights["large"].t().contiguous().t()}

    sync_exactly(
        address, spec, trainer, plain(spec), device, ranks=(1, 2), route="staged", staging_bytes=staging
    )
