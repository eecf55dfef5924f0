"""A pytest plugin that notes how tests launch kernels in Triton's interpreter, for `replay.py`."""

import os
import pickle

import pytest
import torch


def typical(value):
    """Triton compiles for a tensor's dtype, and for whether a number is 1 or a multiple of 16."""
    if isinstance(value, torch.Tensor):
        return value.dtype
    return value if value == 1 else 17 if value % 16 else 16


@pytest.fixture(scope="session", autouse=True)
def record_launches():
    from triton.runtime.interpreter import InterpretedFunction  # once conftest.py has turned it on

    run, launches = InterpretedFunction.run, set()

    def recording(kernel, *arguments, grid, warmup, **options):
        hints = kernel.fn.__annotations__
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        given = {name: x if hints[name].__name__ == "constexpr" else typical(x) for name, x in given.items()}
        launches.add((kernel.fn.__module__, kernel.fn.__name__, tuple((given | options).items())))
        return run(kernel, *arguments, grid=grid, warmup=warmup, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "run", recording)
        yield
    with open(os.environ["LAUNCHES"], "wb") as file:
        pickle.dump(sorted(launches, key=str), file)
