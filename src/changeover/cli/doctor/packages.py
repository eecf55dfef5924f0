"""Checks of what is installed. They import no engine or trainer."""

import platform
from collections.abc import Iterator, Mapping
from importlib import metadata, util

from changeover.cli.doctor.findings import Finding, failure, ok, warning
from changeover.engines.base.hooks import UNCHECKED
from changeover.engines.base.releases import CHECKED, TRAINERS

_PLUGINS = {
    "sglang": ("sglang.srt.plugins", "SGLANG_PLUGINS"),
    "vllm": ("vllm.general_plugins", "VLLM_PLUGINS"),
}
"""Each engine's entry-point group, and the variable that limits which plugins it loads."""


def libraries(gpus: bool) -> Iterator[Finding]:
    import torch

    yield ok("libraries", f"Python {platform.python_version()}, torch {torch.__version__}")
    for package, module in (("triton", "triton"), ("cuda-bindings", "cuda.bindings")) if gpus else ():
        if util.find_spec(module.partition(".")[0]) is None or util.find_spec(module) is None:
            yield failure("libraries", f"GPUs need {package}, which is missing.", f"pip install {package}")


def trainers() -> Iterator[Finding]:
    found = []
    for package, checked in TRAINERS.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
        if version.partition("+")[0] in checked:
            found.append(f"{package} {version}")
            continue
        trial = f"set {UNCHECKED}=1 to try this one" if package == "verl" else "run this with --megatron"
        yield warning(
            "trainers",
            f"{package} {version} hasn't been checked with this release of changeover.",
            f"Install {package}=={checked[-1]}, or {trial}.",
        )
    if found:
        yield ok("trainers", ", ".join(found))


def engines(environment: Mapping[str, str]) -> Iterator[Finding]:
    name = "engines"
    for package, (group, variable) in _PLUGINS.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            yield ok(name, f"{package} isn't in this environment.")
            continue
        allowed, checked = environment.get(variable), CHECKED[package]
        if package == "sglang":  # to which an empty list means all, and not none
            allowed = allowed or None
        if "changeover" not in metadata.entry_points(group=group).names:
            yield failure(
                name,
                f"{package} {version} won't find changeover's plugin.",
                "Install changeover into this environment with pip; being on PYTHONPATH isn't enough.",
            )
        elif allowed is not None and "changeover" not in map(str.strip, allowed.split(",")):
            yield failure(name, f"{variable} leaves changeover out.", f"Add it to {variable}, or unset that.")
        elif version.partition("+")[0] not in checked:
            yield warning(
                name,
                f"{package} {version} hasn't been checked with this release of changeover.",
                f"Install {package}=={checked[-1]}, or start the engine with {UNCHECKED}=1 to try this one.",
            )
        else:
            yield ok(name, f"{package} {version} is installed, with changeover's plugin.")
