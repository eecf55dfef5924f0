"""The options of `changeover doctor`, the order of its checks, and its output."""

import math
import os
import textwrap
from collections.abc import Iterator
from typing import Annotated

import msgspec
from typer import Exit, Option

from changeover.cli.doctor import gpus, host, packages
from changeover.cli.doctor.findings import Finding, failure, warning
from changeover.cli.doctor.sharing import sharing
from changeover.errors import ChangeoverError, describe

_INDENT = " " * 26


def doctor(
    as_json: Annotated[bool, Option("--json", help="Print a JSON list of the findings.")] = False,
    timeout: Annotated[float, Option(min=1, max=1e6, help="Seconds that one check may take.")] = 60,
) -> None:
    """Check this machine, and give a remedy for each finding. Exits with 1 if something can't work."""
    if math.isnan(timeout):
        raise ChangeoverError("--timeout must be a number.")
    findings = []
    for finding in examine(timeout):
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


def examine(timeout: float) -> Iterator[Finding]:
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
    yield from sharing(["cpu"], timeout)
    if uuids := [gpu.uuid for gpu in visible]:
        yield from sharing(uuids, timeout)
    if len(uuids) > 1:
        yield from sharing(uuids, timeout, narrow=True)


def _show(finding: Finding) -> None:
    first = f"{finding.level:9}{finding.check:17}"
    for indent, text in ((first, finding.text), (_INDENT, finding.remedy and f"Remedy: {finding.remedy}")):
        if text:
            wrapper = textwrap.TextWrapper(
                100, indent, _INDENT, break_long_words=False, break_on_hyphens=False
            )
            print(wrapper.fill(text), flush=True)
