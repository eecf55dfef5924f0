"""What a loader derives from the weights follows them, wherever the engine keeps it."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.processes import fails
from tests.support.weights import syncs

SPEC = {"w": (4, 3)}


class Engine(nn.Module):
    def __init__(self, after_loading, **attributes):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, 3), requires_grad=False)
        self.after_loading = after_loading
        vars(self).update(attributes)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.get_parameter(name).copy_(tensor)
        self.after_loading(self)


def versions(address, module):
    """The trainer's weight and the engine's report, after each of three syncs."""
    return ((weights["w"], reports[1]) for weights, reports in syncs(address, SPEC, module))


def zeros():
    return torch.zeros(4, 3)


def in_place(read, **attributes):
    return Engine(lambda m: read(m).copy_(m.w * 2), **attributes), read


def assigned(owner, name, wrap=lambda t: t, unwrap=lambda t: t, **attributes):
    module = Engine(lambda m: setattr(owner(m), name, wrap(m.w * 2)), **attributes)
    return module, lambda m: unwrap(getattr(owner(m), name))


def on_the_parameter():
    module, read = assigned(lambda m: m.w, "doubled")
    module.w.doubled = zeros()
    return module, read


def outside_the_module():
    other = zeros()
    return in_place(lambda m: other)


def assigned_outside_the_module():
    other = SimpleNamespace(d=torch.full((4, 3), 2.0))
    return assigned(lambda m: other, "d")


def kernel(out, weight):
    """Like Triton's, it reaches both through their addresses."""
    source, target = ((ctypes.c_float * 12).from_address(tensor.data_ptr()) for tensor in (weight, out))
    target[:] = [2 * value for value in source]
    return out


def derived_by(derive):
    """As in a running engine, it is right for the weight that is there."""
    return Engine(derive, d=torch.full((4, 3), 2.0)), lambda m: m.d


def first(items):
    return items[0]


DOUBLED = {  # how the engine keeps twice its weight, and how many tensors then need the real loader
    "helper": (lambda: in_place(lambda m: m.impl.d, impl=SimpleNamespace(d=zeros())), 0),
    "helper, assigned": (lambda: assigned(lambda m: m.impl, "d", impl=SimpleNamespace(d=zeros())), 0),
    "nested": (lambda: in_place(lambda m: m.packed["a"][0], packed={"a": [zeros()]}), 0),
    "tuple, assigned": (lambda: assigned(lambda m: m, "d", lambda t: (t, 1), first, d=(zeros(), 1)), 0),
    "on the parameter": (on_the_parameter, 0),
    "new list": (lambda: assigned(lambda m: m, "d", lambda t: [t], first, d=[]), 1),
    "outside the module": (outside_the_module, 1),
    "assigned outside the module": (assigned_outside_the_module, 1),
    "kernel, in place": (lambda: derived_by(lambda m: kernel(m.d, m.w)), 1),
    "kernel, assigned": (lambda: derived_by(lambda m: setattr(m, "d", kernel(zeros(), m.w))), 1),
    "list of elements": (lambda: derived_by(lambda m: m.d.copy_(torch.tensor([*map(list, m.w * 2)]))), 1),
    "lazily negated": (lambda: derived_by(lambda m: m.d.copy_((m.w * -2)._neg_view())), 1),
}


@pytest.mark.parametrize("kind", DOUBLED)
def test_a_derived_tensor_is_updated(address, kind):
    make, fallback = DOUBLED[kind]
    module, read = make()
    for weight, report in versions(address, module):
        assert read(module).equal(weight * 2)
        assert report.fallback == fallback


@pytest.mark.parametrize("kind", [kind for kind in DOUBLED if kind != "new list"])
def test_a_refusal_leaves_a_derived_tensor_alone(address, kind):
    module, read = DOUBLED[kind][0]()
    module.unsent, before = nn.Parameter(torch.ones(1)), read(module).clone()
    with fails("unsent"):
        next(versions(address, module))
    assert read(module).equal(before)


def test_a_second_model_that_the_loader_also_fills(address):
    module, draft = Engine(lambda m: None), Engine(lambda m: None)

    def load_both(weights):
        weights = list(weights)
        Engine.load_weights(module, weights)
        draft.load_weights(weights)

    module.load_weights = load_both
    for weight, _ in versions(address, module):
        assert module.w.equal(weight) and draft.w.equal(weight)


def test_an_attribute_that_the_first_sync_made_keeps_its_address(address):
    module, read = assigned(lambda m: m, "d", d=None)
    captured = None
    for weight, report in versions(address, module):
        captured = read(module) if captured is None else captured
        assert captured.equal(weight * 2)
        assert report.planned == (report.version == 1)


def test_a_cache_that_the_loader_resets_is_reset(address):
    module = Engine(lambda m: setattr(m, "cache", None), cache=None)
    for weight, report in versions(address, module):
        assert (module.cache, report.fallback) == (None, 0)
        assert report.planned == (report.version < 3)
        module.cache = weight * 2  # as the next forward pass would


def test_a_cache_that_the_loader_empties_is_emptied(address):
    module = Engine(lambda m: m.cache.clear(), cache={})
    for weight, _ in versions(address, module):
        assert not module.cache
        module.cache["w"] = weight * 2


def test_a_derived_tensor_that_appears_later(address):
    module = Engine(lambda m: hasattr(m, "d") and m.d.copy_(m.w * 2))
    for weight, _ in versions(address, module):
        module.d = getattr(module, "d", weight * 2)
        assert module.d.equal(weight * 2)


def test_a_list_of_tensors_that_the_engine_replaces(address):
    module, read = in_place(lambda m: m.d[0], d=[zeros()])
    for weight, _ in versions(address, module):
        assert read(module).equal(weight * 2)
        module.d = [tensor.clone() for tensor in module.d]


def test_a_loader_that_caches_its_parameters_is_still_traced(address):
    module = Engine(lambda m: setattr(m, "by_name", dict(m.named_parameters())))
    for weight, report in versions(address, module):
        assert module.w.equal(weight) and report.fallback == 0


def test_assigning_to_a_view_of_a_weight_leaves_the_weight_alone(address):
    module, read = assigned(lambda m: m, "d")
    module.d = module.w.data
    for weight, _ in versions(address, module):
        assert module.w.equal(weight) and read(module).equal(weight * 2)


def test_a_loader_that_compares_its_weights_addresses_is_still_traced(address):
    module = Engine(lambda m: m.w.data_ptr() == m.w[0].data_ptr())
    for weight, report in versions(address, module):
        assert module.w.equal(weight) and report.fallback == 0


def test_a_flag_that_the_loader_sets_is_set(address):
    module = Engine(lambda m: setattr(m, "stale", True), stale=True)
    for _, report in versions(address, module):
        assert (module.stale, report.fallback) == (True, 0)
        module.stale = False  # as the next forward pass would


def test_a_constant_that_the_loader_makes_is_made(address):
    module = Engine(lambda m: setattr(m, "scale", torch.arange(2.0)), scale=None)
    for _, report in versions(address, module):
        assert module.scale.equal(torch.arange(2.0)) and report.fallback == 0


def test_a_list_that_steers_the_loader_is_followed_when_it_changes(address):
    module = Engine(lambda m: m.w.copy_(m.w[m.rows]), rows=[0, 1, 2, 3])
    for weight, _ in versions(address, module):
        assert module.w.equal(weight[module.rows])
        module.rows.append(module.rows.pop(0))


def reads_the_old_values(module):
    raw = module.w.data
    module.w.data = raw * 2
    module.d.copy_(raw)


def keeps_the_old_values(module):
    raw = module.w.data
    module.w = nn.Parameter(raw * 2, requires_grad=False)
    module.d = raw


def writes_to_what_it_assigned(module):
    module.d.copy_(module.w)
    module.w.data = doubled = module.w.clone()
    doubled.mul_(2)


def reads_the_new_values(module):
    module.w.data = module.w * 2
    module.d.copy_(module.w.data[:] / 2)


@pytest.mark.parametrize(
    ("after_loading", "fallback"),
    [
        (reads_the_old_values, 1),
        (keeps_the_old_values, 1),
        (writes_to_what_it_assigned, 1),
        (reads_the_new_values, 0),
    ],
)
def test_an_assignment_is_a_copy_only_if_the_loader_cannot_tell(address, after_loading, fallback):
    module = Engine(after_loading, d=zeros())
    for weight, report in versions(address, module):
        assert module.w.equal(weight * 2) and module.d.equal(weight)
        assert report.fallback == fallback
