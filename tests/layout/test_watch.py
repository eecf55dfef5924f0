import sys
from collections import OrderedDict, UserDict

import pytest
import torch

from changeover.layout.fingerprint import Fingerprint, Seal

CHANGES = {
    "new data": lambda t: setattr(t, "data", t.clone()),
    "strides": lambda t: t.transpose_(-1, -2),
    "first size": lambda t: t.as_strided_((1, *t.shape[1:]), t.stride()),
    "last size": lambda t: t.as_strided_((*t.shape[:-1], 1), t.stride()),
    "offset": lambda t: t.as_strided_(t.shape, t.stride(), 1),
    "dimensions": lambda t: t.unsqueeze_(-1),
    "dtype": lambda t: setattr(t, "data", t.view(torch.int32)),
    "released": lambda t: t.untyped_storage().resize_(0),
    "reallocated": lambda t: t.untyped_storage().resize_(1 << 20),
    "shared": lambda t: t.share_memory_() if t.is_cpu else setattr(t, "data", t.cpu()),
    "swapped": lambda t: torch.utils.swap_tensors(t, torch.zeros_like(t)),
}


def tensors(dimensions, device):
    size = (2,) * dimensions
    return [torch.zeros(200, device=device)[: 2**dimensions].view(size).detach() for _ in range(3)]


@pytest.mark.parametrize("dimensions", [2, 5, 7])
def test_every_change_is_seen(device, dimensions):
    for name, change in CHANGES.items():
        held = tensors(dimensions, device)
        fingerprint = Fingerprint(held)
        assert fingerprint.matches(held), "this torch doesn't get the fast check"
        assert fingerprint.matches_itself() == (dimensions <= 5)
        change(held[1])
        assert not fingerprint.matches(held) and not fingerprint.matches_itself(), name


def test_training_and_further_references_are_no_change():
    held = [torch.nn.Parameter(torch.ones(3)) for _ in range(3)]
    fingerprint = Fingerprint(held)
    views = [parameter[1:] for parameter in held]
    sum(views).sum().backward()
    torch.optim.SGD(held, lr=1).step()
    assert fingerprint.matches(held)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
@pytest.mark.parametrize(
    "change",
    [
        "d['a'] = object()",
        "d['c'] = None",
        "del d['a']",
        "d.update(a=object())",
        "d |= {'a': object()}",
        "d.pop('a'); d['a'] = object()",
        "d.popitem()",
        "d.clear(); d.update(a=object(), b=None)",
    ],
)
def test_every_change_to_a_dict_breaks_its_seal(kind, change):
    code = compile(change, "change", "exec")
    for _ in range(100):  # until the interpreter has specialised the code
        seal = Seal([{}, watched := kind(a=object(), b=None)])
        assert seal.unbroken() or sys.version_info >= (3, 14)
        exec(code, {"d": watched})
        assert not seal.unbroken()


def test_other_mappings_are_never_sealed():
    assert not Seal([{}, UserDict()]).unbroken()


def test_other_objects_do_not_match():
    held = tensors(2, "cpu")
    fingerprint = Fingerprint(held)
    assert not any(map(fingerprint.matches, [held[::-1], held[:2], [*held[:2], None]]))
