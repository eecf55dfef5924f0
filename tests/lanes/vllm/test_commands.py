"""`changeover grpo --engine vllm`, `changeover push` and the example, as a user runs them."""

import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest

from changeover.cli.doctor import systems
from changeover.cli.main import main
from tests.lanes.vllm import engines
from tests.lanes.vllm.models import ROUNDING
from tests.support.processes import Side, run

REWARD = "def ones(completion, answer):\n    return completion.count('1')\n"


def grpo(folder, model, options):
    (folder / "digits.py").write_text(REWARD)
    (folder / "data.jsonl").write_text('{"question": "w5 w6 w7", "answer": ""}\n')
    command = [sys.executable, "-m", "changeover", "grpo", "--model", model, "--json", *options.split()]
    command += ["--data", "data.jsonl", "--reward", "digits:ones", "--prompts", "1", "--max-new-tokens", "8"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)


def test_grpo(checkpoint, tmp_path):
    options = "--engine vllm:tp=2 --trainer fsdp:dp=2 --steps 3 --lr 0.01 --temperature 0.7"
    done = grpo(tmp_path, checkpoint("text", 1), options)
    assert done.returncode == 0, done.stderr
    steps = [json.loads(line) for line in done.stdout.splitlines()]
    assert [step["version"] for step in steps] == [1, 2, 3]
    # At this rate, an engine that missed an update would be far from the trainer.
    assert all(step["grad_norm"] > 0 and step["logprob_gap"] < ROUNDING for step in steps), steps


def test_the_doctor():
    (finding,) = systems.engine(systems.Setup(engine="vllm", timeout=280), 0)
    assert finding.level == "ok", finding


def test_push(server, checkpoint, expected, tmp_path, monkeypatch, capsys):
    def push(folder):
        monkeypatch.setattr(sys, "argv", ["changeover", "push", str(folder), "--to", server.url, "--json"])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    cut = shutil.copytree(checkpoint("moe", 2), tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-10])
    assert "model.safetensors" in push(cut)
    assert "model.layers.0" in push(checkpoint("dense", 2))
    assert engines.answers(server) == expected[1]
    assert push(checkpoint("moe", 2)) == 0
    assert json.loads(capsys.readouterr().out)["fallback"] == 0
    assert engines.answers(server) == expected[2]


def test_the_example(checkpoint, tmp_path):
    folder, output = checkpoint("text", 1), tmp_path / "output"

    def use(_):
        with open(output, "w") as sys.stdout:
            runpy.run_path("examples/vllm_rollouts.py")["main"](folder)

    run(Side(use))
    found = re.findall(r"version (\d): reward \S+, gap (\S+)", output.read_text())
    assert [version for version, _ in found] == ["1", "2", "3"]
    assert all(float(gap) < ROUNDING for _, gap in found)
