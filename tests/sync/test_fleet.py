"""Links to several engines: subsets of them, syncs in the background, and atomic updates."""

import copy
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import changeover
from changeover.control.participant import Participant
from changeover.engines.base.admission import Scheduler
from changeover.engines.base.gate import Gate
from changeover.engines.base.messages import decode_answers, decode_command, encode
from changeover.sync.snapshot import Snapshot
from tests.engines.tiny_checkpoints import PROMPTS, logprobs_of, random_model, save_checkpoint, serves
from tests.support.processes import Side, fails, run
from tests.support.toy import Toy


class Idle(Scheduler):
    admit = refuse = suspend = resume = abort = clear_caches = publish = lambda *_, **__: None

    def running(self):
        return False


class Engine:
    """Toy ranks behind a Gate. `before` is called with each verb."""

    def __init__(self, name="toy", ranks=1):
        self.name, self.ranks, self.gate = name, [Toy() for _ in range(ranks)], Gate(Idle())
        self.before, self.verbs = lambda verb: None, []
        for number, toy in enumerate(self.ranks):
            toy.rank, toy.group_size = number, ranks

    def call(self, command, seconds):
        answers = []
        self.verbs.append(command.verb)
        self.before(command.verb)
        self.gate.submit(decode_command(encode(command)), self._ask, answers.extend)
        return decode_answers(encode(answers))

    def _ask(self, command):
        with ThreadPoolExecutor(len(self.ranks)) as pool:
            return list(pool.map(lambda toy: toy.own.answer(command), self.ranks))

    def close(self):
        pass

    def serving(self):
        """The version, which is also the value of every weight. None if it refuses requests."""
        if self.gate.admission.refusal:
            return None
        (version,) = {toy.own.guard.version for toy in self.ranks}
        assert not version or all(p.eq(version).all() for toy in self.ranks for p in toy.module.parameters())
        return version


def at(model, version):
    for parameter in model.parameters():
        parameter.data.fill_(version)
    return version


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("route", ["direct", "staged", "network", "delta"])
def test_an_evaluator_gets_every_third_version_and_nobody_plans_again(atomic, wait, route):
    model, main, evaluator = Toy().module, Engine("main", 2), Engine("evaluator")
    options = {"delta": True} if route == "delta" else {"route": route}
    with changeover.connect(model, [main, evaluator], atomic=atomic, **options) as link:
        for version in range(3, 10):
            report = link.sync(at(model, version), wait=wait, engines=[main] if version % 3 else None)
            report = report if wait else (at(model, -1), report.result(30))[1]
            assert (main.serving(), evaluator.serving(), report.version) == (
                version,
                version // 3 * 3,
                version,
            )
            assert report.planned == (version == 3) and report.bytes == 64 * (3 if version % 3 == 0 else 2)
        assert not link.sync(at(model, 20), engines=[evaluator]).planned
        with link.rollout(version=at(model, 30)) as report:
            assert main.serving() == evaluator.serving() == report.version == 30
        with fails("isn't this rank's"):
            link.sync(engines=[Engine()])
        with fails("No rank listed an engine"):
            link.sync(engines=[])


def test_a_late_engine_serves_nothing_stale_and_catches_up_alone():
    model, first, late, later = Toy().module, Engine("first"), Engine("late"), Engine("later")
    with changeover.connect(model, first, atomic=True) as link:
        link.sync(at(model, 1))
        link.use([first, late])  # no snapshot has been taken, so there is nothing to catch up with
        assert (first.serving(), late.serving()) == (1, None)
        link.sync(at(model, 2), wait=False).result(30)
        at(model, -1), first.verbs.clear()
        link.use([first, later])
        assert (first.serving(), later.serving(), first.verbs, late.verbs[-1]) == (2, 2, [], "detach")
        link.sync(at(model, 3))
        assert link.rollback() == first.serving() == later.serving() == 2


@pytest.mark.parametrize("verb", ["prefetch", "apply"])
def test_a_slow_engine_holds_up_nobody_and_comes_back(verb, caplog):
    model, quick, slow, go = Toy().module, Engine("quick"), Engine("slow"), threading.Event()
    with changeover.connect(model, [quick, slow], atomic=True, timeout=10) as link:
        link.sync(at(model, 1))
        slow.before = lambda said: said != verb or go.wait(60)
        pending = [link.sync(at(model, version), wait=False) for version in (2, 3, 4)]
        assert [one.result(60).behind for one in pending] == [("slow",)] * 3
        assert (quick.serving(), slow.serving()) == (4, 1) and "didn't wait for slow" in caplog.text
        with fails("slow didn't answer in time", "version 5 was committed by quick"):
            link.sync(at(model, 5))
        go.set()
        while not all(call.done() for call in link._fleet._busy.values()):
            time.sleep(0.01)
        assert link.sync(at(model, 6)).behind == () and quick.serving() == slow.serving() == 6


def test_an_engine_that_has_lost_its_connection_is_waited_for(monkeypatch):
    model, near, far, connect = Toy().module, Engine("near"), Engine("far", 2), Participant._connect
    with changeover.connect(model, [near, far], atomic=True) as link:
        link.sync(at(model, 1))
        for toy in far.ranks:
            toy.own._receiver._participant._coordinator.hang_up()
        monkeypatch.setattr(Participant, "_connect", lambda *given: time.sleep(0.2) or connect(*given))
        assert link.sync(at(model, 2)).version == near.serving() == far.serving() == 2


def test_an_engine_that_failed_while_it_was_behind_does_not_fail_the_sync_that_mends_it():
    model, quick, slow, go = Toy().module, Engine("quick"), Engine("slow"), threading.Event()

    def give_up(verb):
        go.wait(60)
        raise changeover.TimedOutError("slow didn't answer")

    with changeover.connect(model, [quick, slow], atomic=True, timeout=10) as link:
        link.sync(at(model, 1))
        slow.before = give_up
        assert link.sync(at(model, 2), wait=False).result(60).behind == ("slow",)
        slow.before = lambda verb: None
        go.set()
        assert all(call.join(60) for call in link._fleet._busy.values())
        assert link.sync(at(model, 3)).version == quick.serving() == slow.serving() == 3


def test_a_dead_engine_is_named_and_the_others_commit():
    model, good, dead = Toy().module, Engine("good"), Engine("dead")

    def refuse(verb):
        raise changeover.PeerLostError("dead has died")

    with changeover.connect(model, [good, dead], atomic=True) as link:
        link.sync(at(model, 1))
        dead.before = refuse
        error = link.sync(at(model, 2), wait=False).exception(20)
        assert isinstance(error, changeover.PeerLostError) and "version 2 was committed by good" in str(error)
        link.use([good])
        assert good.serving() == 2 and link.sync(at(model, 3)).version == good.serving()


@pytest.mark.parametrize("first", [True, False])
def test_if_one_rank_fails_to_apply_all_go_back_or_none_serves(first, monkeypatch):
    model, engine, once = Toy().module, Engine(ranks=2), threading.Lock()
    with changeover.connect(model, engine, atomic=True) as link:
        if not first:
            link.sync(at(model, 1))

        def repack(config, wrote):
            yield
            if once.acquire(False):
                raise RuntimeError("the kernel can't repack")

        engine.ranks[1].updating = contextmanager(repack)
        with fails("rank 1", "can't repack"):
            link.sync(at(model, 2))
        assert engine.serving() == (None if first else 1)
        assert link.sync(at(model, 3)).version == engine.serving()


def test_refused_weights_never_reach_the_engine():
    model, engine = Toy().module, Engine()
    with changeover.connect(model, engine, atomic=True, nonfinite="refuse") as link:
        link.sync(at(model, 1))
        at(model, torch.nan)
        with pytest.raises(changeover.VerificationError, match="NaN") as caught:
            link.sync()
        assert engine.serving() == 1 and caught.value.engine_serves
        assert link.sync(at(model, 2)).version == 2


@pytest.mark.parametrize("wait", [True, False])
def test_weights_captured_and_never_sent_do_not_pass_for_the_last_version(wait, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, first, late, capture = Toy().module, Engine("first"), Engine("late"), Snapshot.capture

    def interrupted(snapshot):
        capture(snapshot)
        signal.raise_signal(signal.SIGINT)

    with changeover.connect(model, first, atomic=True) as link:
        link.sync(at(model, 1), wait=False).result(30)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Snapshot, "capture", interrupted)
            link.sync(at(model, 2), wait=wait)
        link.use([first, late])
        assert late.serving() in (None, first.serving())


def test_a_version_whose_answer_was_lost_is_not_counted_twice():
    model, engine = Toy().module, Engine()
    call = engine.call

    def lose_the_answer(command, seconds):
        answers = call(command, seconds)
        if command.verb == "apply":
            raise changeover.TimedOutError("toy didn't answer")
        return answers

    with changeover.connect(model, engine, atomic=True) as link:
        link.sync(at(model, 1))
        engine.call = lose_the_answer
        with fails("didn't answer"):
            at(model, 2), link.sync()
        assert engine.serving() == 2
        engine.call = call
        assert at(model, 3) == link.sync().version == engine.serving()


def test_ranks_stay_in_step_if_only_one_has_looked_at_a_failure():
    def train(rank):
        model, engine = Toy().module, None if rank else Engine()
        for atomic in (False, True):
            with changeover.connect(model, engine, atomic=atomic, nonfinite="refuse", timeout=5) as link:
                at(model, torch.nan)
                pending = link.sync(wait=False)
                assert rank or "NaN" in str(pending.exception(60))
                with fails("NaN"):
                    at(model, -1), link.sync(wait=False)
                assert at(model, 1) == link.sync().version
                assert rank or engine.serving() == 1

    run(Side(train, 2))


def test_what_cannot_go_with_a_hand_over():
    with fails("sleeps while the trainer runs", "atomic="):
        changeover.connect(Toy().module, Engine(), offload=[], atomic=True)
    with changeover.connect(Toy().module, Engine(), offload=[]) as link:
        with fails("wait=False"):
            link.sync(wait=False)
        with fails("connect(atomic=True)"):
            link.rollback()


def test_each_trainer_rank_lists_its_own_engines():
    def train(rank):
        model, engine = Toy().module, Engine(f"toy {rank}") if rank < 2 else None
        for atomic in (False, True):
            with changeover.connect(model, engine, atomic=atomic) as link:
                link.sync(at(model, 1), wait=False)
                assert (
                    link.sync(at(model, 2), wait=False, engines=[engine] * (rank == 1)).result(60).bytes == 64
                )
                assert engine is None or engine.serving() == 1 + rank
                link.sync(at(model, 3))
                assert not atomic or link.rollback() == 1
                assert engine is None or engine.serving() == (1 + rank if atomic else 3)

    run(Side(train, 3))


@pytest.mark.parametrize("in_flight", ["keep", pytest.param("drain", marks=pytest.mark.long)])
def test_every_token_of_a_busy_local_engine_has_the_version_that_it_reports(tmp_path, device, in_flight):
    folder, models = save_checkpoint("dense", tmp_path), [random_model("dense", seed) for seed in range(7)]
    model, stop, answers = copy.deepcopy(models[0]).to(device), threading.Event(), []

    def ask():
        while not stop.is_set():
            answers.extend(engine.generate(PROMPTS[:2], max_new_tokens=24))

    with (
        changeover.LocalEngine(folder, device=device, tp=2 if in_flight == "keep" else 1) as engine,
        changeover.connect(model, engine, atomic=True, in_flight=in_flight) as link,
        ThreadPoolExecutor(1) as pool,
    ):
        link.sync(1)
        assert link.rollback() == 0 and serves(engine, models[0])
        asking = pool.submit(ask)
        try:
            for version in range(1, 7):
                model.load_state_dict(models[version].state_dict())
                link.sync(version, wait=False)
                time.sleep(0.15)
            assert link.rollback() == 5
        finally:
            stop.set()
        asking.result(60)
        assert serves(engine, models[5])
    for one in answers:
        found = {v: logprobs_of(models[v], one.prompt, one.tokens) for v in set(one.versions)}
        expected = [
            found[v][n, token] for n, (v, token) in enumerate(zip(one.versions, one.tokens, strict=True))
        ]
        assert (torch.tensor(expected) - torch.tensor(one.logprobs)).abs().max() < 1e-4
    assert len({v for one in answers for v in one.versions}) > 2
    assert any(len(set(one.versions)) > 1 for one in answers) == (in_flight == "keep")
