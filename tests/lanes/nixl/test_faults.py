"""Real processes killed and stopped while NIXL's reads are under way, links cut, and bytes lost."""

import gc
import os
import random
import signal
import sys
import time
from collections import Counter

import pytest

from benchmarks.endurance import holdings
from changeover import Receiver, Sender
from changeover.transports.nixl import NixlReceiving, NixlSending
from changeover.transports.nixl_agent import Agent
from changeover.transports.rings import Packer
from tests.lanes.cluster.jobs import TOKEN, Replica, Sliced, Trainer, address_on, spec_of
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import checkpoint

TIMEOUT = 3
SPEC = spec_of(1024)
# Reads are large, so that a fault leaves one half done.
OPTIONS = {"route": "nixl", "staging_bytes": 16 << 20, "timeout": TIMEOUT}
SIGNALS = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
KILLS = pytest.mark.parametrize(
    ("kills", "transports"),
    [(6, "tcp"), *(pytest.param(*case, marks=pytest.mark.long) for case in [(80, "tcp"), (20, "all")])],
)
"""With all of UCX's transports, these hosts read each other's memory as processes on one host do."""


def after(owner, name, fault, when=lambda *arguments: True):
    """Run `fault` once, when a call with such arguments has returned."""
    original = getattr(owner, name)

    def faulty(self, *arguments):
        result = original(self, *arguments)
        if when(*arguments):
            setattr(owner, name, original)
            fault()
        return result

    setattr(owner, name, faulty)


def past_the_first_read(rank, theirs, ours, offset, nbytes):
    return offset > 0


def suicide(how):
    return lambda: os.kill(os.getpid(), how)


def until_the_alarm(function, *arguments):
    """Run it in a process of its own, which its timer must end."""
    if not (child := os.fork()):
        try:
            function(*arguments)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGALRM


def held():
    return Counter(holdings(os.getpid()) | {"resident MiB": 0})


@SIGNALS
@pytest.mark.parametrize("moment", ["midway", pytest.param("connecting", marks=pytest.mark.long)])
def test_a_replica_that_loses_a_rank_fails_alone_and_comes_back(cluster, moment, how):
    """The fourth engine process is the lost rank's replacement."""
    address, meet, again = address_on(cluster.hosts[0]), barrier(6), barrier(5)

    def train(rank):
        trainer = Trainer(address, 3, SPEC, **OPTIONS)
        meet("start")
        with fails("replica 'a'", "committed by replica 'b'"):
            trainer.send(1)
        again("failed")
        time.sleep(0.5)
        trainer.send(2)

    def serve(number):
        seat = [("a", 0, 2), ("a", 1, 2), ("b", 0, 1), ("a", 0, 2)][number]
        replica = Replica(address, *seat, SPEC, timeout=TIMEOUT if number < 3 else 30)
        meet("start")
        if number == 0:
            after(Agent, "read", suicide(how), *[past_the_first_read] * (moment == "midway"))
        if number < 2:
            with fails("replica 'a'"):
                replica.receiver.receive()
            assert (replica.receiver.version, replica.receiver.broken) == (None, moment == "midway")
        elif number == 2:
            replica.takes(1)
        again("failed")
        replica.takes(2)

    first, second, third = cluster.hosts
    run(Side(train, 2, hosts=[first, first]), Side(serve, 4, False, 0, [second, second, third, second]))


@SIGNALS
@pytest.mark.parametrize("moment", ["midway", pytest.param("connecting", marks=pytest.mark.long)])
def test_a_lost_trainer_rank_is_named_and_leaves_nothing_and_its_successor_resumes(cluster, moment, how):
    first, second, third = cluster.hosts
    address, meet, again = address_on(first), barrier(4), barrier(3)

    def train(rank):
        trainer = Trainer(address, 1, SPEC, **OPTIONS)
        meet("start")
        if rank == 1 and moment == "midway":
            after(Packer, "run", suicide(how), lambda round_: round_ == 2)
        elif rank == 1:
            Agent.serve = lambda self: suicide(how)()
        with trainer.sender, fails("trainer rank 1"):
            trainer.send(1)
        again("failed")

    def resume(rank):
        meet("start")
        again("failed")
        Trainer(address, 1, SPEC, **OPTIONS | {"timeout": 30}).send(7)

    def serve(rank):
        gc.disable()  # an engine's process may go for hours without a full collection
        replica = Replica(address, "a", 0, 1, SPEC, timeout=TIMEOUT)
        before = held()
        meet("start")
        with fails("trainer rank 1"):
            replica.receiver.receive()
        assert (replica.receiver.version, replica.receiver.broken) == (None, moment == "midway")
        again("failed")
        replica.takes(7)
        replica.receiver.close()
        return held() - before

    *_, left = run(
        Side(train, 2, dying=1, hosts=[first, second]),
        Side(resume, hosts=[first]),
        Side(serve, hosts=[third]),
    )
    assert left == [{}]


@KILLS
def test_a_trainer_survives_readers_that_are_killed_at_random_moments(cluster, kills, transports):
    """UCX ends a process that answers a read over a TCP connection which has been reset."""
    address, meet = address_on(cluster.hosts[0]), barrier(2)

    def train(rank):
        os.environ["UCX_TLS"] = transports
        trainer = Trainer(address, 1, SPEC, route="nixl", staging_bytes=16 << 20, timeout=20)
        for number in range(kills):
            meet(number)
            with fails("replica 'a'"):
                trainer.sender.send(1)
        meet("last")
        trainer.send(2)

    def doomed(module, rng):
        reads, seconds = iter(range(rng.randrange(5), -1, -1)), rng.choice([1e-6, rng.uniform(1e-6, 0.006)])
        after(
            Agent, "read", lambda: signal.setitimer(signal.ITIMER_REAL, seconds), lambda *_: not next(reads)
        )
        NixlReceiving.confirm = lambda self: signal.pause()
        Receiver(module, address, replica="a", token=TOKEN).receive()

    def serve(rank):
        os.environ["UCX_TLS"], module = transports, Sliced(0, 1, SPEC)
        for number in range(kills):
            meet(number)
            until_the_alarm(doomed, module, random.Random(number))
        meet("last")
        Replica(address, "a", 0, 1, SPEC).takes(2)

    run(Side(train, hosts=cluster.hosts[:1]), Side(serve, hosts=cluster.hosts[1:2]))


@KILLS
def test_an_engine_survives_trainers_that_are_killed_at_random_moments(cluster, kills, transports):
    address, meet = address_on(cluster.hosts[0]), barrier(2)

    def doomed(weights, rng):
        after(Packer, "run", lambda: signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 0.02)))
        NixlSending.checksums = lambda self: signal.pause()
        Sender(weights, address, route="nixl", staging_bytes=16 << 20, token=TOKEN).send(1)

    def train(rank):
        os.environ["UCX_TLS"], weights = transports, checkpoint(SPEC, 1)
        for number in range(kills):
            meet(number)
            until_the_alarm(doomed, weights, random.Random(number))
        meet("last")
        Trainer(address, 1, SPEC, route="nixl").send(2)

    def serve(rank):
        os.environ["UCX_TLS"] = transports
        replica = Replica(address, "a", 0, 1, SPEC, timeout=20)
        for number in range(kills):
            meet(number)
            with fails("trainer rank 0"):
                replica.receiver.receive()
            assert (replica.receiver.version, replica.receiver.broken) == (None, True)
        meet("last")
        replica.takes(2)

    run(Side(train, hosts=cluster.hosts[:1]), Side(serve, hosts=cluster.hosts[1:2]))


@pytest.mark.long
def test_a_host_that_is_cut_off_midway_fails_alone_and_rejoins(cluster):
    hosts = cluster.hosts
    address, meet, cable = address_on(hosts[0]), barrier(3), cluster.cable()

    def train(rank):
        trainer = Trainer(address, 2, SPEC, **OPTIONS)
        meet("start")
        with fails("replica 'a'", "committed by replica 'b'"):
            trainer.send(1)
        meet("failed")
        cable(1, True)
        meet("healed")
        time.sleep(1.5)
        trainer.send(2)

    def serve(number):
        replica = Replica(address, "ab"[number], 0, 1, SPEC, timeout=TIMEOUT)
        meet("start")
        if number == 0:
            after(Agent, "read", lambda: cable(1, False), past_the_first_read)
            with fails("trainer rank 0"):
                replica.receiver.receive()
        else:
            replica.takes(1)
        meet("failed")
        meet("healed")
        replica.takes(2)

    run(Side(train, hosts=hosts[:1]), Side(serve, 2, False, hosts=hosts[1:]))


def test_bytes_that_are_lost_name_the_rank_and_tensor_and_the_version_stays(cluster):
    address, meet = address_on(cluster.hosts[0]), barrier(2)
    words = "checksum of", "trainer rank 0", "nixl route"

    def train(rank):
        trainer = Trainer(address, 1, route="nixl")
        trainer.send(1)
        with fails(*words):
            trainer.send(2)
        meet("failed")
        trainer.send(2)

    def serve(rank):
        replica, read = Replica(address, "a", 0, size=1), Agent.read

        def short(self, rank, theirs, ours, offset, nbytes):
            read(self, rank, theirs, ours, offset + 64, nbytes - 64)

        replica.takes(1)
        Agent.read = short
        with fails(*words):
            replica.receiver.receive()
        assert (replica.receiver.version, replica.receiver.broken) == (1, True)
        Agent.read = read
        meet("failed")
        replica.takes(2)

    run(Side(train, hosts=cluster.hosts[:1]), Side(serve, hosts=cluster.hosts[1:2]))


def without_the_package():
    sys.modules["nixl"] = None


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (without_the_package, ("can't be imported", "pip install")),
        (lambda: os.environ.update(UCX_NET_DEVICES="absent0"), ("NIXL can't", "UCX_NET_DEVICES")),
        (lambda: os.environ.update(UCX_NET_DEVICES="lo"), ("NIXL can't", "UCX_NET_DEVICES")),
        pytest.param(
            lambda: setattr(Agent, "landed", lambda *_: False),
            ("hasn't ended in 6 s", "UCX_NET_DEVICES"),
            marks=pytest.mark.long,
        ),
    ],
    ids=["no package", "no device", "wrong device", "stalled"],
)
def test_an_engine_that_cannot_read_stays_untouched_and_fails_alone(cluster, spoil, words):
    address, meet = address_on(cluster.hosts[0]), barrier(3)

    def train(rank):
        trainer = Trainer(address, 2, route="nixl", timeout=TIMEOUT)
        meet("start")
        with fails(*words, "replica 'a'", "committed by replica 'b'"):
            trainer.send(1)

    def serve(number):
        replica = Replica(address, "ab"[number], 0, size=1, timeout=TIMEOUT)
        meet("start")
        if number:
            replica.takes(1)
            return
        spoil()
        with fails(*words):
            replica.receiver.receive()
        assert not replica.receiver.broken
        replica.holds(0)

    run(Side(train, hosts=cluster.hosts[:1]), Side(serve, 2, False, hosts=cluster.hosts[1:]))
