"""Vision-language checkpoints in a LocalEngine, which generates from their language model."""

import pytest
from transformers import AutoModelForCausalLM

import changeover
from tests.engines.tiny_checkpoints import PROMPTS, gap
from tests.lanes.sweep.architectures import ARCHITECTURES, build

long = pytest.mark.long


def model(name, version):
    return build(name, ARCHITECTURES[name], version).float().eval()


def follows(engine, trainer, versions):
    with changeover.connect(trainer, engine, offload=[]) as link:
        for version, other in zip(versions, reversed(versions), strict=True):
            trainer.load_state_dict(version.state_dict())
            with link.rollout():
                made = engine.generate(PROMPTS, max_new_tokens=4)
            # A random Gemma 4 magnifies float32's rounding to 0.003.
            assert gap(version, made).max() < 0.02 < gap(other, made).max()


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("qwen3_vl", 1),
        *(pytest.param(name, 1, marks=long) for name in ("qwen3_vl_moe", "gemma4", "qwen3_5")),
        pytest.param("qwen3_vl_moe", 2, marks=long),
    ],
)
def test_it_follows_a_trainer_that_has_the_tower(tmp_path, name, tp):
    model(name, 0).save_pretrained(tmp_path)
    with changeover.LocalEngine(tmp_path, device="cpu", tp=tp) as engine:
        follows(engine, model(name, 0), [model(name, 1), model(name, 2)])


@long
def test_it_follows_a_trainer_that_has_only_the_language_model(tmp_path):
    for version in range(3):
        model("qwen3_5", version).save_pretrained(tmp_path / str(version))
    trainer, *versions = (
        AutoModelForCausalLM.from_pretrained(tmp_path / str(version)).float()  # 5.9 ignores dtype= here
        for version in range(3)
    )
    assert not any("visual" in name for name in trainer.state_dict())
    with changeover.LocalEngine(tmp_path / "0", device="cpu") as engine:
        follows(engine, trainer, versions)
