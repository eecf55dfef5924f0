"""Real processes killed and stopped in each phase of a sync between hosts, and links cut."""

import os
import signal
import time
from functools import partial

import pytest
import torch

from benchmarks import atomic_faults
from changeover.sync.engine_rank import EngineRank
from changeover.sync.trainer_rank import TrainerRank
from changeover.transports.communicator import Communicator
from changeover.transports.exchange import Exchange
from tests.lanes.cluster.jobs import Replica, Trainer, address_on, come_and_go
from tests.support.processes import Side, barrier, fails, run

TIMEOUT = 2
SMALL = {"staging_bytes": 16384, "timeout": TIMEOUT}
ENGINE_PHASES = ["Check", "Plan", "Schedule", "Keys", "Transfer", "midway"]
TRAINER_PHASES = ["Check", "Describe", "Listen", "Arrange", "Schedule", "Keys", "Transfer", "midway"]
USUAL_PHASES = ["Schedule", "midway"]
SIGNALS = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])


def at(kind, phase, fault):
    """Run `fault` once, as this process begins a phase, or after it has started some rounds."""
    owner, name = (Exchange, "start") if phase == "midway" else (kind, "answer")
    original = getattr(owner, name)

    def faulty(self, argument):
        if argument == 3 or type(argument).__name__ == phase:
            setattr(owner, name, original)
            fault()
        return original(self, argument)

    setattr(owner, name, faulty)


def suicide(how):
    return lambda: os.kill(os.getpid(), how)


def unharmed_or_broken(replica, version):
    assert replica.receiver.version == (version or None)
    if not replica.receiver.broken:
        replica.holds(version)


@SIGNALS
@pytest.mark.parametrize(
    "phase",
    [pytest.param(phase, marks=[] if phase in USUAL_PHASES else pytest.mark.long) for phase in ENGINE_PHASES],
)
def test_a_replica_that_loses_a_rank_fails_alone_and_comes_back(cluster, phase, how):
    """The lost rank also receives for the other replica. The fifth engine process is its replacement."""
    address, meet, again = address_on(cluster.hosts[0]), barrier(7), barrier(6)

    def train(rank):
        trainer = Trainer(address, 4, **SMALL)
        meet("start")
        with fails("replica 'a'", "committed by replica 'b'"):
            trainer.send(1)
        again("failed")
        time.sleep(0.3)
        trainer.send(2)

    def serve(number):
        name, rank = [("a", 0), ("a", 1), ("b", 0), ("b", 1), ("a", 0)][number]
        replica = Replica(address, name, rank, timeout=TIMEOUT)
        meet("start")
        if number == 0:
            at(EngineRank, phase, suicide(how))
        if number < 2:
            with fails("replica 'a'"):
                replica.receiver.receive()
            unharmed_or_broken(replica, 0)
        elif name == "b":
            replica.takes(1)
        again("failed")
        replica.takes(2)

    run(Side(train, 2, hosts=2 * cluster.hosts[:1]), Side(serve, 5, False, 0, 5 * cluster.hosts[1:2]))


@SIGNALS
@pytest.mark.parametrize(
    ("phase", "culprit"),
    [
        pytest.param(phase, culprit, marks=[] if phase in USUAL_PHASES else pytest.mark.long)
        for phase, culprit in [*((phase, 1) for phase in TRAINER_PHASES), ("midway", 0)]
    ],
)
def test_a_lost_trainer_rank_is_named_everywhere_and_its_successor_resumes(cluster, phase, culprit, how):
    first, second, third = cluster.hosts
    address, meet, again = address_on(first), barrier(5), barrier(4)
    if (culprit, how) == (0, signal.SIGSTOP):  # a stopped process keeps its port
        again, successor = barrier(3), []
    else:
        successor = [first]

    def train(rank):
        trainer = Trainer(address, 2, **SMALL)
        meet("start")
        if rank == culprit:
            at(TrainerRank, phase, suicide(how))
        with trainer.sender, fails(f"trainer rank {culprit}"):
            trainer.send(1)
        again("failed")

    def resume(rank):
        meet("start")
        if successor:
            again("failed")
            Trainer(address, 2, **SMALL).send(7)

    def serve(rank):
        replica = Replica(address, "a", rank, timeout=TIMEOUT)
        meet("start")
        with fails(f"trainer rank {culprit}"):
            replica.receiver.receive()
        unharmed_or_broken(replica, 0)
        again("failed")
        if successor:
            replica.takes(7)

    run(
        Side(train, 2, dying=culprit, hosts=[first, second]),
        Side(serve, 2, False, hosts=[second, third]),
        Side(resume, hosts=[first]),
    )


@pytest.mark.parametrize("phase", ["Schedule", "midway"])
def test_a_host_that_is_cut_off_fails_alone_and_rejoins(cluster, phase):
    hosts = cluster.hosts
    address, meet, cable = address_on(hosts[0]), barrier(6), cluster.cable()

    def train(rank):
        trainer = Trainer(address, 4, **SMALL)
        meet("start")
        with fails("replica 'a'", hosts[1].ip, "committed by replica 'b'"):
            trainer.send(1)
        meet("failed")
        time.sleep(TIMEOUT)
        meet("cut for longer than the timeout")
        if rank == 0:
            cable(1, True)
        meet("healed")
        time.sleep(0.5)
        trainer.send(2)

    def serve(number):
        replica = Replica(address, "ab"[number // 2], number % 2, timeout=TIMEOUT)
        meet("start")
        if number == 0:
            at(EngineRank, phase, lambda: cable(1, False))
        if number < 2:
            with fails("trainer rank"):
                replica.receiver.receive()
            unharmed_or_broken(replica, 0)
        else:
            replica.takes(1)
        for name in ("failed", "cut for longer than the timeout", "healed"):
            meet(name)
        replica.takes(2)

    run(Side(train, 2, hosts=2 * hosts[:1]), Side(serve, 4, False, hosts=[hosts[n] for n in (1, 1, 2, 2)]))


def tamper(change, times):
    """Have `change` alter this process's fourth round on the wire, in so many syncs."""
    start, calls = Communicator.start, {}

    def faulty(self, transfers):
        calls[self] = calls.get(self, 0) + 1
        return start(self, change(transfers) if calls[self] == 4 and len(calls) <= times else transfers)

    Communicator.start = faulty


def flip(transfers):
    transfers[0].tensor[5] ^= 16
    return transfers


def shorten(transfers):
    """The second half of a chunk is lost."""
    return [one._replace(tensor=one.tensor[: len(one.tensor) // 2]) for one in transfers]


@pytest.mark.parametrize("change", [flip, shorten])
def test_damage_on_the_wire_names_the_rank_and_tensor_and_the_version_stays(cluster, change):
    address, meet = address_on(cluster.hosts[0]), barrier(3)
    words = "checksum of up", "trainer rank 1", "engine rank", "network route"

    def train(rank):
        trainer = Trainer(address, 1, staging_bytes=16384)
        trainer.send(1)
        start = Communicator.start
        if rank == 1:
            tamper(change, 1)
        with fails(*words):
            trainer.send(2)
        Communicator.start = start
        meet("failed")
        trainer.send(2)

    def serve(rank):
        replica = Replica(address, "a", 0, size=1)
        replica.takes(1)
        with fails(*words):
            replica.receiver.receive()
        assert (replica.receiver.version, replica.receiver.broken) == (1, True)
        meet("failed")
        replica.takes(2)

    run(Side(train, 2, hosts=2 * cluster.hosts[:1]), Side(serve, hosts=cluster.hosts[1:2]))


@pytest.mark.parametrize("times", [1, 2])
def test_a_stalled_wire_is_replaced_once_and_then_reported(cluster, times):
    """Every rank is alive, but one chunk is never sent."""
    address, meet = address_on(cluster.hosts[0]), barrier(2)

    def stall(transfers):
        return [one._replace(tag=one.tag + 1000) for one in transfers]

    def work(call):
        meet("start")
        if times == 2:
            with fails("gloo transfer", "reach each other"):
                call(1)
        assert call(1).version == 1

    def train(rank):
        tamper(stall, times)
        work(Trainer(address, 1, staging_bytes=16384, timeout=1).send)

    def serve(rank):
        work(Replica(address, "a", 0, size=1, timeout=1).takes)

    run(Side(train, hosts=cluster.hosts[:1]), Side(serve, hosts=cluster.hosts[1:2]))


def test_replicas_join_leave_and_restart_between_steps(cluster):
    address, meet = address_on(cluster.hosts[0]), barrier(4)
    present = {1: "a", 2: "ab", 3: "b", 4: "ab", 5: "ab"}

    def train(rank):
        trainer = Trainer(address, 1, staging_bytes=16384)
        for version, names in present.items():
            meet(version)
            time.sleep(0.3)
            report = trainer.send(version)
            assert report.bytes == len(names) * (2 * 4 * 64 * 64 * 4 + 128)
            assert report.planned == (version < 5)
        torch.distributed.all_reduce(ranks := torch.ones(1))
        assert ranks == 2, "the trainer's own group was harmed"

    serve = partial(come_and_go, address, present, meet)
    run(Side(train, 2, hosts=2 * cluster.hosts[:1]), Side(serve, 2, False, hosts=cluster.hosts[1:]))


def test_no_fault_of_the_trainer_or_the_network_breaks_an_atomic_engine():
    """The engines themselves check every byte that they would serve, and end the run if one is wrong."""
    faults = ["kill", "stop", "cut", "flip on the wire", "flip in a message"]
    counts = atomic_faults.endure(faults, "network", seed=0)
    assert [counts[fault] for fault in faults] == [1] * len(faults)
