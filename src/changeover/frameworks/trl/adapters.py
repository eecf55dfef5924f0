"""TRL merges adapters, so the vLLM that it starts has no slots, and its requests name no adapter."""

from collections.abc import Callable
from functools import partial
from typing import Any

from changeover.engines.vllm import releases
from changeover.errors import UnsupportedError

_SLOT_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM takes as `max_lora_rank`."""


def largest_rank(model: Any) -> int:
    configs = getattr(model, "peft_config", {}).values()
    if not (
        ranks := [r for one in configs if hasattr(one, "r") for r in (one.r, *one.rank_pattern.values())]
    ):
        raise UnsupportedError(
            "adapter= is for a model with PEFT's LoRA. Give the trainer a peft_config, or leave out adapter=."
        )
    return int(max(ranks))


def serving_adapter(make: Callable[..., Any], name: str, rank: int, **options: Any) -> Any:
    """The LLM that `make` gives, with a slot, and generating with the adapter unless it is told otherwise."""
    room = next((one for one in _SLOT_RANKS if one >= rank), _SLOT_RANKS[-1])
    llm = make(**options | {"enable_lora": True, "max_lora_rank": room})
    llm.generate = partial(
        llm.generate, lora_request=releases.LORA_REQUEST.get()(name, 1, releases.LORA_PATH)
    )
    return llm
