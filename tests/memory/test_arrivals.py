"""State that is on its way back while the trainer runs."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import changeover
from changeover.memory import tag
from changeover.memory.chunk import chunk_at
from changeover.memory.offload import wake_all
from tests.support.weights import assert_same, snapshot


@pytest.fixture
def trainers(device, monkeypatch):
    """One that is on its way back, with a chunk for each matrix, and a twin that never left."""
    monkeypatch.setattr(tag, "CHUNK_BYTES", 20_000)
    pairs = []
    for _ in range(2):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)), nn.BatchNorm1d(64)).to(device)
        pairs.append((model, torch.optim.AdamW(model.parameters())))
        learn(*pairs[-1])
    offload = changeover.Offload(*pairs[0])
    offload.sleep()
    chunks = [chunk_at(layer.weight.data_ptr()) for layer in pairs[0][0][:3]]
    wake_all([offload], in_background=True)
    yield *pairs, chunks, offload
    offload._close()


def learn(model, optimizer):
    model(torch.arange(256.0, device=model[0].weight.device).view(4, 64).sin()).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(model, optimizer):
    state = {f"{n} {key}": t for n, entry in enumerate(optimizer.state.values()) for key, t in entry.items()}
    return snapshot(model.state_dict() | state)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


USES = {
    "a step": learn,
    "a write": lambda model, _: nn.init.constant_(model[2].weight, 3),
    "a write through data": lambda model, _: model[1].weight.data.mul_(2),
    "new data": lambda model, _: setattr(
        model[1].weight, "data", torch.ones(64, 64, device=model[1].bias.device)
    ),
    "a list": lambda model, _: torch.no_grad()(torch._foreach_add_)(list(model.parameters()), 1),
    "a keyword": lambda model, _: torch.no_grad()(torch.neg)(model[0].weight, out=model[2].weight),
    "a load": lambda model, _: model.load_state_dict({"2.bias": torch.ones(64)}, strict=False),
    "the state": lambda model, optimizer: optimizer.state[model[1].weight]["exp_avg"].zero_(),
    "its own state": lambda _, optimizer: optimizer.load_state_dict(saved(optimizer.state_dict())),
}


@pytest.mark.parametrize("use", USES)
def test_nothing_that_is_done_meanwhile_is_lost(trainers, use):
    for pair in trainers[:2]:
        USES[use](*pair)
        learn(*pair)
    assert_same(*(state_of(*pair) for pair in trainers[:2]))
    assert {type(p) for p in trainers[0][0].parameters()} == {nn.Parameter}


@pytest.mark.parametrize("clone", [copy.deepcopy, saved, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_an_ordinary_model(trainers, clone):
    (model, _), (twin, _), _, _ = trainers
    other, inputs = clone(model), torch.ones(2, 64, device=twin[0].weight.device).cumsum(0)
    assert {type(p) for p in other.parameters()} == {nn.Parameter} and other(inputs).equal(twin(inputs))


def test_each_layer_waits_for_its_own_chunk_and_the_next_return_follows_that_order(trainers, monkeypatch):
    (model, optimizer), _, chunks, offload = trainers
    optimizer.zero_grad()
    assert sum(p.numel() for p in model.parameters() if p.requires_grad and p.dtype == torch.float32) > 0
    for done, layer in enumerate([2, 0, 1]):
        assert sum(chunk.awake for chunk in chunks) == done
        model[layer](torch.ones(64, device=model[0].weight.device))
        assert chunks[layer].awake
    offload.sleep()
    sent, kind = [], type(chunks[0])
    prefetch = kind.prefetch
    monkeypatch.setattr(kind, "prefetch", lambda chunk: (sent.append(chunk), prefetch(chunk)))
    wake_all([offload], in_background=True)
    assert sent[:3] == [chunks[2], chunks[0], chunks[1]] and len(sent) > 6


def test_gradients_that_are_half_accumulated_are_back_at_once(trainers):
    (model, optimizer), twin, _, offload = trainers
    for one in (model, twin[0]):
        one(torch.ones(2, 64, device=one[0].weight.device).cumsum(0)).square().sum().backward()
    offload.sleep()
    wake_all([offload], in_background=True)
    assert all(chunk_at(p.grad.data_ptr()).awake for p in model.parameters())
    learn(model, optimizer), learn(*twin)
    assert_same(state_of(model, optimizer), state_of(*twin))


@pytest.mark.gpu
def test_no_stream_sees_a_tensor_before_all_of_it_has_arrived():
    weights = nn.ParameterList(torch.full((1 << 26,), 1.0 + n, device="cuda") for n in range(8))
    alias, offload = weights[7].detach(), changeover.Offload(weights)
    for step in range(3):
        offload.sleep()
        wake_all([offload], in_background=True)
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            assert alias[-1000:].eq(8 + step).all() and weights[7].add_(1).eq(9 + step).all()
    offload.wake()
    assert [weight.unique().tolist() for weight in weights] == [[1], [2], [3], [4], [5], [6], [7], [11]]
