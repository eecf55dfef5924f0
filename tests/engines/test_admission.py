"""The gate, the admission policy and the Guard together, around a scheduler that makes a token a turn."""

import threading

import pytest
import torch

from changeover import Sender
from changeover.engines.base import admission
from changeover.engines.base.gate import Gate
from changeover.engines.base.messages import Command, LinkConfig
from changeover.errors import ChangeoverError
from tests.support.toy import Toy


class Engine(admission.Scheduler):
    """A request is a name and a length. Each of its tokens is the version that made it."""

    def __init__(self, address):
        self.toy, self.gate, self.address = Toy(), Gate(self), address
        self.active, self.ended, self.suspended, self.version, self.cleared = {}, {}, False, 0, 0

    def admit(self, request):
        self.active[request] = []

    def refuse(self, request, reason):
        self.ended[request[0]] = reason

    def running(self):
        return bool(self.active)

    def suspend(self, *, keep_kv):
        self.suspended = True
        return True

    def resume(self):
        self.suspended = False

    def abort(self, reason=None):
        self.ended |= {name: reason or "aborted" for name, _ in self.active}
        self.active = {}

    def clear_caches(self):
        self.cleared += 1

    def publish(self, version):
        self.version = version

    def turn(self, count=1):
        for _ in range(count):
            for request in [] if self.suspended else list(self.active):
                assert self.toy.own.guard.state == "serving"
                self.active[request].append(self.version)
                if len(self.active[request]) == request[1]:
                    self.ended[request[0]] = self.active.pop(request)
            self.gate.admission.poll()

    def begin(self, verb, **options):
        answers, config = [], LinkConfig(address=self.address, replica="e", **{"timeout": 20} | options)
        self.gate.submit(Command(verb, config), lambda one: [self.toy.own.answer(one)], answers.extend)
        return answers

    def sync(self, **options):
        weights = {"text.weight": torch.ones(3, 4), "tower.weight": torch.ones(2, 2)}
        with Sender(weights, self.address, timeout=20) as sender:
            sending = threading.Thread(target=sender.send, args=(self.version + 1,))
            sending.start()
            (answer,) = self.begin("receive", **options)
            sending.join(30)
        return answer.error

    def stock(self, step, fails=False, wrote=True, names=()):
        def run():
            if fails:
                raise ChangeoverError("it failed")

        rank = self.toy.own
        self.gate.observe([rank.attempt(lambda: rank.stock_update(step, run, lambda: wrote, set(names)))])
        return rank.guard.state


@pytest.fixture
def engine(tmp_path):
    made = Engine(str(tmp_path))
    made.gate.admission.arrive(("first", 3))
    made.turn()
    yield made
    made.toy.own.answer(Command("detach", made.toy.own.config))


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(admission, "time", found := Clock())
    return found


@pytest.mark.parametrize(
    ("policy", "first"), [("drain", [0, 0, 0]), ("abort", "aborted"), ("keep", [0, 1, 1])]
)
def test_requests_in_flight_follow_the_policy_and_new_ones_wait(engine, policy, first):
    paused = engine.begin("pause", in_flight=policy)
    engine.gate.admission.arrive(("late", 2))
    engine.turn(5)
    assert paused[0].error is None and "late" not in engine.ended
    assert engine.sync(in_flight=policy) is None
    engine.turn(5)
    assert engine.ended == {"first": first, "late": [1, 1]} and engine.cleared == 1


def test_a_drain_gives_up_by_its_deadline_and_changes_nothing(engine, clock):
    paused = engine.begin("pause")
    engine.gate.admission.arrive(("late", 1))
    clock.now = 20
    engine.turn(3)
    assert "still running after 20 s" in paused[0].error
    assert engine.ended == {"first": [0, 0, 0], "late": [0]}


def test_admission_reopens_if_the_trainer_dies_after_the_pause(engine, clock):
    engine.begin("pause", in_flight="keep")
    clock.now = 79
    engine.turn(5)
    assert not engine.ended
    clock.now = 80
    engine.turn(3)
    assert engine.ended == {"first": [0, 0, 0]}


def test_a_link_that_is_refused_aborts_nothing(engine):
    engine.address = "/no/such/folder"
    assert "can't open" in engine.begin("pause", in_flight="abort")[0].error
    engine.turn(2)
    assert engine.ended == {"first": [0, 0, 0]}


def test_a_users_pause_outlasts_a_sync_and_its_end_wakes_nothing(engine):
    engine.gate.admission.paused = engine.suspended = True
    assert engine.sync() is None
    engine.turn(3)
    engine.begin("sleep")
    engine.gate.admission.unpause()
    engine.turn(3)
    engine.gate.admission.arrive(("late", 1))
    assert list(engine.ended) == ["late"] and "asleep" in engine.ended["late"]
    for verb in ("wake_weights", "restore"):
        engine.begin(verb)
    assert engine.sync() is None
    engine.begin("wake_cache")
    engine.turn(2)
    assert engine.ended["first"] == [0, 2, 2]


def test_kept_requests_end_when_the_engine_breaks(engine):
    engine.begin("pause", in_flight="keep")
    assert engine.stock("write", fails=True) == "broken"
    engine.begin("resume", in_flight="keep")
    assert "broken" in engine.ended["first"]


def test_nothing_is_served_from_a_cache_that_could_not_be_cleared(engine):
    engine.turn(2)
    engine.clear_caches = lambda: 1 / 0
    assert "couldn't be cleared" in engine.sync()
    engine.gate.admission.arrive(("late", 1))
    assert "couldn't be cleared" in engine.ended["late"]


@pytest.mark.parametrize(
    ("steps", "state"),
    [
        ("begin write end", "serving"),
        ("begin write- end", "serving"),
        ("begin write write- end", "broken"),
        ("begin write! write end", "broken"),
        ("begin write! end begin end", "broken"),
        ("begin write! end begin write end", "serving"),
        ("begin write begin", "broken"),
        ("write:ab! write:a write:c", "broken"),
        ("write:ab! write:a write:bc", "serving"),
        ("write! reload", "serving"),
        ("reload-", "serving"),
        ("sleep begin end", "mapped"),
        ("sleep begin write", "mapped"),
        ("sleep begin write end", "serving"),
        ("begin write sleep end", "broken"),
        ("sleep write", "serving"),
        ("sleep write0", "mapped"),
        ("sleep reload0", "mapped"),
        ("begin write! begin write0 end", "broken"),
        ("begin write0 end", "serving"),
    ],
)
def test_the_engines_own_updates(engine, steps, state):
    """A step with ! fails after writing, one with - fails before, and one with 0 is given no tensor. Each
    letter after : is a tensor."""
    for step in steps.split():
        if step == "sleep":
            engine.toy.own.release()
            engine.toy.own.resume()
        else:
            kind, _, names = step.rstrip("!-0").partition(":")
            engine.stock(kind, fails=step[-1] in "!-", wrote=step[-1] not in "-0", names=names)
    assert engine.toy.own.guard.state == state
