"""Either side may replace, offload or re-tie its tensors between steps. Stale bytes are never served."""

import gc
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import changeover
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import Tensors, assert_same, checkpoint, overwrite, poison, step

SPEC = {"block.w": (16, 16), "still": (5,)}


def new_data(model):
    model.block.w.data = model.block.w.data.clone()


def new_parameter(model):
    model.block.w = nn.Parameter(model.block.w.data.clone())


def new_module(model):
    model.block = Tensors({"w": model.block.w.data.clone()})


def same_address_other_strides(model):
    model.block.w.data = model.block.w.data.t()


def other_offset(model):
    model.block.w.data = model.still.new_zeros(16 * 16 + 3)[3:].view(16, 16)


def to_the_host_and_back(model):
    home = model.still.device
    model.block.w.data = model.block.w.data.to("cpu" if model.block.w.is_cuda else home, copy=True)


CHANGES = [
    new_data,
    new_parameter,
    new_module,
    same_address_other_strides,
    other_offset,
    to_the_host_and_back,
]


@pytest.mark.parametrize("route", [None, "staged"])
@pytest.mark.parametrize("side", ["trainer", "engine"])
def test_a_changed_tensor_is_followed(address, device, route, side):
    def steps(model, mine):
        for version, change in enumerate([c for c in CHANGES for c in (None, c, c, c)]):
            if change and mine:
                change(model)
            yield version

    def train(rank):
        model = Tensors(checkpoint(SPEC, -1, device))
        sender = changeover.Sender(model, address, route=route, verify=False)
        for version in steps(model, side == "trainer"):
            overwrite(dict(model.named_parameters()), checkpoint(dict(reversed(SPEC.items())), version))
            sender.send(version)

    def serve(rank):
        module = Tensors(checkpoint(SPEC, -1, device))
        receiver = changeover.Receiver(module, address)
        for version in steps(module, side == "engine"):
            poison(module)
            receiver.receive()
            assert_same(module, checkpoint(SPEC, version))

    run(Side(train), Side(serve))


def test_a_source_that_moves_is_staged_from_then_on_without_further_planning(address, device):
    def train(rank):
        weights = checkpoint(SPEC, 0, device)
        sender, reports, kept = changeover.Sender(weights, address), [], []
        for version in range(4):
            kept.append(weights["block.w"])  # so that the address really changes
            weights["block.w"] = checkpoint(SPEC, version, device)["block.w"]
            reports.append(sender.send())
        return reports

    def serve(rank):
        module = Tensors(checkpoint(SPEC, -1, device))
        receiver = changeover.Receiver(module, address)
        for version in range(4):
            receiver.receive()
            assert_same(module, checkpoint(SPEC, 0) | checkpoint({"block.w": (16, 16)}, version))

    (reports,), _ = run(Side(train), Side(serve))
    assert [report.planned for report in reports] == [True, True, False, False]
    assert [report.routes for report in reports] == [{"direct": 1044}] + 3 * [{"direct": 20, "staged": 1024}]


def test_the_engine_may_change_while_it_is_already_waiting(address):
    module, weights = Tensors(checkpoint(SPEC, 0)), checkpoint(SPEC, 1)
    with changeover.Sender(weights, address) as sender, changeover.Receiver(module, address) as receiver:
        step(sender, receiver)

        class Late:
            def send(self):
                time.sleep(0.2)
                new_parameter(poison(module))
                return sender.send()

        step(Late(), receiver)
    assert_same(module, weights)


def test_a_released_storage_is_named_and_works_again_once_restored(address, device):
    weights, module = checkpoint(SPEC, 1, device), Tensors(checkpoint(SPEC, 0, device))
    sender, receiver = (
        changeover.Sender(weights, address, route="staged"),
        changeover.Receiver(module, address),
    )
    with sender, receiver:
        step(sender, receiver)
        weights["block.w"].untyped_storage().resize_(0)
        with fails("block.w has no memory"):
            step(sender, receiver)
        assert (receiver.version, receiver.broken) == (1, False)
        weights["block.w"].untyped_storage().resize_(1024)
        overwrite(weights, checkpoint(SPEC, 2))
        step(sender, receiver)
    assert_same(module, checkpoint(SPEC, 2))


def test_tensors_that_are_added_untied_or_tied_later_are_noticed(address):
    one = nn.Parameter(torch.ones(3))
    model, module = Tensors({"a": one, "b": one}), Tensors({"a": torch.zeros(3), "b": torch.zeros(3)})
    with changeover.Sender(model, address) as sender, changeover.Receiver(module, address) as receiver:
        step(sender, receiver)
        model.b = nn.Parameter(torch.full((3,), 2.0))
        step(sender, receiver)
        assert (module.a.tolist(), module.b.tolist()) == ([1] * 3, [2] * 3)
        module.b = module.a
        with fails("same memory"):
            step(sender, receiver)
        module.b = nn.Parameter(torch.zeros(3))
        step(sender, receiver)
        model.c = nn.Parameter(torch.zeros(1))
        with fails("takes c"):
            step(sender, receiver)


def test_memory_that_numpy_also_uses_stays_where_it_is(address):
    array, module = np.ones(4, dtype=np.float32), Tensors({"w": torch.zeros(4)})
    sender, receiver = (
        changeover.Sender({"w": torch.from_numpy(array)}, address),
        changeover.Receiver(module, address),
    )
    with sender, receiver:
        step(sender, receiver)
        array[:] = 5
        assert step(sender, receiver)[0].routes == {"staged": 16}
    assert module.w.tolist() == [5] * 4


def test_both_sides_may_hold_the_very_same_tensor(address):
    model, module = Tensors(checkpoint({"base": (512, 512)}, 1)), Tensors({})
    module.base = model.base
    with changeover.Sender(model, address) as sender, changeover.Receiver(module, address) as receiver:
        step(sender, receiver)
    assert_same(module, checkpoint({"base": (512, 512)}, 1))


@pytest.mark.gpu
def test_an_offload_that_is_still_in_flight_is_waited_for(address):
    def serve(rank):
        module = Tensors({"w": torch.zeros(1 << 20)})
        with changeover.Receiver(module, address) as receiver:
            receiver.receive()
            receiver.receive()
        return module.w.min().item()

    def train(rank):
        source, host = torch.ones(1 << 20, device="cuda"), torch.zeros(1 << 20, pin_memory=True)
        with changeover.Sender({"w": host}, address, verify=False) as sender:
            sender.send()
            torch.cuda._sleep(500_000_000)
            host.copy_(source, non_blocking=True)
            sender.send()

    assert run(Side(train), Side(serve))[1] == [1]


def test_neither_side_keeps_a_replaced_tensor_alive(address, device):
    model, module = Tensors(checkpoint(SPEC, 1, device)), Tensors(checkpoint(SPEC, 0, device))
    sender, receiver = changeover.Sender(model, address, route="staged"), changeover.Receiver(module, address)
    with sender, receiver:
        step(sender, receiver)
        storages = [weakref.ref(side.block.w.untyped_storage()) for side in (model, module)]
        new_parameter(model)
        new_data(module)
        gc.collect()
        assert [storage() for storage in storages] == [None, None]


@pytest.mark.gpu
def test_a_new_allocation_at_the_old_address_is_noticed(address):
    """Offloading frees the memory, and reloading often gets the same address for different memory."""
    spec, meet = {"w": (4096, 4096)}, barrier(2)

    def train(rank):
        weights, seen = checkpoint(spec, 0, "cuda"), set()
        sender = changeover.Sender(weights, address, verify=False, route="direct")
        for version in range(4):
            storage = weights["w"].untyped_storage()
            storage.resize_(0)
            torch.cuda.empty_cache()
            storage.resize_(4096 * 4096 * 4)
            overwrite(weights, checkpoint(spec, version))
            seen.add(storage.data_ptr())
            sender.send()
        meet("end")
        return len(seen)

    def serve(rank):
        module = Tensors(checkpoint(spec, -1, "cuda"))
        receiver = changeover.Receiver(module, address)
        for version in range(4):
            receiver.receive()
            assert_same(module, checkpoint(spec, version))
        meet("end")

    (addresses,), _ = run(Side(train), Side(serve))
    assert addresses < 4, "no address came back, so this run showed nothing"
