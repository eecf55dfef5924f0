import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # it must be set before Triton is imported

pytest.register_assert_rewrite("tests.support")


def pytest_collection_modifyitems(config, items):
    """Without a GPU its tests aren't selected. `pytest -m gpu` then finds no test, and fails."""
    if not torch.cuda.is_available():
        unfit = [item for item in items if item.get_closest_marker("gpu")]
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=unfit)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["direct", "staged"])
def route(request):
    return request.param


@pytest.fixture
def address(tmp_path):
    return str(tmp_path / "sync")
