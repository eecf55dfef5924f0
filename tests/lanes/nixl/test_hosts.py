"""Exact syncs by NIXL between hosts, the memory that they use, and where they listen."""

import os
import subprocess
import time
from functools import partial

from changeover.transports import nixl
from tests.lanes.cluster.jobs import Replica, Trainer, address_on, come_and_go, spec_of
from tests.support.processes import Side, barrier, run
from tests.support.weights import VERSIONS

WIDTH = 512
SPEC = spec_of(WIDTH)
MATRICES, NORM = 2 * 4 * WIDTH * WIDTH * 4, 2 * WIDTH
STAGING = 1 << 20


def staging():
    """The bytes of our own shared memory that this process has mapped."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:changeover" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def listening():
    """The addresses at which this process takes TCP connections."""
    lines = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout.splitlines()
    return {line.split()[3].rpartition(":")[0] for line in lines if f"pid={os.getpid()}," in line}


def test_three_ranks_of_two_replicas_read_their_own_bytes_within_the_budget(cluster):
    """The whole replica reads from four trainer ranks, and yet has no more staging than each of those."""
    hosts, seats = cluster.hosts, [("a", 0, 2), ("a", 1, 2), ("b", 0, 1)]
    address, meet = address_on(hosts[0]), barrier(7)

    def train(rank):
        trainer, counts = Trainer(address, 3, SPEC, route="nixl", staging_bytes=STAGING), []
        for version in VERSIONS:
            report = trainer.send(version)
            assert (report.planned, report.routes) == (version == 1, {"nixl": 2 * MATRICES + 3 * NORM})
            counts.append([host.traffic()[0] for host in hosts[1:] if rank == 0])
            meet(version)
        assert 0 < staging() <= STAGING
        return [after - before for before, after in zip(*counts[-2:], strict=True)]

    def serve(number):
        replica = Replica(address, *seats[number], SPEC)
        for version in VERSIONS:
            report = replica.takes(version)
            meet(version)
        assert 0 < staging() <= STAGING
        return report.wire_bytes

    (counted, *_), planned = run(
        Side(train, 4, hosts=4 * hosts[:1]), Side(serve, 3, False, hosts=[hosts[n] for n in (1, 1, 2)])
    )
    assert planned == [MATRICES // 2 + NORM, MATRICES // 2 + NORM, MATRICES + NORM]
    assert all(MATRICES < nbytes < 1.05 * MATRICES for nbytes in counted), counted


def test_replicas_come_and_go_without_a_process_group(cluster):
    address, meet = address_on(cluster.hosts[0]), barrier(3)
    present = {1: "a", 2: "ab", 3: "b", 4: "ab"}

    def threads():
        return " ".join(open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task"))

    def train(rank):
        trainer = Trainer(address, 1, route="nixl", staging_bytes=16384)
        for version, names in present.items():
            meet(version)
            time.sleep(0.3)
            assert trainer.send(version).routes == {"nixl": len(names) * (2 * 4 * 64 * 64 * 4 + 128)}
        assert "gloo" not in threads()
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.1, "something spins between syncs"

    serve = partial(come_and_go, address, present, meet)
    run(Side(train, hosts=cluster.hosts[:1]), Side(serve, 2, False, hosts=cluster.hosts[1:]))


def test_a_slow_reader_holds_up_no_other(cluster):
    """One reader makes no read until the other has made all of its own, through many turns of its ring."""
    address, overtaken = address_on(cluster.hosts[0]), barrier(2)

    def train(rank):
        Trainer(address, 2, route="nixl", staging_bytes=16384, timeout=20).send(1)

    def serve(number):
        owner, name = [(nixl.NixlReceiving, "start"), (nixl.NixlReceiving, "confirm")][number]
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (overtaken("now"), original(*arguments))[1])
        Replica(address, "ab"[number], 0, size=1).takes(1)

    run(Side(train, hosts=cluster.hosts[:1]), Side(serve, 2, False, hosts=cluster.hosts[1:]))


def test_a_sync_within_one_host_listens_on_loopback_unless_the_user_says(cluster, address):
    host = cluster.hosts[0]

    def train(rank):
        del os.environ["UCX_NET_DEVICES"]
        (trainer := Trainer(address, 1, route="nixl")).send(1)
        with trainer.sender:
            return listening()

    def serve(rank):
        os.environ["UCX_NET_DEVICES"] = "all"
        (replica := Replica(address, "a", 0, size=1)).takes(1)
        with replica.receiver:
            return listening()

    assert run(Side(train, hosts=[host]), Side(serve, hosts=[host])) == [
        [{"127.0.0.1"}],
        [{"127.0.0.1", host.ip}],
    ]
