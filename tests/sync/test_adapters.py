"""A PEFT trainer's adapter by itself, into the inbox of a toy engine, against PEFT's own product.

The engines' lanes have the tests with real slots.
"""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import changeover
from changeover.engines.base.inbox import Inbox
from changeover.engines.base.slots import Slots, Target
from tests.support.processes import Side, fails, run
from tests.support.weights import VERSIONS
from tests.sync.test_lora import Net, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice
TARGETS = [
    Target("model.up", 8, 12, ("model.up", "model.gate")),
    Target("model.gate", 8, 5, ("model.up", "model.gate")),
    Target("model.head", 8, 20, ("model.head",)),
]


class ToySlots(Slots):
    dtype, max_rank, targets_option = torch.float32, 4, "targets"
    load = unload = None

    def __init__(self, device):
        self.device = torch.device(device)

    def targets(self):
        return iter(TARGETS)


def adapted(device="cpu", base=Net, **options):
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["up", "head"], "rank_pattern": {"head": 2}}
    return peft.get_peft_model(base(), peft.LoraConfig(**settings | options)).to(device)


def assert_is(lora, model):
    products = {name: lora.scale * b @ a for name, (a, b) in lora.factors.items()}
    assert all(a.shape[0] == b.shape[1] == lora.rank == 4 for a, b in lora.factors.values())
    assert products.pop("model.gate").count_nonzero() == 0
    assert len(products) == 2
    for name, product in products.items():
        assert torch.equal(product, model.base_model.get_submodule(name).get_delta_weight("default").cpu())


@pytest.mark.parametrize(
    ("kind", "options", "wait"),
    [("fsdp2", {}, True), ("fsdp1", {}, True), ("fsdp2", {"delta": True}, False)],
    ids=["fsdp2", "fsdp1", "deltas in the background"],
)
def test_sharded_trainers(address, device, kind, options, wait):
    def send(rank):
        model = adapted(device)
        if kind == "fsdp2":
            sent = fully_shard(model, mesh=init_device_mesh(device, (3,)))
        else:
            place = torch.device(device, 0) if device == "cuda" else torch.device(device)
            sent = FullyShardedDataParallel(model, device_id=place, use_orig_params=True)
        with changeover.Sender(sent, address, _adapter="served", **options) as sender:
            for version in VERSIONS:
                if kind == "fsdp2":
                    train(model, version)
                else:
                    with FullyShardedDataParallel.summon_full_params(sent):
                        train(model, version)
                sender.send() if wait else sender.send(wait=False).result()

    def serve(rank):
        with changeover.Receiver(inbox := Inbox(ToySlots(device)), address) as receiver:
            taken = [(receiver.receive(), inbox.take()) for _ in VERSIONS]
        for version, (report, lora) in zip(VERSIONS, taken, strict=True):
            assert_is(lora, train(adapted(), version))
            assert report.bytes == 4 * (4 * (8 + 12) + 2 * (8 + 20))

    run(Side(send, 3), Side(serve))


def test_a_new_scale_and_an_inactive_adapter(address):
    def versions():
        model = train(adapted(), 1)
        model.add_adapter("other", peft.LoraConfig(target_modules=["up"], use_dora=True))
        yield model
        model.set_adapter("other")
        model.base_model.model.up.set_scale("default", 0.25)
        yield model

    def send(rank):
        model = next(steps := versions())
        with changeover.Sender(model, address, _adapter="default") as sender:
            sender.send()
            next(steps)
            sender.send()

    def serve(rank):
        with changeover.Receiver(inbox := Inbox(ToySlots("cpu")), address) as receiver:
            for model in versions():
                receiver.receive()
                assert_is(inbox.take(), model)

    run(Side(send), Side(serve))


def with_another(model, merge=False):
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    if merge:
        model.merge_adapter(["other"])
    return model


def narrower():
    return nn.ModuleDict({"up": nn.Linear(8, 11), "head": nn.Linear(8, 20)})


REFUSED = [
    (lambda: adapted(use_dora=True), "default", "is DoRA"),
    (lambda: adapted(lora_bias=True, target_modules=["up"]), "default", "lora_bias"),
    (lambda: adapted(bias="all"), "default", "is trained together with base_model.model.up.base_layer.bias"),
    (lambda: adapted(modules_to_save=["down"]), "default", "modules_to_save"),
    (lambda: adapted(init_lora_weights="pissa"), "default", "has changed its base"),
    (lambda: adapted(target_modules=["embed"]), "default", "is on an embedding"),
    (lambda: adapted(target_modules=[], target_parameters=["up.weight"]), "default", "target_parameters"),
    (lambda: with_another(adapted()), "third", "no adapter called 'third'"),
    (lambda: with_another(adapted(), merge=True), "default", "'other' is merged into up"),
    (lambda: adapted(r=5), "default", "has rank 5, and the engine's slots hold 4"),
    (lambda: adapted(target_modules=["down"]), "default", "no slot for the adapter of down"),
    (lambda: adapted(base=narrower), "default", "shape [11, 8], and the engine's is [12, 8]"),
    (Net, "default", "this Net has none"),
]


def test_what_a_slot_cannot_hold_is_refused(address):
    def send(rank):
        for number, (build, name, cause) in enumerate(REFUSED):
            with changeover.Sender(build(), f"{address}/{number}", _adapter=name) as sender, fails(cause):
                sender.send()

    def serve(rank):
        for number, (_, _, cause) in enumerate(REFUSED):
            with changeover.Receiver(Inbox(ToySlots("cpu")), f"{address}/{number}") as receiver:
                with fails(cause):
                    receiver.receive()
                assert not receiver.broken

    run(Side(send), Side(serve))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"adapter": "a:b"}, "Give a name of up to 128"),
        ({"adapter": ""}, "Give a name of up to 128"),
        ({"adapter": True}, "Give a name of up to 128"),
        ({"adapter": "a", "atomic": True}, "Leave out atomic="),
        ({"adapter": "a", "frozen": ["*.up.*"]}, "and frozen="),
    ],
)
def test_wrong_arguments(options, cause):
    with fails(cause):
        changeover.connect(adapted(), object(), **options)
