"""Real `python -m verl.trainer.main_ppo` jobs on a CPU, and what they log."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import tokenizers
import torch
import transformers

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ACTOR, MODEL, REF, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "ref", "rollout"))
CHANGEOVER = {f"{ROLLOUT}.checkpoint_engine.backend": "changeover"}
OPTIONS = f"+{ROLLOUT}.checkpoint_engine.engine_kwargs.changeover"

SMALL = {
    "algorithm.adv_estimator": "grpo", "data.train_batch_size": 4, "data.max_prompt_length": 32,
    "data.max_response_length": 8, "data.dataloader_num_workers": 0,
    f"{MODEL}.use_remove_padding": False, f"+{MODEL}.override_config.attn_implementation": "sdpa",
    f"{ACTOR}.ppo_mini_batch_size": 4, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 8, f"{ACTOR}.optim.lr": 1e-2,
    f"{ACTOR}.use_torch_compile": False, f"{ACTOR}.use_kl_loss": True,
    f"{REF}.log_prob_micro_batch_size_per_gpu": 8,
    f"{ROLLOUT}.n": 4, f"{ROLLOUT}.tensor_model_parallel_size": 2, f"{ROLLOUT}.calculate_log_probs": True,
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 8, f"{ROLLOUT}.agent.num_workers": 1,
    f"{ROLLOUT}.enforce_eager": True, f"{ROLLOUT}.max_num_seqs": 32, f"{ROLLOUT}.gpu_memory_utilization": 0.8,
    "reward.num_workers": 1, "reward.custom_reward_function.path": HERE / "rewards.py",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "trainer.device": "cpu", "trainer.n_gpus_per_node": 2, "trainer.nnodes": 1, "trainer.logger": "[file]",
    "trainer.val_before_train": False, "trainer.total_training_steps": 3,
    "ray_kwargs.ray_init.num_cpus": 32, "+ray_kwargs.ray_init.num_gpus": 4,
    "+ray_kwargs.ray_init.include_dashboard": False, "+ray_kwargs.ray_init.address": "local",
    "+ray_kwargs.ray_init.object_store_memory": 200_000_000,
}  # fmt: skip
UNCOMPILED = {f"{model}.fsdp_config.use_torch_compile": False for model in (ACTOR, REF)}
FSDP1 = UNCOMPILED | {f"{ACTOR}.fsdp_config.{part}_offload": True for part in ("param", "optimizer")}
FSDP2 = FSDP1 | {f"{ACTOR}.strategy": "fsdp2"}
SGLANG = {f"{ROLLOUT}.name": "sglang"} | {
    f"+{ROLLOUT}.engine_kwargs.sglang.{name}": value
    for name, value in {
        "device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 8192,
        "disable_overlap_schedule": True, "grammar_backend": "none", "sleep_on_idle": True,
    }.items()
}  # fmt: skip
VLLM = {f"{ROLLOUT}.name": "vllm", f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes": 64 << 20}
CONFINED = {
    "SGLANG_HOST_IP": "127.0.0.1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}  # fmt: skip
CALL = '<tool_call>{"name":"multiply","arguments":{"a":6,"b":7}}</tool_call>'
"""One word, so that a random model calls the tool now and then."""
WORDS = ["<pad>", "<end>", "user", "assistant", "tool", "42", CALL, *(f"w{number}" for number in range(57))]


def tiny_model(folder, more_tokens=(), **changes):
    torch.manual_seed(0)
    config = {
        "model_type": "llama", "vocab_size": len(WORDS), "hidden_size": 128, "intermediate_size": 192,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 1,
        "pad_token_id": 0, "bos_token_id": None, "max_position_embeddings": 512, "initializer_range": 0.05,
    }  # fmt: skip
    config["vocab_size"] += len(more_tokens)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config | changes)
    )
    model.to(torch.bfloat16).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.add_tokens(list(more_tokens))
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return {f"{MODEL}.path": folder}


def dataset(path, problems, **columns):
    """`problems` are pairs of a question and its answer."""
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": index},
            **columns,
        }
        for index, (question, answer) in enumerate(problems)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return {"data.train_files": path, "data.val_files": path}


def tiny_inputs(folder, **changes):
    problems = [(f"w{number} w{number + 9} w{2 * number}", "") for number in range(24)]
    return tiny_model(folder / "model", **changes) | dataset(folder / "data.parquet", problems)


def environment(folder, engine="sglang"):
    """That of the engine's own lane, and verl's stand-ins."""
    listing = subprocess.check_output(
        ["bash", "-c", f". tests/lanes/{engine}/environment.sh && env -0"], cwd=ROOT, text=True, timeout=30
    )
    found = dict(line.split("=", 1) for line in listing.split("\0") if line)
    return found | {
        "PYTHONPATH": f"{found['PYTHONPATH']}:{HERE / 'standins'}",
        "VERL_USE_EXTERNAL_MODULES": "verl_on_cpu,witness",
        "STANDINS_ABSENT": "sgl_kernel",
        "VERL_ENGINE_DEVICE": "cuda",  # which of verl's model engines to use
        "WITNESS_FOLDER": str(folder),
        "TQ_NUM_THREADS": "1",
        "TORCH_FR_BUFFER_SIZE": "20000",
    }


def train(folder, overrides, seconds=900, within=(HERE / "isolated",), on_cpu=True, **variables):
    """Each step's metrics. The job's output is in `folder`/log."""
    overrides = {
        "trainer.default_local_dir": folder / "checkpoints", "hydra.run.dir": folder,
        # Through Ray, because workers on a cluster that is already running don't inherit our environment.
        "+ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH": folder / "metrics.jsonl",
    } | overrides  # fmt: skip
    command = [*within, sys.executable, "-m", "verl.trainer.main_ppo"]
    command += [f"{name}={value}" for name, value in overrides.items()]
    variables = (
        environment(folder, overrides[f"{ROLLOUT}.name"]) if on_cpu else os.environ | CONFINED
    ) | variables
    variables |= {"ISOLATED_SECONDS": str(seconds)}
    if on_cpu and overrides[f"{ROLLOUT}.tensor_model_parallel_size"] == 1:
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "0"  # it wants exactly one entry for each rank
    if overrides.get("model_engine") == "megatron":
        variables["STANDINS_MEGATRON"] = "1"
    with open(folder / "log", "w") as log:
        ended = subprocess.run(
            command, cwd=folder, env=variables, stdout=log, stderr=log, timeout=seconds + 60
        )
    assert ended.returncode == 0, (folder / "log").read_text()[-8000:]
    return [line["data"] for line in lines(folder / "metrics.jsonl")]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
