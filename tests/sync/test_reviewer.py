"""A loader with a `review` method sees what each parameter will get, before any write."""

import torch

import changeover
from tests.support.weights import Tensors, assert_same, checkpoint, refused, step

SPEC = {"top": (2, 3), "bottom": (4, 3), "norm": (3,)}


class Loader:
    def __init__(self, module, review):
        self._module, self.review = module, review

    def __call__(self, weights):
        fused = self._module.fused.data
        places = {"top": fused[:2], "bottom": fused[2:], "norm": self._module.norm.data}
        for name, tensor in weights:
            places[name].copy_(tensor)


def engine(review):
    module = Tensors({"fused": torch.zeros(6, 3), "norm": torch.zeros(3), "tower": torch.zeros(2)})
    module.load_weights = Loader(module, lambda sources: review(module, sources))
    return module


def test_it_is_asked_once_and_what_it_names_counts_as_fallback(address):
    seen = []

    def review(module, sources):
        seen.append({name: sources(parameter) for name, parameter in module.named_parameters()})
        return ["top", "bottom"]

    module, weights = engine(review), checkpoint(SPEC, 1)
    with (
        changeover.Sender(weights, address) as sender,
        changeover.Receiver(module, address, frozen="tower") as receiver,
    ):
        assert [report.fallback for _ in range(2) for report in step(sender, receiver)] == [2] * 4
    assert seen == [{"fused": {"top": 6, "bottom": 12}, "norm": {"norm": 3}, "tower": None}]
    fused = torch.cat([weights["top"], weights["bottom"]])
    assert_same(module, {"fused": fused, "norm": weights["norm"], "tower": torch.zeros(2)})


def test_its_refusal_reaches_both_sides_and_nothing_is_written(address):
    def review(module, sources):
        raise changeover.ChangeoverError("tower can't be frozen alone")

    refused(address, lambda _: checkpoint(SPEC, 1), lambda _: engine(review), "frozen alone", frozen="tower")
