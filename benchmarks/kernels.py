"""The copy kernel alone, on each kind of copy, beside torch's copy_: python -m benchmarks.kernels"""

import numpy as np
import torch
from triton.testing import do_bench

from changeover.kernels.program import checksummer, copier
from changeover.layout.records import region_of
from changeover.plan.copies import copies_of

N = 16384
KINDS = {
    "contiguous": (torch.bfloat16, lambda t: t[:, :N].contiguous()),
    "column slice": (torch.bfloat16, lambda t: t[:, N:]),
    "fp32 to bf16": (torch.float32, lambda t: t[:, N:]),
    "transposed": (torch.bfloat16, lambda t: t[:, N:].t()),
    "misaligned": (torch.bfloat16, lambda t: t[:, 1 : N + 1]),
    "every other column": (torch.bfloat16, lambda t: t[:, ::2]),
}


def measure(dtype, view):
    source = view(torch.randn(N, 2 * N, device="cuda", dtype=dtype))
    target = torch.empty(N, N, device="cuda", dtype=torch.bfloat16)
    copies = list(copies_of("w", (N, N), region_of(source, 0).view, region_of(target, 0).view))
    programs = copier(source.device, [copies]), checksummer(source.device, copies, read_back=False)
    for program in programs:
        program.bind(*(np.array([t.untyped_storage().data_ptr()]) for t in (source, target)))
    calls = [lambda program=program: program.run(0) for program in programs]
    times = [do_bench(call, return_mode="median") for call in calls]
    assert target.equal(source.bfloat16())
    return *times, do_bench(lambda: target.copy_(source), return_mode="median")


if __name__ == "__main__":
    print(f"{N} x {N} on {torch.cuda.get_device_name()}\n{'ms':20}{'copy':>8}{'checksum':>10}{'copy_':>8}")
    for name, kind in KINDS.items():
        print("{:20}{:8.3f}{:10.3f}{:8.3f}".format(name, *measure(*kind)))
