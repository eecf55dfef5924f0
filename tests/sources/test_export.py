"""Layouts learned from an export that gathers. The Megatron lane has the real ones."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import changeover
from changeover.sources.export import Alone, Exported
from tests.support.processes import Side, fails, run
from tests.support.weights import VERSIONS, Tensors, assert_same, poison

ORDER = torch.tensor([0, 1, 2, 9, 7, 5, 3, 4, 11, 10, 8, 6])
EXPORTS = {
    "indexed": lambda whole: {"a": whole[ORDER[:7]], "b": whole.t().index_select(1, ORDER[7:])},
    "arithmetic": lambda whole: {"a": (whole[:7] + 1).exp().t(), "b": whole[7:].bfloat16()},
    "padded": lambda whole: {"a": nn.functional.pad(whole, (0, 3), value=2.0)},
}


def weights(version):
    return torch.randn(12, 5, generator=torch.Generator().manual_seed(version))


def exported(shard, rank, size, rearrange):
    def export(tensors):
        parts = [torch.empty_like(tensors["0.shard"]) for _ in range(size)]
        dist.all_gather(parts, tensors["0.shard"], group=Alone(rank, size))
        return rearrange(torch.cat(parts)).items()

    return Exported([Tensors({"shard": shard})], lambda: export, lambda: None)


@pytest.mark.parametrize("kind", EXPORTS)
def test_exact(address, kind):
    def train(rank):
        model = exported(torch.empty(4, 5), rank, 3, EXPORTS[kind])
        with changeover.Sender(model, address) as sender:
            for version in VERSIONS:
                model.get_parameter("0.shard").data.copy_(weights(version).chunk(3)[rank])
                assert sender.send().planned == (version == 1)

    def serve(rank):
        module = Tensors({name: tensor.contiguous() for name, tensor in EXPORTS[kind](weights(0)).items()})
        with changeover.Receiver(module, address) as receiver:
            for version in VERSIONS:
                poison(module)
                receiver.receive()
                assert_same(module, EXPORTS[kind](weights(version)))

    run(Side(train, 3), Side(serve))


def test_what_mixes_elements_is_refused_unless_ignored():
    model = exported(torch.ones(4, 5), 0, 2, lambda whole: {"sums": whole.cumsum(0)})
    with fails("can't be followed for sums", "ignore="):
        model.learn(())
    model.learn(["sums"])
