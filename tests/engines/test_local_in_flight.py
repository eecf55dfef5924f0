"""A sync or a sleep that begins while another thread is generating from a LocalEngine."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import changeover
from tests.engines.tiny_checkpoints import logprobs_of, random_model, save_checkpoint
from tests.support.processes import fails

PROMPTS, LENGTH = [[3, 4, 5], [9], [7, 8]], 300


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.long)])
def engine(request, tmp_path_factory):
    """No token ends a completion, and the prompts make two batches."""
    folder = save_checkpoint("dense", tmp_path_factory.mktemp("dense"), tokenizer=False)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2 * LENGTH}))
    (folder / "generation_config.json").write_text("{}")
    with changeover.LocalEngine(folder, device="cpu", tp=request.param, max_batch=2) as engine:
        yield engine


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextmanager
def generating(engine):
    """The call gets no token until a command is waiting for the engine."""
    front = engine._channel

    def send(number):
        for pid in engine._workers.pids:
            os.kill(pid, number)

    def go_on():
        try:
            until(lambda: front._commands)
        finally:
            send(signal.SIGCONT)

    with ThreadPoolExecutor(2) as pool:
        send(signal.SIGSTOP)
        pool.submit(go_on)
        call = pool.submit(engine.generate, PROMPTS, max_new_tokens=LENGTH, seed=0)
        until(lambda: front._owing)
        yield call


def makers(one):
    """For each token, the seed of the model that gives it that log-probability, or "?"."""
    places = range(len(one.tokens)), one.tokens
    found = [logprobs_of(random_model("dense", seed), one.prompt, one.tokens)[places] for seed in (1, 2)]
    gaps, nearest = (torch.stack(found) - torch.tensor(one.logprobs)).abs().min(0)
    return "".join("12"[index] if gap < 1e-3 else "?" for gap, index in zip(gaps, nearest, strict=True))


@contextmanager
def linked(engine, **options):
    """The engine has the model of seed 1, and the next sync sends that of seed 2."""
    model = random_model("dense", 1)
    with changeover.connect(model, engine, **options) as link:
        link.sync()
        model.load_state_dict(random_model("dense", 2).state_dict())
        yield link


@pytest.mark.parametrize("in_flight", ["drain", "abort", "keep"])
def test_a_call_is_drained_aborted_or_kept(engine, in_flight):
    with linked(engine, in_flight=in_flight) as link, generating(engine) as call:
        link.sync()
        made = call.result(60)
    first, unbegun, second = map(makers, made)
    assert [one.prompt for one in made] == PROMPTS
    old = len(first) - len(first.lstrip("1"))
    if in_flight == "drain":
        assert first == second == unbegun == "1" * LENGTH
    elif in_flight == "abort":
        assert 0 < old < LENGTH and (first, second, unbegun) == ("1" * old, "1" * old, "")
    else:
        assert 0 < old < LENGTH and first == second == "1" * old + "2" * (LENGTH - old)
        assert unbegun == "2" * LENGTH
    assert {one.version for one in made} == {2 if in_flight == "keep" else 1}
    assert makers(engine.generate([[5]], max_new_tokens=3)[0]) == "222"


def test_a_kept_call_outlasts_a_sleep(engine):
    model = random_model("dense", 1)
    with changeover.connect(model, engine, offload=[], in_flight="keep") as link:
        rollout = link.rollout()
        rollout.__enter__()
        with generating(engine) as call:
            rollout.__exit__(None, None, None)
            model.load_state_dict(random_model("dense", 2).state_dict())
            assert engine.state == "asleep" and not call.done()
            with link.rollout():
                first = makers(call.result(60)[0])
    engine.wake()
    assert first.startswith("1") and first.lstrip("1") == "2" * (LENGTH - first.count("1")) != ""


def test_a_kept_call_waits_no_longer_than_the_engines_timeout(engine, monkeypatch):
    with changeover.connect(random_model("dense", 1), engine, offload=[], in_flight="keep") as link:
        outlasts = engine._channel._outlasts_halt

        def impatiently():
            monkeypatch.setattr(engine._channel, "_timeout", 1.0)
            return outlasts()

        monkeypatch.setattr(engine._channel, "_outlasts_halt", impatiently)
        rollout = link.rollout()
        rollout.__enter__()
        with generating(engine) as call:
            rollout.__exit__(None, None, None)
            with fails("couldn't go on within 1 s"):
                call.result(60)
    monkeypatch.undo()
    engine.wake()
