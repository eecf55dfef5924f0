"""A failed sync on the network route leaves nothing in the process that survives it."""

import gc
import os
import time
from collections import Counter

import pytest

from benchmarks.endurance import holdings
from changeover.transports.communicator import Communicator
from tests.lanes.cluster.jobs import Replica, Trainer
from tests.support.ports import free_port
from tests.support.processes import Side, barrier, fails, run


def held():
    return Counter(holdings(os.getpid()) | {"resident MiB": 0})


def die(*_):
    time.sleep(0.3)  # by when the other end is waiting
    os._exit(0)


@pytest.mark.parametrize("victim", ["trainer", "engine"])  # only one end of a gloo pair listens
@pytest.mark.parametrize("moment", ["_gloo", "_greetings", "start"], ids=["no keys", "no call", "no bytes"])
def test_a_peer_that_dies_leaves_no_ring_group_or_thread(victim, moment):
    address, meet = f"tcp://:{free_port()}", barrier(2)

    def train(version):
        trainer = Trainer(address, 1, route="network", timeout=1)
        with trainer.sender:
            meet(version)
            trainer.send(version)

    def serve(version):
        replica = Replica(address, "a", 0, size=1, timeout=1)
        with replica.receiver:
            meet(version)
            replica.takes(version)

    dies, survives = (train, serve) if victim == "trainer" else (serve, train)

    def dying(rank):
        dies(1)
        setattr(Communicator, moment, die)
        dies(2)

    def surviving(rank):
        gc.disable()  # an engine's process may go for hours without a full collection
        survives(1)
        before, deadline = held(), time.monotonic() + 90
        with fails("has died"):
            survives(2)
        # It may hold less, since a thread of the first sync can still have been on its way out.
        while (more := held() - before) and time.monotonic() < deadline:
            time.sleep(0.1)
        return more

    assert run(Side(surviving), Side(dying, dying=0))[0] == [{}]
