"""`changeover grpo` as a user runs it, offline, on a tiny random model."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers

from changeover.cli.grpo import loop
from changeover.cli.grpo.display import show
from changeover.cli.grpo.job import Spans, Status, Step
from changeover.cli.grpo.trace import Trace
from changeover.cli.main import main
from changeover.cli.ranks import Rank
from changeover.errors import ChangeoverError
from changeover.sync.report import Phase
from tests.engines.tiny_checkpoints import VOCABULARY, random_model, save_checkpoint
from tests.lanes.sweep.architectures import ARCHITECTURES, build
from tests.support import processes

REWARD = """
def share_of_a(completion, answer):
    print("a reward function that prints")
    return completion.count(answer) / 8
"""


@pytest.fixture
def project(tmp_path):
    save_checkpoint("dense", tmp_path / "model")
    (tmp_path / "letters.py").write_text(REWARD)
    rows = [{"question": "say a" + "." * index, "answer": "a"} for index in range(7)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "temporary").mkdir()
    return tmp_path


def grpo(project, options):
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.run(
        [sys.executable, "-P", "-m", "changeover", "grpo", *options.split()],
        cwd=project,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": str(project / "temporary"), "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )


def chance_of_a(model, tokenizer):
    logits = model(torch.tensor([tokenizer.encode("say a\n:")])).logits[0, -1]
    return logits.softmax(-1)[tokenizer.convert_tokens_to_ids("a")].item()


def check_trace(path, steps):
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = {name: [e for e in events if e["ph"] == "X" and e["pid"] == pid] for pid, name in names.items()}
    assert sorted(spans) == ["engine rank 0", "trainer rank 0", "trainer rank 1"]
    for found in spans.values():
        assert all(0 <= a["ts"] <= a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(found))
    step = "offload wake_weights sync offload_weights wake_cache rollout wait sleep reload score train"
    assert [span["name"] for span in spans["trainer rank 1"]] == steps * step.split()
    # The processes share a clock: the engine generates within the trainer's rollout.
    inner = [span for span in spans["engine rank 0"] if span["name"] == "generate"]
    outer = [span for span in spans["trainer rank 0"] if span["name"] == "rollout"]
    for a, b in zip(inner, outer, strict=True):
        assert b["ts"] < a["ts"] and a["ts"] + a["dur"] < b["ts"] + b["dur"]
    assert {event["pid"] for event in events if event["ph"] == "C" and event["args"]["GB"] > 0} == set(names)


@pytest.mark.parametrize(
    ("device", "steps", "largest_gap"),
    [("cpu", 15, 1e-4), pytest.param("cuda", 3, 0.05, marks=pytest.mark.gpu)],
)
def test_trains_and_saves(project, device, steps, largest_gap):
    run = grpo(
        project,
        f"--model model --data data.jsonl --reward letters:share_of_a --steps {steps} --device {device} "
        "--max-new-tokens 8 --lr 0.02 --temperature 0.9 --save out/trained --json --trace out/trace.json",
    )
    assert run.returncode == 0, run.stderr
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert [(row["version"], row["device"]) for row in rows] == [(n + 1, device) for n in range(steps)]
    assert max(row["logprob_gap"] for row in rows) < largest_gap
    assert all(row["grad_norm"] > 0 for row in rows[:3])
    start = random_model("dense")
    width = 2 if device == "cuda" else 4
    assert {row["sync_bytes"] for row in rows} == {width * start.num_parameters()}
    assert all(row["handover_seconds"] > row["metrics"]["changeover/seconds/reload"] > 0 for row in rows)
    check_trace(project / "out/trace.json", steps)
    assert not list((project / "temporary").glob("changeover-*"))

    trained = transformers.AutoModelForCausalLM.from_pretrained(project / "out/trained")
    tokenizer = transformers.AutoTokenizer.from_pretrained(project / "out/trained")
    for before, after in zip(start.parameters(), trained.parameters(), strict=True):
        assert 0 < (after - before).abs().max() < 0.03 * steps  # AdamW moves a weight by about lr a step.
    if steps > 3:
        assert rows[0]["reward"] < 0.1 and rows[-1]["reward"] > 0.5
        assert chance_of_a(start, tokenizer) < 0.1 and chance_of_a(trained, tokenizer) > 0.3


@pytest.mark.long
def test_lora_trains_adapters_and_skips_the_rest(project, device):
    run = grpo(
        project,
        f"--model model --data data.jsonl --reward letters:share_of_a --device {device} --lora 4 "
        "--max-new-tokens 8 --lr 0.05 --save trained --json",
    )
    assert run.returncode == 0, run.stderr
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert all(
        row["grad_norm"] > 0 and row["logprob_gap"] < {"cpu": 1e-4, "cuda": 0.1}[device] for row in rows
    )
    start, trained = (
        random_model("dense"),
        transformers.AutoModelForCausalLM.from_pretrained(project / "trained"),
    )
    changed = {
        name for name, weight in start.named_parameters() if not weight.equal(trained.get_parameter(name))
    }
    assert changed == {name for name in start.state_dict() if "_proj" in name}
    width = 2 if device == "cuda" else 4
    total, adapted = start.num_parameters(), sum(start.get_parameter(name).numel() for name in changed)
    sizes = [(row["sync_bytes"] // width, row["skipped_bytes"] // width) for row in rows]
    assert sizes == [(total, 0), (adapted, total - adapted), (adapted, total - adapted)]


@pytest.mark.long
def test_a_vision_language_model_trains_on_text(project):
    build("qwen3_vl", ARCHITECTURES["qwen3_vl"] | {"vocab_size": VOCABULARY}, 0).save_pretrained(
        project / "model"
    )
    options = "--model model --data data.jsonl --reward letters:share_of_a --device cpu --max-new-tokens 8"
    run = grpo(project, f"{options} --lr 0.02 --steps 2 --save trained --json")
    assert run.returncode == 0, run.stderr
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert len(rows) == 2 and all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-3 for row in rows)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    start, trained = (load(project / name, dtype="float32").state_dict() for name in ("model", "trained"))
    assert all(weight.equal(trained[name]) == ("visual" in name) for name, weight in start.items())


def test_an_error_on_a_rank_is_one_message(project):
    run = grpo(project, "--model ./[bold]absent --trainer fsdp:dp=1 --json")
    assert (run.returncode, run.stdout) == (1, "")
    assert run.stderr.splitlines()[-1].endswith("folder ./[bold]absent does not exist. Check the path.")
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--save model", "not an empty folder"),
        ("--save data.jsonl", "not an empty folder"),
        ("--save data.jsonl/below", "Can't write to --save"),
        ("--data [red]absent.jsonl", r"Can't read --data \[red\]absent.jsonl"),
        ("--data data.jsonl", "line 1: the built-in reward needs"),
        ("--reward letters", "module:function"),
        ("--engine other:tp=2", "Write local:tp=N"),
        ("--trace data.jsonl", "is not a trace"),
        ("--trace model", "is not a trace"),
        ("--trace data.jsonl/below", "Can't write to --trace"),
        ("--lr nan", "--lr must be"),
        ("--temperature 0", "--temperature must be"),
        ("--device tpu", "cpu or cuda"),
    ],
)
def test_bad_options_fail_before_any_process_starts(tmp_path, monkeypatch, options, message):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").touch()
    (tmp_path / "data.jsonl").write_text('{"question": "say a", "answer": "a"}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["changeover", "grpo", *options.split()])
    monkeypatch.setattr(sys, "executable", "/nonexistent")
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main()


def test_the_table(capsys):
    step = Step(
        step=1,
        version=1,
        reward=0.25,
        logprob_gap=0.0012,
        grad_norm=1.0,
        tokens=10,
        sync_seconds=0.5,
        handover_seconds=0.75,
        generate_seconds=2.0,
        reward_seconds=0.01,
        train_seconds=3.0,
        sync_bytes=2_000_000_000,
        sync_gb_per_second=4.0,
        routes={},
        device="cpu",
    )
    show([Status("[/loading]"), step], as_json=False)
    output = capsys.readouterr()
    header, row = output.out.splitlines()
    assert row.split() == ["1", "0.250", "0.500", "0.750", "2.00", "3.00", "4.00", "1.2e-03"]
    assert len(header) == len(row) <= 80
    assert "[/loading]" in output.err


def test_a_failed_run_leaves_a_whole_trace_or_the_old_one(tmp_path):
    def fail_after(events):
        with pytest.raises(KeyError), Trace(tmp_path / "trace.json") as trace:
            list(trace.sift(events))
            raise KeyError
        return [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]

    spans = Spans("trainer rank 0", 1, [Phase(name="train", start=time.time(), seconds=1, resident_bytes=5)])
    assert fail_after([spans]) == fail_after([]) == ["process_name", "train", "resident"]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "changeover", "grpo", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--trust-remote-code" in run.stdout
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


def start_slowly(job, device, dtype):
    """As a large engine does. It fails if any rank begins to load the trainer meanwhile."""
    time.sleep(2)
    if loading := list(Path(job.model).glob("loading-*")):
        raise ChangeoverError(f"the trainer is loading beside the engine: {loading}")
    return SimpleNamespace(engine=None, close=lambda: None)


def test_no_rank_loads_the_trainer_until_the_engine_has_started(project):
    def train(rank):
        def policy(job, device):
            Path(job.model, f"loading-{rank}").touch()
            raise ChangeoverError("it may load now")

        job = SimpleNamespace(model=str(project / "model"))
        with (
            patch.multiple(loop, Policy=policy, Task=lambda job: None),
            processes.fails("it may load now"),
        ):
            loop.train(Rank(rank, 2, torch.device("cpu"), lambda event: None), job, start_slowly)

    processes.run(processes.Side(train, 2))
