import pytest
import torch

from changeover.kernels import host, program
from tests.support.checksums import ON_GPU


@pytest.fixture
def place(request, monkeypatch):
    """The device for "triton", for "host", or for "torch", which is the host with no C compiler."""
    if request.param == "torch":
        monkeypatch.setattr(host, "host_kernel", lambda: None)
    elif request.param == "triton" and ON_GPU:
        return torch.device("cuda:0")
    elif request.param == "triton":
        monkeypatch.setattr(program, "_on_host", program._with_triton)
    return torch.device("cpu")
