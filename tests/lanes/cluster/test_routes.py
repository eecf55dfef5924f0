"""Exact syncs between hosts, and the bytes that their interfaces count."""

import pytest

from tests.lanes.cluster.jobs import Replica, Trainer, address_on, spec_of
from tests.support.processes import Side, barrier, run
from tests.support.weights import VERSIONS

WIDTH = 512
SPEC = spec_of(WIDTH)
MATRICES, NORM = 2 * 4 * WIDTH * WIDTH * 4, 2 * WIDTH
MODEL = MATRICES + NORM


def sync(cluster, trainers, replicas):
    """Both give each rank's host. Returns the readers' routes, and each host's bytes in and out."""
    hosts, address = cluster.hosts, address_on(cluster.hosts[trainers[0]])
    seats = [(name, rank, len(on)) for name, on in enumerate(replicas) for rank in range(len(on))]
    meet = barrier(len(trainers) + len(seats))

    def train(rank):
        trainer, counts = Trainer(address, len(seats), SPEC, staging_bytes=1 << 20), []
        for version in VERSIONS:
            assert trainer.send(version).planned == (version == 1)
            meet(f"sent {version}")
            counts.append([host.traffic() for host in hosts if rank == 0])
            meet(f"counted {version}")
        return [(b[0] - a[0], b[1] - a[1]) for a, b in zip(*counts[-2:], strict=True)]

    def serve(number):
        replica = Replica(address, *seats[number], SPEC)
        for version in VERSIONS:
            report = replica.takes(version)
            meet(f"sent {version}")
            meet(f"counted {version}")
        return report.routes

    (counts, *_), routes = run(
        Side(train, len(trainers), hosts=[hosts[n] for n in trainers]),
        Side(serve, len(seats), grouped=False, hosts=[hosts[n] for on in replicas for n in on]),
    )
    return routes, counts


def assert_counted(counts, planned):
    """Control messages and acknowledgements get 2% of the model, in a direction that has no weights."""
    for counted, expected in zip(counts, planned, strict=True):
        for actual, nbytes in zip(counted, expected, strict=True):
            assert nbytes <= actual <= max(1.05 * nbytes, 0.02 * MODEL), (counts, planned)


def test_four_trainer_ranks_update_two_replicas_on_hosts_of_their_own(cluster):
    routes, counts = sync(cluster, [0, 0, 0, 0], [[1, 1], [2, 2]])
    assert routes == 4 * [{"network": MATRICES // 2 + NORM}]
    assert_counted(counts, [(0, 2 * MODEL), (MODEL, 0), (MODEL, 0)])


@pytest.mark.parametrize("sizes", [(2, 2), (1, 2, 4)])
def test_what_replicas_on_one_host_need_crosses_once(cluster, sizes):
    routes, counts = sync(cluster, [0, 1], [[2] * size for size in sizes])
    assert routes == [{"network": MATRICES // size + NORM} for size in sizes for _ in range(size)]
    assert_counted(counts, [(0, MODEL // 2), (0, MODEL // 2), (MODEL, 0)])


def test_each_rank_of_a_replica_on_two_hosts_gets_only_its_own_bytes(cluster):
    _, counts = sync(cluster, [0, 0], [[1, 2]])
    assert_counted(counts, [(0, MODEL + NORM), *2 * [(MATRICES // 2 + NORM, 0)]])


def test_a_colocated_job_mixes_routes(cluster):
    routes, counts = sync(cluster, [0, 0, 1, 1], [[0], [1], [2]])
    assert routes == [*2 * [{"direct": MODEL // 2, "network": MODEL // 2}], {"network": MODEL}]
    assert_counted(counts, [(MODEL // 2, MODEL), (MODEL // 2, MODEL), (MODEL, 0)])
