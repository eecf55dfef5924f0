import json
import subprocess
import sys

import pytest
import torch

from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.command import job_for, show
from changeover.cli.bench.job import Result
from changeover.cli.bench.models import Engine
from tests.support.processes import fails


@pytest.mark.long
def test_a_models_shapes_from_fsdp2_into_tensor_parallel_ranks(tmp_path):
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 5,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "moe_intermediate_size": 16,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "vocab_size": 64,
        "tie_word_embeddings": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = f"--model {tmp_path} --layers 1 --trainer fsdp:dp=2 --engine local:tp=2"
    options += " --repeats 1 --json --device cpu"
    done = subprocess.run(
        [sys.executable, "-m", "changeover", "bench", *options.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [r["method"] for r in results] == ["direct, verified", "staged, verified", "direct", "staged"]
    cut, replicated = 64 * 32 + 32 * (32 + 16 + 16 + 32) + 3 * 3 * 16 * 32, 3 * 32 + 2 * 8 + 3 * 32
    assert {(r["bytes"], r["exact"]) for r in results} == {(2 * (cut + 2 * replicated), True)}


def test_moonlights_preset_has_its_published_size():
    tensors = dict(Blueprint(job_for("Moonlight-16B-A3B", "plain", "local", None, 1)).checkpoint())
    assert (len(tensors), round(sum(t.nbytes for t in tensors.values()) / 1e9, 1)) == (5317, 31.9)


@pytest.mark.parametrize(
    ("model", "remedy"), [("0x5", "at least 1 KiB"), ("/no/such/folder", "The presets are deepseek-v3")]
)
def test_an_unknown_model(model, remedy):
    with fails(model, remedy):
        Blueprint(job_for(model, "plain", "local", None, 1))


def test_an_inexact_method_fails_the_command():
    with fails("wrong after quick"):
        show([Result("quick", 1, 1, 1, 1, 1, None, 8, "cpu", exact=False)], as_json=False)


def test_the_check_for_exactness_finds_poison_an_old_version_and_one_wrong_element():
    blueprint, cpu = Blueprint(job_for("3x2", "plain", "local", None, 1)), torch.device("cpu")
    engine = Engine(blueprint, cpu, rank=1, ranks=2)
    engine.poison()
    assert engine.first_wrong(1) == "0"
    engine.load_weights(blueprint.version(1, cpu))
    assert (engine.first_wrong(1), engine.first_wrong(2)) == (None, "0")
    engine.stacks[2].data.view(torch.int16)[0, 0, -1] ^= 1
    assert engine.first_wrong(1) == "2"
