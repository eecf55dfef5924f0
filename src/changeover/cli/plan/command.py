"""The options of `changeover plan`, and the order of its work."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from changeover.cli.bench.job import PRESETS
from changeover.cli.layouts import parse_layout
from changeover.cli.plan.units import quantity
from changeover.errors import ChangeoverError

MAX_GPUS = 4096
_QUIET_SECONDS = 5


def plan(
    model: Annotated[
        str, Argument(help=f"{', '.join(PRESETS)}; or a config.json, model folder or hub name.")
    ],
    trainer: Annotated[
        str, Option(help="megatron:tp=,pp=,vp=,cp=,ep=,etp=,first=,last= or fsdp:dp=")
    ] = "fsdp",
    engine: Annotated[str, Option(help="sglang:tp=,ep= or vllm:tp=,ep=")] = "sglang:tp=1",
    gpus: Annotated[int, Option(min=1, max=MAX_GPUS, help="The trainer and the engines share them all.")] = 8,
    gpus_per_host: Annotated[int, Option(min=1, max=MAX_GPUS, help="Joined by NVLink.")] = 8,
    gpu_memory: Annotated[str, Option(help="Of each GPU.")] = "80GB",
    reserve: Annotated[
        str, Option(help="On each GPU, for contexts, NCCL and the engine's activations.")
    ] = "8GB",
    nvlink: Annotated[str, Option(help="Into or out of one GPU.")] = "400GB/s",
    network: Annotated[str, Option(help="Into or out of one host.")] = "3200Gb/s",
    pcie: Annotated[str, Option(help="Between one GPU and its host.")] = "50GB/s",
    copy: Annotated[str, Option(help="Within one GPU.")] = "1500GB/s",
    context: Annotated[
        int, Option(min=1, max=1 << 30, help="Tokens in a sequence. It matters if attention has a window.")
    ] = 8192,
    layers: Annotated[int | None, Option(min=1, max=1000, help="Use this many layers.")] = None,
    picture: Annotated[Path | None, Option(help="Draw the traffic into this .svg file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
) -> None:
    """Work out a deployment's traffic, memory and time. It needs no GPU and no weights."""
    from changeover.cli.plan import display, engines, estimate, traffic, trainers
    from changeover.cli.plan.model import Model
    from changeover.layout.boxes import volume
    from changeover.layout.records import itemsize
    from changeover.plan.manifest import Manifest

    sender = parse_layout(trainer, trainers.KINDS, "--trainer", MAX_GPUS)
    receiver = parse_layout(engine, engines.KINDS, "--engine", MAX_GPUS)
    hardware = estimate.Hardware(
        gpus=gpus,
        gpus_per_host=gpus_per_host,
        gpu_memory=int(quantity("--gpu-memory", gpu_memory)),
        reserve=int(quantity("--reserve", reserve, least=0)),
        copy=quantity("--copy", copy, rate=True),
        nvlink=quantity("--nvlink", nvlink, rate=True),
        network=quantity("--network", network, rate=True),
        pcie=quantity("--pcie", pcie, rate=True),
    )
    if picture is not None:
        picture = picture.expanduser()
        if picture.suffix.lower() != ".svg" or not picture.parent.is_dir():
            raise ChangeoverError(f"--picture {picture}: name an .svg file in a folder that exists.")

    print("Reading the model's shapes", file=sys.stderr, flush=True)
    shapes = Model(model, layers, trust_remote_code)
    described = engines.Described(shapes, receiver, gpus)
    ranks = trainers.ranks_of(shapes, sender, gpus)
    weights = [
        sum(volume(box) * itemsize(tensor.spec.dtype) for tensor, box in described.held(rank))
        for rank in range(described.tp)
    ]
    memory = estimate.memory_of(ranks, weights, shapes.cache_bytes(described.tp, context), context, hardware)
    with _progress(gpus) as advance:
        manifest = Manifest.of([rank.layout for rank in ranks])
        found = traffic.measure(manifest, described.layout, described.tp, gpus, gpus_per_host, advance)
    links, total = estimate.links_of(found, hardware), sum(tensor.nbytes for tensor in shapes.tensors)
    peers, kept = estimate.network_needs(found, gpus_per_host)
    outcome = estimate.Outcome(
        model=model,
        tensors=shapes.count,
        model_bytes=total,
        replicas=gpus // described.tp,
        hardware=hardware,
        sent=found.matrix.sum(1).tolist(),
        received=found.matrix.sum(0).tolist(),
        links=links,
        network_bytes=max((link.bytes for link in links if link.name.startswith("network")), default=0),
        network_lower_bound=found.bound,
        network_peers=peers,
        network_memory=kept,
        memory=memory,
        estimated_seconds=estimate.times_of(found, ranks, total, hardware),
    )
    print(msgspec.json.encode(outcome).decode() if as_json else display.text(outcome))
    if picture is not None:
        try:
            picture.write_text(display.picture(outcome, found.matrix), encoding="utf-8")
        except OSError as error:
            raise ChangeoverError(f"Can't write --picture {picture}: {error.strerror}.") from None


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    console, done, said = Console(stderr=True), 0, time.monotonic()
    if console.is_interactive:
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("Tracing and planning", total=total)
            yield lambda: bar.advance(task)
        return

    def advance() -> None:
        nonlocal done, said
        done += 1
        if done == total or time.monotonic() - said > _QUIET_SECONDS:
            said = time.monotonic()
            print(f"Planned {done} of {total} engine ranks", file=sys.stderr, flush=True)

    yield advance
