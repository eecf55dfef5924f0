"""What one GPU, or none, would hide: GPUs that a process can't reach, allocators, streams."""

import os

import pytest
import torch

import changeover
from changeover.memory import devices
from changeover.transports import imports
from changeover.transports.direct import DirectReceiving
from changeover.transports.staged import StagedReceiving
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import VERSIONS, Tensors, assert_same, checkpoint, overwrite, poison

SPEC = {"a": (300, 64), "b": ((129, 33), torch.bfloat16), "c": (7,)}
BYTES = {"a": 300 * 64 * 4, "b": 129 * 33 * 2, "c": 28}
TOTAL = sum(BYTES.values())


def pretend_to_be_on(gpu):
    """Give this process's device a name of its own, from which no other name's memory can be mapped."""
    devices.identify = lambda device: gpu
    imports.reaches = lambda device, other, probe, owner: other == gpu


def exchange(address, trainer, engine, *, held=lambda rank: SPEC, on=("cpu", "cpu"), ranks=(1, 1), **options):
    """Three exact syncs, after `trainer` and `engine` prepare each process. Returns receivers' routes."""

    def train(rank):
        trainer(rank)
        weights = checkpoint(held(rank), 0, on[0])
        with changeover.Sender(weights, address, ranks[1], staging_bytes=16384, **options) as sender:
            for version in VERSIONS:
                overwrite(weights, checkpoint(held(rank), version))
                sender.send()
            assert on[0] == "cuda" or not torch.cuda.is_initialized()

    def serve(rank):
        engine(rank)
        module = Tensors(checkpoint(SPEC, 0, on[1]))
        with changeover.Receiver(module, address) as receiver:
            for version in VERSIONS:
                poison(module)
                report = receiver.receive()
                assert_same(module, checkpoint(SPEC, version))
        assert on[1] == "cuda" or not torch.cuda.is_initialized()
        return report.routes

    return run(Side(train, ranks[0]), Side(serve, ranks[1], grouped=False))[1]


def nothing(rank):
    pass


def one_each(rank):
    return dict([list(SPEC.items())[rank]])


def test_an_unreachable_gpu_is_relayed_through_the_trainer_rank_on_the_engines_own(address, device):
    def trainer(rank):
        # NCCL takes ranks with different host ids for ranks on different GPUs.
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        pretend_to_be_on(f"GPU-{rank}")

    # The engine lists the GPUs in the other order.
    routes = exchange(
        address,
        trainer,
        lambda rank: pretend_to_be_on(f"GPU-{1 - rank}"),
        held=one_each,
        on=(device, device),
        ranks=(3, 2),
    )
    assert routes == [{"direct": BYTES[own], "relay": TOTAL - BYTES[own]} for own in "ba"]


def test_the_last_resort_is_a_ring_in_host_memory(address, device):
    routes = exchange(
        address,
        lambda rank: pretend_to_be_on("GPU-0"),
        lambda rank: pretend_to_be_on("GPU-1"),
        on=(device, device),
    )
    assert routes == [{"host": TOTAL}]


def test_a_replica_on_the_engines_own_gpu_is_preferred_whatever_its_rank(address):
    routes = exchange(
        address,
        lambda rank: pretend_to_be_on(f"GPU-{rank}"),
        lambda rank: pretend_to_be_on(f"GPU-{1 - rank}"),
        ranks=(2, 2),
    )
    assert routes == 2 * [{"direct": TOTAL}]


def test_insisting_on_the_direct_route_where_it_cannot_work_is_an_error(address):
    def train(rank):
        pretend_to_be_on("GPU-0")
        with fails("direct route", "GPU-1 can't map memory on GPU-0"):
            changeover.Sender(checkpoint(SPEC, 1), address, route="direct").send()

    def serve(rank):
        pretend_to_be_on("GPU-1")
        with fails("direct route"):
            changeover.Receiver(Tensors(checkpoint(SPEC, 0)), address).receive()

    run(Side(train), Side(serve))


def test_host_sources_are_read_in_place(address):
    assert exchange(address, nothing, nothing) == [{"direct": TOTAL}]


@pytest.mark.gpu
@pytest.mark.parametrize("on", [("cpu", "cuda"), ("cuda", "cpu")], ids="-to-".join)
def test_between_the_host_and_a_gpu(address, on):
    assert exchange(address, nothing, nothing, on=on) == [{"staged": TOTAL}]


@pytest.mark.gpu
def test_gpus_are_paired_by_uuid_however_each_side_lists_them(address):
    uuids = [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())]

    def engine(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(reversed(uuids))
        torch.cuda.set_device(len(uuids) - 1)

    assert exchange(address, nothing, engine, on=("cuda", "cuda")) == [{"direct": TOTAL}]


@pytest.mark.gpu
@pytest.mark.parametrize(("side", "route"), [("trainer", "staged"), ("engine", "direct"), ("both", "staged")])
def test_expandable_segments(address, side, route):
    """No route passes a descriptor through pidfd_getfd, so it makes no difference whether that is allowed."""

    def expandable(rank):
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
        torch.empty(1, device="cuda")
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())

    sides = (nothing if side == other else expandable for other in ("engine", "trainer"))
    assert exchange(address, *sides, on=("cuda", "cuda")) == [{route: TOTAL}]


def without_the_wait():
    record = devices.cuda.Fence.record
    devices.cuda.Fence.record = lambda self, all_streams: all_streams or record(self, False)


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [True, False], ids=["waiting", "wait removed"])
@pytest.mark.parametrize("late", ["writer", "reader"])
def test_a_long_kernel_on_another_stream_cannot_race_a_sync(address, route, late, waits):
    """The trainer's last update, or the engine's last forward pass, is still queued when the sync begins."""
    rounds, meet, cycles = 100 if waits else 10, barrier(2), 30_000_000 if waits else 400_000_000

    def train(rank):
        weights, stream = {"w": torch.zeros(1 << 20, device="cuda")}, torch.cuda.Stream()
        sender = changeover.Sender(weights, address, verify=False, route=route)
        sender.send(0)
        waits or without_the_wait()
        for version in range(1, rounds + 1):
            meet(version)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles * (late == "writer"))
                weights["w"].fill_(version)
            late == "writer" or stream.synchronize()
            sender.send(version)
            torch.cuda.synchronize()

    def serve(rank):
        module, stream = Tensors({"w": torch.ones(1 << 20, device="cuda")}), torch.cuda.Stream()
        receiver, seen, wrong = changeover.Receiver(module, address), module.w.data.clone(), 0
        receiver.receive()
        waits or without_the_wait()
        for version in range(1, rounds + 1):
            meet(version)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles * (late == "reader"))
                seen.copy_(module.w.data)
            receiver.receive()
            torch.cuda.synchronize()
            wrong += not (seen.eq(version - 1).all() and module.w.eq(version).all())
        return wrong

    _, (wrong,) = run(Side(train), Side(serve))
    assert (wrong == 0) if waits else (wrong > 0)


@pytest.mark.gpu
def test_closing_gives_the_trainers_memory_and_the_ring_back(address, route):
    meet = barrier(2)

    def train(rank):
        weights = {"w": torch.ones(1 << 28, device="cuda")}
        with changeover.Sender(weights, address, route=route) as sender:
            sender.send()
            start, _ = weights["w"].data_ptr(), meet("synced")
            rings = [
                ring.address
                for ring in [r for half in sender._own._executor.halves for r in getattr(half, "rings", ())]
            ]
        meet("closed")
        weights.clear()
        torch.cuda.empty_cache()
        return [devices.cuda.allocation_id(address) for address in (start, *rings)]

    def serve(rank):
        with changeover.Receiver(Tensors({"w": torch.zeros(1 << 28, device="cuda")}), address) as receiver:
            receiver.receive()
            halves = {type(half): half for half in receiver._own._executor.halves}
            staged, direct = halves[StagedReceiving], halves[DirectReceiving]
            mapped = [*staged.unpacker.imports.addresses.tolist(), *direct._imports.addresses.tolist()]
            assert mapped and all(map(devices.cuda.allocation_id, mapped))
            meet("synced")
        meet("closed")
        return list(map(devices.cuda.allocation_id, mapped))

    (freed,), (unmapped,) = run(Side(train), Side(serve))
    assert set(freed) == set(unmapped) == {None}
