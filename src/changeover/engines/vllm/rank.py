"""A vLLM worker's end of every call: our commands, and those of vLLM's own that change what it holds."""

import logging
from typing import Any

import msgspec
import torch

from changeover.engines.base.derived import refuse_derived
from changeover.engines.base.messages import Answer, Command, decode_command
from changeover.engines.base.rank import Rank
from changeover.engines.vllm import private
from changeover.engines.vllm.adapter import DEEPEST, WorkerAdapter
from changeover.engines.vllm.plugin import BACKEND, COMMAND
from changeover.engines.vllm.pool import PoolState
from changeover.errors import ChangeoverError, describe

log = logging.getLogger("changeover")
TAGS = ("weights", "kv_cache")


class Status(msgspec.Struct, frozen=True):
    """What a worker tells the engine core after each call."""

    answer: Answer
    refusal: str | None = None
    asleep: tuple[str, ...] | None = None
    """vLLM's tags. None from a worker that couldn't be taken over."""


class WorkerRank(Rank):
    host: WorkerAdapter

    def __init__(self, worker: Any, asleep: list[str]) -> None:
        host = WorkerAdapter(worker)
        host.check(sleeps=False)
        if host.has_dropped_weights():
            raise ChangeoverError(
                "The engine was put to sleep at level 2 before connect, which loses tensors that no sync "
                "rewrites. Connect first, or sleep at level 1."
            )
        super().__init__(host)
        preserved = host.config.model_config.sleep_preserve_parameter_names
        state = PoolState(lambda frozen: host.load_weights.rewritten([*frozen, *preserved]), host.device)
        self.static = state  # type: ignore[assignment]
        if "weights" in asleep:
            host.set_level(1)
            self.guard.sleep(lambda: None, keeps_weights=True)
        self.guard.cache_awake = "kv_cache" not in asleep

    def stock(self, method: str, args: Any, kwargs: Any) -> None:
        own = {"sleep": self._sleep_at, "wake_up": self._wake_up, "discard": self._discard}
        if method in own:
            return own[method](*args, **kwargs)  # type: ignore[operator]
        call = getattr(self.host.worker, method)
        ours = method != "reload_weights" and private.backend_of(self.host.worker) == BACKEND
        if ours or method in ("init_weight_transfer_engine", "shutdown_weight_transfer_engine"):
            return call(*args, **kwargs)
        # vLLM is loading in a way of its own. Only the last call of that leaves whole weights.
        self.guard.begin_update()
        try:
            call(*args, **kwargs)
        except Exception:
            self.guard.end_update(None, wrote=method == "reload_weights")
            raise
        self.guard.end_update(None, wrote=method == "update_weights")
        if method in ("reload_weights", "finish_weight_update"):
            self.refilled()
        return None

    def _run(self, command: Command) -> None:
        if command.verb == "sleep" and self.guard.weights_awake:
            self.host.set_level(DEEPEST)
        if command.verb == "pause":
            self.host.check(sleeps=False)
        if command.verb in ("pause", "sleep"):
            refuse_derived(self.host.module, private.DERIVED, command.terms.frozen)
        super()._run(command)
        if command.verb == "pause" and self.guard.weights_awake:
            self.host.load_weights.study()  # here it can fail before the trainer starts to wait

    def _sleep_at(self, level: int = 1) -> None:
        if level not in (1, DEEPEST):
            raise ChangeoverError(f"There is no sleep level {level!r:.20}. Give 0, 1 or 2.")
        if self.guard.weights_awake:
            self.host.set_level(level)
        self.sleep(self.host.release)

    def _wake_up(self, tags: list[str] | None = None) -> None:
        if unknown := set(tags or ()) - set(TAGS):
            raise ChangeoverError(f"There is no tag {min(unknown)!r:.40}. Give {' or '.join(TAGS)}.")
        if tags is None or "weights" in tags:
            self.guard.wake_weights(self.host.wake_weights)
            self.guard.restore(self.static.restore)
        if tags is None or "kv_cache" in tags:
            self.guard.wake_cache(self.host.wake_cache)

    def _discard(self, tags: tuple[str, ...]) -> None:
        if tuple(tags) != ("kv_cache",):
            raise ChangeoverError("Only the KV cache can be discarded alone. Sleep to give up the weights.")
        self.host.worker.discard(tuple(tags))
        self.guard.cache_awake = False


def serve(worker: Any, asleep: list[str], method: str, args: Any, kwargs: Any) -> str:
    """Never raises. vLLM stops reading replies at the first failure, and the rest would stay queued."""
    rank = None
    try:
        rank = private.companion(worker, lambda: WorkerRank(worker, asleep))
        if private.backend_of(worker) == BACKEND:
            private.transfer_engine(worker).rank = rank
        # An engine in the trainer's own process is called on a thread that has no device yet.
        with torch.cuda.device(worker.device if worker.device.type == "cuda" else -1):
            answer = _answer(rank, method, args, kwargs)
    except Exception as error:
        if not isinstance(error, ChangeoverError):
            log.exception("%s failed", method)
        if rank is None:
            return msgspec.json.encode(Status(Answer(rank=worker.rank, error=describe(error)))).decode()
        answer = rank.status(describe(error))
    awake = rank.guard.weights_awake, rank.guard.cache_awake
    tags = tuple(tag for tag, up in zip(TAGS, awake, strict=True) if not up)
    return msgspec.json.encode(Status(answer, rank.guard.refusal, tags)).decode()


def _answer(rank: WorkerRank, method: str, args: Any, kwargs: Any) -> Answer:
    if method == COMMAND:
        return rank.answer(decode_command(args[0]))
    rank.stock(method, args, kwargs)
    return rank.status()
