"""A new kind of trainer is one new file beside the other sources."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import changeover
import changeover.sources
from changeover.sources.base import Source, open_source
from tests.support.processes import Side, fails, run
from tests.support.weights import VERSIONS, Tensors, assert_same, checkpoint, poison

SPEC = {"embedding": (7, 5), "norm": (3,), "experts": (4, 3, 6), "scale": (), "head": (2, 9)}


def test_a_toy_source_in_one_file_syncs_exactly(address, tmp_path):
    shutil.copy(Path(__file__).with_name("toy_source.py"), tmp_path)
    cuts = [0, 13, 61, 129]  # in the middle of a row, and of an expert

    def train(rank):
        class FlatTrainer(nn.Module):
            table, start = SPEC, cuts[rank]

        trainer = FlatTrainer()
        trainer.flat = nn.Parameter(torch.zeros(cuts[rank + 1] - cuts[rank]))
        changeover.sources.__path__.append(str(tmp_path))
        with changeover.Sender(trainer, address) as sender:
            for version in VERSIONS:
                everything = torch.cat([tensor.flatten() for tensor in checkpoint(SPEC, version).values()])
                trainer.flat.data.copy_(everything[cuts[rank] : cuts[rank + 1]])
                assert sender.send().planned == (version == 1)

    def serve(rank):
        module = Tensors(checkpoint(SPEC, 0))
        with changeover.Receiver(module, address) as receiver:
            for version in VERSIONS:
                poison(module)
                assert receiver.receive().version == version
                assert_same(module, checkpoint(SPEC, version))

    run(Side(train, 3), Side(serve))


def wrapped(module):
    """A trainer whose source has no layout of its own. Only for a rank's own process."""

    class Unwrapping(Source):
        @classmethod
        def open(cls, model, hf_config, ignore):
            return cls(model.module, ignore) if isinstance(model, SimpleNamespace) else None

    return SimpleNamespace(module=module, source=Unwrapping)


def test_a_source_with_no_layout_does_not_take_shards_for_replicas(address):
    def train(rank):
        with fails("holds different values"):
            changeover.Sender(wrapped(Tensors(checkpoint({"w": (2, 9)}, rank))), address).send()

    def serve(rank):
        with fails("holds different values"):
            changeover.Receiver(Tensors(checkpoint({"w": (2, 9)}, 0)), address).receive()

    run(Side(train, 2), Side(serve))


def test_a_source_with_no_layout_does_not_read_what_fsdp_has_gathered_and_rounded():
    def train(rank):
        mesh, precision = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16)
        model = fully_shard(nn.Linear(4, 4), mesh=mesh, mp_policy=precision)
        model.unshard()
        return open_source(wrapped(model), None, ()).learn().layout.tensors["weight"].dtype

    assert run(Side(train, 2)) == [["float32", "float32"]]


def test_looking_for_a_source_loads_no_trainer():
    code = "import sys, changeover.sources.base as base; base.open_source({}, None, ()); print(*sys.modules)"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    modules = set(found.stdout.split())
    assert {"changeover.sources.megatron", "changeover.sources.peft"} <= modules
    assert not {"megatron", "peft", "safetensors", "transformers", "torch._dynamo"} & modules


def test_what_no_source_takes_is_refused():
    with fails("can't send a set", "an nn.Module", "Megatron", "safetensors"):
        open_source(set(), None, ())
    with fails("leave out Sender(hf_config=...)"):
        open_source(nn.Linear(1, 1), "a/model", ())


def test_adapters_that_are_added_in_place_are_found():
    peft = pytest.importorskip("peft")
    model = nn.ModuleDict({"a": nn.Linear(4, 4, bias=False)})
    source = open_source(model, None, ())
    before = source.learn()
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["a"]), model)
    assert before.addresses() is None
    assert [(piece.tensor, piece.delta.rank) for piece in source.learn().layout.pieces] == [("a.weight", 2)]


def test_an_error_lists_every_tensor():
    names = [f"w{n}" for n in range(9)]
    with pytest.raises(changeover.errors.UnsupportedError) as raised:
        open_source({name: torch.eye(2).to_sparse() for name in names}, None, ()).learn()
    assert list(raised.value.tensors) == names
