"""Models that transformers has sharded: into DTensors from 5.16 on, and before that into plain tensors.

The reference is always a whole model, which no sharding code has touched.
"""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import changeover
from tests.engines.test_architectures import build
from tests.support.processes import Side, fails, run
from tests.support.releases import TRANSFORMERS, tensor_parallel
from tests.support.weights import assert_same, poison

TOKENS = torch.tensor([[3, 60, 95, 7, 48]])


def sharded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **tensor_parallel(2))


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe"])
def test_a_sharded_trainer_into_a_whole_engine(name, tmp_path, address):
    build(name, 1).save_pretrained(tmp_path)

    def train(rank):
        with changeover.Sender(sharded(tmp_path), address) as sender:
            sender.send()

    def serve(rank):
        with changeover.Receiver(model := poison(build(name, 0)), address) as receiver:
            receiver.receive()
        assert_same(model.state_dict(), build(name, 1).state_dict())

    run(Side(train, 2), Side(serve))


def test_between_two_sharded_models(tmp_path, address):
    """Their local shapes agree, so shards that were taken for whole tensors would fit."""
    for version in (0, 1):
        build("qwen3_moe", version).save_pretrained(tmp_path / str(version))

    def train(rank):
        with changeover.Sender(sharded(tmp_path / "1"), address, receivers=2) as sender:
            sender.send()

    def serve(rank):
        with changeover.Receiver(model := sharded(tmp_path / "0"), address) as receiver:
            receiver.receive()
        with torch.no_grad():
            expected = build("qwen3_moe", 1).eval()(TOKENS).logits
            torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-3, rtol=1e-3)

    run(Side(train, 2), Side(serve, 2))


@pytest.mark.parametrize("part", ["layers", "adapted"])
def test_shards_outside_their_own_model_are_placed_or_refused(part, tmp_path, address):
    def given(model):
        return (
            model.model.layers
            if part == "layers"
            else get_peft_model(model, LoraConfig(target_modules=["lm_head"]))
        )

    build("llama", 1).save_pretrained(tmp_path)

    def train(rank):
        with changeover.Sender(given(sharded(tmp_path)), address) as sender:
            sender.send()

    def serve(rank):
        model, expected = poison(build("llama", 0)), build("llama", 1)  # a new adapter adds nothing
        if part == "layers":
            model, expected = given(model), given(expected)
        with changeover.Receiver(model, address) as receiver:
            receiver.receive()
        assert_same(model.state_dict(), expected.state_dict())

    def refused(side):
        def function(rank):
            with fails("needs transformers 5.16 or later"):
                side(rank)

        return function if TRANSFORMERS < (5, 16) else side

    run(Side(refused(train), 2), Side(refused(serve)))
