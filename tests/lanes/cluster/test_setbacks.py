"""A replica that dies or dawdles at an awkward moment must not give another wrong weights."""

import os
import threading
import time

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import changeover
from changeover.control import address as addresses
from changeover.sync import workspace
from changeover.transports.exchange import Exchange
from changeover.transports.rings import Drain
from tests.control.test_tcp import TOKEN
from tests.support.ports import free_port
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import Tensors, assert_same, checkpoint, poison


def on_another_host():
    addresses.this_host = lambda: "another"


def base():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False))


def adapted():
    return peft.get_peft_model(
        base(), peft.LoraConfig(r=8, target_modules=["0", "1"], init_lora_weights=False)
    )


@pytest.mark.parametrize("sharded", [True, False], ids=["FSDP2", "replicated"])
def test_a_gateway_dies_while_the_trainer_gathers_its_adapters(sharded):
    address, meet, cue = f"tcp://:{free_port()}", barrier(4), barrier(2)

    def train(rank):
        model, measure, workspace._WINDOW = adapted(), workspace.Workspace.measure, 1024
        if sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

        def late(self):
            workspace.Workspace.measure = measure
            cue("measuring")
            time.sleep(0.5)
            return measure(self)

        sender = changeover.Sender(model, address, 2, timeout=10, token=TOKEN)
        meet("start")
        sender.send()
        sender.send()
        if rank == 1:
            workspace.Workspace.measure = late
        with fails("replica 'dies'", "committed by replica 'lives'"):
            sender.send()
        dist.all_reduce(ranks := torch.ones(1))
        assert ranks == 2

    def lives(rank):
        model, merged = base(), adapted().merge_and_unload()
        receiver = changeover.Receiver(model, address, replica="lives", token=TOKEN)
        meet("start")
        for _ in range(3):
            poison(model)
            receiver.receive()
            torch.testing.assert_close(model.state_dict(), merged.state_dict())

    def dies(rank):
        on_another_host()
        receiver = changeover.Receiver(base(), address, replica="dies", token=TOKEN)
        meet("start")
        receiver.receive()
        receiver.receive()
        threading.Thread(target=lambda: (cue("measuring"), os._exit(0))).start()
        receiver.receive()

    run(Side(train, 2), Side(lives), Side(dies, dying=0))


@pytest.mark.parametrize("needs", ["x", "xy"], ids=["only the first slots", "all"])
def test_a_reader_that_its_gateway_gave_up_on_gets_the_weights_again(needs):
    """It pauses for longer than the gateway's timeout, which then overwrites the slots that it is reading."""
    address, meet, spec = f"tcp://:{free_port()}", barrier(3), {"x": (256, 256), "y": (2048, 1024)}

    def train(rank):
        pack = Exchange.pack
        Exchange.pack = lambda self, round_: (time.sleep(0.03), pack(self, round_))
        options = {"verify": False, "token": TOKEN, "staging_bytes": 1 << 20}
        sender = changeover.Sender(checkpoint(spec, 1), address, 2, **options)
        meet("start")
        sender.send()

    def serve(rank):
        on_another_host()
        own, unpack = {name: spec[name] for name in (needs if rank else "xy")}, Drain._unpack

        def dawdle(*arguments):
            Drain._unpack = unpack
            time.sleep(3)
            unpack(*arguments)

        model = Tensors(checkpoint(own, 0))
        receiver = changeover.Receiver(model, address, timeout=60 if rank else 2, token=TOKEN)
        meet("start")
        if rank:
            Drain._unpack = dawdle
            time.sleep(0.5)  # the first to come is the gateway
        receiver.receive()
        assert_same(model, checkpoint(own, 1))

    run(Side(train), Side(serve, 2, grouped=False))
