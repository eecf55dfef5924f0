"""Arena on its own."""

import gc
import os
import tempfile

import pytest
import torch
from torch import nn

import changeover
from changeover.memory import tag as tags
from tests.support.memory import MIB, creations_fail, in_use, memfds, saves
from tests.support.processes import Side, fails, run
from tests.support.weights import addresses, assert_same, snapshot


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        with torch.device(device):
            self.embed, self.head, self.tower = nn.Embedding(50, 8), nn.Linear(8, 50), nn.Linear(8, 8)
            self.head.weight = self.embed.weight
            self.register_buffer("steps", torch.arange(3))
            self.register_buffer("rotary", torch.randn(9, 4), persistent=False)
            self.register_buffer("nothing", torch.empty(0))
            self.kv_scale = torch.rand(())
            self.absorbed = self.tower.weight.detach().t()

    def forward(self, ids):
        return self.head(self.tower(self.embed(ids)) * self.kv_scale)


def dirty(device):
    """Freed memory that came back by luck would hide a missing copy."""
    if device == "cuda":
        torch.full((256 * MIB,), 0xAB, dtype=torch.uint8, device=device)
        torch.cuda.empty_cache()


def test_a_python_without_memfd_create_will_do(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda builds it
    tensor, arena = torch.arange(5), changeover.Arena("cpu")
    arena.adopt({"tensor": tensor}, keep=True)
    arena.sleep()
    arena.wake()
    assert tensor.tolist() == [0, 1, 2, 3, 4]


def test_contents_addresses_and_aliases_survive(device):
    model, arena = Model(device), changeover.Arena(device)
    row, before = model.embed.weight.detach()[3], snapshot(model)
    arena.adopt(model)
    assert_same(model, before)
    places = addresses(model)
    for _ in range(3):
        row.add_(1)
        assert model.head.weight[3].equal(row)
        before = snapshot(model)
        arena.sleep()
        assert arena.resident_bytes() == 0
        dirty(device)
        arena.wake()
        assert arena.resident_bytes("weights") > 0 and addresses(model) == places
        assert_same(model, before)


def test_state_that_no_sync_rewrites_is_unchanged_after_a_dropping_sleep(device):
    model, arena = Model(device), changeover.Arena(device)
    arena.adopt(model, keep=["tower.*"])
    before = snapshot(model)
    with saves() as copied:
        arena.sleep()
    assert sum(copied) < model.embed.weight.nbytes + 4 * 512
    with fails("Model is asleep", "'weights'", "wake it"):
        model(torch.zeros(1, dtype=torch.long, device=device))
    dirty(device)
    arena.wake()
    kept = ["tower.weight", "tower.bias", "rotary", ":kv_scale", ":absorbed"]
    assert_same({name: snapshot(model)[name] for name in kept}, {name: before[name] for name in kept})
    assert not model._forward_pre_hooks


@pytest.mark.alone
@pytest.mark.parametrize("keep", [False, True])
def test_sleep_gives_the_memory_back(device, keep):
    size = 64 * MIB if device == "cpu" else 2048 * MIB
    cache = nn.Module()
    cache.register_buffer("keys", torch.ones(size, dtype=torch.uint8, device=device), persistent=False)
    arena, other = changeover.Arena(device), torch.ones(MIB, device=device)
    arena.adopt(cache, "kv_cache", keep)
    arena.adopt(other, "other")
    awake = in_use(device)
    arena.sleep("kv_cache")
    assert awake - in_use(device) >= 0.98 * size
    assert other.sum() == MIB and arena.resident_bytes() == other.nbytes
    arena.wake("kv_cache")
    assert not keep or cache.keys.all()


def test_kept_tensors_can_be_used_while_they_sleep(device, caplog):
    model, arena = Model(device), changeover.Arena(device)
    ids = torch.arange(5, device=device)
    expected = model(ids)
    arena.adopt(model)
    arena.sleep()
    assert model(ids).equal(expected) and "Model is asleep" in caplog.text
    model.steps.add_(10)
    arena.wake()
    assert model.steps.tolist() == [10, 11, 12]


def test_a_module_in_a_list_refuses_to_run_while_it_is_dropped(device):
    model, arena = Model(device), changeover.Arena(device)
    arena.adopt({"models": [model]}, keep=False)
    arena.sleep()
    with fails("Model is asleep"):
        model(torch.arange(5, device=device))


def test_repeating_a_call_is_harmless(device):
    model, arena = Model(device), changeover.Arena(device)
    before = snapshot(model)
    arena.wake()
    arena.adopt(model)
    places = addresses(model)
    arena.adopt(model)
    for call in (arena.wake, arena.sleep, arena.sleep, arena.wake, arena.wake):
        call("weights", "weights")
    assert addresses(model) == places
    assert_same(model, before)


def test_mistakes_are_named_and_change_nothing(device):
    model, arena = Model(device), changeover.Arena(device)
    arena.adopt(model)
    resident = arena.resident_bytes()
    for call, parts in [
        (lambda: arena.sleep("weights", "wieghts"), ["no tag 'wieghts'", "'weights'"]),
        (lambda: arena.wake(["weights"]), ["no tag ['weights']"]),
        (lambda: arena.adopt(model, "again"), ["already belong to tag 'weights'"]),
        (lambda: arena.adopt(model, keep=False), ["already in tag 'weights'", "keep=True"]),
        (lambda: arena.adopt(Model(device), keep=["visual.*"]), ["visual.*", "matches none"]),
        (lambda: arena.adopt(Model("meta")), ["on meta"]),
        (lambda: arena.adopt("model"), ["can't adopt a str"]),
        (lambda: arena.adopt(model, None), ["tag is None"]),
        (lambda: changeover.Arena("tpu"), ["'tpu'"]),
        (lambda: changeover.Arena("cuda:99"), ["GPUs"]),
        (lambda: changeover.Arena(device, timeout=0), ["timeout"]),
    ]:
        with fails(*parts):
            call()
        assert arena.resident_bytes() == resident
    with fails("no tag 'again'"):
        arena.sleep("again")
    arena.sleep()
    with fails("asleep", "wake it before"):
        arena.adopt(Model(device))


def test_a_wake_that_finds_no_room_rolls_back_and_can_be_retried(device, monkeypatch):
    monkeypatch.setattr(tags, "CHUNK_BYTES", 4 * MIB)
    tensors, arena = [torch.randn(MIB, device=device) for _ in range(5)], changeover.Arena(device)
    expected = [tensor.clone() for tensor in tensors]
    arena.adopt(tensors[:4], "a")
    arena.adopt(tensors[4], "b")
    arena.sleep()
    with creations_fail(device, after=2), fails("no room to wake tag 'a'", "call again"):
        arena.wake()
    assert arena.resident_bytes() == 0
    arena.wake()
    assert arena.resident_bytes() == 20 * MIB and all(map(torch.equal, tensors, expected))


@pytest.mark.gpu
@pytest.mark.alone
def test_a_wake_on_a_card_that_is_really_full():
    tensors, arena = [torch.randn(256 * MIB, device="cuda") for _ in range(5)], changeover.Arena()
    sums = [tensor.sum().item() for tensor in tensors]
    arena.adopt(tensors)
    arena.sleep()
    hog = torch.empty(torch.cuda.mem_get_info()[0] - 2560 * MIB, dtype=torch.uint8, device="cuda")
    asleep = in_use("cuda")
    with fails("no room to wake", "MiB free"):
        arena.wake()
    assert in_use("cuda") <= asleep + 16 * MIB
    del hog  # torch's cache keeps it
    arena.wake()
    assert [tensor.sum().item() for tensor in tensors] == sums


def test_a_sleep_with_nowhere_to_keep_the_contents_loses_nothing(monkeypatch, tmp_path):
    model, arena = Model("cpu"), changeover.Arena("cpu")
    before = snapshot(model)
    arena.adopt(model, keep=["tower.*"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with fails("missing", "TMPDIR"):
        arena.sleep()
    assert_same(model, before)


def test_optimizer_state_that_appears_later_is_taken_too(device):
    model, arena = Model(device), changeover.Arena(device)
    optimizer = torch.optim.AdamW(model.parameters())
    arena.adopt(optimizer, "optimizer")
    model(torch.arange(4, device=device)).sum().backward()
    optimizer.step()
    state = {(n, key): t for n, entry in enumerate(optimizer.state.values()) for key, t in entry.items()}
    before = snapshot(state)
    with saves() as copied:
        arena.sleep()
    arena.wake()
    assert sum(copied) >= 2 * sum(parameter.nbytes for parameter in model.parameters())
    assert_same(state, before)


def test_frozen_contents_are_copied_again_only_if_they_change(device):
    model, arena = Model(device), changeover.Arena(device)
    arena.adopt(model, frozen=True)
    copies = []
    for change in (None, None, "awake", None, "asleep", None):
        if change == "awake":
            model.tower.bias.data[3] += 1  # behind autograd's back
        before = snapshot(model)
        with saves() as copied:
            arena.sleep()
        copies.append(len(copied))
        if change == "asleep":
            model.steps.add_(1)
            before = snapshot(model)
        arena.wake()
        assert_same(model, before)
    assert copies == [1, 0, 1, 0, 0, 0]


def test_a_region_captures_new_tensors(device):
    arena, outside = changeover.Arena(device), torch.ones(4, device=device)
    with arena.region("weights"):
        model, view = Model(device), outside[1:]
        literal = torch.tensor([1.0, 2.0], device=device)
        with fails("inside a region"):
            arena.sleep()
    with arena.region("kv_cache", keep=False):
        cache = torch.zeros(40 * MIB, dtype=torch.uint8, device=device)
    before, place = snapshot(model), cache.data_ptr()
    assert arena.resident_bytes("kv_cache") == 40 * MIB
    for tensor in (model.embed.weight, literal):
        with fails("already belong to tag 'weights'"):
            arena.adopt(tensor, "other")
    arena.sleep()
    arena.adopt(view, "other")
    later = torch.full((MIB,), 2.0, device=device)  # must not be given memory that sleeps
    assert later.sum() == 2 * MIB
    arena.wake()
    assert_same(model, before)
    assert cache.data_ptr() == place and cache.fill_(1).all() and literal.tolist() == [1, 2]
    del cache
    if device == "cuda":
        torch.cuda.empty_cache()
    assert arena.resident_bytes("kv_cache") == 0


def test_tensors_outlive_their_arena_and_free_it_when_they_go():
    def work(rank):
        model, arena = Model("cpu"), changeover.Arena("cpu")
        before = snapshot(model)
        arena.adopt(model)
        arena.sleep()
        del arena
        gc.collect()
        assert_same(model, before)
        second = changeover.Arena("cpu")
        second.adopt(model)
        second.sleep()
        second.wake()
        assert_same(model, before)
        assert memfds() == 2
        del model
        gc.collect()
        return memfds(), second.resident_bytes()

    assert run(Side(work)) == [[(0, 0)]]


def test_a_numpy_array_never_dangles():
    tensor, arena = torch.full((8 * MIB,), 5.0), changeover.Arena("cpu")
    array = tensor.numpy()
    arena.adopt(tensor)
    assert array.sum() == tensor.sum() == 40 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators(settings):
    import subprocess
    import sys

    program = f"""
import torch, changeover
from tests.support.weights import Tensors, step
tensor, arena = torch.randn(1 << 24, device="cuda"), changeover.Arena()
expected, engine = tensor.cpu(), Tensors({{"w": torch.zeros_like(tensor)}})
arena.adopt(tensor); arena.sleep()
import tempfile
with tempfile.TemporaryDirectory() as address:
    step(changeover.Sender({{"w": tensor}}, address), changeover.Receiver(engine, address))
arena.wake()
assert tensor.cpu().equal(expected) and engine.w.cpu().equal(expected)
if {"expandable" in settings}:
    with arena.region("new"): new = torch.ones(1 << 24, device="cuda")
    assert arena.resident_bytes("new") >= new.nbytes
"""
    environment = os.environ | {"PYTORCH_ALLOC_CONF": settings}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.gpu
def test_sleep_waits_for_a_slow_writer_on_another_stream():
    tensor, arena = torch.zeros(MIB, device="cuda"), changeover.Arena()
    arena.adopt(tensor)
    for value in range(1, 6):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            tensor.fill_(value)
        arena.sleep()
        arena.wake()
        assert (tensor == value).all()
