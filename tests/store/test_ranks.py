"""Sharded trainers into sharded engines, each rank in a process of its own."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from changeover import Receiver, Sender
from changeover.cli.store.command import export
from tests.engines.tiny_checkpoints import random_model
from tests.support.formats import quantised_checkpoint
from tests.support.processes import Side, barrier, fails, run
from tests.support.stores import SPEC, Objects, at_step, engine_for
from tests.support.weights import VERSIONS, Tensors, assert_same, overwrite, poison, snapshot
from tests.sync import test_lora

FULL = sum(tensor.nbytes for tensor in at_step(0).values())


def half(weights, rank):
    """By columns for `down`, and by rows for the other matrices."""
    return {n: t.chunk(2, int("down" in n))[rank] if t.ndim > 1 else t for n, t in weights.items()}


class Half(Tensors):
    def __init__(self, rank, weights):
        super().__init__({name: tensor.clone() for name, tensor in half(weights, rank).items()})
        self.rank = rank
        poison(self)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.state_dict()[name].copy_(half({name: tensor}, self.rank)[name])


def sharded(weights, mesh, placements):
    return {
        name: distribute_tensor(tensor, mesh, placements, src_data_rank=None) if tensor.ndim > 1 else tensor
        for name, tensor in weights.items()
    }


@pytest.mark.parametrize(
    ("shape", "placements", "grouped"),
    [
        ((2, 2), [Replicate(), Shard(0)], True),
        pytest.param((3,), [Shard(1)], False, marks=pytest.mark.long),
        pytest.param((2, 2), [Shard(0), Shard(1)], False, marks=pytest.mark.long),
    ],
)
def test_ranks_write_each_byte_once_and_read_only_their_own(store, device, shape, placements, grouped):
    meet = barrier(torch.Size(shape).numel() + 2)

    def train(rank):
        mesh, reports = init_device_mesh(device, shape), []
        with Sender(
            model := sharded(at_step(0, device=device), mesh, placements), store, delta=True
        ) as sender:
            for version in VERSIONS:
                overwrite(model, sharded(at_step(version, device=device), mesh, placements))
                reports.append(sender.send(wait=False).result() if version == 3 else sender.send())
                meet(version)
        return [report.wire_bytes for report in reports]

    def serve(rank):
        engine, read = Half(rank, at_step(0, device=device)), []
        with Receiver(engine, store, replica_size=None if grouped else 2) as receiver:
            for version in VERSIONS:
                read.append((report := receiver.receive()).wire_bytes)
                assert report.version == version
                assert_same(engine, half(at_step(version), rank))
                poison(engine), meet(version)
        return read

    sent, received = run(Side(train, torch.Size(shape).numel()), Side(serve, 2, grouped=grouped))
    assert all(own == sent[0] for own in sent) and sent[0][0] == FULL and max(sent[0][1:]) < FULL / 30
    for read in received:
        assert (
            read[0] == sum(t.nbytes for t in half(at_step(0), 0).values())
            and max(read[1:]) < 0.65 * sent[0][1]
        )
    assert len(Objects(store).names(".safetensors")) >= torch.Size(shape).numel()
    assert_same(dict(Objects(store).versions())[3], at_step(3))


@pytest.mark.parametrize("wait", [pytest.param(True, marks=pytest.mark.long), False])
def test_a_sharded_adapter_is_merged(store, device, wait):
    def train(rank):
        model = fully_shard(test_lora.lora(device, ("up", "down")), mesh=init_device_mesh(device, (2,)))
        with Sender(model, store, delta=True) as sender:
            for version in VERSIONS:
                test_lora.train(model, version)
                sender.send(wait=wait)

    run(Side(train, 2))
    found = dict(Objects(store).versions())
    for version in VERSIONS:
        assert_same(
            found[version], test_lora.merged(test_lora.train(test_lora.lora("cpu", ("up", "down")), version))
        )


@pytest.mark.parametrize("grouped", [pytest.param(True, marks=pytest.mark.long), False])
def test_a_replicas_ranks_end_on_one_version_however_they_race_the_trainer(store, grouped):
    def train(rank):
        with Sender(weights := at_step(0), store, delta=True, full_every=3, keep=2) as sender:
            for version in range(1, 13):
                overwrite(weights, at_step(version))
                sender.send()

    def serve(rank):
        engine, seen = Half(rank % 2, at_step(0)), []
        with Receiver(engine, store, replica=rank // 2, replica_size=2) as receiver:
            while receiver.version != 12:
                time.sleep(0.05 * (rank % 2 == len(seen) % 2))
                seen.append(receiver.receive().version)
                assert_same(engine, half(at_step(seen[-1]), rank % 2))
        return seen

    _, seen = run(Side(train), Side(serve, 4 if grouped else 2, grouped=grouped))
    assert seen[::2] == seen[1::2]


def test_damage_that_one_rank_meets_stops_its_whole_replica(store):
    with Sender(at_step(1), store) as sender:
        sender.send()
    objects = Objects(store)
    name = objects.names(".safetensors")[0]
    good = objects[name]

    def serve(rank):
        before = snapshot(engine := Half(rank, at_step(0)))
        if rank:
            objects[name] = good[:-1] + bytes([good[-1] ^ 1])
        with Receiver(engine, store) as receiver:
            with fails("engine rank 1", "layers.0.up", "is damaged"):
                receiver.receive()
            assert not receiver.broken
            assert_same(engine, before)
            if rank:
                objects[name] = good
            assert receiver.receive().version == 1
        assert_same(engine, half(at_step(1), rank))

    run(Side(serve, 2))


def test_a_rank_alone_is_not_taken_for_its_whole_replica(store):
    with Sender(at_step(1), store) as sender, Receiver(Half(0, at_step(0)), store) as receiver:
        sender.send()
        with fails("with 1 of its ranks here", "no engine rank takes embed", "replica_size="):
            receiver.receive()


def test_a_replica_with_no_process_group_counts_its_ranks_and_leaves_no_file(store, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for _ in range(2):
        with Receiver(engine_for(), store, replica_size=2), Receiver(engine_for(), store, replica_size=2):
            with fails("has its 2 ranks already", "Receiver(replica=...)"):
                Receiver(engine_for(), store, replica_size=2)
            Receiver(engine_for(), store, replica="other", replica_size=2).close()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_rank_that_is_late_is_named_and_the_next_call_works(store):
    with Sender(at_step(1), store) as sender:
        sender.send()

    def serve(rank):
        engine = Half(rank, at_step(0))
        with Receiver(engine, store, timeout=0.4) as receiver:
            for late in (0, 1):
                if rank != late:
                    with fails(f"engine rank {late} has made no progress"):
                        receiver.receive()
                dist.barrier()
            receiver._waits.timeout = 60
            assert receiver.receive().version == 1
        assert_same(engine, half(at_step(1), rank))

    run(Side(serve, 2))


def test_trainer_ranks_that_disagree_or_die_publish_nothing(store):
    def train(rank):
        with Sender(weights := at_step(1), store, delta=True) as sender:
            with fails("version=1 and rank 1 version=2"):
                sender.send(1 + rank)
            sender.send()
            weights["embed"] += rank
            with fails("embed holds different values on trainer ranks 0 and 1"):
                sender.send()
            overwrite(weights, at_step(2))
            sender.send()
            overwrite(weights, at_step(3))
            sender._waits.timeout = 0.5
            if rank:
                sender._address._write = lambda *_: os._exit(0)
            with fails("trainer rank 1 has made no progress"):
                sender.send()

    run(Side(train, 2, dying=1))
    with Receiver(engine := engine_for(SPEC), store) as receiver:
        assert receiver.receive().version == 2
    assert_same(engine, at_step(2))


@pytest.mark.long
def test_blocks_that_straddle_tiles_reach_a_sharded_fp8_engine(store, device):
    spec = {"up": ((512, 300), torch.bfloat16), "down": ((300, 512), torch.bfloat16)}

    def train(rank):
        mesh = init_device_mesh(device, (3,))
        with Sender(sharded(at_step(1, spec, device), mesh, [Shard(0)]), store) as sender:
            sender.send()

    def serve(rank):
        engine = Half(rank, quantised_checkpoint(at_step(0, spec, device), bool))
        with Receiver(engine, store, quantize="fp8-block") as receiver:
            assert receiver.receive().wire_bytes == 512 * 300 * 2
        assert_same(engine, half(quantised_checkpoint(at_step(1, spec), bool), rank))

    run(Side(train, 3), Side(serve, 2))


@pytest.mark.long
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_fsdp2_into_a_local_model_and_an_exported_checkpoint(store, tmp_path, kind):
    def train(rank):
        model = fully_shard(random_model(kind, 1), mesh=init_device_mesh("cpu", (3,)))
        with Sender(model, store, delta=True, dtype=torch.bfloat16) as sender:
            sender.send()

    run(Side(train, 3))
    expected, engine = random_model(kind, 1).bfloat16().state_dict(), random_model(kind, 2).bfloat16()
    with Receiver(engine, store) as receiver:
        receiver.receive()
    assert_same(engine.state_dict(), expected)
    export(store, str(tmp_path / "out"))
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), expected)
