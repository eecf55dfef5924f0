"""The command, the example and the benchmark, as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

from changeover.cli.doctor import systems
from tests.engines.tiny_checkpoints import save_checkpoint
from tests.lanes.sglang.engines import Server


def run(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=280, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_grpo_at_tp2(tmp_path):
    save_checkpoint("dense", tmp_path / "model")
    (tmp_path / "letters.py").write_text(
        "def count(completion, answer):\n    return completion.count(answer)\n"
    )
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "say a", "answer": "a"}) + "\n")
    options = (
        "--engine sglang:tp=2 --model model --data data.jsonl --reward letters:count --max-new-tokens 8 "
        "--lr 0.02 --temperature 0.9 --steps 3 --json"
    )
    # The command has to choose these itself.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SGLANG_")}
    output = run("-m", "changeover", "grpo", *options.split(), cwd=tmp_path, env=environment)
    steps = [json.loads(line) for line in output.splitlines()]
    assert [step["version"] for step in steps] == [1, 2, 3]
    # Each step moves the weights far enough that an engine one version behind would be off by much more.
    assert all(step["grad_norm"] > 0 and step["logprob_gap"] < 1e-4 for step in steps), steps


@pytest.mark.short
def test_the_doctor():
    (finding,) = systems.engine(systems.Setup(engine="sglang", timeout=280), 0)
    assert finding.level == "ok", finding


def test_the_example(tmp_path):
    folder = str(save_checkpoint("dense", tmp_path))
    with Server(folder, tp_size=1, dtype="float32", skip_tokenizer_init=False) as server:
        lines = run("examples/sglang_server.py", folder, server.url).splitlines()
    assert [line.partition(":")[0] for line in lines] == ["version 1", "version 2", "version 3"]
    assert all(float(line.split()[-1]) < 1e-4 for line in lines), lines


def test_the_benchmark_finds_both_methods_exact():
    output = run("-m", "benchmarks.sglang_sync", "--tp=1", "--layers=2", "--experts=8", "--repeats=1")
    assert "69 tensors" in output and "flattened buckets" in output
