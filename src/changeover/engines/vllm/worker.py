"""A vLLM worker's end of every call. The engine core sends these functions through `collective_rpc`.

Each gives an Answer's JSON, and never raises: vLLM stops reading replies at the first failure, and the rest
would stay queued.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import torch

from changeover.engines.base.messages import Answer, decode_command
from changeover.engines.base.rank import Rank
from changeover.engines.base.state import KV_CACHE, StockStep
from changeover.engines.vllm.adapter import WorkerAdapter
from changeover.errors import ChangeoverError, Fault, merged

log = logging.getLogger("changeover")
_ATTRIBUTE = "_changeover"
_UPDATES: dict[str, StockStep] = {
    "start_weight_update": "begin",
    "start_draft_weight_update": "begin",
    "update_weights": "write",
    "finish_weight_update": "end",
    "reload_weights": "reload",
}
STOCK_CALLS = ("sleep", "wake_up", "discard", *_UPDATES)
"""The workers' own methods that change what they hold."""


def take_over(wrapper: Any, asleep: list[str]) -> str:
    try:
        rank = Rank(WorkerAdapter(wrapper.worker, set(asleep)))
    except Exception as error:
        if not isinstance(error, ChangeoverError):
            log.exception("changeover can't drive this worker")
        return _encode(Answer(rank=wrapper.worker.rank, fault=Fault.of(error)))
    setattr(wrapper.worker, _ATTRIBUTE, rank)
    return _encode(rank.status())


def answer(wrapper: Any, command: str) -> str:
    return _on_rank(wrapper.worker, lambda rank: rank.answer(decode_command(command)))


def stock(wrapper: Any, method: str, args: Any, kwargs: Any) -> str:
    def run(rank: Rank) -> None:
        if method in _UPDATES:
            call = partial(getattr(wrapper.worker, method), *args, **kwargs)
            step = _UPDATES[method]
            writes = step in ("write", "reload") and not _is_empty(args[0] if args else kwargs)
            rank.stock_update(step, call, lambda: writes)
        else:
            _MEMORY[method](rank, *args, **kwargs)

    return _on_rank(wrapper.worker, lambda rank: rank.attempt(partial(run, rank)))


def decode(replies: list[str]) -> list[Answer]:
    return [msgspec.json.decode(reply, type=Answer) for reply in replies]


def results(answers: list[Answer]) -> list[None]:
    """What vLLM's own calls give."""
    if errors := [one.fault.error() for one in answers if one.fault]:
        raise merged(errors)
    return [None] * len(answers)


def _is_empty(given: object) -> bool:
    """Whether an update's argument offers no tensor. vLLM's backends list theirs as `names`."""
    if isinstance(given, list | tuple):  # of named tensors, or of each rank's `update_info`
        return all(isinstance(one, dict) and _is_empty(one) for one in given)
    keys = ("names", "update_info", "weights_iterator")
    return isinstance(given, dict) and any(_is_empty(given.get(key)) for key in keys)


def _on_rank(worker: Any, action: Callable[[Rank], Answer]) -> str:
    # An engine in the trainer's own process is called on a thread that has no device yet.
    with torch.cuda.device(worker.device if worker.device.type == "cuda" else -1):
        return _encode(action(getattr(worker, _ATTRIBUTE)))


def _encode(one: Answer) -> str:
    return msgspec.json.encode(one).decode()


def _sleep(rank: Rank, level: int = 1) -> None:
    if level not in (1, 2):
        raise ChangeoverError(f"There is no sleep level {level!r:.20}. Give 0, 1 or 2.")
    rank.release(keep_weights=level == 1)


def _wake_up(rank: Rank, tags: list[str] | None = None) -> None:
    rank.resume(tags)


def _discard(rank: Rank, tags: tuple[str, ...]) -> None:
    if tuple(tags) != (KV_CACHE,):
        raise ChangeoverError("Only the KV cache can be discarded alone. Sleep to give up the weights.")
    rank.release(tags)


_MEMORY: dict[str, Callable[..., None]] = {"sleep": _sleep, "wake_up": _wake_up, "discard": _discard}
