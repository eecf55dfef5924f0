"""What accelerate and TRL put around a model and its optimizer."""

import os
import sys

import pytest
import torch

import changeover
from tests.engines.tiny_checkpoints import random_model, save_checkpoint, serves
from tests.lanes.deepspeed.trainers import configuration
from tests.sources.test_fsdp1 import Fsdp1
from tests.support.flat_trainers import is_asleep
from tests.support.processes import Side, run


def with_accelerate(model):
    from accelerate import Accelerator, DeepSpeedPlugin

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=configuration(3)))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    assert (type(model).__name__, type(optimizer).__name__) == (
        "DeepSpeedEngine",
        "DeepSpeedOptimizerWrapper",
    )
    return model, optimizer


def with_fsdp1(model):
    trainer = Fsdp1(model, "cpu")
    return trainer.model, trainer.optimizer


def with_nothing(model):
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.long
def test_a_value_head_model_needs_no_unwrapping(tmp_path):
    folder = str(save_checkpoint("moe", tmp_path))

    def train(rank):
        sys.path.append(f"{sys.prefix}/trl/trl/experimental/ppo")  # the package would import its trainer too
        from modeling_value_head import AutoModelForCausalLMWithValueHead

        engine = changeover.LocalEngine(folder, device="cpu") if rank == 0 else None
        for seed, wrap in enumerate([with_nothing, with_fsdp1, with_accelerate], 1):
            whole = random_model("moe", seed)
            model, optimizer = wrap(AutoModelForCausalLMWithValueHead(random_model("moe", seed)))
            with changeover.connect(model, engine, optimizer=optimizer) as link, link.rollout():
                assert engine is None or serves(engine, whole)
                assert all(is_asleep(getattr(p, "ds_tensor", p)) for p in model.parameters())

    run(Side(train, 2))
