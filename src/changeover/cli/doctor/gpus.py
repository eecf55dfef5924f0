"""Checks of the GPUs that open no context: which are visible, and who else is on them."""

import csv
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from changeover.cli.doctor.findings import Finding, failure, ok, size, warning
from changeover.errors import ChangeoverError, TimedOutError, some

_BARE_CONTEXT_BYTES = 1 << 30
"""A process that holds less than this on a GPU has done little there but open a context."""


class Gpu(NamedTuple):
    uuid: str
    name: str
    nbytes: int


class Card(NamedTuple):
    """A GPU as nvidia-smi lists it, visible to us or not."""

    uuid: str
    compute_mode: str
    mig: str


class Context(NamedTuple):
    uuid: str
    pid: str
    nbytes: int | None


def visible_gpus() -> list[Gpu]:
    import torch

    if not torch.cuda.is_available():
        return []
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [Gpu(f"GPU-{gpu.uuid}", gpu.name, gpu.total_memory) for gpu in found]


def cards(timeout: float) -> list[Card]:
    return [Card(*row) for row in _ask("--query-gpu=uuid,compute_mode,mig.mode.current", timeout)]


def contexts(timeout: float) -> list[Context]:
    rows = _ask("--query-compute-apps=gpu_uuid,pid,used_memory", timeout)
    return [Context(uuid, pid, int(mib) << 20 if mib.isdecimal() else None) for uuid, pid, mib in rows]


def _ask(query: str, timeout: float) -> list[list[str]]:
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    try:
        command = [program, query, "--format=csv,noheader,nounits"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
    except subprocess.TimeoutExpired:
        raise TimedOutError(f"nvidia-smi hasn't answered in {timeout:g} s.") from None
    if done.returncode:
        raise ChangeoverError(f"nvidia-smi failed: {(done.stdout + done.stderr).strip()[:300]}")
    return [row for row in csv.reader(done.stdout.splitlines(), skipinitialspace=True) if len(row) == 3]


def devices(
    gpus: Sequence[Gpu], on_host: Sequence[Card], setting: str | None, cuda: bool
) -> Iterator[Finding]:
    """`setting` is CUDA_VISIBLE_DEVICES, and `cuda` whether torch was built for it."""
    name = "visible devices"
    listed = [entry for entry in (setting or "").split(",") if entry.strip()]
    if not gpus and not on_host:
        yield ok(name, "There is no GPU, so everything runs on the CPU.")
    elif not cuda:
        yield warning(name, "The host has a GPU, but this torch is a CPU build.", "Install a CUDA build.")
    elif not gpus and setting is None:
        yield failure(
            name,
            "The host has a GPU, but torch can't use it.",
            "Install a build of torch for a CUDA no newer than the one that nvidia-smi shows.",
        )
    elif not gpus or len(listed) > len(gpus):
        yield warning(
            name,
            f"CUDA_VISIBLE_DEVICES is {setting!r:.200}, and torch sees {len(gpus)} of the host's "
            f"{len(on_host)} GPUs. CUDA stops at an entry that it doesn't know, and refuses a repeat.",
            "List each GPU once, by the index or the UUID that `nvidia-smi -L` shows, or unset it.",
        )
    for index, gpu in enumerate(gpus):
        card = next((card for card in on_host if card.uuid == gpu.uuid), None)
        if card is not None and card.compute_mode != "Default":
            yield failure(
                name,
                f"GPU {index} has compute mode {card.compute_mode}, so two processes can't share it.",
                f"Run `nvidia-smi -i {gpu.uuid} -c DEFAULT` as root.",
            )
        else:
            yield ok(name, f"GPU {index} is {gpu.name}, with {size(gpu.nbytes)}: {gpu.uuid}")
    if any(card.mig == "Enabled" for card in on_host):
        yield warning(
            name,
            "A GPU is split with MIG, whose instances can't read each other's memory.",
            "Keep each engine rank in the same instance as a trainer rank, or use whole GPUs.",
        )


def strays(gpus: Sequence[Gpu], found: Sequence[Context]) -> Iterator[Finding]:
    name, numbers = "stray contexts", {gpu.uuid: index for index, gpu in enumerate(gpus)}
    homes: dict[str, Context] = {}
    for context in sorted(found, key=lambda context: context.nbytes or 0):
        homes[context.pid] = context
    stray: dict[int, list[Context]] = defaultdict(list)
    resident: dict[int, list[Context]] = defaultdict(list)
    for context in found:
        if context.uuid in numbers:
            bare = context.nbytes is not None and context.nbytes < _BARE_CONTEXT_BYTES
            away = homes[context.pid].uuid != context.uuid
            (stray if bare and away else resident)[numbers[context.uuid]].append(context)
    for index, held in stray.items():
        yield warning(
            name,
            f"GPU {index} has contexts of processes whose work is on other GPUs: {_listed(held)}.",
            "Call torch.cuda.set_device before any other CUDA call, and load files with map_location.",
        )
    for index, held in resident.items():
        yield warning(
            name,
            f"GPU {index} is in use by {_listed(held)}. A hand-over can't free that memory.",
            "If these are left from an earlier job, end them.",
        )
    if gpus and not stray and not resident:
        yield ok(name, "nvidia-smi shows no process on the visible GPUs.")


def _listed(held: Sequence[Context]) -> str:
    return some([f"pid {c.pid}" + ("" if c.nbytes is None else f" ({size(c.nbytes)})") for c in held], 8)
