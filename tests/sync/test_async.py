"""Sends that don't hold up training, and Receivers that take a version whole or not at all."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from changeover import Receiver, Sender, VerificationError
from changeover.control.frames import FrameSocket
from changeover.sync.destination import Destination
from changeover.transports.send_executor import SendExecutor
from tests.support.formats import FP8, quantise
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import (
    Loading,
    Tensors,
    addresses,
    assert_same,
    checkpoint,
    overwrite,
    snapshot,
    step,
)

SPEC = {"a": (64, 64), "b": (5,), "c": (7, 3)}


def cast(weights, dtype):
    return {name: tensor.to(dtype) for name, tensor in weights.items()}


def captured_bytes(sender):
    return sum(memory.nbytes for memory in sender._rank._model.model.values())


@pytest.mark.parametrize("route", ["direct", "staged", "network"])
def test_training_overwrites_the_weights_before_the_engine_has_even_asked(address, device, route):
    weights = checkpoint(SPEC, 0, device)
    module = Tensors(cast(checkpoint(SPEC, 0, device), torch.bfloat16))
    route = "staged" if (route, device) == ("network", "cuda") else route  # NCCL needs two processes
    with Sender(weights, address, route=route) as sender, Receiver(module, address) as receiver:
        for version in (7, 8, 3, 4):
            overwrite(weights, checkpoint(SPEC, version))
            pending = sender.send(version, wait=False)
            overwrite(weights, checkpoint(SPEC, -1))
            assert not pending.done() and receiver.receive().version == version
            assert_same(module, cast(checkpoint(SPEC, version), torch.bfloat16))
            report = pending.result(20)
            assert (report.version, report.planned, set(report.routes)) == (version, version > 6, {route})
        assert captured_bytes(sender) < 0.6 * sum(tensor.nbytes for tensor in weights.values())
        assert step(sender, receiver)[0].version == 5
        assert_same(module, cast(weights, torch.bfloat16))


def test_an_engine_that_needs_more_than_was_captured_never_gets_rounded_weights(address):
    weights, wide = checkpoint(SPEC, 1), Tensors(checkpoint(SPEC, 0))
    with Sender(weights, address) as sender:
        with Receiver(Tensors(cast(weights, torch.bfloat16)), address) as receiver:
            step(sender, receiver)
        with Receiver(wide, address) as receiver:
            pending = sender.send(wait=False)
            with fails("captured as bfloat16"):
                receiver.receive()
            assert "sync again" in str(pending.exception(20))
            step(sender, receiver)
    assert_same(wide, weights)


@pytest.mark.parametrize("looked", [False, True])
def test_a_failure_is_raised_by_the_next_call_unless_somebody_has_looked(address, looked):
    weights, module = checkpoint(SPEC, 1), Tensors(checkpoint(SPEC, 0))
    with Sender(weights, address, timeout=0.3) as sender, Receiver(module, address) as receiver:
        pending = sender.send(wait=False)
        with fails("none came"):
            pending.result(20) if looked else sender.send(wait=False)
        assert step(sender, receiver)[0].version == 1


def test_a_snapshot_that_is_damaged_while_it_waits_is_not_committed(address, route):
    with (
        Sender(checkpoint(SPEC, 1), address, route=route) as sender,
        Receiver(Tensors(checkpoint(SPEC, 0)), address) as receiver,
    ):
        pending = sender.send(wait=False)
        next(iter(sender._rank._model.model.values())).data[5] ^= 1
        with fails("captured copy of a has changed"):
            receiver.receive()
        assert isinstance(pending.exception(20), VerificationError) and receiver.version is None


def test_adapters_are_merged_at_once_and_the_background_leaves_the_process_group_alone(address, device):
    import peft
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from tests.support.flat_trainers import collectives

    trained = barrier(3)

    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["0"])
        model = peft.get_peft_model(nn.Sequential(nn.Linear(16, 8)), config)
        for parameter in model.parameters():
            parameter.data.copy_(torch.randint(-8, 8, parameter.shape) / 8)
        return model.to(device)

    def train(rank):
        model = fully_shard(adapted(), mesh=init_device_mesh(device, (2,)))
        with Sender(model, address) as sender:
            pending = sender.send(wait=False)
            for parameter in model.parameters():
                parameter.data.zero_()
            dist.barrier()
            before = collectives()
            trained("overwritten")
            assert pending.result(60).version == 1 and collectives() == before

    def serve(rank):
        module = nn.Sequential(nn.Linear(16, 8)).to(device)
        trained("overwritten")
        with Receiver(module, address) as receiver:
            receiver.receive()
        assert_same(module, adapted().merge_and_unload())

    run(Side(train, 2), Side(serve))


def fetched(sender, receiver, **arguments):
    with ThreadPoolExecutor(1) as pool:
        version = pool.submit(receiver.prefetch)
        sender.send(**arguments)
        return version.result()


@pytest.mark.parametrize("atomic", [True, "host"])
def test_a_version_waits_beside_the_live_one_and_the_one_before_can_be_had_back(
    address, device, route, atomic
):
    weights, module = checkpoint(SPEC, 0, device), Tensors(checkpoint(SPEC, 0, device))
    places = addresses(module)
    with Receiver(module, address, atomic=atomic) as receiver:
        with fails("call prefetch() first"):
            receiver.apply()
        with Sender(weights, address, route=route) as sender:
            for version in (1, 2, 3):
                overwrite(weights, checkpoint(SPEC, version))
                assert fetched(sender, receiver) == version and not receiver.broken
                assert_same(module, checkpoint(SPEC, version - 1))
                report = receiver.apply()
                assert (report.version, report.planned, receiver.version) == (version, version == 1, version)
                assert_same(module, checkpoint(SPEC, version))
                if version == 1:
                    assert receiver.rollback() is None
                    assert_same(module, checkpoint(SPEC, 0))
                    step(sender, receiver, version=1)
        assert receiver.rollback() == 2 == receiver.version
        assert_same(module, checkpoint(SPEC, 2))
        with fails("no version to go back to"):
            receiver.rollback()
    assert addresses(module) == places


def test_first_weights_come_back_where_the_trainer_ties_what_the_engine_does_not(address):
    spec = {"embed": (8, 4), "head": (8, 4)}
    module, tied = Tensors(checkpoint(spec, 0)), dict.fromkeys(spec, checkpoint(spec, 1)["embed"])
    with Sender(tied, address) as sender, Receiver(module, address, atomic=True) as receiver:
        step(sender, receiver)
        assert_same(module, tied)
        receiver.rollback()
    assert_same(module, checkpoint(spec, 0))


def derive(module, name, tensor):
    """As loaders do: one weight is changed in place, one has a copy derived, and one can't be traced."""
    module.get_parameter(name).data.copy_(tensor.sin() if name == "c" else tensor)
    if name == "a":
        module.absorbed = (module.a.data * 3).T.contiguous()
    elif name == "b":
        module.b.data.add_(1)


def test_a_rollback_derives_again_what_the_loader_derives(address, device):
    with torch.device(device):
        module = Loading(SPEC, derive)
    weights, states = checkpoint(SPEC, 1, device), []
    with Sender(weights, address) as sender, Receiver(module, address, atomic=True) as receiver:
        for version in (1, 2):
            overwrite(weights, checkpoint(SPEC, version))
            step(sender, receiver)
            states.append(snapshot(module.state_dict() | {"absorbed": module.absorbed}))
            if version == 1:
                with fails("no version to go back to"):
                    receiver.rollback()
        receiver.rollback()
    assert_same(module.state_dict() | {"absorbed": module.absorbed}, states[0])
    assert module.b.equal(checkpoint(SPEC, 1, device)["b"] + 1)


def test_fp8_is_captured_whole_and_rolled_back_with_its_scales(address, device):
    weights = checkpoint({"w": (256, 160)}, 1, device)
    module = Tensors({"w": torch.zeros(256, 160, dtype=FP8), "w_scale_inv": torch.zeros(2, 2)}).to(device)
    with (
        Sender(weights, address) as sender,
        Receiver(module, address, quantize="fp8-block", atomic=True) as receiver,
    ):
        for version in (1, 2, 3):
            overwrite(weights, checkpoint({"w": (256, 160)}, version))
            pending = sender.send(wait=False)
            assert receiver.receive().version == pending.result(20).version
        receiver.rollback()
    values, scales = quantise(checkpoint({"w": (256, 160)}, 2)["w"])
    assert_same(module, {"w": values, "w_scale_inv": scales})


@pytest.mark.parametrize("first", [True, False], ids=["first sync", "later"])
@pytest.mark.parametrize("fault", ["trainer", "nan", "spare", "apply"])
def test_after_any_failure_the_old_version_serves(address, device, monkeypatch, fault, first):
    weights, module = checkpoint(SPEC, 1, device), Tensors(checkpoint(SPEC, 0, device))
    transfer, after_copies, once = SendExecutor.transfer, Destination.after_copies, threading.Lock()
    with (
        Sender(weights, address, nonfinite="refuse") as sender,
        Receiver(module, address, atomic=True) as receiver,
    ):
        old = 0 if first else step(sender, receiver)[0].version
        overwrite(weights, checkpoint(SPEC, 2))
        with monkeypatch.context() as patch, fails(""):
            if fault == "trainer":
                patch.setattr(SendExecutor, "transfer", lambda *given: (transfer(*given), 1 / 0))
            elif fault == "nan":
                weights["c"][0, 0] = torch.nan
            elif fault == "apply":
                patch.setattr(
                    Destination,
                    "after_copies",
                    lambda one: 1 / 0 if once.acquire(False) else after_copies(one),
                )
            fetched(sender, receiver)
            if fault == "spare":
                receiver._rank.landed.memory[0][3] ^= 1
            receiver.apply()
        assert (receiver.version or 0, receiver.broken) == (old, False)
        assert_same(module, checkpoint(SPEC, old))
        overwrite(weights, checkpoint(SPEC, 3))
        step(sender, receiver)
    assert_same(module, checkpoint(SPEC, 3))


def test_a_module_that_changes_while_a_version_waits_still_gets_it(address):
    weights, module = checkpoint(SPEC, 1), Tensors(checkpoint(SPEC, 0))
    with Sender(weights, address) as sender, Receiver(module, address, atomic=True) as receiver:
        fetched(sender, receiver)
        module.a = nn.Parameter(torch.zeros(64, 64).T)
        receiver.apply()
        assert_same(module, weights)
        fetched(sender, receiver)
        module.b = nn.Parameter(torch.zeros(5, dtype=torch.float64))
        with fails("needs other weights"):
            receiver.apply()
        assert not module.b.any() and step(sender, receiver)[1].version == 3


def test_a_version_still_waits_after_a_prefetch_for_which_nothing_came(address):
    weights, module = checkpoint(SPEC, 1), Tensors(checkpoint(SPEC, 0))
    with Sender(weights, address) as sender, Receiver(module, address, atomic=True) as receiver:
        fetched(sender, receiver)
        receiver._waits.timeout = 0.1
        with fails("didn't call send()"):
            receiver.prefetch()
        assert receiver.apply().version == 1
    assert_same(module, weights)


def test_a_second_trainer_may_leave_out_what_is_frozen(address):
    module, expected = Tensors(checkpoint(SPEC, 0)), checkpoint(SPEC, 0)
    with Receiver(module, address, atomic=True, frozen="b") as receiver:
        for version, names in enumerate(["abc", "ac", "ac", "abc"], 1):
            weights = {name: checkpoint(SPEC, version)[name] for name in names}
            with Sender(weights, address) as sender:
                step(sender, receiver, version=version)
            assert_same(module, expected := expected | weights)


@pytest.mark.parametrize("place", [-1, 2], ids=["version", "length"])
def test_a_bit_that_flips_in_the_commit_gives_no_wrong_version(address, monkeypatch, place):
    weights, module, write = checkpoint(SPEC, 1), Tensors(checkpoint(SPEC, 0)), FrameSocket.write

    def damage(sock, data, *rest):
        if b"\xa6Commit" in data:
            data = bytearray(data)
            data[place] ^= 4
        write(sock, bytes(data), *rest)

    with Sender(weights, address, timeout=5) as sender, Receiver(module, address, atomic=True) as receiver:
        with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
            patch.setattr(FrameSocket, "write", damage)
            pending = sender.send(1, wait=False)
            with fails("damaged on the way"):
                pool.submit(receiver.receive).result(20)
            assert pending.exception(20) and (receiver.version, receiver.broken) == (None, False)
        assert step(sender, receiver, version=1)[1].version == 1
    assert_same(module, weights)


def test_only_an_atomic_receiver_has_a_spare(address):
    with Receiver(Tensors(checkpoint(SPEC, 0)), address) as receiver:
        for call in (receiver.prefetch, receiver.apply, receiver.rollback):
            with fails("atomic=True"):
                call()
    with fails("atomic is 'gpu'"):
        Receiver(Tensors(checkpoint(SPEC, 0)), address, atomic="gpu")
