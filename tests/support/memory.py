"""Memory as the kernel and the driver see it, and a way to run out of it."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import torch

MIB = 1 << 20


def in_use(device):
    """On the CPU, this process's shared pages. On a GPU, all that is in use on the card."""
    if device == "cpu":
        return int(re.search(r"RssShmem:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def memfds():
    """How many mappings and descriptors this process has of our shared memory."""
    links = []
    for fd in os.listdir("/proc/self/fd"):
        if os.path.lexists(path := f"/proc/self/fd/{fd}"):
            links.append(os.readlink(path))
    return " ".join([Path("/proc/self/maps").read_text(), *links]).count("memfd:changeover")


@contextmanager
def creations_fail(device, after):
    """The kernel or the driver gives memory `after` times, and then has none."""
    from changeover.memory import cuda, host, virtual

    owner, name = (host, "memfd") if device == "cpu" else (virtual, "create")
    real, calls = getattr(owner, name), []

    def create(*arguments, **options):
        calls.append(None)
        if len(calls) <= after:
            return real(*arguments, **options)
        if device == "cpu":
            raise OSError(12, os.strerror(12))
        raise cuda.DriverError("cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY")

    setattr(owner, name, create)
    try:
        yield
    finally:
        setattr(owner, name, real)


@contextmanager
def saves():
    """The bytes of each copy to the host that is made in the block."""
    from changeover.memory.gpu_chunk import GpuChunk
    from changeover.memory.host_chunk import HostChunk

    sizes, real = [], {kind: kind.save for kind in (GpuChunk, HostChunk)}
    for kind in real:
        kind.save = lambda self: (sizes.append(self.used), real[type(self)](self))
    try:
        yield sizes
    finally:
        for kind, save in real.items():
            kind.save = save
