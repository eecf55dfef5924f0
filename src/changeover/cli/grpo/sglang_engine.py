"""`--engine sglang`."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

import torch

from changeover.cli.grpo.job import Job
from changeover.engines.local import Completion
from changeover.errors import ChangeoverError, TimedOutError, describe

_GPU_SHARE = 0.7
"""For the weights and the KV cache. The trainer's processes keep their contexts during a rollout."""
_RESIDENT_SHARE = 0.4
"""With LoRA both sides stay on the GPU."""
_CPU_PROMPT_TOKENS = 8192
"""On the CPU, SGLang's KV cache would otherwise take most of the host's memory."""


class Generator:
    def __init__(self, job: Job, device: torch.device, dtype: torch.dtype) -> None:
        self._timeout, self._sleeps = job.timeout, not (job.lora or job.separate)
        options = _on_gpus(job) if device.type == "cuda" else _on_cpu(job)
        os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")
        try:
            from sglang.srt.entrypoints.engine import Engine
        except ImportError as error:
            raise ChangeoverError(
                f"--engine sglang can't import SGLang ({error}). Install it in this environment."
            ) from None
        before = dict(os.environ)
        try:
            self.engine: Any = Engine(
                model_path=job.model,
                tp_size=job.tp,
                device=device.type,
                dtype=str(dtype).removeprefix("torch."),
                trust_remote_code=job.trust_remote_code,
                random_seed=job.seed,
                skip_tokenizer_init=True,
                sleep_on_idle=True,
                **options,
            )
        except Exception as error:
            raise ChangeoverError(f"SGLang didn't start on {job.model}: {describe(error)}") from error
        _restore_nccl_settings(before)

    def make_room(self) -> None:
        if self._sleeps:
            self.engine.release_memory_occupation(["kv_cache"])

    def generate(
        self, prompts: Sequence[Sequence[int]], *, max_new_tokens: int, temperature: float, seed: int
    ) -> list[Completion]:
        """`seed` has no effect: SGLang draws from one stream, which the job's seed started."""
        given = [list(prompt) for prompt in prompts]
        sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature}
        generating = self.engine.async_generate(
            input_ids=given, sampling_params=sampling, return_logprob=True
        )
        try:
            outputs = self.engine.loop.run_until_complete(asyncio.wait_for(generating, self._timeout))
        except TimeoutError:
            raise TimedOutError(f"SGLang didn't finish in {self._timeout:g} s. Raise --timeout.") from None
        except Exception as error:
            raise ChangeoverError(f"SGLang refused the prompts: {describe(error)}") from error
        return [_completion(prompt, out["meta_info"]) for prompt, out in zip(given, outputs, strict=True)]

    def close(self) -> None:
        self.engine.shutdown()


def _restore_nccl_settings(before: dict[str, str]) -> None:
    """SGLang sets these here for its own processes to inherit. Trainer ranks must agree on them."""
    for name in [name for name in os.environ if name.startswith(("NCCL_", "CUDA_DEVICE_MAX_CONNECTIONS"))]:
        if name in before:
            os.environ[name] = before[name]
        else:
            del os.environ[name]


def _completion(prompt: list[int], info: dict[str, Any]) -> Completion:
    if info["finish_reason"]["type"] == "abort":
        raise ChangeoverError(f"SGLang aborted a request: {info['finish_reason'].get('message')}")
    logprobs, tokens, _ = map(list, zip(*info["output_token_logprobs"], strict=True))
    version = info["weight_version"]  # "default" until the first sync
    return Completion(
        prompt=prompt,
        tokens=tokens,
        logprobs=logprobs,
        text=None,
        version=int(version) if version.isdigit() else 0,
    )


def _on_gpus(job: Job) -> dict[str, Any]:
    if job.tp > (count := torch.cuda.device_count()):
        raise ChangeoverError(
            f"--engine sglang:tp={job.tp} needs a GPU for each rank, and {count} are visible."
        )
    return {"enable_memory_saver": True, "mem_fraction_static": _RESIDENT_SHARE if job.lora else _GPU_SHARE}


def _on_cpu(job: Job) -> dict[str, Any]:
    # Unless told which cores each rank gets, SGLang wants a NUMA node for each.
    cores = sorted(os.sched_getaffinity(0))
    shares = (cores[rank :: job.tp] or cores for rank in range(job.tp))
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(",".join(map(str, s)) for s in shares))
    os.environ.setdefault("SGLANG_USE_CPU_ENGINE", "1")
    return {
        "attention_backend": "torch_native",
        "grammar_backend": "none",
        "disable_overlap_schedule": True,
        "max_total_tokens": _CPU_PROMPT_TOKENS + job.max_new_tokens,
    }
