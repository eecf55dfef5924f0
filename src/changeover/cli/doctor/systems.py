"""The checks that start a real engine or a real trainer, each in trainer ranks of its own."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from changeover.cli.doctor.findings import Finding, failure, ok, warning
from changeover.cli.ranks import Ranks
from changeover.errors import ChangeoverError

T = TypeVar("T")
_ROUNDING = 3
"""How much larger than a freshly started engine's the gap may get, from rounding alone."""
_STALE_SHARE = 0.05
"""Or this share of the gap that stale weights would give."""


class Setup(msgspec.Struct, kw_only=True):
    model: str | None = None
    """None for the sample, which rank 0 saves in `folder`."""
    folder: str = ""
    engine: str = ""
    trainer: str = ""
    tp: int = 1
    trust_remote_code: bool = False
    timeout: float


class Gaps(msgspec.Struct):
    """Mean differences between the engine's log-probabilities and the trainer's, after one hand-over."""

    gap: float
    fresh: float
    """Before any sync."""
    stale: float
    """If the hand-over had changed nothing."""
    routes: list[str]
    fallback: int


class Exact(msgspec.Struct):
    tensors: int
    layers: str


def engine(setup: Setup, gpus: int) -> Iterator[Finding]:
    try:
        found = _run("rollouts", setup, max(gpus, 2), Gaps)
    except ChangeoverError as error:
        yield failure(setup.engine, str(error), "Follow that message, and the engine's log above.")
    else:
        yield judge(setup, found)


def judge(setup: Setup, steps: Sequence[Gaps]) -> Finding:
    what = f"{setup.model or 'A sample mixture of experts'} at TP{setup.tp}"
    for number, step in enumerate(steps, 1):
        allowed = _ROUNDING * step.fresh + _STALE_SHARE * step.stale
        figures = (
            f"{what}: after hand-over {number}, log-probabilities are {step.gap:.2g} from the trainer's. At "
            f"the start they were {step.fresh:.2g}, and stale weights would give {step.stale:.2g}."
        )
        if not step.gap <= allowed:
            return failure(
                setup.engine,
                figures,
                "Don't train with this set-up: its sleep or its kernels keep something that a sync doesn't "
                "renew. Try another kernel back end, or no CUDA graphs.",
            )
        if step.stale <= allowed:
            return warning(
                setup.engine,
                f"{figures} That is too close to tell them apart.",
                "See why the engine disagrees with transformers on this model, or try another --model.",
            )
    routes = ", ".join(sorted({route for step in steps for route in step.routes}))
    slow = f", and {steps[-1].fallback} tensors through its loader" if steps[-1].fallback else ""
    return ok(setup.engine, f"{figures} Routes: {routes}{slow}.")


def trainer(setup: Setup, gpus: int) -> Iterator[Finding]:
    name = setup.trainer
    ranks = min(1 << gpus.bit_length() - 1, 8) if gpus else 2  # they have to divide the experts
    try:
        (found,) = _run(name if name == "megatron" else "flat", setup, ranks, Exact)
    except ChangeoverError as error:
        yield failure(name, str(error), "Follow that message, and the ranks' output above.")
    else:
        text = f"{found.tensors} tensors from {ranks} ranks of {found.layers}"
        yield ok(name, f"{text}: exact when loaded, and after an optimizer step and an offload.")


def _run(module: str, setup: Setup, size: int, kind: type[T]) -> list[T]:
    with tempfile.TemporaryDirectory(prefix="changeover-") as folder:
        job, function = msgspec.structs.replace(setup, folder=folder), f"changeover.cli.doctor.{module}:check"
        with Ranks(function, job, size=size, timeout=setup.timeout) as ranks:
            return list(ranks.events(kind))
