"""Checks of the host: its limits, its temporary space and the allocator's settings."""

import os
import re
import resource
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from changeover.cli.doctor.findings import Finding, failure, ok, size, warning

_DESCRIPTORS = 4096
"""An engine rank is lent one for each GiB that it reads from each trainer rank, and has a socket to each."""
_SHM_BYTES = _TEMPORARY_BYTES = _LOCKED_BYTES = 1 << 30


def allocator(environment: Mapping[str, str]) -> Iterator[Finding]:
    name = "allocator"
    found = []
    for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        settings = re.sub(r"\s", "", environment.get(variable, "")).split(",")
        if "expandable_segments:True" in settings:
            found.append(
                warning(
                    name,
                    f"{variable} has expandable_segments:True. Such memory can't be shared, so a sync "
                    "from it is staged, at 2 to 3 times the cost. SGLang's memory saver refuses the setting.",
                    "Set it for the trainer alone, and give connect the optimizer or adopt the model into an "
                    "Arena, which is shared whatever the setting.",
                )
            )
        if "backend:cudaMallocAsync" in settings:
            found.append(
                warning(
                    name,
                    f"{variable} has backend:cudaMallocAsync. A sync from such memory is staged, and "
                    "Arena.region doesn't work.",
                    f"Take backend: out of {variable}.",
                )
            )
    if environment.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        found.append(
            warning(
                name,
                "PYTORCH_NO_CUDA_MEMORY_CACHING is set, so each tensor is shared on its own, and "
                "Arena.region captures nothing.",
                "Unset it.",
            )
        )
    yield from found or [ok(name, "No setting is in the way.")]


def descriptors() -> Iterator[Finding]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= _DESCRIPTORS:
        yield ok("descriptors", f"A process may open {soft:,}.")
        return
    raisable = hard == resource.RLIM_INFINITY or hard >= _DESCRIPTORS
    yield warning(
        "descriptors",
        f"A process may open {soft:,}. A sync takes one for each rank that it meets, and one for each GiB "
        "of an arena that it reads.",
        f"Run `ulimit -n {_DESCRIPTORS}` first."
        if raisable
        else "Raise the hard limit: --ulimit nofile=65536 for Docker, or in /etc/security/limits.conf.",
    )


def shared_memory(path: str = "/dev/shm") -> Iterator[Finding]:
    remedy = "Start the container with --shm-size=16g, or in Kubernetes mount a Memory emptyDir there."
    others = "changeover doesn't use it, but NCCL, data loaders and the engines do."
    if not os.access(path, os.W_OK):
        yield warning("/dev/shm", f"It is missing or read-only. {others}", remedy)
    elif (free := shutil.disk_usage(path).free) < _SHM_BYTES:
        yield warning("/dev/shm", f"It has {size(free)} free. {others}", remedy)
    else:
        yield ok("/dev/shm", f"It has {size(free)} free.")


def temporary_space() -> Iterator[Finding]:
    name, remedy = "temporary files", "Point TMPDIR at a local disk, the same for the trainer and the engine."
    try:
        folder = tempfile.gettempdir()
    except OSError as error:
        yield failure(name, f"{error}. Ranks meet in a temporary folder.", remedy)
        return
    free, wanted = shutil.disk_usage(folder).free, os.environ.get("TMPDIR")
    if wanted and os.path.abspath(wanted) != folder:
        yield warning(name, f"TMPDIR is {wanted}, which can't be written to, so {folder} is used.", remedy)
    elif free < _TEMPORARY_BYTES:
        yield warning(name, f"{folder} has {size(free)} free. An arena on the CPU sleeps there.", remedy)
    else:
        yield ok(name, f"{folder} has {size(free)} free.")


def pinning(gpu_bytes: int, root: Path = Path("/")) -> Iterator[Finding]:
    """`gpu_bytes` is the memory of all visible GPUs."""
    room, locked = _available(root), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if room is not None and room < gpu_bytes:
        yield warning(
            "pinning",
            f"The host has {size(room)} available and the GPUs hold {size(gpu_bytes)}. Whatever is offloaded "
            "is pinned on the host, and a process that pins too much may be killed.",
            "Keep the trainer's state below that, offload less, or raise the container's memory limit.",
        )
    elif room is not None:
        yield ok("pinning", f"The host has {size(room)} available for what is offloaded.")
    if gpu_bytes and locked != resource.RLIM_INFINITY and locked < _LOCKED_BYTES:
        yield warning(
            "pinning",
            f"A process may lock {size(locked)}. NCCL over InfiniBand needs more.",
            "For jobs across hosts, run `ulimit -l unlimited`, or give Docker --ulimit memlock=-1.",
        )


def _available(root: Path) -> int | None:
    """The least of what the kernel has, and the limit of each control group that we are in."""
    found = [int(kib) << 10 for kib in re.findall(r"MemAvailable:\s+(\d+)", _text(root / "proc/meminfo"))]
    groups = root / "sys/fs/cgroup"
    files = [groups / "memory.max", groups / "memory/memory.limit_in_bytes"]
    for own in re.findall(r"^0::/(.+)$", _text(root / "proc/self/cgroup"), re.MULTILINE):
        files += [groups / folder / "memory.max" for folder in (Path(own), *Path(own).parents)]
    return min(found + [int(text) for file in files if (text := _text(file)).isdecimal()], default=None)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
