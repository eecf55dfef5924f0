"""What a LocalEngine and its workers say to each other.

Every request goes to every worker, and each answers with any number of `Progress`, then one `Answer`.
"""

from typing import Literal

import msgspec

from changeover.engines.base.state import State
from changeover.sync.report import Phase

LOAD_SECONDS = 1800.0
"""Loading may include a download and reports no progress, so it gets at least this long."""


class Completion(msgspec.Struct, frozen=True, kw_only=True):
    """What the engine generated for one prompt."""

    prompt: list[int]
    """The prompt's token ids."""
    tokens: list[int]
    """The new token ids, with the end-of-sequence token if one was reached."""
    logprobs: list[float]
    """Of each new token, under the distribution it was drawn from; at temperature 0, the model's own."""
    text: str | None
    """The new tokens without special ones, or None if the model has no tokenizer."""
    version: int
    """Of the weights that generated it. 0 is the checkpoint as loaded."""


class Load(msgspec.Struct, tag=True, kw_only=True):
    model: str
    device: str | list[str] | None
    dtype: str
    trust_remote_code: bool
    max_batch: int
    kv_cache_bytes: int | None
    timeout: float


class Generate(msgspec.Struct, tag=True, kw_only=True):
    prompts: list[str | list[int]]
    max_new_tokens: int
    temperature: float
    seed: int


class Attach(msgspec.Struct, tag=True):
    address: str
    replica: str
    timeout: float
    token: str | None


class Receive(msgspec.Struct, tag=True):
    pass


class Share(msgspec.Struct, tag=True):
    ranks_on: dict[str, int]


Stage = Literal["sleep", "wake_weights", "restore", "wake_cache"]


class Move(msgspec.Struct, tag=True):
    stage: Stage


class Detach(msgspec.Struct, tag=True):
    pass


class Progress(msgspec.Struct, tag=True):
    pass


class Answer(msgspec.Struct, tag=True, kw_only=True):
    version: int
    state: State
    refusal: str | None
    """Why this rank can't generate now."""
    gpu: str | None
    phases: list[Phase]
    error: str | None = None
    """Why the request failed. The worker is still able to serve others."""
    completions: list[Completion] = []
    """From rank 0 only."""


Request = Load | Generate | Attach | Receive | Share | Move | Detach
