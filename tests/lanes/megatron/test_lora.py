"""Megatron-Bridge's LoRA, merged and by itself. With what arrives, transformers must give its logits."""

from functools import partial
from pkgutil import resolve_name

import pytest
import torch
import transformers

import changeover
from changeover.engines.base.inbox import Inbox
from changeover.engines.base.slots import Target
from tests.lanes.megatron.trainers import Trainer, save
from tests.support.processes import Side, fails, run
from tests.support.weights import VERSIONS

IDS = torch.arange(3, 35).view(2, 16)


class Linears:
    """Slots for every linear layer of a transformers model."""

    device, dtype, max_rank = torch.device("cpu"), torch.float32, 8

    def __init__(self, model):
        self._layers = {n: one for n, one in model.named_modules() if isinstance(one, torch.nn.Linear)}

    def targets(self):
        return [Target(n, one.in_features, one.out_features, (n,)) for n, one in self._layers.items()]


def adapted(folder, kind="lora.LoRA", **layout):
    trainer = Trainer(folder, **layout)
    with trainer.on_host():
        resolve_name(f"megatron.bridge.peft.{kind}")(dim=4, alpha=6)(trainer.chunks, training=True)
    return trainer


def trainer_side(address, folder, layout, adapter, rank):
    trainer, logits = adapted(folder, **layout), []
    with changeover.Sender(
        trainer.chunks, address, timeout=200, hf_config=folder, _adapter=adapter
    ) as sender:
        for version in VERSIONS:
            torch.manual_seed(100 * version + rank)
            for chunk in trainer.chunks:
                for name, parameter in chunk.named_parameters():
                    if ".adapter." in name:
                        parameter.data.normal_(std=0.2)
            logits.append(trainer.run(IDS, backward=False))
            sender.send()
    return [None if one is None else one.tolist() for one in logits]


@torch.no_grad()
def engine_side(address, folder, adapter, rank):
    model, logits = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    module = Inbox(Linears(model)) if adapter else model
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    with changeover.Receiver(module, address, timeout=200) as receiver:
        for _ in VERSIONS:
            report = receiver.receive()
            if adapter:
                model.load_state_dict(base)
                for name, (a, b) in (lora := module.take()).factors.items():
                    model.get_submodule(name).weight += lora.scale * b @ a
                assert report.bytes == sum(a.nbytes + b.nbytes for a, b in lora.factors.values())
            logits.append(model(IDS).logits)
    return torch.stack(logits).tolist()


@pytest.mark.parametrize("adapter", [None, "math"], ids=["merged", "by itself"])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [("llama", {"tp": 2}), pytest.param("qwen2.5", {"tp": 2, "pp": 2}, marks=pytest.mark.long)],
)
def test_the_engine_computes_what_megatron_does(address, tmp_path, shape, layout, adapter):
    folder, size = save(shape, tmp_path / "base"), layout["tp"] * layout.get("pp", 1)
    theirs, (ours,) = run(
        Side(partial(trainer_side, address, folder, layout, adapter), size),
        Side(partial(engine_side, address, folder, adapter)),
    )
    ours = torch.tensor(ours)
    torch.testing.assert_close(ours, torch.tensor(theirs[-1]), atol=1e-3, rtol=0)
    assert (ours[0] - ours[1]).abs().mean() > 0.1


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "kind", "cause"),
    [("llama", "dora.DoRA", "is a DoRALinear"), ("qwen3-moe", "lora.LoRA", "has an adapter on an expert")],
)
def test_other_adapters_are_refused(address, tmp_path, shape, kind, cause):
    def send(rank):
        with fails(cause):
            changeover.Sender(adapted(folder, kind, tp=2).chunks, address, hf_config=folder)

    folder = save(shape, tmp_path / "base")
    run(Side(send, 2))


@pytest.mark.long
@pytest.mark.parametrize("adapter", [None, "math"], ids=["merged", "by itself"])
def test_training_with_the_distributed_optimizer(address, tmp_path, adapter):
    """After a step, each data-parallel rank lacks the other's updates until the sync gathers them."""

    def send(rank):
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

        trainer, logits = adapted(folder, tp=2), []
        overlaps = {"overlap_grad_reduce": True, "overlap_param_gather": True}
        config = DistributedDataParallelConfig(use_distributed_optimizer=True, **overlaps)
        with trainer.on_host():
            trainer.chunks = [
                DistributedDataParallel(trainer.provider, config, one) for one in trainer.chunks
            ]
        trainer.make_optimizer()
        with changeover.Sender(
            trainer.chunks, address, timeout=200, hf_config=folder, _adapter=adapter
        ) as sender:
            for version in VERSIONS:
                trainer.learn(version)
                sender.send()
                logits.append(trainer.run(IDS, backward=False).tolist())
        return logits

    folder = save("llama", tmp_path / "base")
    theirs, (ours,) = run(Side(send, 4), Side(partial(engine_side, address, folder, adapter)))
    ours = torch.tensor(ours)
    torch.testing.assert_close(ours, torch.tensor(theirs[-1]), atol=1e-3, rtol=0)
    assert (ours[0] - ours[1]).abs().mean() > 0.02
