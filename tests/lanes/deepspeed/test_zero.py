"""Real DeepSpeed trainers: syncs, hand-overs and mistakes."""

import deepspeed
import pytest
import torch
from torch import nn

import changeover
from changeover.cli.doctor import systems
from tests.engines.tiny_checkpoints import random_model, save_checkpoint
from tests.lanes.deepspeed.trainers import AnyZero, Zero, configuration
from tests.support.flat_trainers import language_model, published, syncs_exactly, trains_alike_with_hand_overs
from tests.support.processes import Side, fails, run
from tests.support.weights import Tensors, assert_same, poison, refused

BF16, ON_HOST = {"dtype": torch.bfloat16}, {"device": "cpu"}


def long(*values, **named):
    return pytest.param(*values, **named, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("ranks", "seeds"), [(3, range(4)), *(long(n, range(100 * n, 100 * n + 30)) for n in (2, 4, 5))], ids=str
)
def test_any_shapes_and_settings(address, device, ranks, seeds):
    syncs_exactly(address, AnyZero, ranks, seeds, device, language=False)


@pytest.mark.parametrize(
    ("ranks", "seeds"), [(3, range(1, 4)), *(long(n, range(6 * n, 6 * n + 12)) for n in (2, 5))], ids=str
)
def test_dense_and_moe_with_and_without_adapters(address, device, ranks, seeds):
    syncs_exactly(address, AnyZero, ranks, seeds, device, language=True)


@pytest.mark.parametrize(
    ("architecture", "stage", "options", "most"),
    [
        # In units of the actor's size in float32: two models, each with its weights, masters and two moments.
        pytest.param("dense", 3, BF16, 7, id="3"),
        long("dense", 2, BF16 | {"accumulation": 2}, None, id="2 accumulating"),
        long("dense", 1, BF16, 8, id="1"),
        long("dense", 2, {}, 10, id="2"),
        long("moe", 3, {}, 8, id="3 moe"),
        long("dense", 1, {"accumulation": 2}, None, id="1 accumulating"),
        long("dense", 3, BF16 | {"accumulation": 2}, None, id="3 accumulating"),
        long(
            "dense",
            1,
            BF16 | {"more": {"data_types": {"grad_accum_dtype": "fp32"}}},
            8,
            id="1 fp32 gradients",
        ),
        long("dense", 2, BF16 | {"offload_optimizer": ON_HOST}, None, id="2 offloaded"),
        long(
            "dense",
            3,
            BF16 | {"offload_optimizer": ON_HOST, "offload_param": ON_HOST},
            None,
            id="3 offloaded",
        ),
    ],
)
def test_training_is_bit_identical_with_a_hand_over_every_step(
    tmp_path, device, architecture, stage, options, most
):
    folder = str(save_checkpoint(architecture, tmp_path))

    def make(model, trained):
        return Zero(model, stage, trained, **options)

    for shares in trains_alike_with_hand_overs(folder, make, device, architecture):
        assert most is None or all(most - 2.1 < share < most + 0.8 for share in shares[1:]), shares


@pytest.mark.long
@pytest.mark.parametrize("stage", [2, 3])
def test_the_same_when_the_state_comes_back_in_the_background(tmp_path, device, stage):
    def make(model, trained):
        return Zero(model, stage, trained, **BF16)

    trains_alike_with_hand_overs(str(save_checkpoint("dense", tmp_path)), make, device, "dense", leave_free=1)


def test_a_model_that_was_never_whole(address, tmp_path):
    """As transformers builds one under a ZeRO-3 configuration."""
    expected = published(random_model("moe"))
    folder = str(save_checkpoint("moe", tmp_path / "model"))

    def train(rank):
        from transformers import AutoModelForCausalLM
        from transformers.integrations import HfDeepSpeedConfig

        settings = HfDeepSpeedConfig(configuration(3))
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        assert settings.is_zero3() and not model.lm_head.weight.numel()
        with changeover.Sender(model, address) as sender:
            sender.send()

    def serve(rank):
        module = poison(Tensors({name: tensor.clone() for name, tensor in expected.items()}))
        with changeover.Receiver(module, address) as receiver:
            receiver.receive()
        assert_same(module.state_dict(), expected)

    run(Side(train, 3), Side(serve))


def test_adapters_that_are_merged_only_into_gathered_copies_are_refused(address):
    def train(rank):
        trainer = Zero(language_model(1, 1), 3)
        with changeover.Sender(trainer.model, address) as sender:
            sender.send()
            with trainer.whole(write=False):
                trainer.model.module.merge_adapter()
                with fails("is gathered, and has been changed", "GatheredParameters"):
                    sender.send()
                with fails("is gathered, and has been changed"):  # or a hand-over would lose the adapters
                    changeover.Offload(trainer.model).sleep()
                trainer.model.module.unmerge_adapter()
            sender.send()

    def serve(rank):
        expected = published(language_model(1, 1))
        module = Tensors({name: tensor.clone() for name, tensor in expected.items()})
        with changeover.Receiver(module, address) as receiver:
            receiver.receive()
            with fails("is gathered, and has been changed"):
                receiver.receive()
            poison(module)
            receiver.receive()
        assert_same(module.state_dict(), expected)

    run(Side(train, 2), Side(serve))


def parameters_alone(rank):
    return dict(Zero(nn.Linear(4, 4), 3).model.module.named_parameters())


def with_experts(rank):
    configuration(1)
    deepspeed.init_distributed()
    return Zero(nn.Sequential(deepspeed.moe.layer.MoE(4, nn.Linear(4, 4), 2, ep_size=2)), 0).model


def pipeline(rank):
    config = configuration(0)
    deepspeed.init_distributed()
    stages = deepspeed.pipe.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2)
    return deepspeed.initialize(
        model=stages, optimizer=torch.optim.AdamW(stages.parameters()), config=config
    )[0]


@pytest.mark.parametrize(
    ("trainer", "words"),
    [
        (parameters_alone, "flattened by FSDP1 or ZeRO-3"),
        (with_experts, "expert-parallel"),
        (pipeline, "pipeline"),
    ],
)
def test_what_cannot_be_read_is_refused(address, trainer, words):
    refused(address, trainer, lambda rank: nn.Linear(4, 4), words, ranks=(2, 1))


@pytest.mark.long
def test_the_doctor(device):
    (finding,) = systems.trainer(systems.Setup(trainer="deepspeed", timeout=200), 2 * (device == "cuda"))
    assert finding.level == "ok" and "2 ranks of ZeRO-3: exact" in finding.text, finding
