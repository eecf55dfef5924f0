"""Feeds between GPUs. One card poses as several, on several hosts; with no card, the CPU does."""

import os
import signal

import pytest
import torch

import changeover
from changeover.control import address as addresses
from changeover.memory import devices
from changeover.transports import imports
from changeover.transports.communicator import Communicator
from changeover.transports.exchange import Exchange
from tests.control.test_tcp import TOKEN
from tests.support.ports import free_port
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import VERSIONS, Tensors, assert_same, checkpoint, overwrite, poison

SPEC = {"a": (3000, 640), "b": ((1290, 330), torch.bfloat16)}
BYTES = {"a": 3000 * 640 * 4, "b": 1290 * 330 * 2}


def sit(seat, *, blind=False):
    """`seat` is a host's letter and a GPU's number. A `blind` process maps only its own GPU's memory."""
    # NCCL takes ranks with different host ids for ranks on different GPUs.
    os.environ.update(NCCL_HOSTID=seat, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", CHANGEOVER_TOKEN=TOKEN)
    addresses.this_host = lambda: seat[0]
    devices.identify = lambda device: seat
    imports.reaches = lambda device, gpu, probe, owner: gpu == seat or not blind
    start, received = Communicator.start, []

    def noting(self, transfers):
        received.extend((self.library, len(one.tensor)) for one in transfers if not one.sends)
        return start(self, transfers)

    Communicator.start = noting
    return received


def exchange(device, trainers, engines, **options):
    """Trainer rank n holds the n-th tensor. Returns the bytes that each process got over a wire in a sync."""
    address = f"tcp://:{free_port()}"

    def total(received):
        assert {library for library, _ in received} <= {"NCCL" if device == "cuda" else "gloo"}
        return sum(nbytes for _, nbytes in received) // len(VERSIONS)

    def train(rank):
        received, held = sit(trainers[rank]), dict([list(SPEC.items())[rank]])
        weights = checkpoint(held, 0, device)
        with changeover.Sender(weights, address, len(engines), staging_bytes=1 << 20) as sender:
            for version in VERSIONS:
                overwrite(weights, checkpoint(held, version))
                assert sender.send().planned == (version == 1)
        assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
        return total(received)

    def serve(rank):
        received, module = sit(engines[rank], **options), Tensors(checkpoint(SPEC, 0, device))
        with changeover.Receiver(module, address, replica=rank) as receiver:
            for version in VERSIONS:
                poison(module)
                receiver.receive()
                assert_same(module, checkpoint(SPEC, version))
        return total(received)

    got = run(Side(train, 2), Side(serve, len(engines), grouped=False))
    return [[nbytes // 16 for nbytes in side] for side in got]


A, B = (-(-BYTES[name] // 16) for name in "ab")


def test_replicas_on_gpus_of_their_own_share_what_enters_their_host(device):
    trainers, engines = exchange(device, ["A0", "A1"], ["B0", "B1"])
    assert (trainers, sorted(engines)) == ([0, 0], [B, A])  # which gets which depends on who came first


def test_replicas_that_cannot_map_each_others_gpu_receive_for_themselves(device):
    assert exchange(device, ["A0", "A1"], ["B0", "B1"], blind=True) == [[0, 0], [A + B, A + B]]


def test_colocated_engines_are_in_no_communicator(device):
    assert exchange(device, ["A0", "B0"], ["A0", "B0"]) == [[B, A], [0, 0]]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_the_trainer_and_another_replica_outlive_a_member_of_their_group(device, how):
    address, meet, timeout = f"tcp://:{free_port()}", barrier(3), 12 if device == "cuda" else 2

    def train(rank):
        sit("A0")
        weights = checkpoint(SPEC, 1, device)
        sender = changeover.Sender(weights, address, 2, timeout, staging_bytes=1 << 20)
        meet("start")
        sender.send()
        overwrite(weights, checkpoint(SPEC, 2))
        with fails("replica '0'", "committed by replica '1'"):
            sender.send()
        overwrite(weights, checkpoint(SPEC, 3))
        sender.send()
        sender.close()

    def serve(rank):
        sit("BC"[rank] + "0")
        module, start = Tensors(checkpoint(SPEC, 0, device)), Exchange.start
        receiver = changeover.Receiver(module, address, timeout=timeout, replica=rank)
        meet("start")
        for version in VERSIONS:
            poison(module)
            receiver.receive()
            assert_same(module, checkpoint(SPEC, version))
            if rank == 0:
                Exchange.start = lambda self, round_: (
                    os.kill(os.getpid(), how) if round_ == 3 else start(self, round_)
                )
        receiver.close()

    run(Side(train), Side(serve, 2, grouped=False, dying=0))
