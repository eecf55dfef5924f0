"""What a LocalEngine and its workers say to each other.

Every request goes to every worker, and each answers with any number of `Progress`, then one `Result`.
`Halt` has no answer.
"""

import msgspec

from changeover.engines.base.messages import Answer, Command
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
    """Of the weights that generated its last token. 0 is the checkpoint as loaded."""
    versions: list[int] = []
    """Of the weights that generated each new token."""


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
    begun: list[Completion] = []
    """What a call that was halted had generated, to go on from."""


class Halt(msgspec.Struct, tag=True):
    """End the `Generate` that is running at its next token. If that has ended, this means nothing."""


class Control(msgspec.Struct, tag=True):
    command: Command


class Release(msgspec.Struct, tag=True):
    """`LocalEngine.sleep`."""


class Resume(msgspec.Struct, tag=True):
    tags: list[str]


class Progress(msgspec.Struct, tag=True):
    pass


class Result(msgspec.Struct, tag=True):
    answer: Answer
    """If it has an error, the worker is still able to serve other requests."""
    phases: list[Phase]
    completions: list[Completion]
    """From rank 0 only."""
    halted: bool = False
    """Some of the completions are unfinished."""


Request = Load | Generate | Halt | Control | Release | Resume
