"""Tensors that no sync rewrites: copies of weights are refused, and tables, scales and workspaces aren't."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from changeover import Receiver, Sender
from changeover.engines.base.derived import refuse_derived
from tests.support.processes import fails


class Layer(nn.Module):
    """It is its own loader, with the review that the engines' loaders have."""

    def __init__(self, frozen=(), after_loading=lambda layer: None):
        super().__init__()
        self.proj, self.norm = nn.Linear(8, 12, bias=False), nn.RMSNorm(8)
        self.requires_grad_(False)
        self.frozen, self.after_loading = frozen, after_loading

    def forward(self, weights):
        for name, tensor in weights:
            self.get_parameter(name).copy_(tensor)
        self.after_loading(self)

    def review(self, sources):
        refuse_derived(self, lambda tensor: sources(tensor) is not None, self.frozen)
        return ()


@pytest.fixture
def link(address):
    """link(layer) gives a function that syncs the layer to one value."""
    weights = {"proj.weight": torch.zeros(12, 8), "norm.weight": torch.zeros(8)}
    receivers = []

    def sync(value):
        for tensor in weights.values():
            tensor.fill_(value)
        received = pool.submit(receivers[0].receive)
        try:
            sender.send()
        finally:
            received.exception(30)

    def make(layer):
        receivers.append(Receiver(layer, address, layer, timeout=20, frozen=layer.frozen))
        return sync

    make.weights = weights
    with ThreadPoolExecutor(1) as pool, Sender(weights, address, timeout=20) as sender:
        yield make
    receivers[0].close()


COPIES = {
    "cast": lambda m: m.norm.weight.double(),
    "transposed": lambda m: m.proj.weight.T.contiguous(),
    "gathered": lambda m: m.proj.weight.repeat(4, 1),
    "padded": lambda m: nn.functional.pad(m.proj.weight, (0, 8)),
    "blocked": lambda m: m.proj.weight.view(3, 4, 2, 4).clone(),
    "quantised": lambda m: m.proj.weight[:, ::2].to(torch.uint8),
    "multiplied": lambda m: m.proj.weight * m.norm.weight,
    "in a dict": lambda m: {torch.float64: m.norm.weight.double()},
    "in a helper": lambda m: SimpleNamespace(pair=(m.proj.weight.clone(), None)),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_that_appears_between_syncs_is_refused_before_any_write(link, copy):
    sync = link(layer := Layer())
    sync(1)
    layer.made = COPIES[copy](layer)
    for _ in range(2):
        with fails("no sync rewrites made", "stale"):
            sync(2)
    assert layer.proj.weight.eq(1).all()
    del layer.made
    sync(3)
    assert layer.proj.weight.eq(3).all()


def test_what_does_not_depend_on_the_weights_is_not_refused(link):
    layer = Layer(frozen=("declared",))
    layer.register_buffer("cos_sin_cache", torch.randn(64, 8), persistent=False)
    layer.inv_freq, layer.softmax_scale, layer.head_scales = torch.randn(8), torch.ones(1), torch.ones(3)
    layer.kv_cache, layer.impl = [torch.zeros(64, 8)], SimpleNamespace(_workspace=torch.zeros(96))
    layer.hidden_states, layer.slots, layer.declared = torch.zeros(64, 8), torch.arange(8), torch.ones(8)
    layer.view = layer.proj.weight.data.T
    link(layer)(2)
    assert layer.view.eq(2).all()


def test_a_copy_of_a_frozen_weight_is_not_refused(link):
    del link.weights["proj.weight"]
    layer = Layer(frozen=("proj.weight",))
    layer.proj.made = layer.proj.weight.double()
    link(layer)(2)
    assert layer.norm.weight.eq(2).all()


@pytest.mark.parametrize("renewed", [lambda m: m.norm.weight + 1, lambda m: None], ids=["derived", "dropped"])
def test_a_copy_that_the_loader_renews_is_not_refused(link, renewed):
    layer = Layer(after_loading=lambda m: setattr(m, "made", renewed(m)))
    sync = link(layer)
    for value in (1, 2, 3):
        layer.made = layer.norm.weight + 1
        sync(value)
        assert layer.made is None or layer.made.eq(value + 1).all()
