"""LocalEngine: the handle, in the caller's process, to the workers that generate."""

import math
import numbers
import operator
import os
import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from changeover.arguments import seconds, whole_number
from changeover.engines.base.state import KV_CACHE, WEIGHTS, State
from changeover.engines.local.front import Front
from changeover.engines.local.messages import Completion, Generate, Load, Release, Resume
from changeover.engines.local.workers import Workers
from changeover.errors import ChangeoverError
from changeover.sync.report import Phase

if TYPE_CHECKING:
    import torch

MAX_TP = 64
MAX_PROMPTS = 1 << 20
MAX_NEW_TOKENS = 1 << 20
MAX_TIMEOUT = 1e6
_DTYPES = ("auto", "float32", "bfloat16", "float16")


class LocalEngine:
    """A transformers model that generates in `tp` processes of its own. `connect` links it to a trainer.

    `model` is a folder or a name on the Hugging Face Hub. `device` is "cpu", "cuda" (the visible GPUs in
    turn), "cuda:N", or one of those for each rank; by default GPUs if there are any. `dtype` defaults to the
    checkpoint's. At most `max_batch` prompts are generated together. `timeout` is the longest time without
    a new token; a link's waits have `connect`'s instead.

    The constructor returns once the model is loaded. Threads may share an engine; their calls
    take turns. `kv_cache_bytes` sets aside that much on each rank for the KV cache; by default a hand-over
    gives it most of what is free once the trainer has left, and otherwise it grows as needed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tp: int = 1,
        device: "str | torch.device | Sequence[str | torch.device] | None" = None,
        dtype: "str | torch.dtype" = "auto",
        trust_remote_code: bool = False,
        max_batch: int = 64,
        timeout: float = 300,
        kv_cache_bytes: int | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ChangeoverError(
                f"LocalEngine loads its own copy of the model, so it can't take a {type(model).__name__}. "
                "Pass a folder or a name on the Hugging Face Hub."
            )
        dtype = str(dtype).removeprefix("torch.")
        if dtype not in _DTYPES:
            raise ChangeoverError(f"Unknown dtype {dtype!r}. Use one of {', '.join(_DTYPES)}.")
        tp = whole_number("tp", tp, 1, MAX_TP)
        timeout = seconds("timeout", timeout, MAX_TIMEOUT)
        if kv_cache_bytes is not None:
            kv_cache_bytes = whole_number("kv_cache_bytes", kv_cache_bytes, 1, 1 << 44)
        load = Load(
            model=os.path.expanduser(model),
            device=_device_names(device),
            dtype=dtype,
            trust_remote_code=bool(trust_remote_code),
            max_batch=whole_number("max_batch", max_batch, 1, MAX_PROMPTS),
            kv_cache_bytes=kv_cache_bytes,
            timeout=timeout,
        )
        self._channel = Front(load, tp)
        self._workers: Workers = self._channel.workers
        self._phases: deque[tuple[int, Phase]] = self._channel.phases

    @property
    def version(self) -> int:
        """The last version committed. 0 is the checkpoint as loaded."""
        return self._channel.version

    @property
    def state(self) -> State:
        """That of the rank furthest from serving: "asleep", "mapped", "updating", "serving" or "broken"."""
        return self._channel.state

    def sleep(self) -> None:
        """Give up the KV cache and the weights. Only a sync brings the weights back. A rollout does this."""
        self._channel.request(Release())

    def wake(self, *tags: str) -> None:
        """Take back memory for "weights" or "kv_cache", or by default both. A rollout does this."""
        for tag in tags:
            if tag not in (WEIGHTS, KV_CACHE):
                raise ChangeoverError(f'The engine has no tag {tag!r:.80}. Use "weights" or "kv_cache".')
        with self._channel.turn():
            was_asleep = self.state == "asleep"
            try:
                self._channel.request(Resume(list(tags)))
            except ChangeoverError:
                if was_asleep and self._workers.failure is None:
                    self.sleep()
                raise

    def generate(
        self,
        prompts: Iterable[str | Sequence[int]],
        *,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        seed: int | None = None,
    ) -> list[Completion]:
        """One completion for each prompt, in order. A prompt is text or token ids.

        Tokens are drawn from the whole vocabulary at `temperature`; 0 is greedy. The same call with the same
        `seed` and weights gives the same result.
        """
        request = Generate(
            prompts=_plain(prompts),
            max_new_tokens=whole_number("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS),
            temperature=_temperature(temperature),
            seed=secrets.randbits(63) if seed is None else whole_number("seed", seed, 0, 2**64 - 1),
        )
        return self._channel.generate(request)

    def close(self) -> None:
        """End the workers. They also end when this object is collected, or its process dies."""
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _temperature(value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ChangeoverError(f"temperature is {value!r}; give 0 or a positive number")
    return float(value)


def _device_names(device: object) -> str | list[str] | None:
    if isinstance(device, list | tuple):
        return [str(one) for one in device]
    return None if device is None else str(device)


def _plain(prompts: Any) -> list[str | list[int]]:
    """Prompts as plain data, whether they came as lists, tensors or arrays."""
    if isinstance(prompts, str | bytes) or hasattr(prompts, "keys") or not isinstance(prompts, Iterable):
        raise ChangeoverError(
            f"generate takes a list of prompts, not a {type(prompts).__name__}. For one, write [prompt]."
        )
    plain: list[str | list[int]] = []
    for index, prompt in enumerate(prompts):
        if index == MAX_PROMPTS:
            raise ChangeoverError(f"A call takes at most {MAX_PROMPTS:,} prompts. Split them up.")
        try:
            if isinstance(prompt, str):
                plain.append(prompt.encode().decode())
            else:
                tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
                plain.append([operator.index(token) for token in tokens])
        except (TypeError, UnicodeError) as error:
            raise ChangeoverError(
                f"Prompt {index} is neither valid text nor a list of token ids ({error}). "
                "Turn chat messages into either with the tokenizer's apply_chat_template."
            ) from None
    return plain
