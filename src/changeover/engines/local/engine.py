"""LocalEngine: the handle, in the caller's process, to the workers that generate."""

import math
import numbers
import operator
import os
import secrets
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from changeover.arguments import seconds, whole_number
from changeover.engines.base.state import State
from changeover.engines.local.messages import (
    LOAD_SECONDS,
    Answer,
    Attach,
    Completion,
    Detach,
    Generate,
    Load,
    Move,
    Progress,
    Receive,
    Request,
    Share,
    Stage,
)
from changeover.engines.local.workers import Workers
from changeover.errors import ChangeoverError
from changeover.sync.report import Phase

if TYPE_CHECKING:
    import torch

MAX_TP = 64
MAX_PROMPTS = 1 << 20
MAX_NEW_TOKENS = 1 << 20
MAX_TIMEOUT = 1e6
_GRACE_SECONDS = 10
_KEPT_PHASES = 4096
_DTYPES = ("auto", "float32", "bfloat16", "float16")


class LocalEngine:
    """A transformers model that generates in `tp` processes of its own. `connect` links it to a trainer.

    `model` is a folder or a name on the Hugging Face Hub. `device` is "cpu", "cuda" (the visible GPUs in
    turn), "cuda:N", or one of those for each rank; by default GPUs if there are any. `dtype` defaults to the
    checkpoint's. At most `max_batch` prompts are generated together. `timeout` is the longest time without
    a new token. The constructor returns once the model is loaded. Threads may share an engine; their calls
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
        self._ranks = whole_number("tp", tp, 1, MAX_TP)
        self._timeout = seconds("timeout", timeout, MAX_TIMEOUT)
        if kv_cache_bytes is not None:
            kv_cache_bytes = whole_number("kv_cache_bytes", kv_cache_bytes, 1, 1 << 44)
        load = Load(
            model=os.path.expanduser(model),
            device=_device_names(device),
            dtype=dtype,
            trust_remote_code=bool(trust_remote_code),
            max_batch=whole_number("max_batch", max_batch, 1, MAX_PROMPTS),
            kv_cache_bytes=kv_cache_bytes,
            timeout=self._timeout,
        )
        self._updating = False
        self._phases: deque[tuple[int, Phase]] = deque(maxlen=_KEPT_PHASES)
        """What each rank has done lately, for a trace."""
        self._turn = threading.RLock()
        self._address: str | None = None
        self._answers: dict[int, Answer] = {}
        self._owing: set[int] = set()
        self._patience = self._sync_timeout = self._timeout
        self._workers = Workers("changeover.engines.local.worker", self._ranks, Progress | Answer, "engine")
        try:
            self._post(load, max(self._timeout, LOAD_SECONDS))
            self._collect()
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> int:
        """The last version committed. 0 is the checkpoint as loaded."""
        return self._answers[0].version

    @property
    def state(self) -> State:
        """That of the rank furthest from serving: "asleep", "mapped", "updating", "serving" or "broken"."""
        states = [answer.state for answer in self._answers.values()]
        order: list[State] = ["asleep", "broken", "mapped", "serving"]
        return "updating" if self._updating else min(states, key=order.index)

    def sleep(self) -> None:
        """Give up the KV cache and the weights. Only a sync brings the weights back. A rollout calls this."""
        self._sleep()

    def wake(self, *tags: str) -> None:
        """Take back memory for "weights" or "kv_cache", or by default both. A rollout calls this."""
        for tag in tags:
            if tag not in ("weights", "kv_cache"):
                raise ChangeoverError(f'The engine has no tag {tag!r:.80}. Use "weights" or "kv_cache".')
        with self._turn:
            was_asleep = self.state == "asleep"
            try:
                if not tags or "weights" in tags:
                    self._wake_weights()
                    self._restore()
                if not tags or "kv_cache" in tags:
                    self._wake_cache()
            except ChangeoverError:
                if was_asleep and self._workers.failure is None:
                    self._sleep()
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
        with self._turn:
            self._settle()
            # If only some ranks refused, the others would wait for them in a collective.
            for answer in self._answers.values():
                if answer.refusal is not None:
                    raise ChangeoverError(answer.refusal)
            self._post(request, self._timeout)
            return self._collect().completions

    def close(self) -> None:
        """End the workers. They also end when this object is collected, or its process dies."""
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The members that `changeover.sync.driven.Engine` asks for.

    def _attach(self, address: str, replica: str, timeout: float, token: str | None = None) -> int:
        with self._turn:
            if self._address is not None:
                raise ChangeoverError("The engine already has a link. Close that one first.")
            self._post(Attach(address, replica, timeout, token), self._timeout + timeout)
            self._collect()
            self._address, self._sync_timeout = address, timeout
            return self._ranks

    def _gpus(self) -> list[str]:
        return [answer.gpu for answer in self._answers.values() if answer.gpu is not None]

    def _share(self, ranks_on: Mapping[str, int]) -> None:
        with self._turn:
            self._post(Share(dict(ranks_on)), self._timeout)
            self._collect()

    def _sleep(self) -> None:
        self._move("sleep")

    def _wake_weights(self) -> None:
        self._move("wake_weights")

    def _restore(self) -> None:
        self._move("restore")

    def _wake_cache(self) -> None:
        self._move("wake_cache")

    def _move(self, stage: Stage) -> None:
        with self._turn:
            self._settle()
            if stage == "sleep" or self.state != "serving":
                self._post(Move(stage), self._timeout)
                self._collect()

    @contextmanager
    def _receiving(self) -> Iterator[None]:
        with self._turn:
            # The wait begins once `send` is over, when a Receiver has at most its own timeout left to run.
            self._post(Receive(), self._sync_timeout + _GRACE_SECONDS)
            self._updating = True
            try:
                yield
            except Exception:
                # The trainer's error is the one to show, unless a worker's death explains it.
                self._settle()
                raise
            else:
                self._collect()
            finally:
                self._updating = False

    def _detach(self) -> None:
        with self._turn:
            self._address = None
            if self._workers.failure is None:
                self._post(Detach(), self._timeout)
                self._collect()

    def _post(self, request: Request, patience: float) -> None:
        self._settle()
        self._workers.send(request, patience)
        self._owing, self._patience = set(range(self._ranks)), patience

    def _settle(self) -> None:
        """Wait for the answers to the last request, which an interrupted call leaves outstanding."""
        while self._owing:
            try:
                rank, message = self._workers.next(self._owing, self._patience)
            except ChangeoverError as error:
                raise self._stopped(error) from None
            if isinstance(message, Answer):
                self._answers[rank] = message
                self._owing.remove(rank)
                self._phases.extend((rank, phase) for phase in message.phases)
        try:
            self._workers.check()
        except ChangeoverError as error:
            raise self._stopped(error) from None

    def _stopped(self, error: ChangeoverError) -> ChangeoverError:
        had_loaded = len(self._answers) == self._ranks
        return ChangeoverError(f"{error} To go on, start a new LocalEngine.") if had_loaded else error

    def _collect(self) -> Answer:
        self._settle()
        errors = {rank: answer.error for rank, answer in sorted(self._answers.items()) if answer.error}
        for rank, error in errors.items():
            raise ChangeoverError(error if len(errors) == self._ranks else f"Engine rank {rank}: {error}")
        return self._answers[0]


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
