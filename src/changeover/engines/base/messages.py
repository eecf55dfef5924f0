"""What a trainer says to every rank of an engine, and what each answers. They travel as JSON."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from changeover.engines.base.state import State
from changeover.errors import ChangeoverError, Fault, MismatchError

PROTOCOL = 4
MAX_COMMAND_BYTES = 1 << 16
MAX_ANSWERS_BYTES = 1 << 28
"""An error lists every tensor concerned, on every rank."""

InFlight = Literal["drain", "abort", "keep"]
Verb = Literal[
    "attach",
    "share",
    "check",
    "sleep",
    "wake_weights",
    "restore",
    "pause",
    "receive",
    "resume",
    "wake_cache",
    "detach",
    "prefetch",
    "landed",
    "learn",
    "apply",
    "rollback",
    "withhold",
    "load_lora",
    "undo_lora",
]
"""Those of `sync.engine_interface`, and three more. `check` changes nothing, and fails if a sync or a
sleep would be refused. `pause` closes admission and deals with requests in flight. `receive` follows it, and
opens admission when it ends; `resume` does so when no `receive` will come.

The six from `prefetch` on are for atomic links. `prefetch` returns at once, and leaves a thread receiving.
Before an `apply`, the Gate ends that thread with `landed`, and if a rank's loader has yet to be traced, has
it `learn` instead. `withhold` has an engine refuse requests until its next sync.

The Gate follows the `receive` of a LoRA adapter with `load_lora`, and if that fails on any rank, with
`undo_lora`."""
LORA_NAME = r"[A-Za-z0-9._-]{1,128}"
RESTING = ("pause", "receive", "sleep", "apply", "rollback")
"""Those that need the engine at rest."""


class LinkConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A link's settings. Every command carries them, so that a restarted engine needs no introduction."""

    address: str = ""
    replica: str = ""
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e7)] = 60
    in_flight: InFlight = "drain"
    keep_cache: bool = False
    frozen: tuple[str, ...] = ()
    token: str | None = None
    """None leaves it to the engine's own environment."""
    atomic: Literal["device", "host"] | None = None
    lora: Annotated[str, msgspec.Meta(max_length=128)] = ""
    """The name of the LoRA adapter that the link sends. Empty if it sends the whole model."""


class Command(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    verb: Verb
    config: LinkConfig
    ranks_on: dict[str, int] = {}
    """With `share`: how many ranks, of all the link's engines, are on each of this engine's GPUs."""
    version: int | None = None
    """With `apply`. With `rollback`, only the ranks that have this version go back."""
    protocol: int = PROTOCOL


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    rank: int = 0
    """Unique within the engine."""
    version: int = 0
    lora_version: int = 0
    """That of the link's adapter."""
    state: State = "serving"
    refusal: str | None = None
    """Why this rank can't serve a request now."""
    released: tuple[str, ...] = ()
    """The tags of the memory that it has given up."""
    gpu: str | None = None
    """Its UUID."""
    warning: str | None = None
    """For the trainer's log."""
    replica: str = ""
    """The name under which it receives."""
    untraced: bool = False
    """Its last `prefetch` failed only because it couldn't trace its loader while it served."""
    fault: Fault | None = msgspec.field(default=None, name="error")

    @property
    def error(self) -> str | None:
        return None if self.fault is None else self.fault.message


def encode(message: Command | Sequence[Answer]) -> str:
    return msgspec.json.encode(message).decode()


def decode_command(text: object) -> Command:
    if not isinstance(text, str) or len(text) > MAX_COMMAND_BYTES:
        raise ChangeoverError(f"A command must be JSON text of at most {MAX_COMMAND_BYTES} bytes.")
    try:
        command = msgspec.json.decode(text, type=Command)
        if command.protocol != PROTOCOL:
            raise ValueError(f"its protocol is {command.protocol}, and the engine's is {PROTOCOL}")
    except (msgspec.DecodeError, ValueError) as error:
        raise MismatchError(
            f"The engine can't read a command ({error!s:.200}). Install the same release of changeover "
            "beside the engine and the trainer."
        ) from None
    return command


def decode_answers(text: object) -> list[Answer] | None:
    """None if something other than our plugin has answered."""
    if not isinstance(text, str) or len(text) > MAX_ANSWERS_BYTES:
        return None
    try:
        return msgspec.json.decode(text, type=list[Answer]) or None
    except msgspec.DecodeError:
        return None
