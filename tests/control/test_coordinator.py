"""The coordinator's logic, with scripted ranks and minutes that take no time."""

import logging

import pytest

from changeover import MismatchError, PeerLostError, TimedOutError, VerificationError
from changeover.control import messages as m
from changeover.errors import Fault
from changeover.plan.feeds import Scope
from tests.control.fake_network import TIMEOUT, Cluster

TRAINERS, FIRST, SECOND = set(range(1, 8)), set(range(8, 16)), set(range(16, 24))
TRAINER_REQUESTS = ["Check", "Describe", "Listen", "Arrange", "Schedule", "Keys", "Transfer"]
ENGINE_REQUESTS = ["Check", "Plan", "Schedule", "Keys", "Transfer"]


@pytest.fixture
def cluster():
    return Cluster()


def fault(cluster, node, how):
    return {"dies": lambda: cluster.peer(node).end("has died"), "stops": lambda: None}[how]


def keep_alive(cluster, nodes, seconds, busy):
    for node in nodes:
        for moment in range(5, seconds, 5):
            cluster.say(node, m.Heartbeat(busy, TIMEOUT), moment)


def test_a_steady_step_is_three_messages_to_each_rank(cluster):
    assert (cluster.sync().planned, cluster.told(m.Plan)) == (True, FIRST | SECOND)
    finish = cluster.sync()
    assert (finish.version, finish.planned, finish.written.routes) == (2, False, {"network": 16 << 34})
    assert cluster.heard[3] == [m.Check(True), m.Transfer([]), finish]
    assert cluster.heard[9] == [m.Check(True), m.Transfer([]), m.Commit(2)]


def test_a_change_on_any_rank_makes_all_plan_again(cluster):
    cluster.sync()
    cluster.script[20, "Check"] = lambda: cluster.say(20, m.Checked(True))
    assert cluster.sync().planned and cluster.told(m.Describe) == TRAINERS


@pytest.mark.parametrize(("how", "kind"), [("dies", PeerLostError), ("stops", TimedOutError)])
@pytest.mark.parametrize("request_", TRAINER_REQUESTS)
def test_a_lost_trainer_rank_ends_the_sync_for_all(cluster, request_, how, kind):
    cluster.script[5, request_] = fault(cluster, 5, how)
    keep_alive(cluster, TRAINERS - {5} | FIRST | SECOND, 100, False)
    error = cluster.sync()
    assert (type(error), error.ranks, error.engine_serves) == (
        kind,
        ("trainer rank 5",),
        request_ != "Transfer",
    )
    assert cluster.told(m.Failed) >= TRAINERS - {5} | FIRST | SECOND and not cluster.told(m.Commit)
    assert cluster.now() < 1 if how == "dies" else TIMEOUT < cluster.now() < 1.1 * TIMEOUT
    assert how == "dies" or ("60 s" in str(error) and "Sender(timeout=...)" in str(error))


@pytest.mark.parametrize("how", ["dies", "stops"])
@pytest.mark.parametrize("request_", ENGINE_REQUESTS)
def test_a_lost_engine_rank_takes_only_its_replica_out(cluster, request_, how):
    cluster.script[10, request_] = fault(cluster, 10, how)
    keep_alive(cluster, TRAINERS | FIRST - {10} | SECOND, 100, False)
    error = cluster.sync()
    assert error.ranks == ("engine rank 2 (pid 10) of replica 'replica-1'",)
    assert "committed by replica 'replica-2'" in str(error) and error.engine_serves == (
        request_ != "Transfer"
    )
    assert cluster.told(m.Commit) == SECOND and cluster.told(m.Failed) >= FIRST - {10} | TRAINERS


def test_a_rank_that_works_may_take_any_time(cluster):
    cluster.script[10, "Plan"] = lambda: cluster.say(
        10, cluster.job.answer(10, cluster.heard[10][-1]), 10 * TIMEOUT
    )
    keep_alive(cluster, [10], 10 * TIMEOUT, True)
    keep_alive(cluster, TRAINERS, 10 * TIMEOUT, False)
    assert cluster.sync().version == 1
    assert 90 <= sum(isinstance(one, m.Heartbeat) for one in cluster.heard[3]) <= 101


def test_a_sync_in_which_nobody_works_ends(cluster):
    cluster.script[10, "Plan"] = lambda: None
    keep_alive(cluster, TRAINERS | {10}, 10 * TIMEOUT, False)
    error = cluster.sync()
    assert isinstance(error, TimedOutError) and "waiting for each other" in str(error)
    assert 3 * TIMEOUT < cluster.now() < 3.1 * TIMEOUT


def test_a_replicas_error_keeps_its_kind_and_all_its_tensors(cluster):
    names = tuple(f"w{n}" for n in range(100))
    cluster.script[17, "Transfer"] = lambda: cluster.say(
        17, m.Failed(Fault.of(VerificationError("bad", tensors=names)))
    )
    error = cluster.sync()
    assert (type(error), error.tensors, error.engine_serves) == (VerificationError, names, False)
    assert cluster.told(m.Commit) == FIRST


def test_a_reader_that_cannot_map_its_gateway_gets_a_new_plan_in_the_same_sync(cluster):
    cluster.script[9, "Schedule"] = lambda: cluster.say(9, m.Stranded(Fault("can't map"), Scope.GPU))
    assert cluster.sync().version == 1
    scopes = [
        max(p.scope for p in one.readers.values()) for one in cluster.heard[1] if isinstance(one, m.Arrange)
    ]
    assert scopes == [Scope.HOST, Scope.GPU]


def test_a_late_answer_to_a_failed_sync_is_not_taken_for_the_next(cluster):
    cluster.sync()
    cluster.script[9, "Check"] = lambda: cluster.say(9, m.Checked(True), 0.5)
    cluster.script[2, "Check"] = lambda: cluster.say(2, m.Failed(Fault("boom")))
    assert str(cluster.sync()) == "boom"
    cluster.script[9, "Transfer"] = lambda: cluster.say(9, cluster.job.answer(9, m.Transfer([])), 1)
    assert cluster.sync().version == 2


def test_ranks_that_never_call_or_disagree_are_named(cluster):
    error = cluster.sync(absent={3, 6})
    assert (type(error), error.ranks) == (TimedOutError, ("trainer rank 3", "trainer rank 6"))
    cluster.say(4, m.Ready(8))
    error = cluster.sync(absent={4}, version=7)
    assert (type(error), error.ranks, error.engine_serves) == (MismatchError, ("trainer rank 4",), True)


def test_the_status_and_the_log_name_a_stalled_rank_long_before_the_timeout(cluster, caplog):
    caplog.set_level(logging.INFO, "changeover")
    seen, name = [], "engine rank 2 (pid 10) of replica 'replica-1'"
    cluster.script[10, "Transfer"] = lambda: cluster.say(10, cluster.job.answer(10, m.Transfer([])), 25)
    keep_alive(cluster, TRAINERS, 25, False)
    cluster.after(24, lambda: seen.append(cluster.waits.status()))
    assert cluster.sync().version == 1
    assert (seen[0].phase, round(seen[0].seconds), seen[0].waiting_for) == ("copy", 24, (name,))
    lines = [(record.levelname, record.message) for record in caplog.records if name in record.message]
    assert sorted(level for level, _ in lines) == ["INFO", "INFO", "WARNING"]
    assert all("phase copy" in text for _, text in lines)
