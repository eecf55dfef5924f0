"""The installed cuda-bindings takes every driver call as changeover makes it. No GPU is needed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver

import changeover
from changeover.memory import cuda

CALLS = """
import mmap, os
import torch
from changeover.memory import cuda, pinned, virtual

torch.cuda.init, torch.cuda.device_count = lambda: None, lambda: 1
gpu = torch.device("cuda", 3)
raw = cuda.export_handle(4096)
print("exported", raw.hex())
print("opened", cuda.open_handle(gpu, raw))
print("id", cuda.allocation_id(1000))
cuda.close_handle(gpu, 4096), cuda.in_use(), cuda.memory(gpu), cuda.allocation_at(4096)
cuda.free(gpu, cuda.allocate(gpu, 512)), cuda.pin(gpu, 4096, 512), cuda.unpin(gpu, 4096)
fence = cuda.Fence(gpu)
fence.record(all_streams=True), fence.record_on(cuda.copy_stream(gpu))
assert fence.passed()

address, handle = virtual.reserve(512), virtual.create(gpu, 512)
virtual.map_at(gpu, address, 512, handle, writable=False)
virtual.release(virtual.handle_from(virtual.export(handle)))
virtual.map_at(gpu, address, 512, handle)
virtual.unmap(address, 512), virtual.unreserve(address, 512)
cuda.call("cuMemcpyAsync", int(cuda.call("cuMemHostAlloc", 512, 0)), 4096, 512, cuda.copy_stream(gpu))
pinned._unpin(os.getpid(), gpu, 4096, mmap.mmap(-1, 512))
cuda.call("cuCtxSynchronize")
"""


def test_every_name_in_the_source_exists():
    """Some are looked up where an AttributeError is taken for an old driver, and would fail quietly."""
    source = "\n".join(path.read_text() for path in Path(changeover.__file__).parent.rglob("*.py"))
    names = set(
        re.findall(r'(?:call\(\s*"|(?:driver|bindings\(\))\.)((?:cu[A-Z]|CU)\w+)(?:\.(CU\w+))?', source)
    )
    attributes = re.findall(r'attribute\(\w+, "([A-Z_]+)"', source)
    names |= {("CUdevice_attribute", f"CU_DEVICE_ATTRIBUTE_{name}") for name in attributes}
    assert attributes and {("cuMemcpyAsync", ""), ("CUresult", "CUDA_ERROR_NOT_READY")} <= names
    assert not [name for name, _ in names if not hasattr(driver, name)]
    assert not [member for name, member in names if member and not hasattr(getattr(driver, name), member)]


def test_handles_and_structures_reach_the_driver(tmp_path):
    stand_in = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", stand_in], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", CALLS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    handle = bytes(255 - n if n % 2 else 0 for n in range(64)).hex()  # a C string would end at its first byte
    assert sorted(done.stdout.splitlines()) == [  # the numbers are those of cuda.h
        "access at=1:3 flags=1",
        "access at=1:3 flags=3",
        "create 512 type=1 handles=1 at=1:3 rdma=1",
        f"exported {handle}",
        "id 1007",
        "import 42 type=1",
        f"open flags=1 {handle}",
        f"opened {1 << 46}",
    ]


@pytest.mark.parametrize("nbytes", [0, 63, 65])
def test_a_handle_of_another_size_is_refused(nbytes):
    with pytest.raises(changeover.ChangeoverError, match=f"has 64 bytes, and this one has {nbytes}"):
        cuda.open_handle(torch.device("cuda", 0), bytes(nbytes))
