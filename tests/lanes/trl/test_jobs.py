"""Three steps of real TRL on two ranks, under `accelerate launch`, into a live vLLM."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import transformers

from tests.lanes.sweep.architectures import SMALL
from tests.lanes.vllm import models
from tests.support.ports import free_port

ROUNDING = 0.05
long = pytest.mark.long


def train(folder, checkpoint, **settings):
    """What each rank saw, once it has been checked that every rollout came from the current weights."""
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", "--module"]
    settings |= {"folder": str(folder), "checkpoint": checkpoint}
    job = subprocess.Popen([*launch, "tests.lanes.trl.job", json.dumps(settings)], start_new_session=True)
    try:
        assert job.wait(280) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGTERM)  # the launcher then ends its ranks
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    for seen in ranks:
        print(seen["gaps"], seen["stale_gaps"])
        assert seen["sharded"] == (settings["method"] not in ("ddp", "lora", "lora adapter"))
        assert len(seen["gaps"]) == (3 if seen["sharded"] else 5)
        assert max(seen["gaps"]) < ROUNDING and min(seen["stale_gaps"]) > 3 * ROUNDING
        assert [step["changeover/version"] for step in seen["log"]] == [1, 2, 3]
        assert all(step["changeover/bytes"] for step in seen["log"])
        if "adapter" in settings["method"]:  # each of the engines' ranks gets all of it, in bf16
            ranks_fed = 2 if settings["vllm_mode"] == "colocate" else 1
            assert {step["changeover/bytes"] for step in seen["log"]} == {2 * ranks_fed * seen["trained"]}
        if settings["algorithm"] == "GRPO":  # its importance-sampling correction has compared them too
            assert all(0 < step["sampling/sampling_logp_difference/mean"] < ROUNDING for step in seen["log"])
    return ranks


@pytest.mark.parametrize(
    ("algorithm", "method", "kind", "tp", "sleeps"),
    [
        ("GRPO", "zero3", "tied", 2, True),
        pytest.param("GRPO", "lora", "text", 1, True, marks=long),
        pytest.param("GRPO", "zero3+lora", "text", 1, False, marks=long),
        pytest.param("GRPO", "zero3+lora adapter", "text", 2, True, marks=long),
        pytest.param("GRPO", "fsdp2", "text", 2, True, marks=long),
        pytest.param("RLOO", "ddp", "moe", 2, False, marks=long),
    ],
)
def test_colocate(tmp_path, algorithm, method, kind, tp, sleeps):
    settings = {"vllm_mode": "colocate", "vllm_tensor_parallel_size": tp, "vllm_enable_sleep_mode": sleeps}
    checkpoint = models.checkpoint(tmp_path, kind, 0)
    for seen in train(tmp_path, checkpoint, algorithm=algorithm, method=method, kind=kind, **settings):
        assert seen["hidden"] == [0, 1, 2, 3]  # vLLM's own sleep at level 2 would have lost it
        assert seen["asleep"] == sleeps
        dropped = sleeps and "adapter" not in method
        assert "no sync has refilled them" in seen["refusal"] if dropped else seen["refusal"] is None


@pytest.mark.parametrize(
    ("algorithm", "method", "tp"),
    [
        ("GRPO", "lora", 1),
        pytest.param("GRPO", "lora adapter", 1, marks=long),
        pytest.param("GRPO", "zero3", 2, marks=long),
        pytest.param("RLOO", "ddp", 1, marks=long),
    ],
)
def test_server(tmp_path, algorithm, method, tp):
    from tests.lanes.vllm import engines

    checkpoint = models.checkpoint(tmp_path, "tied", 0)
    options = {"logprobs_mode": "processed_logprobs", "tensor_parallel_size": tp}
    if "adapter" in method:
        options |= {"enable_lora": True, "environment": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}}
    with engines.server(checkpoint, **options) as server:
        settings = {"vllm_mode": "server", "vllm_server_base_url": server.url}
        train(tmp_path, checkpoint, algorithm=algorithm, method=method, kind="tied", **settings)


@long
def test_the_benchmark(tmp_path):
    transformers.Qwen2Config(**SMALL | {"vocab_size": 512}).save_pretrained(tmp_path)
    command = [sys.executable, "-m", "benchmarks.trl_sync", "--device=cpu", f"--model={tmp_path}/config.json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=280, check=True)
    assert "all weights: 0 of" in done.stdout and "step 3" in done.stdout
