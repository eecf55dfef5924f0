"""Checks of what is installed. They import no engine or trainer."""

import platform
from collections.abc import Iterator, Mapping
from importlib import metadata, util

from changeover.cli.doctor.findings import Finding, failure, ok, warning
from changeover.engines.base.hooks import Hooks
from changeover.engines.supported import ENGINES
from changeover.frameworks.slime import releases as slime
from changeover.frameworks.trl.private import HOOKS as TRL
from changeover.frameworks.verl.releases import HOOKS as VERL

_TRIED = {
    "megatron-core": ("0.19.2", "--megatron"),
    "megatron-bridge": ("0.6.2", "--megatron"),
    "transformer-engine": ("2.21.0", "--megatron"),
    "deepspeed": ("0.20.4", "--deepspeed"),
}
"""Each trainer's checked release, and the option that tries another."""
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
    for package, (tried, option) in _TRIED.items():
        if (version := installed(package)) is None:
            continue
        if version.partition("+")[0] == tried:
            found.append(f"{package} {version}")
            continue
        yield warning(
            "trainers",
            f"{package} {version} hasn't been checked with this release of changeover.",
            f"Run this with {option}, or install {package}=={tried}.",
        )
    if found:
        yield ok("trainers", ", ".join(found))
    for hooks in (VERL, TRL):
        if installed(hooks.package) is not None:
            yield from _hooks("trainers", hooks)
    if (package_folder := slime.location()) is not None:
        if reason := slime.misfit():
            yield failure("trainers", reason, slime.REMEDY)
        else:
            yield ok("trainers", f"The slime in {package_folder} has every hook.")


def engines(environment: Mapping[str, str]) -> Iterator[Finding]:
    name = "engines"
    for package, (group, variable) in _PLUGINS.items():
        if (version := installed(package)) is None:
            yield ok(name, f"{package} isn't in this environment.")
            continue
        allowed = environment.get(variable)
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
        else:
            yield from _hooks(name, ENGINES[package])


def _hooks(name: str, hooks: Hooks) -> Iterator[Finding]:
    release = hooks.installed
    if reason := hooks.misfit():
        yield failure(name, reason.removesuffix(f" {hooks.remedy}"), hooks.remedy)
    elif reasons := list(hooks.problems(release)):
        yield from (warning(name, one.removesuffix(f" {hooks.remedy}"), hooks.remedy) for one in reasons)
    elif newer := hooks.warning(release):
        yield warning(name, newer, "Try it with changeover doctor --engine, or with a short job.")
    else:
        yield ok(name, f"{hooks.package} {release.version} is installed, and has every hook.")


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
