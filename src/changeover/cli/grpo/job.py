"""What the command tells the trainer ranks, and what they report back."""

from typing import Any

import msgspec

from changeover.sync.report import Phase


class Message(msgspec.Struct):
    role: str
    content: str


class Example(msgspec.Struct):
    prompt: str | list[Message]
    answer: Any
    where: str
    """Its file and line, for errors."""


class Job(msgspec.Struct, kw_only=True):
    model: str
    trust_remote_code: bool
    examples: list[Example]
    """In the order of use. They repeat when the steps need more."""
    reward: str | None
    steps: int
    prompts: int
    group_size: int
    max_new_tokens: int
    temperature: float
    lr: float
    micro_batch: int
    seed: int
    tp: int
    engine: str = "local"
    separate: int = 0
    """How many replicas have GPUs of their own. With none, the engines share the trainer's."""
    staleness: int = 0
    """By how many steps the weights that generate may lag behind those that are trained."""
    timeout: float
    save: str | None
    trace: bool = False
    lora: int | None = None


class Status(msgspec.Struct, tag=True):
    """A phase has begun."""

    text: str


class Spans(msgspec.Struct, tag=True):
    """What one process did in one step."""

    process: str
    step: int
    phases: list[Phase]


class Step(msgspec.Struct, tag=True, kw_only=True):
    """One step's results. docs/grpo.md describes the fields."""

    step: int
    version: int
    reward: float
    logprob_gap: float
    grad_norm: float
    tokens: int
    sync_seconds: float
    handover_seconds: float = 0
    generate_seconds: float
    reward_seconds: float
    train_seconds: float
    sync_bytes: int
    skipped_bytes: int = 0
    sync_gb_per_second: float
    routes: dict[str, int]
    device: str
    metrics: dict[str, float] = {}
