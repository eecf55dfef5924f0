"""A job that asked for changeover and can't have it stops, and never falls back on TRL's own sync."""

import os
import shutil
import subprocess
import sys
from importlib import util
from pathlib import Path

import datasets
import pytest
import transformers
import trl

import changeover
from changeover.cli.doctor import packages
from tests.lanes.vllm import models


def test_only_trls_trainer_classes_and_connects_options_are_taken():
    for wrong in (trl.SFTTrainer, transformers.Trainer, object.__new__(trl.GRPOTrainer), None):
        with pytest.raises(changeover.UnsupportedError, match="takes the class GRPOTrainer or RLOOTrainer"):
            changeover.wrap_trl(wrong)
    for option in ("timout", "optimizer"):
        with pytest.raises(changeover.ChangeoverError, match=f"no option '{option}'.*timeout"):
            changeover.wrap_trl(trl.GRPOTrainer, **{option: 5})
    with pytest.raises(changeover.ChangeoverError, match="wrapped already"):
        changeover.wrap_trl(changeover.wrap_trl(trl.RLOOTrainer))


def test_a_trainer_without_vllm_is_refused_and_trl_is_left_as_it_was(tmp_path):
    @changeover.wrap_trl
    class Own(trl.RLOOTrainer):
        pass

    with pytest.raises(changeover.UnsupportedError, match="use_vllm=True"):
        Own(
            models.checkpoint(tmp_path, "text", 0),
            args=trl.RLOOConfig(tmp_path, use_cpu=True, bf16=False, beta=0.0, report_to="none"),
            reward_funcs=lambda completions, **_: [0.0] * len(completions),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["w5"]}),
        )
    assert trl.trainer.rloo_trainer.VLLMGeneration is trl.generation.VLLMGeneration


def test_doctor_knows_trl():
    assert "trl 1.20.0 is installed, and has every hook." in [one.text for one in packages.trainers()]


@pytest.mark.long
def test_a_release_that_lacks_a_hook_is_refused(tmp_path):
    shutil.copytree(Path(util.find_spec("trl").origin).parent, tmp_path / "trl")
    file = tmp_path / "trl/generation/vllm_generation.py"
    file.write_text(file.read_text().replace("sync_weights", "push_weights"))
    done = subprocess.run(
        [sys.executable, "-c", "import changeover, trl; changeover.wrap_trl(trl.GRPOTrainer)"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (
        done.returncode and "has no trl.generation.vllm_generation.VLLMGeneration.sync_weights" in done.stderr
    )
