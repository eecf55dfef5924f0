"""Offload: what moves, what doesn't, and that training can't tell."""

import copy

import pytest
import torch
from torch import nn

import changeover
from tests.support.memory import saves
from tests.support.processes import Side, fails, run
from tests.support.weights import addresses, assert_same, snapshot

WIDTH = 128
LAYER = 4 * WIDTH * WIDTH


def build(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def backward(model, seed=0, layers=3):
    inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed))
    model[:layers](inputs.to(model[0].weight.device)).square().sum().backward()


def moved(offload):
    with saves() as copied:
        offload.sleep()
    offload.wake()
    return sum(copied) / LAYER


@pytest.mark.parametrize(
    ("parts", "layers"),
    [
        ({}, 9),
        ({"parameters": False}, 6),
        ({"gradients": False}, 6),
        ({"optimizer_state": False}, 6),
        ({"parameters": False, "gradients": False, "optimizer_state": False}, 0),
    ],
)
def test_each_part_is_selectable(device, parts, layers):
    model, optimizer = build(device)
    offload = changeover.Offload(model, optimizer, **parts)
    backward(model)
    optimizer.step()
    backward(model, 1)
    grads = snapshot({name: p.grad for name, p in model.named_parameters()})
    assert moved(offload) == layers
    assert_same({name: p.grad for name, p in model.named_parameters()}, grads)


def test_dead_gradients_and_frozen_weights_are_not_moved(device):
    model, optimizer = build(device)
    model[0].requires_grad_(False)
    offload = changeover.Offload(model, optimizer)
    reference = changeover.Offload(copy.deepcopy(model))
    counts = []
    for step in range(3):
        backward(model, step)
        optimizer.step()
        counts.append((moved(offload), moved(reference)))
        assert all(parameter.grad is None for parameter in model.parameters())
    assert counts == [(5, 3), (4, 0), (4, 0)]


def test_a_frozen_weight_keeps_a_change_that_cancels_in_a_linear_sum(device):
    model = build(device)[0].requires_grad_(False)
    offload = changeover.Offload(model)
    for _ in range(2):
        model[0].weight.data.view(torch.int32)[0, :3] += torch.tensor([1, -2, 1], device=device)
        before = snapshot(model)
        offload.sleep()
        offload.wake()
        assert_same(model, before)


@pytest.mark.parametrize("habit", ["zero after", "zero before", "keep zeros", "accumulate", "reload"])
def test_training_cannot_tell(device, habit):
    def train(offloading):
        model, optimizer = build(device)
        offload = changeover.Offload(model, optimizer)

        def pause():
            if offloading:
                offload.sleep()
                offload.sleep()
                offload.wake()
                offload.wake()

        for step in range(5):
            pause()
            if habit == "zero before":
                optimizer.zero_grad()
            backward(model, step, layers=3 - step % 2)  # the last layer is sometimes unused
            if habit == "accumulate":
                pause()
                backward(model, 10 + step)
            optimizer.step()
            if habit != "zero before":
                optimizer.zero_grad(set_to_none=habit != "keep zeros")
            if habit == "reload":
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        state = {str(n): entry["momentum_buffer"] for n, entry in enumerate(optimizer.state.values())}
        return snapshot(model) | snapshot(state)

    assert_same(train(True), train(False))


def test_a_checkpoint_can_be_saved_and_loaded_while_offloaded(device, tmp_path):
    model, optimizer = build(device)
    backward(model)
    optimizer.step()
    offload, view = changeover.Offload(model, optimizer), model[1].weight.detach()[3:, 5]
    expected = snapshot(model)
    momentum = optimizer.state[model[0].weight]["momentum_buffer"].cpu().clone()
    offload.sleep()
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "checkpoint")
    weights, state = torch.load(tmp_path / "checkpoint", map_location="cpu")
    assert_same(weights, expected)
    assert state["state"][0]["momentum_buffer"].equal(momentum)
    assert view[0].item() == weights["1.weight"][3, 5].item()
    doubled = {name: 2 * tensor for name, tensor in weights.items()}
    model.load_state_dict(doubled)
    offload.wake()
    assert_same(model, doubled)
    assert view.cpu().equal(doubled["1.weight"][3:, 5])
    places = addresses(model)
    offload.sleep()
    offload.wake()
    assert addresses(model) == places


def test_ddp_gradients_stay_views_of_their_buckets():
    def train(rank):
        results = []
        for offloading in (True, False):
            model, optimizer = build("cpu")
            wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            offload = changeover.Offload(wrapped, optimizer)
            for step in range(4):
                wrapped(torch.full((2, WIDTH), rank + step / 10)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=step % 2 == 0)
                if offloading:
                    offload.sleep()
                    offload.wake()
            results.append(snapshot(model))
        assert_same(*results)

    run(Side(train, 2))


def test_two_offloads_take_turns_with_one_model(device):
    model, optimizer = build(device)
    backward(model)
    optimizer.step()
    optimizer.zero_grad()
    expected, offloads = snapshot(model), [changeover.Offload(model, optimizer) for _ in range(2)]
    assert [moved(offload) for offload in 2 * offloads] == [6] * 4
    assert_same(model, expected)


def test_accelerates_optimizer_and_inference_mode():
    from accelerate import Accelerator

    model, optimizer = Accelerator(cpu=True).prepare(*build("cpu"))
    offload = changeover.Offload(model, optimizer)
    for step in range(2):
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        with torch.inference_mode():
            assert moved(offload) == 6


def test_mistakes_are_named():
    model, optimizer = build("cpu")
    with fails("can't offload a SGD"):
        changeover.Offload(optimizer)
    with fails("optimizer is a Linear"):
        changeover.Offload(model, model)
