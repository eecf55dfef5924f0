"""What may go unsent or untaken beside a draft. The engines' lanes test real ones."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import changeover
from changeover.engines.base.drafts import Drafts
from changeover.layout.inventory import Inventory
from changeover.plan.coverage import prove_used
from changeover.plan.manifest import Manifest
from changeover.sync.destination import Destination
from tests.support.processes import fails

TARGET = {"model.embed.weight": (5, 2), "model.layers.0.mlp.weight": (2, 2)}
MTP = {"model.layers.1.mlp.weight": (2, 2), "model.layers.1.fc.weight": (2, 4)}


class Model(nn.Module):
    """Its loader passes over the names that it doesn't know, as engines' loaders do."""

    def __init__(self, shapes):
        super().__init__()
        self.names, self.held = list(shapes), nn.ParameterList(torch.zeros(one) for one in shapes.values())

    def load_weights(self, weights):
        for name, tensor in weights:
            if name in self.names:
                self.held[self.names.index(name)].data.copy_(tensor)


class Loader:
    def __init__(self, *drafts, **options):
        self.target = Model(TARGET)
        self.drafts = Drafts(self.target, drafts, layers=1, **options)
        self.excuse = self.drafts.excuse

    def __call__(self, weights):
        for_target, for_drafts = self.drafts.divide(weights)
        self.target.load_weights(for_target)
        for draft in self.drafts.models:
            draft.load_weights(for_drafts)

    def prove(self, shapes):
        """Both proofs of a sync from a trainer that has these tensors."""
        manifest = Manifest.of([Inventory({n: torch.ones(one) for n, one in shapes.items()}).layout()])
        prove_used(manifest, [Destination(self.drafts.module, self, manifest, ()).taken()])


@pytest.mark.parametrize(
    "stray", ["model.layers.1.mlp.weight", "tower.layers.1.fc.weight", "draft.fc.weight"]
)
def test_without_a_draft_only_mtp_layers_are_passed_over(stray):
    Loader().prove(TARGET | MTP | {"mtp.fc.weight": (2, 4), "model.mtp_layers.0.mlp.weight": (2, 2)})
    with fails("no engine rank takes", stray):
        Loader().prove(TARGET | {stray: (2, 2)})


def test_a_draft_may_run_only_some_layers_but_has_to_take_those_whole():
    second = {name.replace(".1.", ".2."): shape for name, shape in MTP.items()}
    Loader(Model(MTP)).prove(TARGET | MTP | second)
    with fails("no engine rank takes", "model.layers.1.gate.weight"):
        Loader(Model(MTP)).prove(TARGET | MTP | {"model.layers.1.gate.weight": (2,)})


def test_mtp_layers_that_a_draft_does_not_know_are_refused():
    for loader in (Loader(Model(MTP)), Loader(elsewhere=True)):
        with fails("no engine rank takes", "mtp.fc.weight"):
            loader.prove(TARGET | {"mtp.fc.weight": (2, 4)})


@pytest.mark.parametrize("wrote", [False, True])
def test_a_draft_that_a_failed_sync_has_written_is_not_kept(wrote):
    loader = Loader(Model(MTP))
    with suppress(changeover.ChangeoverError), loader.drafts.updating(lambda: wrote):
        loader.prove(TARGET | MTP)
        raise changeover.ChangeoverError("the trainer has died")
    if wrote:
        with fails("draft.held.0", "a failed sync"):
            loader.prove(TARGET)
        with loader.drafts.updating(lambda: True):
            loader.prove(TARGET | MTP)
    loader.prove(TARGET)


def tied(shapes, *names):
    """The names are one tensor, and come in this order."""
    weights = dict.fromkeys(names, torch.ones(5, 2))
    weights |= {name: torch.ones(shape) for name, shape in shapes.items() if name not in weights}
    return Manifest.of([Inventory(weights).layout()])


def prove(loader, manifest):
    prove_used(manifest, [Destination(loader.drafts.module, loader, manifest, ()).taken()])


@pytest.mark.parametrize("order", [1, -1])
def test_an_mtp_layer_that_is_tied_to_its_target_is_passed_over(order):
    names = ["model.embed.weight", "model.layers.1.embed.weight"][::order]
    prove(Loader(), tied(TARGET | MTP, *names))
    prove(Loader(Model(MTP)), tied(TARGET | MTP, *names))
    prove(Loader(Model(MTP)), tied(TARGET, *names))
    with fails("draft.held.0", "dummy weights"):
        prove(Loader(Model(MTP), dummy=True), tied(TARGET, *names))


def test_a_tensor_of_the_target_is_not_passed_over_for_being_tied_to_an_mtp_layer():
    with fails("no engine rank takes", "model.layers.1.head.weight"):
        prove(Loader(), tied(TARGET | MTP, "model.layers.1.head.weight", "lm_head.weight"))
