"""The command: start both sides, and show their results."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Annotated

import msgspec
import typer

from changeover.cli.bench.job import PRESETS, Job, Result
from changeover.cli.layouts import parse_layout
from changeover.cli.ranks import Ranks
from changeover.errors import VerificationError

_SIDES = "changeover.cli.bench.sides"
_TIMEOUT = 3600


def bench(
    model: Annotated[
        str,
        typer.Option(
            help=f"One of {', '.join(PRESETS)}; COUNTxKIB for equal tensors; or a config.json, model folder "
            "or hub name. Only its shapes are used."
        ),
    ] = "2000x524",
    trainer: Annotated[str, typer.Option(help="plain (a dict in one process), or fsdp:dp=N.")] = "plain",
    engine: Annotated[str, typer.Option(help="The engine's layout: local:tp=N.")] = "local:tp=1",
    layers: Annotated[int | None, typer.Option(min=1, max=1000, help="Use this many layers.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. [default: GPUs, if there are any]")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed syncs after the first.")] = 9,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run its own code.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each method.")] = False,
) -> None:
    """Time a sync of a model's shapes between two layouts, beside a plain copy of the same bytes."""
    show(measure(job_for(model, trainer, engine, layers, repeats, trust_remote_code), device), as_json)


def job_for(
    model: str, trainer: str, engine: str, layers: int | None, repeats: int, trust_remote_code: bool = False
) -> Job:
    sender = parse_layout(trainer, {"plain": [], "fsdp": ["dp"]}, "--trainer")
    engine_ranks = parse_layout(engine, {"local": ["tp"]}, "--engine").ranks
    return Job(model, layers, trust_remote_code, sender.kind == "fsdp", sender.ranks, engine_ranks, repeats)


def measure(job: Job, device: str | None) -> Iterator[Result]:
    events: SimpleQueue[Result | Exception | None] = SimpleQueue()

    def listen(ranks: Ranks) -> None:
        try:
            for result in ranks.events(Result):
                events.put(result)
            events.put(None)
        except Exception as error:
            events.put(error)

    print(f"Building {job.model} on both sides...", file=sys.stderr)
    # The ranks end first, and that ends their listeners.
    with ThreadPoolExecutor(2, "changeover-bench") as listeners, ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="changeover-"))
        job = msgspec.structs.replace(job, directory=directory)
        for function, size, role in (
            ("train", job.trainer_ranks, "trainer"),
            ("serve", job.engine_ranks, "engine"),
        ):
            ranks = Ranks(
                f"{_SIDES}:{function}", job, size=size, device=device, timeout=_TIMEOUT, role=role, setting=""
            )
            listeners.submit(listen, stack.enter_context(ranks))
        for _ in range(2):
            while (event := events.get()) is not None:  # each listener has a deadline
                if isinstance(event, Exception):
                    raise event
                yield event


def show(results: Iterable[Result], as_json: bool) -> None:
    """Print each result as it comes. Raises at the end if one of them was not exact."""
    wrong = []
    for number, result in enumerate(results):
        wrong += [] if result.exact else [result.method]
        if as_json:
            print(msgspec.json.encode(result).decode(), flush=True)
            continue
        if not number:
            print(f"{result.bytes / 1e9:.2f} GB on {result.device}")
            print(
                f"{'method':34}{'median ms':>11}{'range':>18}{'floor ms':>10}{'x floor':>9}{'GB/s':>8}",
                end="",
            )
            print(f"{'first ms':>10}{'kept MiB':>10}  exact")
        spread = f"{result.min_ms:.1f}-{result.max_ms:.1f}"
        kept = "-" if result.added_mib is None else f"{result.added_mib:.0f}"
        print(
            f"{result.method:34}{result.median_ms:11.1f}{spread:>18}{result.floor_ms:10.1f}"
            f"{result.median_ms / result.floor_ms:9.2f}{result.bytes / result.median_ms / 1e6:8.1f}"
            f"{result.first_ms:10.0f}{kept:>10}  {'yes' if result.exact else 'NO'}",
            flush=True,
        )
    if wrong:
        raise VerificationError(
            f"the engine's weights were wrong after {', '.join(wrong)}; don't use it here"
        )
