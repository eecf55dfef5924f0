"""Sender and Receiver over tensors that live in arenas."""

import pytest
import torch
from torch import nn

import changeover
from tests.support.memory import MIB, in_use, memfds
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import (
    VERSIONS,
    Tensors,
    addresses,
    assert_same,
    checkpoint,
    overwrite,
    poison,
    snapshot,
    step,
)

SPEC = {"a": (64, 48), "b": ((33,), torch.bfloat16), "tower.c": (5, 7)}


@pytest.mark.alone
def test_a_trainer_that_sleeps_every_step_stays_direct_and_really_frees_its_memory(address, device):
    large = 16 * MIB if device == "cpu" else 2048 * MIB
    meet = barrier(2)

    def weights(version):
        return checkpoint(SPEC, version, device) | {
            "large": torch.full((large // 4,), version, device=device)
        }

    def train(rank):
        model, arena = weights(0.0), changeover.Arena(device)
        arena.adopt(model)
        with changeover.Sender(model, address) as sender:
            for version in VERSIONS:
                overwrite(model, weights(float(version)))
                report = sender.send()
                assert (set(report.routes), report.planned) == ({"direct"}, version == 1)
                meet(f"checked {version}")
                awake = in_use(device)
                arena.sleep()
                assert awake - in_use(device) >= 0.98 * large
                assert memfds() == 0
                arena.wake()
                meet(f"woken {version}")

    def serve(rank):
        module = Tensors(weights(0.0))
        with changeover.Receiver(module, address) as receiver:
            for version in VERSIONS:
                poison(module)
                receiver.receive()
                assert memfds() == 0
                assert all(
                    torch.equal(module.get_parameter(n), t) for n, t in weights(float(version)).items()
                )
                meet(f"checked {version}")
                meet(f"woken {version}")

    run(Side(train), Side(serve))


def test_an_offloaded_trainer_syncs_exactly(address, device):
    asleep = (False, True, True, False, True)

    def train(rank):
        model, routes = Tensors(checkpoint(SPEC, 0, device)), []
        offload = changeover.Offload(model)
        with changeover.Sender(model, address, 2) as sender:
            for version, sleeping in enumerate(asleep, 1):
                overwrite(model, Tensors(checkpoint(SPEC, version, device)))
                if sleeping:
                    offload.sleep()
                report = sender.send()
                routes.append((*report.routes, report.planned))
                offload.wake()
        return routes

    def serve(rank):
        module = Tensors(checkpoint(SPEC, 0, device))
        with changeover.Receiver(module, address) as receiver:
            for version in range(1, len(asleep) + 1):
                poison(module)
                receiver.receive()
                assert_same(module, checkpoint(SPEC, version))

    (routes,), _ = run(Side(train), Side(serve, 2, grouped=False))
    assert routes == [
        ("direct", True),
        ("staged", True),
        ("staged", False),
        ("direct", True),
        ("staged", True),
    ]


@pytest.fixture
def sides(address, device):
    source, module = checkpoint(SPEC, 1, device), Tensors(checkpoint(SPEC, 0, device))
    with changeover.Sender(source, address) as sender, changeover.Receiver(module, address) as receiver:
        yield source, module, sender, receiver


@pytest.mark.parametrize("planned", [False, True])
def test_a_sleeping_engine_refuses_a_sync_and_a_woken_one_is_broken_until_it_has_one(sides, device, planned):
    source, module, sender, receiver = sides
    arena = changeover.Arena(device)
    arena.adopt(module, keep=False)
    if planned:
        step(sender, receiver)
    assert not receiver.broken
    arena.sleep()
    with fails("tower.c is asleep", "wake it"):
        step(sender, receiver)
    arena.wake()
    assert receiver.broken
    step(sender, receiver)
    assert not receiver.broken
    assert_same(module, source)


def test_an_error_does_not_say_that_dropped_weights_are_whole(address):
    module, arena = Tensors(checkpoint(SPEC, 0)), changeover.Arena("cpu")
    arena.adopt(module, keep=False)
    with changeover.Receiver(module, address, timeout=0.1) as receiver:
        arena.sleep()
        arena.wake()
        with pytest.raises(changeover.TimedOutError) as caught:
            receiver.receive()
    assert caught.value.engine_serves is False


def test_memory_that_had_to_be_staged_goes_direct_once_it_is_adopted(address):
    source = {name: torch.frombuffer(bytearray(range(64)), dtype=torch.uint8) for name in "ab"}
    module, arena = (
        Tensors({name: torch.zeros(64, dtype=torch.uint8) for name in "ab"}),
        changeover.Arena("cpu"),
    )
    with changeover.Sender(source, address) as sender, changeover.Receiver(module, address) as receiver:
        assert set(step(sender, receiver)[0].routes) == {"staged"}
        arena.adopt(source)
        source["a"].add_(1)
        assert set(step(sender, receiver)[0].routes) == {"direct"}
        assert not step(sender, receiver)[0].planned
    assert_same(module, source)


def test_dropped_sources_are_not_sent(sides, device):
    source, module, sender, receiver = sides
    arena = changeover.Arena(device)
    arena.adopt(source["b"], keep=False)
    step(sender, receiver)
    before = snapshot(module)
    arena.sleep()
    with fails("b was dropped", "keep=True"):
        step(sender, receiver)
    assert_same(module, before)


@pytest.mark.parametrize("keep", [False, ["tower.*"]])
def test_a_frozen_tower_is_kept_or_missed(address, device, keep):
    module, arena = Tensors(checkpoint(SPEC, 0, device)), changeover.Arena(device)
    arena.adopt(module, keep=keep)
    with (
        changeover.Sender(checkpoint(SPEC, 1, device), address, ignore="tower.*") as sender,
        changeover.Receiver(module, address, frozen="tower.*") as receiver,
    ):
        step(sender, receiver)
        arena.sleep()
        arena.wake()
        if keep:
            step(sender, receiver)
            assert_same(module, checkpoint(SPEC, 1) | {"tower.c": checkpoint(SPEC, 0)["tower.c"]})
        else:
            with fails("tower.c was dropped in sleep", "keep="):
                step(sender, receiver)
            assert receiver.broken


def test_reports_have_phases(sides):
    _, _, sender, receiver = sides
    for names in (["meet", "check", "plan", "copy"], ["meet", "check", "copy"]):
        for report in step(sender, receiver):
            assert [phase.name for phase in report.phases] == names
            assert all(phase.resident_bytes > MIB for phase in report.phases)
            assert sum(phase.seconds for phase in report.phases) <= report.seconds
            metrics = report.metrics()
            assert metrics["changeover/bytes/direct"] == 4 * 64 * 48 + 2 * 33 + 4 * 35
            assert metrics["changeover/seconds/copy"] == report.phases[-1].seconds
            assert all(type(value) in (int, float) for value in metrics.values())


@pytest.mark.gpu
def test_a_cuda_graph_replays_after_sleep_and_sync(address):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 64)).cuda()
        model.register_buffer("rotary", torch.arange(256.0, device="cuda").cos(), persistent=False)
        return model.requires_grad_(False)

    def train(rank):
        model, arena = build(0), changeover.Arena()
        arena.adopt(model)
        with changeover.Sender(model, address) as sender:
            for version in VERSIONS:
                overwrite(model, build(version))
                sender.send()

    def serve(rank):
        model, arena, inputs = build(0), changeover.Arena(), torch.randn(8, 256, device="cuda")
        arena.adopt(model, keep=False)
        with arena.region("kv_cache", keep=False):
            cache = torch.zeros(8, 64, device="cuda")
        places, graph = addresses(model), torch.cuda.CUDAGraph()
        model(inputs)
        with torch.cuda.graph(graph):
            cache.copy_(model(inputs * model.rotary))
        with changeover.Receiver(model, address) as receiver:
            for version in VERSIONS:
                arena.sleep()
                torch.full((1 << 30,), 0xFF, dtype=torch.uint8, device="cuda")
                torch.cuda.empty_cache()
                arena.wake("weights")
                receiver.receive()
                arena.wake("kv_cache")
                graph.replay()
                fresh = build(version)
                assert cache.equal(fresh(inputs * fresh.rotary)) and addresses(model) == places

    run(Side(train), Side(serve))
