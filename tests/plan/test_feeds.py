"""Feeds on described clusters, and bundles against numpy."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from changeover.layout.records import View
from changeover.plan.bundles import bundle
from changeover.plan.copies import Copy
from changeover.plan.feeds import MAX_PEERS, Bundle, Network, Scope, Seat, peers, share_rings
from changeover.plan.routes import Lane

MB = 1 << 20


def seats(hosts, gpus, first=0, **options):
    return [Seat(f"h{h}", f"h{h}g{g}", **options) for h in range(first, first + hosts) for g in range(gpus)]


def feeds_of(trainers, readers, shared=False):
    """Each reader takes a MiB from each trainer rank on another host: its own, or the same as its pool."""
    lanes = [
        Lane(n, rank, rank, "network", source.gpu or "cpu", target.gpu or "cpu", nbytes=MB)
        for (n, target), (rank, source) in product(enumerate(readers), enumerate(trainers))
        if source.host != target.host
    ]
    network = Network(trainers, dict(enumerate(readers)), lanes)
    pools = [network.pools(rank) for rank in range(len(trainers))]
    groups = pools if shared else [[[taker] for pool in found for taker in pool] for found in pools]
    feeds = network.feeds([[Bundle(takers, MB) for takers in found] for found in groups])
    served = [
        (feed.rank, reader) for feed in feeds for section in feed.sections for reader in section.readers
    ]
    assert sorted(served) == sorted((lane.rank, lane.reader) for lane in lanes)
    everyone = trainers + readers
    assert all(
        everyone[f.gateway].host == readers[r].host for f in feeds for s in f.sections for r in s.readers
    )
    return feeds


@settings(max_examples=60, deadline=None)
@given(
    *2 * [st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from(Scope)), min_size=1)],
    st.booleans(),
)
def test_no_communicator_holds_a_gpu_twice(trainers, readers, shared):
    """Hosts 0 and 1 are containers on one machine, with the same GPUs."""
    trainers, readers = (
        [Seat(f"h{host}", f"m{host // 2}g{gpu}" if gpu else None, scope) for host, gpu, scope in side]
        for side in (trainers, readers)
    )
    gpus = [(trainers + readers)[n].gpu for n in peers(feeds_of(trainers, readers, shared), "gpu")]
    assert None not in gpus and len(set(gpus)) == len(gpus)


def test_a_colocated_job_crosses_between_trainer_ranks():
    feeds = feeds_of(seats(2, 4), seats(2, 4))
    assert {feed.medium for feed in feeds} == {"gpu"}
    assert all(feed.sections[0].readers == [feed.gateway] for feed in feeds)


def test_engine_ranks_on_their_own_gpus_receive_their_own_bytes():
    feeds = feeds_of(seats(1, 4), seats(2, 4, first=1))
    assert all((feed.medium, feed.sections[0].readers) == ("gpu", [feed.gateway - 4]) for feed in feeds)


def test_shared_bytes_enter_a_host_once_and_by_all_its_gpus():
    feeds = feeds_of(seats(1, 4), seats(1, 4, first=1), shared=True)
    assert sorted((feed.gateway, feed.nbytes) for feed in feeds) == [(n, MB) for n in range(4, 8)]


def test_readers_that_cannot_map_each_others_memory_get_their_own_feeds():
    feeds = feeds_of(seats(1, 2), seats(1, 3, first=1, scope=Scope.GPU), shared=True)
    assert len(feeds) == 6 and all(feed.sections[0].readers == [feed.gateway - 2] for feed in feeds)


def test_on_256_gpus_a_rank_has_one_peer_on_each_other_host():
    feeds = feeds_of(seats(32, 8), seats(32, 8))
    assert {len(found) for found in peers(feeds, "gpu").values()} == {31} and MAX_PEERS >= 31
    assert {feed.nbytes for feed in feeds} == {8 * MB}


@pytest.mark.parametrize(("budget", "most"), [(4096, 4096), (10**6 + 1, 10**6 + 1), (None, 1 << 30)])
def test_rings_stay_within_each_ranks_budget(budget, most):
    lanes = [Lane(n, 0, n, "staged", "A", "B", nbytes=size) for n, size in enumerate([16, 7 << 30])]
    fed = [
        Lane(n, 1, n, "network", f"h0g{n}", "h1g0", nbytes=size) for n, size in enumerate([30 << 30, 48_000])
    ]
    network = Network(seats(1, 2), dict(enumerate(2 * seats(1, 1, first=1))), fed)
    feeds = network.feeds([[Bundle([(lane.reader, 1)], lane.nbytes)] for lane in fed])
    lanes, feeds = share_rings(lanes, feeds, [budget, budget])
    for station in (0, 1, 2):
        rings = [x for x in lanes if x.rank == station] + [f for f in feeds if station in (f.rank, f.gateway)]
        assert most / 8 < sum(ring.ring_bytes for ring in rings) <= most
    assert all(ring.slot and ring.slot % 16 == 0 for ring in lanes + feeds)


def test_a_small_model_gets_a_small_ring():
    (lane,), _ = share_rings([Lane(0, 0, 0, "staged", "A", "A", nbytes=270 * MB)], [], [None])
    assert lane.ring_bytes < 100 * MB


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
