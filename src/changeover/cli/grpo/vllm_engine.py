"""`--engine vllm`: a `vllm.LLM` on the trainer's GPUs, which generates as a LocalEngine does."""

import math
import os
import random
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from changeover.cli.grpo.job import Job
from changeover.engines.local import Completion
from changeover.engines.vllm.client import served_version
from changeover.engines.vllm.releases import HOOKS
from changeover.errors import ChangeoverError, describe

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it opens a socket to a public address, to find its own
    "VLLM_LOGGING_LEVEL": "WARNING",
}
_ON_GPU = {"enable_sleep_mode": True, "gpu_memory_utilization": 0.7}
_RESIDENT = {"gpu_memory_utilization": 0.4}
"""With LoRA both sides stay on the GPU."""
_ON_CPU = {"enforce_eager": True, "gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 512 << 20}
_TEMPERATURES = (0.01, 2.0)
"""vLLM refuses more, and would silently raise less."""


class Generator:
    def __init__(self, job: Job, device: torch.device, dtype: torch.dtype) -> None:
        least, most = _TEMPERATURES
        if job.temperature and not least <= job.temperature <= most:
            raise ChangeoverError(f"--temperature is {job.temperature:g}. vLLM takes {least:g} to {most:g}.")
        self._vllm = _import_vllm(device)
        on_gpu = device.type == "cuda"
        self._sleeps = on_gpu and not job.separate
        try:
            self.engine = self._vllm.LLM(
                job.model,
                tensor_parallel_size=job.tp,
                dtype=str(dtype).removeprefix("torch."),
                trust_remote_code=job.trust_remote_code,
                max_model_len=-1,  # as long as the cache has room for
                logprobs_mode="processed_logprobs",  # after the temperature
                use_tqdm_on_load=False,
                **(_ON_GPU | (_RESIDENT if job.lora else {}) if on_gpu else _ON_CPU),
            )
        except Exception as error:
            raise ChangeoverError(f"vLLM didn't start ({describe(error)}). Its log is above.") from error

    def make_room(self) -> None:
        if self._sleeps:
            self.engine.sleep(1)

    def generate(
        self,
        prompts: Iterable[str | Sequence[int]],
        *,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        seed: int | None = None,
    ) -> list[Completion]:
        given = [one if isinstance(one, str) else {"prompt_token_ids": list(one)} for one in prompts]
        seeds = random.Random(seed)  # one for each prompt, or a group's completions would all be the same
        try:
            settings = [
                self._vllm.SamplingParams(
                    max_tokens=max_new_tokens, temperature=temperature, seed=seeds.getrandbits(63), logprobs=0
                )
                for _ in given
            ]
            outputs = self.engine.generate(given, settings, use_tqdm=False)
            version = served_version(self.engine)
        except ChangeoverError:
            raise
        except Exception as error:
            raise ChangeoverError(f"vLLM couldn't generate ({describe(error)}).") from error
        return [_completion(output, version) for output in outputs]

    def close(self) -> None:
        self.engine.llm_engine.engine_core.shutdown()


def _import_vllm(device: torch.device) -> Any:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork would inherit the trainer's process group
    try:
        import vllm
        from vllm.platforms import current_platform
    except ImportError as error:
        raise ChangeoverError(
            f"vLLM can't be imported ({describe(error)}). Install a release from {HOOKS.oldest} to "
            f"{HOOKS.newest}, or use --engine local."
        ) from error
    if current_platform.device_type != device.type:
        raise ChangeoverError(
            f"The trainer is on {device.type}, and this build of vLLM can't run there. Change --device, "
            "install vLLM's build for it, or use --engine local."
        )
    return vllm


def _completion(output: Any, version: int) -> Completion:
    (made,) = output.outputs
    if made.finish_reason not in ("stop", "length"):
        raise ChangeoverError(f"vLLM ended a request with {made.finish_reason!r}. See its log.")
    logprobs = [step[token].logprob for token, step in zip(made.token_ids, made.logprobs, strict=True)]
    if not all(map(math.isfinite, logprobs)):
        raise ChangeoverError(
            f"The logits of version {version} are not finite. If training diverged, lower the learning rate."
        )
    return Completion(
        prompt=list(output.prompt_token_ids),
        tokens=list(made.token_ids),
        logprobs=logprobs,
        text=made.text,
        version=version,
    )
