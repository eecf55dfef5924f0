"""Whole verl jobs for `.ci/lane verl --all`. `tests/lanes/verl/run` installs for them, and runs them."""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.lanes import drafts
from tests.lanes.cluster import ray_cluster
from tests.lanes.verl import checks, jobs, manual
from tests.lanes.verl.jobs import ACTOR, CHANGEOVER, FSDP2, MODEL, OPTIONS, REF, ROLLOUT, SGLANG, SMALL, VLLM
from tests.support.hosts import INTERFACE, Cluster

pytestmark = pytest.mark.timeout(2000)
USUAL = SMALL | FSDP2 | SGLANG | CHANGEOVER
SEPARATE = {
    "trainer.v1.trainer_mode": "separate_async", "trainer.v1.separate_async.parameter_sync_step": 1,
    f"{ROLLOUT}.nnodes": 1, f"{ROLLOUT}.n_gpus_per_node": 2,
}  # fmt: skip
MEGATRON = {
    "model_engine": "megatron", f"{ACTOR}.megatron.param_offload": True,
    f"{ACTOR}.megatron.optimizer_offload": True, f"{ACTOR}.megatron.use_remove_padding": False,
    f"{ACTOR}.megatron.pipeline_model_parallel_size": 2, f"{ACTOR}.megatron.sequence_parallel": False,
    f"{REF}.megatron.sequence_parallel": False,
}  # fmt: skip


def train(folder, job, **options):
    steps = jobs.train(folder, job, **options)
    checks.summary(steps)
    return steps


def test_gsm8k(tmp_path):
    from huggingface_hub import snapshot_download

    rows = map(json.loads, Path(os.environ["GSM8K"]).read_text().splitlines())
    problems = [(row["question"], row["answer"].rpartition("#### ")[2]) for row in rows]
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    job = USUAL | jobs.dataset(tmp_path / "data.parquet", problems) | {
        f"{MODEL}.path": model, f"{ACTOR}.optim.lr": 1e-4,
        f"{ROLLOUT}.tensor_model_parallel_size": 1, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4,
        "data.max_prompt_length": 256, "data.max_response_length": 32,
        "data.train_batch_size": 2, f"{ACTOR}.ppo_mini_batch_size": 2,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 4, f"{REF}.log_prob_micro_batch_size_per_gpu": 4,
        # Most CPUs train several times faster in float32. The engine must then serve it too, since
        # rounding to bfloat16 would undo much of so small an update.
        f"{ROLLOUT}.dtype": "float32",
        f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype": "fp32",
        f"+{REF}.fsdp_config.mixed_precision.param_dtype": "fp32",
        "reward.custom_reward_function.name": "gsm8k",
    }  # fmt: skip
    checks.assert_on_policy(train(tmp_path, job))
    checks.assert_nothing_gathered(tmp_path)


def test_defaults(tmp_path):
    """FSDP1 with nothing offloaded."""
    steps = train(tmp_path, SMALL | jobs.UNCOMPILED | SGLANG | CHANGEOVER | jobs.tiny_inputs(tmp_path))
    checks.assert_on_policy(steps)
    checks.assert_nothing_gathered(tmp_path)
    assert all(step["changeover/bytes/direct"] == step["changeover/bytes"] for step in steps)
    assert not any(step["changeover/planned"] for step in steps)


def test_multi_turn(tmp_path):
    (tmp_path / "tools.py").write_text(manual.block("Qwen2.5-3B", "python"))
    job = USUAL | jobs.tiny_inputs(tmp_path) | {
        f"{ROLLOUT}.agent.default_agent_loop": "tool_agent", f"{ROLLOUT}.multi_turn.enable": True,
        f"{ROLLOUT}.multi_turn.function_tool_path": tmp_path / "tools.py", "data.max_response_length": 96,
        f"{ACTOR}.optim.lr": 2e-3, "trainer.rollout_data_dir": tmp_path / "rollouts",
    }  # fmt: skip
    steps = train(tmp_path, job)
    checks.assert_on_policy(steps)
    assert steps[0]["training/num_turns/max"] >= 4
    assert any("tool 42" in line["output"] for line in jobs.lines(tmp_path / "rollouts" / "1.jsonl"))


def test_critic(tmp_path):
    inputs = jobs.tiny_inputs(tmp_path)
    job = USUAL | inputs | {
        "algorithm.adv_estimator": "gae", "critic.strategy": "fsdp2",
        "critic.model.path": inputs[f"{MODEL}.path"],
        "critic.model.use_remove_padding": False, "+critic.model.override_config.attn_implementation": "sdpa",
        "critic.ppo_micro_batch_size_per_gpu": 8, "critic.fsdp.use_torch_compile": False,
        "critic.fsdp.param_offload": True, "critic.fsdp.optimizer_offload": True,
    }  # fmt: skip
    steps = train(tmp_path, job)
    checks.assert_on_policy(steps)
    assert all(
        step["critic/grad_norm"] > 0 and step["changeover/seconds/others/offload"] > 0 for step in steps
    )
    for notes in checks.witnessed(tmp_path):
        last = {note["event"]: note["offloaded"] for note in notes}
        assert last["critic train begun"]["critic"] == {"parameters": False, "state": False}
        assert last["critic train begun"]["actor"] == {"parameters": True, "state": True}
        assert last["actor train begun"]["critic"] == {"parameters": True, "state": True}


@pytest.mark.parametrize(("offload", "tp"), [("changeover", 2), ("verl", 1)], ids=["ours", "theirs"])
def test_megatron(tmp_path, offload, tp):
    job = (
        SMALL | MEGATRON | SGLANG | CHANGEOVER | jobs.tiny_inputs(tmp_path) | {f"{OPTIONS}.offload": offload}
    )
    job |= {"trainer.n_gpus_per_node": 2 * tp, f"{ACTOR}.megatron.tensor_model_parallel_size": tp}
    steps = train(tmp_path, job)
    checks.assert_on_policy(steps)
    route = "direct" if offload == "changeover" else "staged"
    assert all(step[f"changeover/bytes/{route}"] == step["changeover/bytes"] for step in steps)
    assert not steps[-1]["changeover/planned"]


def test_vllm(tmp_path):
    steps = train(tmp_path, SMALL | FSDP2 | VLLM | CHANGEOVER | jobs.tiny_inputs(tmp_path))
    checks.assert_on_policy(steps)
    checks.assert_nothing_gathered(tmp_path)


def assert_follows(steps):
    """In verl's asynchronous modes an answer may be a version or two old, so only the first step is exact.
    The replicas must still be much nearer to the trainer than its first version is."""
    assert steps[0]["training/rollout_probs_diff_max"] < 0.02
    assert steps[-1]["rollout_corr/k3_kl"] < steps[-1]["actor/kl_loss"] / 2


ASYNCHRONOUS = {"trainer.total_training_steps": 8, f"{ACTOR}.optim.lr": 1e-3}


def test_separate(tmp_path):
    """With replicas on the trainer's GPUs as well, which serve the validation."""
    job = USUAL | SEPARATE | ASYNCHRONOUS | jobs.tiny_inputs(tmp_path) | {"trainer.test_freq": 4}
    steps = train(tmp_path, job)
    assert_follows(steps)
    assert [step["changeover/separate/version"] for step in steps] == list(range(1, 9))
    assert steps[4]["changeover/version"] == 4 and steps[4]["changeover/seconds/sleep"] > 0


def test_atomic(tmp_path):
    """Each step reports the sync of the step before, which ran in the background."""
    job = USUAL | SEPARATE | ASYNCHRONOUS | jobs.tiny_inputs(tmp_path)
    job |= {"actor_rollout_ref.hybrid_engine": False, f"{OPTIONS}.atomic": True}
    steps = train(tmp_path, job, VERL_LOGGING_LEVEL="WARN")  # at INFO, a log call of verl's own raises
    assert_follows(steps)
    assert [step["changeover/separate/version"] for step in steps] == list(range(8))
    assert steps[-1]["training/off_policy/trajectory_staleness/max"] <= 4


def test_delta(tmp_path):
    """At a learning rate at which most weights keep their bfloat16 values."""
    job = (
        USUAL | SEPARATE | jobs.tiny_inputs(tmp_path) | {f"{ACTOR}.optim.lr": 1e-6, f"{OPTIONS}.delta": True}
    )
    steps = train(tmp_path, job | {"actor_rollout_ref.hybrid_engine": False}, VERL_LOGGING_LEVEL="WARN")
    assert all(step["training/rollout_probs_diff_max"] < 0.02 for step in steps)
    sent = [
        step["changeover/separate/wire_bytes"] / step["changeover/separate/bytes/delta"] for step in steps
    ]
    assert 0 < max(sent) < 0.1, sent


def test_vllm_separate(tmp_path):
    job = SMALL | FSDP2 | VLLM | CHANGEOVER | SEPARATE | ASYNCHRONOUS | jobs.tiny_inputs(tmp_path)
    job |= {"actor_rollout_ref.hybrid_engine": False, f"{OPTIONS}.offload": "verl"}
    steps = train(tmp_path, job, VERL_LOGGING_LEVEL="WARN")  # at INFO, a log call of verl's own raises
    assert_follows(steps)
    assert all(
        step["changeover/separate/bytes/staged"] == step["changeover/separate/bytes"] for step in steps
    )


def test_partial_rollouts(tmp_path):
    job = USUAL | ASYNCHRONOUS | jobs.tiny_inputs(tmp_path) | {"trainer.v1.trainer_mode": "colocate_async"}
    assert_follows(train(tmp_path, job | {"data.max_response_length": 64}))


def test_resume(tmp_path):
    """A job with nothing offloaded and engines that stay awake, and then its successor, with the opposite."""
    job = USUAL | jobs.tiny_inputs(tmp_path) | {"trainer.default_local_dir": tmp_path / "checkpoints"}
    resident = {f"{ACTOR}.fsdp_config.{part}_offload": False for part in ("param", "optimizer")}
    (first := tmp_path / "first").mkdir()
    before = train(first, job | resident | {f"{ROLLOUT}.free_cache_engine": False, "trainer.save_freq": 3})
    checks.assert_on_policy(before)
    assert not any(
        "changeover/seconds/sleep" in step or "changeover/seconds/actor/offload" in step for step in before
    )
    after = train(tmp_path, job | {"trainer.total_training_steps": 5})
    assert [step["training/global_step"] for step in after] == [4, 5]
    checks.assert_on_policy([before[0], *after])


@pytest.mark.parametrize("share", [0, 1])
def test_leave_free(tmp_path, share):
    """Nothing leaves; or everything does, and comes back in the background."""
    job = USUAL | jobs.tiny_inputs(tmp_path) | {f"{OPTIONS}.leave_free": share, "trainer.save_freq": 2}
    steps = train(tmp_path, job)
    checks.assert_on_policy(steps)
    assert [step["changeover/planned"] for step in steps[1:]] == [0, 0]
    for notes in checks.witnessed(tmp_path):
        first_update = [note["event"] for note in notes].index("actor train ended")
        later = [
            note["offloaded"]["actor"] for note in notes[first_update:] if note["event"] == "actor eval asked"
        ]
        assert later == [{"parameters": bool(share), "state": bool(share)}] * 2


def test_unloadable(tmp_path):
    with pytest.raises(AssertionError, match="Checkpoint engine changeover not registered"):
        train(tmp_path, USUAL | jobs.tiny_inputs(tmp_path), VERL_USE_EXTERNAL_PLUGINS="none")


def test_two_hosts(tmp_path, monkeypatch):
    """A trainer and one SGLang that both span two Ray nodes, each in a network namespace."""
    for name, value in (variables := jobs.environment(tmp_path)).items():
        monkeypatch.setenv(name, value)
    for path in variables["PYTHONPATH"].split(":"):
        monkeypatch.syspath_prepend(path)
    monkeypatch.chdir(tmp_path)  # Ray's workers start in their node's working directory
    job = {name: value for name, value in USUAL.items() if "ray_init" not in name} | jobs.tiny_inputs(
        tmp_path
    )
    with Cluster(2) as cluster, ray_cluster.started(cluster.hosts, cpus=16, gpus=1) as ray:
        head = cluster.hosts[0]
        job |= {
            "trainer.nnodes": 2, "trainer.n_gpus_per_node": 1, f"{ROLLOUT}.n_gpus_per_node": 1,
            "+ray_kwargs.ray_init.address": ray.address, "+ray_kwargs.ray_init._node_ip_address": head.ip,
            "+ray_kwargs.ray_init.runtime_env.env_vars.GLOO_SOCKET_IFNAME": INTERFACE,
            f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 1,
        }  # fmt: skip
        steps = train(tmp_path, job, within=head.command(), **ray._environment)
    checks.assert_on_policy(steps)
    assert all(0 < step["changeover/bytes/network"] < step["changeover/bytes"] for step in steps)


@pytest.mark.parametrize(
    "trainer", [FSDP2, jobs.FSDP1 | {f"{OPTIONS}.offload": "verl"}], ids=["fsdp2", "fsdp1 moved by verl"]
)
def test_lora(tmp_path, trainer):
    lora = {f"{MODEL}.lora_rank": 8, f"{MODEL}.lora_alpha": 16, f"{MODEL}.lora.merge": True}
    checks.assert_on_policy(
        train(tmp_path, SMALL | trainer | SGLANG | CHANGEOVER | lora | jobs.tiny_inputs(tmp_path))
    )


def as_an_adapter(tmp_path, job):
    lora = {f"{MODEL}.lora_rank": 8, f"{MODEL}.lora_alpha": 16, f"{ROLLOUT}.load_format": "auto"}
    steps = train(tmp_path, job | lora | jobs.tiny_inputs(tmp_path))
    checks.assert_on_policy(steps)
    weights = load_file(tmp_path / "model" / "model.safetensors")
    factors = sum(8 * sum(one.shape) for name, one in weights.items() if name.endswith("_proj.weight"))
    assert all(step["changeover/bytes"] == 2 * 2 * factors for step in steps)  # two ranks, in bf16


def test_adapter(tmp_path):
    as_an_adapter(tmp_path, USUAL | {f"+{ROLLOUT}.engine_kwargs.sglang.lora_backend": "torch_native"})


def test_vllm_adapter(tmp_path):
    as_an_adapter(tmp_path, SMALL | jobs.FSDP1 | VLLM | CHANGEOVER)


@pytest.mark.parametrize("merged", [True, False], ids=["merged", "adapter"])
def test_megatron_lora(tmp_path, merged):
    job = SMALL | MEGATRON | SGLANG | CHANGEOVER | jobs.tiny_inputs(tmp_path)
    job |= {f"{MODEL}.lora.rank": 8, f"{MODEL}.lora.merge": merged}
    job |= {f"{ACTOR}.megatron.{kind}_model_parallel_size": n for kind, n in (("tensor", 2), ("pipeline", 1))}
    if not merged:
        job |= {
            f"{ROLLOUT}.load_format": "auto",
            f"+{ROLLOUT}.engine_kwargs.sglang.lora_backend": "torch_native",
        }
    steps = train(tmp_path, job)
    checks.assert_on_policy(steps)
    whole = (tmp_path / "model" / "model.safetensors").stat().st_size
    assert all((step["changeover/bytes"] >= 0.9 * whole) == merged for step in steps)


def test_vllm_megatron_mtp(tmp_path):
    """The engine's draft starts with random weights, so the job runs only if the MTP layer is sent."""
    tokens, folder = ["\n", "<|im_end|>"], tmp_path / "model"  # verl wants these of a Qwen
    inputs = jobs.tiny_inputs(tmp_path, more_tokens=tokens)
    settings = {"vocab_size": len(jobs.WORDS + tokens), "eos_token_id": 1, "pad_token_id": 0}
    drafts.save("qwen2", folder, 0, **settings, max_position_embeddings=512, dtype="bfloat16")
    job = (
        SMALL | MEGATRON | VLLM | CHANGEOVER | inputs | {f"{ACTOR}.megatron.pipeline_model_parallel_size": 1}
    )
    job |= {f"{MODEL}.mtp.{name}": True for name in ("enable", "enable_train", "enable_rollout")}
    steps = train(tmp_path, job | {f"{ROLLOUT}.tensor_model_parallel_size": 1})
    checks.assert_on_policy(steps)
    whole = sum(tensor.nbytes for tensor in drafts.tensors(folder).values())
    assert all(step["changeover/bytes"] >= 2 * whole for step in steps)  # two replicas
    assert all(any("mtp" in name and value > 0 for name, value in step.items()) for step in steps)


def in_fp8(tmp_path, job):
    # SGLang's Llama can't load block FP8's scales, and verl wants these tokens of a Qwen.
    inputs = jobs.tiny_inputs(
        tmp_path,
        more_tokens=["\n", "<|im_end|>"],
        model_type="qwen3",
        head_dim=32,
        num_key_value_heads=4,
        intermediate_size=256,
    )
    fp8 = {f"{ROLLOUT}.quantization": "fp8", f"{ROLLOUT}.tensor_model_parallel_size": 1}
    steps = train(tmp_path, job | fp8 | inputs)
    checks.assert_on_policy(steps, most=0.1)
    whole = (tmp_path / "model" / "model.safetensors").stat().st_size
    assert all(step["changeover/bytes"] < 2 * 0.6 * whole for step in steps)  # two replicas, of half the size


def test_fp8(tmp_path):
    in_fp8(tmp_path, USUAL)


def test_vllm_fp8(tmp_path):
    in_fp8(tmp_path, SMALL | FSDP2 | VLLM | CHANGEOVER)
