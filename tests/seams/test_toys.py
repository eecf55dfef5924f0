"""A new source, format or transport is one file. Each toy is imported only in the ranks' own processes."""

from importlib import import_module

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import changeover
from changeover.formats.base import format_named
from changeover.formats.fp8_block import Fp8Block
from tests.support.processes import Side, fails, run
from tests.support.weights import VERSIONS, Tensors, assert_same, checkpoint, overwrite, poison

SPEC = {"w": (6, 48), "norm": (8,)}


def load_toys():
    for name in ("format", "transport"):
        import_module(f"tests.seams.toy_{name}")


def quantised(weights):
    tiles = weights["w"].cpu().numpy().reshape(3, 2, 3, 16)
    steps = np.abs(tiles).max(axis=(1, 3), keepdims=True) / np.float32(127)
    values = np.rint(tiles / steps).astype(np.int8).reshape(6, 48)
    return {
        "w": torch.tensor(values),
        "w_step": torch.tensor(steps.reshape(3, 3)),
        "norm": weights["norm"].cpu(),
    }


class Engine(Tensors):
    def load_weights(self, weights):
        for name, tensor in weights:
            getattr(self, name).data.copy_(tensor)


def sharded(version, rank, device):
    """Each of the two ranks has three rows, so one row of tiles lies on both."""
    mesh = init_device_mesh(device, (2,))
    weights = checkpoint(SPEC, version, device)
    return {
        name: DTensor.from_local(whole.chunk(2)[rank].clone(), mesh, [Shard(0)])
        for name, whole in weights.items()
    }


def serve_quantised(address, device):
    load_toys()
    module = Engine({name: one.to(device) for name, one in quantised(checkpoint(SPEC, 0)).items()})
    with changeover.Receiver(module, address, quantize="toy-int8") as receiver:
        for version in VERSIONS:
            poison(module)
            report = receiver.receive()
            assert_same(module, quantised(checkpoint(SPEC, version)))
    return report.routes


def train_sharded(rank, address, device, route):
    load_toys()
    weights = sharded(0, rank, device)
    with changeover.Sender(weights, address, route=route) as sender:
        for version in VERSIONS:
            overwrite(weights, sharded(version, rank, device))
            sender.send()


def test_a_toy_format_is_exact_where_shards_cut_its_blocks(address, device, route):
    run(
        Side(lambda rank: train_sharded(rank, address, device, route), 2),
        Side(lambda _: serve_quantised(address, device)),
    )


def test_a_rank_that_sends_only_scales_sums_them_once_they_are_measured(address):
    class ScalesByRow(Tensors):
        def load_weights(self, weights):
            for name, tensor in weights:
                for part in range(3) if name == "w_step" else [...]:
                    getattr(self, name).data[part].copy_(tensor[part])

    def train(rank):
        load_toys()
        changeover.Sender(checkpoint(SPEC, 1), address, route="staged").send()

    def serve(rank):
        load_toys()
        module = ScalesByRow(quantised(checkpoint(SPEC, 0)))
        changeover.Receiver(module, address, quantize="toy-int8").receive()
        assert_same(module, quantised(checkpoint(SPEC, 1)))

    run(Side(train, 2), Side(serve))


def test_a_toy_transport_carries_a_toy_format(address):
    sides = (
        Side(lambda rank: train_sharded(rank, address, "cpu", "toy-post"), 2),
        Side(lambda _: serve_quantised(address, "cpu")),
    )
    assert run(*sides)[1] == [{"toy-post": 6 * 48 + 9 * 4 + 8 * 4}]


def test_a_toy_transport_is_verified_like_any_other(address):
    def train(rank):
        toy = import_module("tests.seams.toy_transport")
        letter, toy.Letter = toy.Letter, lambda data: letter(data[::-1])
        with pytest.raises(changeover.VerificationError, match="toy-post route") as caught:
            changeover.Sender(checkpoint(SPEC, 1), address, route="toy-post").send()
        assert (set(caught.value.tensors), caught.value.engine_serves) == (set(SPEC), False)

    def serve(rank):
        load_toys()
        with fails("checksum"):
            changeover.Receiver(Tensors(checkpoint(SPEC, 0)), address).receive()

    run(Side(train), Side(serve))


def test_a_variant_of_block_fp8_is_not_given_to_its_kernel():
    def define(rank):
        class PowersOfTwo(Fp8Block):
            name = "toy-fp8"

            def scales(self, maxima):
                return super().scales(maxima).log2_().ceil_().exp2_()

        return [format_named(name).fused for name in ("fp8-block", "toy-fp8")]

    assert run(Side(define)) == [[[True, False]]]
