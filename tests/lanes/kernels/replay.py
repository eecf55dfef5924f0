"""Compile what `record.py` noted, with no GPU. Triton's interpreter accepts code that this refuses."""

import argparse
import importlib
import os
import pickle
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import MockTensor


def covering(launches):
    """A few of one kernel's, in which each argument has each of its values."""
    left = {pair for launch in launches for pair in launch}
    while left:
        yield (best := max(launches, key=lambda launch: len(left.intersection(launch))))
        left.difference_update(best)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--all", action="store_true", help="compile every launch")
    options, kernels = parser.parse_args(), defaultdict(list)
    target = GPUTarget("cuda", options.capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    with open(os.environ["LAUNCHES"], "rb") as file:
        for module, name, launch in pickle.load(file):
            kernels[module, name].append(launch)
    assert kernels, "the tests launched no kernel"
    for (module, name), launches in kernels.items():
        kernel = getattr(importlib.import_module(module), name)
        launches = launches if options.all else list(covering(launches))
        for launch in launches:
            given = {key: MockTensor(x) if isinstance(x, torch.dtype) else x for key, x in launch}
            if "NATIVE" in given:
                given["NATIVE"] = options.capability >= 89
            assert kernel.warmup(grid=(1,), **given).asm["cubin"]
        print(f"Triton {triton.__version__} compiled {module}.{name} in {len(launches)} ways", flush=True)


if __name__ == "__main__":
    main()
