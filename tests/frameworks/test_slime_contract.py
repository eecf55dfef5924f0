"""The updater's side of its contract with slime, into a real engine. slime isn't on PyPI, so a package of a
few lines has its names here. `tests/lanes/slime/run` drives the real one."""

import os
import pkgutil
import sys
from argparse import Namespace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import changeover
from changeover.frameworks.slime.releases import ACTOR, COMMON, CONVERT
from tests.engines.tiny_checkpoints import random_model, save_checkpoint, serves
from tests.support.processes import Side, fails, run

SLIME = {
    ACTOR: """
UpdateWeightFromTensor = UpdateWeightFromDistributed = None
class MegatronTrainRayActor:
    def __init__(self, args, model):
        self._active_model_tag, self.copies = "ref", {}
        kind = UpdateWeightFromTensor if args.offload_train else UpdateWeightFromDistributed
        self.weight_updater = kind(args, model, weights_getter=lambda: self.copies, model_name="llama")
""",
    COMMON: """
import torch, torch.distributed as dist
def named_params_and_buffers(args, model):
    return model.items()
def all_gather_param(name, param):
    if not param.tensor_model_parallel:
        return param.data
    parts = [torch.empty_like(param.data) for _ in range(2)]
    dist.all_gather(parts, param.data, group=None)
    return torch.cat(parts, param.partition_dim)
""",
    CONVERT: """
def convert_to_hf(args, model_name, name, param):
    return [(name.removeprefix("module."), param)]
""",
}
ARGUMENTS = {
    "update_weight_mode": "full",
    "update_weight_transport": "nccl",
    "untie_embeddings_and_output_weights": False,
}


def write(folder, modules):
    for name, text in modules.items():
        (package := folder.joinpath(*name.split("."))).mkdir(parents=True)
        (package / "__init__.py").write_text(text)


def install(**more):
    args = Namespace(**ARGUMENTS | more)
    pkgutil.resolve_name("changeover.frameworks.slime.install")(args)
    return args


def shards(seed, rank):
    found = {}
    for name, whole in random_model("dense", seed).state_dict().items():
        name = name.replace("lm_head", "output_layer")  # a copy of the tied embedding
        found[f"module.{name}"] = shard = whole.chunk(2, -1)[rank].clone() if whole.dim() > 1 else whole
        shard.tensor_model_parallel, shard.partition_dim = whole.dim() > 1, 1
    return found


def test_the_actors_weights_arrive_wherever_they_are_and_after_its_groups_have_gone(tmp_path):
    folder = str(save_checkpoint("dense", tmp_path / "model"))
    write(tmp_path, SLIME)

    def train(rank):
        sys.path.append(str(tmp_path))
        sys.modules["ray"] = SimpleNamespace(get=lambda values, timeout: values)
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        engine = changeover.LocalEngine(folder, device="cpu") if rank == 1 else None
        handles = [SimpleNamespace(get_url=SimpleNamespace(remote=lambda: engine))]
        args, model = install(offload_train=False, changeover={"timeout": 100}), shards(9, rank)
        actor = import_module(ACTOR).MegatronTrainRayActor(args, model)
        updater = actor.weight_updater
        # The model holds the reference, then the actor, and then is off the GPU.
        for version, (tag, away) in enumerate([("ref", False), ("actor", False), ("actor", True)], 1):
            actor._active_model_tag, args.offload_train = tag, away
            right, wrong = (model, actor.copies) if version == 2 else (actor.copies, model)
            right.update(shards(version, rank))
            wrong.update(shards(9, rank))
            updater.connect_rollout_engines(handles, None, engine_gpu_counts=[1], engine_gpu_offsets=[1])
            updater.update_weights()
            assert engine is None or serves(engine, random_model("dense", version))
            assert updater.weight_version == updater.pop_metrics()["changeover/version"] == version
            assert updater.pop_metrics() == {}
            dist.barrier()
            dist.destroy_process_group()
            store = dist.FileStore(str(tmp_path / f"world {version}"), 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        return updater.weight_version

    assert run(Side(train, 2)) == [[3, 3]]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"update_weight_transport": "disk"}, "through the disk"),
        ({"changeover": {"timout": 1}}, "timout"),
        ({"changeover": "on"}, "give a mapping"),
        ({}, "has no slime.backends.megatron_utils.megatron_to_hf.convert_to_hf"),
    ],
)
def test_a_hook_that_cannot_work_raises(tmp_path, monkeypatch, settings, words):
    write(tmp_path, SLIME | {CONVERT: ""})
    monkeypatch.syspath_prepend(tmp_path)
    with fails(words):
        install(**settings)
