"""A job that counts as large, so that its ranks reach the coordinator through their hosts' relays."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

import changeover
from changeover.control import address as addresses
from changeover.control import membership
from changeover.control.event_loop import Relayed
from changeover.sync.engine_rank import EngineRank
from tests.support.ports import free_port
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import VERSIONS, Tensors, assert_same, checkpoint, overwrite, poison
from tests.sync.test_failures import once

SPEC = {"a": (64, 64), "b": (5,)}


@pytest.fixture
def address():
    return f"tcp://:{free_port()}"


def sender_for(weights, address, receivers, timeout=20):
    membership.MAX_DIRECT_RANKS = 0
    return changeover.Sender(weights, address, receivers, timeout, token="sesame")


def receiver_on(host, module, address, replica, timeout=20):
    addresses.this_host, os.environ["RELAY_TEST"] = lambda: host, address
    return changeover.Receiver(module, address, timeout=timeout, replica=replica, token="sesame")


def relays_of(sender):
    return [peer.relay for peer in sender._loop.peers if isinstance(peer, Relayed)]


def relay_pids(address):
    """Of those that this test's engines have started."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if b"changeover.control.relay" in (folder / "cmdline").read_bytes():
                found += [int(folder.name)] * (
                    f"RELAY_TEST={address}\0".encode() in (folder / "environ").read_bytes()
                )
        except OSError:
            continue
    return found


def test_each_host_has_one_connection_and_its_relay_ends_with_its_ranks(address):
    def train(rank):
        weights = checkpoint(SPEC, 0)
        with sender_for(weights, address, 4) as sender:
            for version in VERSIONS:
                overwrite(weights, checkpoint(SPEC, version))
                assert sender.send().planned == (version == 1)
                found = relays_of(sender)
            return len(found), len(set(found))

    def serve(rank):
        with receiver_on(
            f"host {rank // 2}", module := Tensors(checkpoint(SPEC, 0)), address, None
        ) as receiver:
            for version in VERSIONS:
                poison(module)
                receiver.receive()
                assert version == 3 or len(relay_pids(address)) == 2
                assert_same(module, checkpoint(SPEC, version))

    assert run(Side(train, 2), Side(serve, 4, grouped=False))[0][0] == (5, 3)
    deadline = time.monotonic() + 20
    while relay_pids(address) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not relay_pids(address)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_losing_the_rank_that_started_the_relay_harms_no_neighbour(address, how):
    first, second = barrier(2), barrier(3)

    def train(rank):
        sender = sender_for(checkpoint(SPEC, 1), address, 1, timeout=3)
        first("start")
        sender.send()
        second("start")
        time.sleep(0.5)
        with fails("replica 'starter'", "committed by replica 'neighbour'"):
            sender.send()

    def starter(rank):
        receiver = receiver_on("far", Tensors(checkpoint(SPEC, 0)), address, "starter")
        first("start")
        receiver.receive()
        once(EngineRank, "Check", lambda: os.kill(os.getpid(), how))
        second("start")
        receiver.receive()

    def neighbour(rank):
        receiver = receiver_on("far", module := Tensors(checkpoint(SPEC, 0)), address, "neighbour")
        second("start")
        assert receiver.receive().version == 2
        assert_same(module, checkpoint(SPEC, 1))

    run(Side(train), Side(starter, dying=0), Side(neighbour))


@pytest.mark.parametrize("trouble", ["killed between syncs", "no interpreter", "it exits at once"])
def test_a_rank_does_without_a_relay_that_fails(address, trouble):
    meet = barrier(2)

    def train(rank):
        sender, counts = sender_for(checkpoint(SPEC, 1), address, 1), []
        for version in (1, 2):
            meet(version)
            sender.send()
            counts.append(len(relays_of(sender)))
        return counts

    def serve(rank):
        sys.executable = {"no interpreter": "/nowhere", "it exits at once": "/bin/false"}.get(
            trouble, sys.executable
        )
        receiver = receiver_on("far", module := Tensors(checkpoint(SPEC, 0)), address, None)
        for version in (1, 2):
            for pid in relay_pids(address):
                os.kill(pid, signal.SIGKILL)
            meet(version)
            poison(module)
            assert receiver.receive().version == version
            assert_same(module, checkpoint(SPEC, 1))

    assert run(Side(train), Side(serve))[0] == [[1, 1] if trouble.startswith("killed") else [0, 0]]
