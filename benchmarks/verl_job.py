"""Whole verl jobs on one GPU, without the override and with it: GRPO on a random model, with all offloaded.

A third job has nothing to move: its engine is small enough to stay beside the trainer. A job's stall is the
time that its steps take outside generation, less that job's. verl's own `step` won't do, since it polls every
2 s. Steps vary by more than the stall, so the time inside changeover's calls is printed too.

Run it in verl's own environment for that engine. Each job gets a network namespace of its own, because Ray
asks cloud metadata addresses about its host. Arguments after the options are further overrides.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import tokenizers
import torch
import transformers

from changeover.cli.bench.job import PRESETS
from changeover.engines.local.config import read_config
from tests.lanes.verl import jobs
from tests.lanes.verl.jobs import ACTOR, MODEL, OPTIONS, ROLLOUT

JOB = {
    "data.train_batch_size": 16, "data.max_prompt_length": 64, "data.max_response_length": 128,
    f"{ACTOR}.ppo_mini_batch_size": 16, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 16,
    f"{ACTOR}.optim.lr": 1e-5, f"{ACTOR}.use_kl_loss": False,
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 16,
    f"{ROLLOUT}.tensor_model_parallel_size": 1, f"{ROLLOUT}.max_num_seqs": 64, "trainer.n_gpus_per_node": 1,
    "+ray_kwargs.ray_init.num_gpus": 1, "+ray_kwargs.ray_init.object_store_memory": 1_000_000_000,
}  # fmt: skip
ON_GPU = {
    "trainer.device": "cuda",
    f"{ROLLOUT}.enforce_eager": False,
    f"{ROLLOUT}.gpu_memory_utilization": 0.7,
}
# CUDA graphs for decoding, and only kernels that the engine's wheels or Triton bring.
ENGINES = {
    "sglang": {
        "attention_backend": "triton", "sampling_backend": "pytorch", "grammar_backend": "none",
        "disable_piecewise_cuda_graph": True, "cuda_graph_max_bs": 64,
    },
    "vllm": {"compilation_config": "{mode:0,cudagraph_mode:FULL_DECODE_ONLY,max_cudagraph_capture_size:64}"},
}  # fmt: skip
ON_CPU = {"sglang": jobs.SGLANG, "vllm": jobs.VLLM}
STRATEGIES = {"fsdp": jobs.FSDP1, "fsdp2": jobs.FSDP2}
RESIDENT = {f"{ACTOR}.fsdp_config.{part}_offload": False for part in ("param", "optimizer")}
RESIDENT |= {f"{ROLLOUT}.free_cache_engine": False, f"{ROLLOUT}.gpu_memory_utilization": 0.14}
HAND_OVER = ["timing_s/update_weights", "changeover/seconds/sleep"]
MOVES = ["changeover/seconds/actor/offload", "changeover/seconds/actor/reload"]
AGREEMENT = "training/rollout_actor_probs_pearson_corr"


def make_inputs(folder, model, device):
    config = read_config(str(PRESETS.get(model, model)), False)
    config.update(
        {"eos_token_id": 1, "pad_token_id": 0, "bos_token_id": None, "max_position_embeddings": 512}
    )
    with torch.device(device):
        built = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    built.save_pretrained(folder / "model")
    words = ["<pad>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    words += (f"w{number}" for number in range(len(words), config.vocab_size))
    special = {"pad_token": "<pad>", "unk_token": "<pad>", "eos_token": "<end>"}
    tokenizer = transformers.Qwen2Tokenizer(vocab={w: n for n, w in enumerate(words)}, merges=[], **special)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder / "model")
    jobs.dataset(folder / "data.parquet", [(f"Add {n} and {n * n}.", "") for n in range(256)])


def run(folder, inputs, options, more):
    engine, data = options.engine, inputs / "data.parquet"
    job = (
        jobs.SMALL
        | STRATEGIES[options.strategy]
        | JOB
        | {f"{ROLLOUT}.name": engine, f"{ROLLOUT}.max_model_len": 256}
    )
    job |= {f"{MODEL}.path": inputs / "model", "data.train_files": data, "data.val_files": data}
    job |= {"trainer.total_training_steps": options.steps + 1}
    if options.device == "cpu":
        job |= ON_CPU[engine] | {"data.max_response_length": 8}
    else:
        job |= ON_GPU | {f"+{ROLLOUT}.engine_kwargs.{engine}.{k}": v for k, v in ENGINES[engine].items()}
    folder.mkdir(parents=True)
    job |= more | dict(override.split("=", 1) for override in options.overrides)
    return jobs.train(folder, job, options.timeout, on_cpu=options.device == "cpu")[1:]


def median(steps, name):
    return statistics.median(step[name] for step in steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--model", default="qwen2.5-3b", help="a preset, or the config.json of a Qwen")
    parser.add_argument("--strategy", default="fsdp2", choices=STRATEGIES, help="verl's default is fsdp")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--steps", type=int, default=15, help="measured, after one that isn't")
    parser.add_argument("--only", choices=("stock", "changeover", "resident"))
    parser.add_argument("--leave-free", type=float, default=0.73)
    parser.add_argument("--folder", type=Path, help="keeps the model, and each job's log and metrics")
    parser.add_argument("--timeout", type=int, default=900, help="for each job, in seconds")
    parser.add_argument("--make-inputs", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    if options.make_inputs:
        return make_inputs(options.folder, options.model, options.device)
    packages = ("verl", options.engine, "torch", "transformers", "ray")
    print(", ".join(f"{package} {metadata.version(package)}" for package in packages), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder, spent = (options.folder or Path(scratch)).resolve(), {}
        if not (folder / "data.parquet").exists():  # in a process that then leaves the GPU
            making = [*sys.argv[1:], "--make-inputs", "--folder", folder]
            subprocess.run([sys.executable, "-m", "benchmarks.verl_job", *making], check=True, timeout=600)
        for cache in ("TRITON_CACHE_DIR", "TVM_FFI_CACHE_DIR"):  # each job has a new home
            os.environ.setdefault(cache, str(folder / cache.lower()))
        ours = jobs.CHANGEOVER | {f"{OPTIONS}.leave_free": options.leave_free}
        for name, more in {"stock": {}, "changeover": ours, "resident": jobs.CHANGEOVER | RESIDENT}.items():
            if options.only in (None, name):
                steps = run(folder / f"{options.engine}-{name}-{time.time():.0f}", folder, options, more)
                spent[name] = statistics.median(outside_generation(step, name) for step in steps)
                report(name, steps)
    for name in ("stock", "changeover") if len(spent) == 3 else ():
        print(f"{name} stalls each step for {spent[name] - spent['resident']:.2f} s.")
    return None


def outside_generation(step, name):
    """Stock verl counts the engine's sleep as generation, so its figure lacks that."""
    parts = ["timing_s/old_log_prob", "timing_s/update_actor"]
    return total(step, parts if name == "resident" else parts + HAND_OVER)


def total(step, parts):
    return sum(step.get(part, 0) for part in parts)


def spread(seconds):
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def report(name, steps):
    each = ", ".join(f"{step['timing_s/update_weights']:.3f}" for step in steps)
    agreement = min(step[AGREEMENT] for step in steps)
    print(
        f"{name}: update_weights {each} s; the engine's and the trainer's probabilities correlate by",
        agreement,
    )
    parts = [f"timing_s/{part}" for part in ("update_weights", "gen", "old_log_prob", "update_actor", "step")]
    parts += sorted(key for key in steps[-1] if key.startswith(("changeover/seconds/", "changeover/bytes/")))
    medians = {key.partition("/")[2]: round(median(steps, key), 3) for key in parts}
    print("  medians:", json.dumps(medians))
    peak = max((n for step in steps for key, n in step.items() if "resident_bytes" in key), default=0)
    print("  outside generation:", spread([outside_generation(step, name) for step in steps]), flush=True)
    if name == "changeover":
        print("  of that, in changeover's calls:", spread([total(step, HAND_OVER + MOVES) for step in steps]))
        print(f"  a hand-over's peak is {peak / 1e9:.1f} GB", flush=True)
    # An engine starts with other random weights, which would give no correlation.
    assert agreement > 0.9, "the engine doesn't have the trainer's weights"


if __name__ == "__main__":
    main()
