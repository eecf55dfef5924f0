"""LocalEngine against plain transformers in this process, and what it does when things go wrong."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import changeover
from changeover.engines.local.group import backend_for, place
from changeover.errors import ChangeoverError
from tests.engines.tiny_checkpoints import (
    CONTEXT,
    EOS,
    VOCABULARY,
    character_tokenizer,
    gap,
    logprobs_of,
    random_model,
    save_checkpoint,
)

PROMPTS = [[3, 4, 5], [7, 0, 9, 11, 13, 1, 17, 19, 21], [9], [30, 31, 32, 33], [40, 8]]


@pytest.fixture(scope="module")
def dense_folder(tmp_path_factory):
    return save_checkpoint("dense", tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def engine(dense_folder):
    """Shared, so its weights are whatever an earlier test left."""
    with changeover.LocalEngine(dense_folder, device="cpu", max_batch=512) as engine:
        yield engine


@pytest.fixture
def model(engine):
    """A model whose weights the shared engine holds."""
    model = random_model("dense", seed=1)
    with changeover.connect(model, engine) as link:
        link.sync()
    return model


def greedy(model, prompt, count):
    tokens = []
    while len(tokens) < count and EOS not in tokens:
        tokens.append(int(logprobs_of(model, prompt, [*tokens, 0])[-1].argmax()))
    return tokens


def assert_serves(engine, model, version):
    completions = engine.generate(PROMPTS, max_new_tokens=6, temperature=0)
    assert [one.prompt for one in completions] == PROMPTS
    assert [one.tokens for one in completions] == [greedy(model, prompt, 6) for prompt in PROMPTS]
    assert gap(model, completions).max() < 1e-4
    sampled = engine.generate(PROMPTS, max_new_tokens=6, temperature=0.7, seed=version)
    assert gap(model, sampled, 0.7).max() < 1e-4
    assert {one.version for one in completions + sampled} == {engine.version} == {version}


def assert_follows_three_versions(engine, kind, device="cpu"):
    model = random_model(kind).to(device)
    with changeover.connect(model, engine) as link:
        for version in (1, 2, 3):
            model.load_state_dict(random_model(kind, seed=10 + version).state_dict())
            assert link.sync().version == version
            assert_serves(engine, model, version)


def test_dense_matches_transformers(engine):
    assert_follows_three_versions(engine, "dense")


@pytest.mark.parametrize(
    ("kind", "tp", "device"),
    [
        ("moe", 1, "cpu"),
        ("moe", 2, "cpu"),
        ("mla", 2, "cpu"),
        pytest.param("dense", 1, "cuda", marks=pytest.mark.gpu),
        pytest.param("dense", 2, "cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.long
def test_matches_transformers(tmp_path, kind, tp, device):
    folder = save_checkpoint(kind, tmp_path, tokenizer=False)
    with changeover.LocalEngine(folder, tp=tp, device=device, max_batch=3) as engine:
        assert_serves(engine, random_model(kind), 0)
        assert_follows_three_versions(engine, kind, device)
        assert engine.generate([[3]], max_new_tokens=1)[0].text is None
        with pytest.raises(ChangeoverError, match="no tokenizer"):
            engine.generate(["text"])
    with pytest.raises(ChangeoverError, match="closed"):
        engine.generate(PROMPTS)


def test_dense_tp2_matches_transformers_until_a_rank_dies(dense_folder, monkeypatch):
    # As under torchrun. Workers that believed these would wait for a job that they aren't part of.
    for name, value in {"RANK": "5", "LOCAL_RANK": "5", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    engine = changeover.LocalEngine(dense_folder, tp=2, device="cpu")
    monkeypatch.undo()
    with engine:
        assert_follows_three_versions(engine, "dense")
        with changeover.connect(random_model("dense"), engine) as link:
            survivor, victim = engine._workers.pids
            os.kill(victim, signal.SIGKILL)
            for call in (lambda: engine.generate(PROMPTS), link.sync):
                with pytest.raises(ChangeoverError, match=r"rank 1 was ended by signal 9.*new LocalEngine"):
                    call()
            assert not Path(f"/proc/{survivor}").exists()


def test_a_skipped_sync_shows_in_the_gap(engine):
    model = random_model("dense", seed=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with changeover.connect(model, engine) as link:
        link.sync()
        ids = torch.tensor([PROMPTS[1]])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        stale = engine.generate(PROMPTS, max_new_tokens=8, seed=0)
        with link.rollout() as report:
            fresh = engine.generate(PROMPTS, max_new_tokens=8, seed=0)
    assert (stale[0].version, fresh[0].version, report.version) == (1, 2, 2)
    assert gap(model, stale).mean() > 0.05
    assert gap(model, fresh).mean() < 1e-5


def test_samples_follow_the_whole_distribution(engine, model):
    draws = 4000
    completions = engine.generate([[3, 4]] * draws, max_new_tokens=1, temperature=1.5, seed=0)
    counts = torch.bincount(torch.tensor([one.tokens[0] for one in completions]), minlength=VOCABULARY)
    expected = logprobs_of(model, [3, 4], [0], 1.5)[0].exp() * draws
    assert ((counts - expected).abs() < 5 * expected.sqrt() + 1).all()


def test_text_seeds_and_stopping(engine, model):
    tokenizer = character_tokenizer()
    first, again, other = (engine.generate(["1 + 2 ="] * 64, max_new_tokens=20, seed=s) for s in (1, 1, 2))
    assert first == again != other
    assert engine.generate(torch.tensor([first[0].prompt] * 64), max_new_tokens=20, seed=1) == first
    assert first[0].prompt == tokenizer.encode("1 + 2 =")
    assert any(len(one.tokens) < 20 for one in first)
    for one in first:
        assert EOS not in one.tokens[:-1]
        assert one.tokens[-1] == EOS or len(one.tokens) == 20
        assert one.text == tokenizer.decode(one.tokens, skip_special_tokens=True)
    assert gap(model, first).max() < 1e-4
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[3], []], {}, "Prompt 1 is empty"),
        ([""], {}, "Prompt 0 is empty"),
        ([[3, VOCABULARY]], {}, f"holds token {VOCABULARY}"),
        ([[-1]], {}, "holds token -1"),
        ([[2**70]], {}, "holds token 1180"),
        ([[3] * CONTEXT], {"max_new_tokens": 1}, f"limit of {CONTEXT}"),
        ("text", {}, "list of prompts"),
        ([3, 4], {}, "Prompt 0 is neither"),
        ([[3.5]], {}, "Prompt 0 is neither"),
        (["\ud800"], {}, "Prompt 0 is neither"),
        ([[{"role": "user", "content": "a"}]], {}, "apply_chat_template"),
        ([[3]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[3]], {"temperature": float("nan")}, "temperature"),
        ([[3]], {"seed": -1}, "seed"),
    ],
)
def test_a_bad_request_leaves_the_engine_serving(engine, prompts, options, message):
    with pytest.raises(ChangeoverError, match=message):
        engine.generate(prompts, **options)
    assert len(engine.generate([[3] * (CONTEXT - 1)], max_new_tokens=1)[0].tokens) == 1


def test_diverged_weights_are_reported_and_can_be_replaced(engine):
    model = random_model("dense")
    with changeover.connect(model, engine) as link:
        model.model.norm.weight.data.fill_(torch.nan)
        link.sync()
        with pytest.raises(ChangeoverError, match="logits of version 1 are not finite"):
            engine.generate(PROMPTS)
        model.model.norm.weight.data.fill_(1)
        link.sync()
    assert_serves(engine, model, 2)


def test_an_interrupted_call_does_not_answer_the_next(engine, model):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    (worker,) = engine._workers.pids
    os.kill(worker, signal.SIGSTOP)
    try:
        with (
            subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -USR1 {os.getpid()}"]),
            pytest.raises(KeyboardInterrupt),
        ):
            engine.generate([[5, 6]], max_new_tokens=2)
    finally:
        os.kill(worker, signal.SIGCONT)
        signal.signal(signal.SIGUSR1, previous)
    assert_serves(engine, model, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tp": 0}, "tp is 0"), ({"dtype": torch.int8}, "Unknown dtype"), ({"timeout": 0}, "timeout")],
)
def test_bad_options(dense_folder, options, message):
    with pytest.raises(ChangeoverError, match=message):
        changeover.LocalEngine(dense_folder, **options)


def test_a_tp_that_splits_heads_is_refused(dense_folder):
    from changeover.engines.local.loading import load_config, tensor_parallel_plan

    with pytest.raises(ChangeoverError, match="tp=4 does not divide num_key_value_heads=2"):
        tensor_parallel_plan(load_config(str(dense_folder), False), 4, True, False)


@pytest.mark.parametrize(
    ("device", "ranks", "gpus", "expected", "nccl"),
    [
        (None, 2, 0, "cpu cpu", False),
        ("cpu", 1, 8, "cpu", False),
        (None, 2, 8, "cuda:0 cuda:1", True),
        (None, 2, 1, "cuda:0 cuda:0", False),
        ("cuda", 3, 2, "cuda:0 cuda:1 cuda:0", False),
        ("cuda:3", 2, 4, "cuda:3 cuda:3", False),
        (["cuda:3", "cuda:2"], 2, 4, "cuda:3 cuda:2", True),
    ],
)
def test_placement(device, ranks, gpus, expected, nccl):
    devices = place(device, ranks, gpus)
    assert " ".join(map(str, devices)) == expected
    assert ("nccl" in backend_for(devices)) == nccl


@pytest.mark.parametrize(
    ("device", "gpus", "message"),
    [("cuda", 0, "sees 0 GPUs"), ("cuda:2", 2, "sees 2"), ("tpu", 1, "Unknown"), (["cpu"], 1, "each rank")],
)
def test_impossible_placement(device, gpus, message):
    with pytest.raises(ChangeoverError, match=message):
        place(device, 2, gpus)
