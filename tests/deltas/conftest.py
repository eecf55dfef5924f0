import pytest
import torch

from changeover.deltas import page
from changeover.kernels import program
from tests.support.checksums import ON_GPU, TRITON


@pytest.fixture(params=["host", TRITON])
def place(request, monkeypatch):
    if request.param == "triton" and ON_GPU:
        return torch.device("cuda:0")
    if request.param == "triton":
        monkeypatch.setattr(program, "_on_host", program._with_triton)
        monkeypatch.setattr(page, "_with_triton", lambda device: True)
    return torch.device("cpu")
