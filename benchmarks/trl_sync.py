"""TRL's own weight sync beside changeover's, in one process: a colocated GRPOTrainer on a random model.

Run it where TRL, vLLM and changeover are installed. For --device cpu, use the TRL lane's environment, and
source tests/lanes/vllm/environment.sh.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from importlib import metadata

from tests.support.ports import free_port

# These keep all traffic on this host, and have vLLM compile nothing.
os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1",
    MASTER_PORT=str(free_port()), VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0",
    TORCHDYNAMO_DISABLE="1",
)  # fmt: skip

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from trl.generation import vllm_generation

import changeover
from changeover.cli.bench.job import PRESETS
from changeover.engines.local.config import read_config

TARGET = 5
WARM_UP = 2
AGREEMENT = "sampling/sampling_logp_difference/mean"


def make_trainer(folder, options):
    config = read_config(str(PRESETS.get(options.model, options.model)), False)
    config.update({"eos_token_id": 1, "pad_token_id": 0, "bos_token_id": None, "dtype": torch.bfloat16})
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.name_or_path = model.config._name_or_path = folder
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    words = ["<pad>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    words += (f"w{number}" for number in range(len(words), config.vocab_size))
    special = {"pad_token": "<pad>", "unk_token": "<pad>", "eos_token": "<end>"}
    tokenizer = transformers.Qwen2Tokenizer(vocab={w: n for n, w in enumerate(words)}, merges=[], **special)
    tokenizer.save_pretrained(folder)
    # TRL has no settings for these. The engine starts on random weights of its own.
    vllm_generation.LLM = partial(
        vllm_generation.LLM, load_format="dummy", enforce_eager=True, kv_cache_memory_bytes=1 << 28
    )
    settings = trl.GRPOConfig(
        output_dir=folder, max_steps=3, per_device_train_batch_size=8, num_generations=4, beta=0.0,
        learning_rate=1e-4, max_completion_length=16, logging_steps=1, save_strategy="no", report_to="none",
        disable_tqdm=True, use_cpu=options.device == "cpu", use_vllm=True, vllm_mode="colocate",
        vllm_enable_sleep_mode=True, vllm_max_model_length=128, vllm_gpu_memory_utilization=0.2,
    )  # fmt: skip
    return changeover.wrap_trl(trl.GRPOTrainer, timeout=120)(
        model=model,
        args=settings,
        reward_funcs=odd_tokens,
        train_dataset=datasets.Dataset.from_dict({"prompt": [f"Add {n} and {n * n}." for n in range(64)]}),
        processing_class=tokenizer,
    )


def say(text):
    print("RESULT", text, flush=True)  # among vLLM's log


def odd_tokens(completion_ids, **_):
    return [float(sum(token % 2 for token in one)) for one in completion_ids]


class Contest:
    """Both syncs, from one trainer into one engine."""

    def __init__(self, trainer, options):
        self._trainer, self._options, self._generation = trainer, options, trainer.vllm_generation
        self._llm = self._generation.llm
        self._engine = self._llm.llm_engine.model_executor.driver_worker.get_model()
        self._ours = self._generation.sync_weights
        self._theirs = partial(vllm_generation.VLLMGeneration.sync_weights, self._generation)

    def run(self, name):
        self._trainer.model.train()
        for asleep in (True, False):
            theirs, ours = self._times(self._theirs, asleep), self._times(self._ours, asleep)
            ratio = statistics.median(theirs[WARM_UP:]) / statistics.median(ours[WARM_UP:])
            say(f"{name}, {'from sleep' if asleep else 'awake'}: {ratio:.1f}x; the target is {TARGET}x")
            for who, times in (("TRL", theirs), ("changeover", ours)):
                each = " ".join(f"{one * 1e3:.0f}" for one in times)
                say(f"  {who}: {statistics.median(times[WARM_UP:]) * 1e3:.1f} ms ({each})")
            say(f"  {self._last_report()}")
        return self._is_exact(name)

    def _times(self, sync, asleep):
        times = []
        self._generation.enable_sleep_mode = asleep
        for _ in range(WARM_UP + self._options.repeats):
            self._learn()
            if asleep:
                self._llm.sleep(level=2)
            self._trainer._metrics["train"].clear()
            start = self._now()
            sync()
            times.append(self._now() - start)
            if asleep:
                self._llm.wake_up(["kv_cache"])
        self._generation.enable_sleep_mode = True
        return times

    def _now(self):
        if self._options.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @torch.no_grad()
    def _learn(self):
        for parameter in self._trainer.model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=1e-3)

    def _last_report(self):
        metrics = self._trainer._metrics["train"]
        found = {key: values[-1] for key, values in metrics.items() if "resident" not in key}
        return {key.partition("/")[2]: round(value, 4) for key, value in found.items()}

    @torch.no_grad()
    def _is_exact(self, name):
        """Compared with what TRL's own sync leaves. The two may round a merged LoRA differently."""
        self._learn()
        self._generation.enable_sleep_mode, found = False, []
        for sync in (self._theirs, self._ours):
            for parameter in self._engine.parameters():
                parameter.fill_(float("nan"))
            sync()
            found.append([parameter.clone() for parameter in self._engine.parameters()])
        self._generation.enable_sleep_mode = True
        pairs = list(zip(*found, strict=True))
        different, total = sum(int((a != b).sum()) for a, b in pairs), sum(a.numel() for a, _ in pairs)
        say(f"{name}: {different} of {total} elements differ from TRL's")
        if isinstance(self._trainer.model, peft.PeftModel):
            return different < total / 1000 and all(torch.allclose(a, b, 2**-7, 1e-6) for a, b in pairs)
        return different == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen2.5-3b", help="a preset, or the config.json of a Qwen")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--repeats", type=int, default=5, help=f"measured, after {WARM_UP} that aren't")
    options, start = parser.parse_args(), time.monotonic()
    packages = ("trl", "vllm", "torch", "transformers", "peft", "accelerate")
    say(", ".join(f"{package} {metadata.version(package)}" for package in packages))
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, options)
        model, contest = trainer.model, Contest(trainer, options)
        say(f"started in {time.monotonic() - start:.0f} s")
        right = [contest.run("all weights")]

        # A process has room for one engine only, so the adapters join the model that is there.
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        trainer.model = trainer.model_wrapped = trainer.vllm_generation.model = adapted
        right.append(contest.run("LoRA of rank 16"))
        trainer.model = trainer.model_wrapped = trainer.vllm_generation.model = adapted.unload()

        model.requires_grad_(True)
        trainer._metrics["train"].clear()
        trainer.vllm_generation.llm.sleep(level=2)
        trainer.train()
        for step in trainer.state.log_history[:-1]:
            seconds, gap = step["changeover/seconds"], step[AGREEMENT]
            say(f"step {step['step']}: sync {seconds:.3f} s; log-probabilities differ by {gap:.4f}")
            right.append(gap < 0.1)
        say(f"done in {time.monotonic() - start:.0f} s")
    torch.distributed.destroy_process_group()
    assert all(right), f"the engine didn't always have the trainer's weights: {right}"


if __name__ == "__main__":
    main()
