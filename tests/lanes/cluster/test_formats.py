"""Between hosts, FP8 goes as FP8, and what a LoRA trainer hasn't changed doesn't go at all."""

import peft
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from changeover import Receiver, Sender
from tests.lanes.cluster.jobs import TOKEN, address_on
from tests.support.formats import dyadic, quantised_checkpoint
from tests.support.processes import Side, barrier, run
from tests.support.weights import VERSIONS, Tensors, assert_same, poison

SHAPE = (1100, 1024)  # two ranks cut its fifth row of blocks


def model():
    torch.manual_seed(0)
    base = nn.ModuleDict({name: nn.Linear(*SHAPE[::-1], bias=False) for name in ("adapted", "frozen")})
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["adapted"]))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = dyadic(weight.shape, torch.default_generator)
    return adapted


def test_only_the_fp8_bytes_of_adapted_tensors_cross_and_only_once(cluster):
    here, there, _ = cluster.hosts
    address, meet = address_on(here), barrier(4)

    def train(rank):
        sharded, counts = fully_shard(model(), mesh=init_device_mesh("cpu", (2,))), []
        with Sender(sharded, address, receivers=2, token=TOKEN) as sender:
            for version in VERSIONS:
                sender.send()
                counts.append(there.traffic()[0] if rank == 0 else 0)
                meet(version)
        return counts[2] - counts[1]

    def serve(rank):
        expected = quantised_checkpoint(model().merge_and_unload().state_dict(), bool)
        engine = poison(Tensors({name: tensor.clone() for name, tensor in expected.items()}))
        with Receiver(engine, address, replica=rank, quantize="fp8-block", token=TOKEN) as receiver:
            for version in VERSIONS:
                poison(engine.adapted)
                receiver.receive()
                assert_same(engine, expected)
                meet(version)

    (received, _), _ = run(Side(train, 2, hosts=[here] * 2), Side(serve, 2, grouped=False, hosts=[there] * 2))
    assert 1 <= received / (SHAPE[0] * SHAPE[1]) <= 1.05
