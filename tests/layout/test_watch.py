"""The check before every sync. It gives the addresses as they are now, or None if a plan no longer holds."""

import gc
import weakref
from collections import OrderedDict, UserDict

import pytest
import torch
from torch import nn

from changeover.layout.inventory import Inventory
from changeover.layout.watch import Watch

CHANGES = {
    "new data": lambda t: setattr(t, "data", t.clone()),
    "strides": lambda t: t.transpose_(-1, -2),
    "first size": lambda t: t.as_strided_((1, *t.shape[1:]), t.stride()),
    "last size": lambda t: t.as_strided_((*t.shape[:-1], 1), t.stride()),
    "offset": lambda t: t.as_strided_(t.shape, t.stride(), 1),
    "dimensions": lambda t: t.unsqueeze_(-1),
    "dtype": lambda t: setattr(t, "data", t.view(torch.int32)),
    "lazily negated": lambda t: setattr(t, "data", t._neg_view()),
    "released": lambda t: t.untyped_storage().resize_(0),
    "reallocated": lambda t: t.untyped_storage().resize_(1 << 20),
    "shared": lambda t: t.share_memory_() if t.is_cpu else setattr(t, "data", t.cpu()),
    "swapped": lambda t: torch.utils.swap_tensors(t, torch.zeros_like(t)),
}


MOVES = {"new data", "offset", "reallocated", "shared", "swapped"}


def watching(holder, **options):
    inventory = Inventory(holder, **options)
    return Watch(inventory, range(len(inventory.buffers)))


@pytest.mark.parametrize("dimensions", [2, 5, 7])
@pytest.mark.parametrize("name", CHANGES)
def test_every_change_is_seen(device, dimensions, name):
    size = (2,) * dimensions
    held = {f"w{n}": torch.zeros(200, device=device)[: 2**dimensions].view(size).detach() for n in range(600)}
    watch = watching(held)
    before = watch.addresses()
    assert watch.addresses() is before
    CHANGES[name](held["w599"])
    if name in MOVES and held["w599"].device == held["w0"].device:
        assert watch.addresses().tolist() == [tensor.data_ptr() for tensor in held.values()] != list(before)
    else:
        assert watch.addresses() is None


def test_training_freezing_and_modes_are_no_change():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    watch = watching(model)
    before = watch.addresses()
    views = [parameter[1:] for parameter in model.parameters()]
    sum(view.sum() for view in views).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert watch.addresses() is before is not None
    model.requires_grad_(False).eval()
    assert watch.addresses() is before
    with torch.inference_mode(), torch.autocast("cpu"):
        assert watch.addresses() is before
    model[1].bias.data = model[1].bias.data.view(torch.int32)
    assert watch.addresses() is None


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict])
@pytest.mark.parametrize(
    "change",
    [
        "d['a'] = object()",
        "d['a'] = None",
        "d['a'] = d['b']",
        "d['a'] = d['a'].to_sparse()",
        "d['c'] = d['a']",
        "d['c'] = d.pop('a')",
        "del d['a']",
        "d.clear()",
    ],
)
def test_every_change_to_a_mapping_is_seen(kind, change):
    watch = watching(held := kind(a=torch.ones(2), b=torch.ones(2)))
    assert watch.addresses() is not None
    exec(change, {"d": held})
    assert watch.addresses() is None


@pytest.mark.parametrize("attributes", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "m[0]._parameters = {**m[0]._parameters, 'weight': other.weight}",
        "m[1]._buffers = {**m[1]._buffers, 'running_mean': torch.ones(2)}",
        "m._modules = {**m._modules, '0': other}",
        "m._parameters = {'new': other.weight}",
        "m[0]._buffers = {'new': torch.ones(2)}",
        "m[0]._modules = {'new': other}",
        "m[0]._parameters = {}",
        "m[0]._buffers = {}; watch.addresses(); m[0].register_buffer('new', torch.ones(2))",
        "m[0].new = other",
        "m[0].bias = other.bias",
        "m[0] = other",
        "m.new = other.weight",
    ],
)
def test_every_change_to_a_module_is_seen(change, attributes):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    watch = watching(model, attributes=attributes)
    assert watch.addresses() is not None
    exec(change, {"m": model, "other": nn.Linear(2, 2), "torch": torch, "watch": watch})
    assert watch.addresses() is None


def test_it_keeps_no_tensor_alive():
    watch = watching(model := nn.Linear(2, 2))
    assert watch.addresses() is not None
    old = weakref.ref(model.weight), weakref.ref(model.weight.untyped_storage())
    model.weight = nn.Parameter(torch.ones(2, 2))
    gc.collect()
    assert [reference() for reference in old] == [None, None]
