"""The options of `changeover doctor`, the order of its checks, and its output."""

import math
import os
import textwrap
from collections.abc import Iterator
from typing import Annotated

import msgspec
from typer import Exit, Option

from changeover.cli.doctor import gpus, host, nixl, packages, systems
from changeover.cli.doctor.findings import Finding, failure, warning
from changeover.cli.doctor.sharing import sharing
from changeover.cli.doctor.systems import Setup
from changeover.cli.grpo.engines import KINDS
from changeover.cli.layouts import parse_layout
from changeover.errors import ChangeoverError, describe

_INDENT = " " * 26
_START_UP = 30
"""Engines compile kernels and capture graphs, so a check that starts one gets this many timeouts."""


def doctor(
    as_json: Annotated[bool, Option("--json", help="Print a JSON list of the findings.")] = False,
    timeout: Annotated[float, Option(min=1, max=1e6, help="Seconds that one check may take.")] = 60,
    engine: Annotated[
        str | None,
        Option(help="Also start this engine, such as sglang:tp=8, and hand changed weights over to it."),
    ] = None,
    model: Annotated[
        str | None, Option(help="With --engine: a folder or a hub name.", show_default="a small random MoE")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    megatron: Annotated[
        bool, Option("--megatron", help="Also sync and offload a small model of TransformerEngine's layers.")
    ] = False,
    fsdp1: Annotated[
        bool, Option("--fsdp1", help="Also sync and offload a small model under FSDP1.")
    ] = False,
    deepspeed: Annotated[bool, Option("--deepspeed", help="The same under DeepSpeed's ZeRO-3.")] = False,
) -> None:
    """Check this machine, and give a remedy for each finding. Exits with 1 if something can't work."""
    if math.isnan(timeout):
        raise ChangeoverError("--timeout must be a number.")
    if engine is None and (model is not None or trust_remote_code):
        raise ChangeoverError("--model and --trust-remote-code are for the engine check. Give --engine too.")
    patience, rollouts = _START_UP * timeout, None
    if engine is not None:
        layout = parse_layout(engine, {kind: ["tp"] for kind in KINDS}, "--engine")
        rollouts = Setup(
            model=model and os.path.expanduser(model),
            engine=layout.kind,
            tp=layout.ranks,
            trust_remote_code=trust_remote_code,
            timeout=patience,
        )
    asked = {"megatron": megatron, "fsdp1": fsdp1, "deepspeed": deepspeed}
    trainers, findings = [Setup(trainer=name, timeout=patience) for name in asked if asked[name]], []
    for finding in examine(timeout, rollouts, trainers):
        findings.append(finding)
        if not as_json:
            _show(finding)
    failures, warnings = (sum(f.level == level for f in findings) for level in ("failure", "warning"))
    print(
        msgspec.json.encode(findings).decode()
        if as_json
        else f"\nFailures: {failures}. Warnings: {warnings}."
    )
    if failures:
        raise Exit(1)


def examine(timeout: float, engine: Setup | None, trainers: list[Setup]) -> Iterator[Finding]:
    import torch

    cards, contexts, visible = [], None, []
    try:
        cards, contexts = gpus.cards(timeout), gpus.contexts(timeout)  # before the trials open their own
    except (ChangeoverError, OSError) as error:
        yield warning("driver", str(error), "Run nvidia-smi yourself; the driver may need reloading.")
    try:
        visible = gpus.visible_gpus()
    except RuntimeError as error:
        yield failure("driver", describe(error), "Check CUDA_VISIBLE_DEVICES and the driver's version.")
    yield from packages.libraries(bool(visible))
    yield from gpus.devices(visible, cards, os.environ.get("CUDA_VISIBLE_DEVICES"), bool(torch.version.cuda))
    if cards and contexts is not None:
        yield from gpus.strays(visible, contexts)
    yield from host.allocator(os.environ)
    yield from host.shared_memory()
    yield from host.temporary_space()
    yield from host.descriptors()
    yield from host.pinning(sum(gpu.nbytes for gpu in visible))
    yield from packages.engines(os.environ)
    yield from packages.trainers()
    yield from sharing(["cpu"], timeout)
    if uuids := [gpu.uuid for gpu in visible]:
        yield from sharing(uuids, timeout)
    if len(uuids) > 1:
        yield from sharing(uuids, timeout, narrow=True)
    yield from nixl.check(uuids, timeout)
    for trainer in trainers:
        yield from systems.trainer(trainer, len(uuids))
    if engine is not None:
        yield from systems.engine(engine, len(uuids))


def _show(finding: Finding) -> None:
    first = f"{finding.level:9}{finding.check:17}"
    for indent, text in ((first, finding.text), (_INDENT, finding.remedy and f"Remedy: {finding.remedy}")):
        if text:
            wrapper = textwrap.TextWrapper(
                100, indent, _INDENT, break_long_words=False, break_on_hyphens=False
            )
            print(wrapper.fill(text), flush=True)
