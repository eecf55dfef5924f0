"""Feeds on described clusters, and bundles against numpy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from changeover.control.planning import _warn_of_gloo
from changeover.layout.records import View
from changeover.plan.bundles import bundle
from changeover.plan.copies import Copy
from changeover.plan.feeds import MAX_PEERS, Cluster, Placement, Scope, needs_rails
from changeover.plan.reads import Reader
from changeover.plan.routes import Lane, choose_route, distance
from changeover.plan.schedule import Timetable
from changeover.plan.stream import Stream
from changeover.transports.base import routes

MB = 1 << 20


def placed(hosts, gpus, first=0, **options):
    return [
        Placement(f"h{h}", f"h{h}g{g}", **options) for h in range(first, first + hosts) for g in range(gpus)
    ]


def feeds_of(trainers, readers, shared=False):
    """Each reader takes a MiB from each trainer rank on another host: its own, or the same as the others."""
    far = {n: [r for r, one in enumerate(trainers) if one.host != to.host] for n, to in enumerate(readers)}
    rails = needs_rails(trainers, dict(enumerate(readers)), far)
    cluster, feeds = Cluster(trainers, dict(enumerate(readers))), []
    for rank, source in enumerate(trainers):
        lanes = {
            Lane(n, rank, rank, "network", source.gpu or "cpu", target.gpu or "cpu", MB): [
                Copy(("w",), 1, MB, View(0 if shared else n, "int8", 0, (0, 1)), View(0, "int8", 0, (0, 1)))
            ]
            for n, target in enumerate(readers)
            if source.host != target.host
        }
        feeds += [feed.stream for feed in cluster.feeds(lanes, {}, rails=rails)]
    served = [(reader, feed.rank) for feed in feeds for reader in feed.readers]
    assert sorted(served) == [(reader, rank) for reader, ranks in far.items() for rank in ranks]
    everyone = trainers + readers
    assert all(everyone[feed.gateway].host == readers[r].host for feed in feeds for r in feed.readers)
    return feeds


def nccl_peers(feeds):
    found = {}
    for feed in feeds:
        if feed.medium == "gpu":
            found.setdefault(feed.rank, set()).add(feed.gateway)
            found.setdefault(feed.gateway, set()).add(feed.rank)
    return found


@settings(max_examples=60, deadline=None)
@given(
    *2 * [st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from(Scope)), min_size=1)],
    st.booleans(),
)
def test_no_communicator_holds_a_gpu_twice(trainers, readers, shared):
    """Hosts 0 and 1 are containers on one machine, with the same GPUs."""
    trainers, readers = (
        [Placement(f"h{host}", f"m{host // 2}g{gpu}" if gpu else None, scope) for host, gpu, scope in side]
        for side in (trainers, readers)
    )
    gpus = [(trainers + readers)[n].gpu for n in nccl_peers(feeds_of(trainers, readers, shared))]
    assert None not in gpus and len(set(gpus)) == len(gpus)


def test_a_colocated_job_crosses_between_trainer_ranks():
    feeds = feeds_of(placed(2, 4), placed(2, 4))
    assert all((feed.medium, feed.readers) == ("gpu", (feed.gateway,)) for feed in feeds)


@pytest.mark.parametrize("scope", [Scope.HOST, Scope.GPU])
def test_members_on_one_host_agree_on_nccls_memory(scope):
    """Host 1 has trainer ranks on two GPUs and an engine on two more. Host 2 has only an engine."""
    trainers = placed(2, 2)
    readers = [Placement("h1", f"h1g{g}", scope, cumem=False) for g in (2, 3)] + placed(1, 2, 2, cumem=False)
    feeds, everyone = feeds_of(trainers, readers), trainers + readers
    members = {(everyone[node].host, everyone[node].cumem) for node in nccl_peers(feeds)}
    assert members == {("h0", True), ("h1", True), ("h2", False)}
    assert {feed.medium for feed in feeds if feed.readers[0] < 2} == {
        "gpu" if scope == Scope.HOST else "host"
    }


def test_weights_that_would_reach_gpus_over_gloo_are_warned_of(caplog):
    readers = dict(enumerate(placed(1, 2, 1)))
    for trainers, warned in ((placed(1, 2), False), ([Placement("h0", None)] * 2, True)):
        _warn_of_gloo(feeds_of(trainers, list(readers.values())), readers)
        assert ("over gloo" in caplog.text) == warned


def test_engine_ranks_on_their_own_gpus_receive_their_own_bytes():
    feeds = feeds_of(placed(1, 4), placed(2, 4, first=1))
    assert all((feed.medium, feed.readers) == ("gpu", (feed.gateway - 4,)) for feed in feeds)


def test_shared_bytes_enter_a_host_once_and_by_all_its_gpus():
    feeds = feeds_of(placed(1, 4), placed(1, 4, first=1), shared=True)
    assert sorted((feed.gateway, feed.nbytes) for feed in feeds) == [(n, MB) for n in range(4, 8)]


def test_readers_that_cannot_map_each_others_memory_get_their_own_feeds():
    feeds = feeds_of(placed(1, 2), placed(1, 3, first=1, scope=Scope.GPU), shared=True)
    assert len(feeds) == 6 and all(feed.readers == (feed.gateway - 2,) for feed in feeds)


def test_on_256_gpus_a_rank_has_one_peer_on_each_other_host():
    feeds = feeds_of(placed(32, 8), placed(32, 8))
    assert {len(found) for found in nccl_peers(feeds).values()} == {31} and MAX_PEERS >= 31
    assert {feed.nbytes for feed in feeds} == {8 * MB}


@pytest.mark.parametrize(("budget", "most"), [(4096, 4096), (10**6 + 1, 10**6 + 1), (None, 1 << 30)])
def test_rings_stay_within_each_ranks_budget(budget, most):
    sizes = [(16, 30 << 30), (7 << 30, 48_000)]
    demands = [
        [Stream(own, "gpu", n, n), Stream(fed, "gpu", n, 2, (0,))] for n, (own, fed) in enumerate(sizes)
    ]
    table = Timetable(demands, [budget, budget])
    for rings in (*table.demanded, table.incoming[2]):
        assert most / 8 < sum(ring.ring_bytes for ring in rings) <= most
        assert all(ring.slot and ring.slot % 16 == 0 for ring in rings)


def test_a_small_model_gets_a_small_ring():
    ((ring,),) = Timetable([[Stream(270 * MB, "gpu", 0, 0)]], [None]).demanded
    assert 0 < ring.ring_bytes < 100 * MB


def test_routes_on_a_host_where_some_gpus_are_hidden():
    reach = {("A", "A"), ("B", "A")}

    def way(*ends, near={0: "C", 1: "A", 2: "B", 3: None}):  # noqa: B006
        path = Reader(0, 0, [], near, reach).path(*ends)
        route = choose_route(routes().values(), path, None)
        return route.name, distance(route, path)

    nearest_first = [
        way(1, "A", "A", True),
        way(2, "B", "A", True),
        way(2, "B", "A", False),
        way(0, "C", "A", True),  # a ring on an unseen GPU is no fallback
        way(0, "cpu", "A", True),
        way(4, "D", "A", True),
    ]
    names, distances = zip(*nearest_first, strict=True)
    assert names == ("direct", "direct", "staged", "relay", "staged", "network")
    assert list(distances) == sorted(set(distances))
    assert way(3, "C", "A", True)[0] == "host", "rank 3 shares its GPU, so is in no communicator"
    assert way(0, "C", "A", True, near={0: "C", 2: "B"})[0] == "host"


def elements(copy, view):
    rows, columns = np.indices((copy.rows, copy.columns))
    return (view.offset + rows * view.strides[0] + columns * view.strides[1]).ravel().tolist()


@st.composite
def reads(draw):
    """Of a matrix with 8 columns: a rectangle, or a run of elements. The target is dense or transposed."""
    offset, rows = draw(st.integers(0, 40)), draw(st.integers(1, 4))
    columns = draw(st.integers(1, 30 if rows == 1 else 8))
    target = View(0, "int8", draw(st.integers(0, 999)), draw(st.sampled_from([(columns, 1), (1, rows)])))
    return Copy(("w",), rows, columns, View(0, "int8", offset, (8, 1)), target)


@settings(max_examples=200, deadline=None)
@given(st.lists(st.lists(reads(), min_size=1, max_size=3), min_size=2, max_size=4))
def test_bundles_move_the_same_elements_and_send_each_once(wishes):
    wanted = {(reader, 0): copies for reader, copies in enumerate(wishes)}
    bundles = bundle(wanted)

    def moves(copies):
        return sorted(
            pair for c in copies for pair in zip(elements(c, c.source), elements(c, c.target), strict=True)
        )

    def stream(copies):
        return [element for copy in copies for element in elements(copy, copy.source)]

    for taker, copies in wanted.items():
        assert moves([copy for found in bundles for copy in found.get(taker, ())]) == moves(copies)
    assert all(len({tuple(stream(copies)) for copies in found.values()}) == 1 for found in bundles)
    sent = [element for found in bundles for element in stream(next(iter(found.values())))]
    needed = [np.bincount(stream(copies), minlength=100) for copies in wishes]
    assert (np.bincount(sent, minlength=100) == np.max(needed, axis=0)).all()
