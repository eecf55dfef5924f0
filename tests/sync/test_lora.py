"""PEFT trainers, against PEFT's own merge."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from transformers.pytorch_utils import Conv1D

from changeover import Arena, Offload, Receiver, Sender
from tests.engines.tiny_checkpoints import random_model
from tests.support.formats import dyadic
from tests.support.processes import Side, fails, run
from tests.support.weights import VERSIONS, assert_same, local, poison, snapshot, step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.up, self.down = nn.Embedding(20, 8), nn.Linear(8, 12), Conv1D(8, 12)
        self.head = nn.Linear(8, 20, bias=False)
        self.register_buffer("router_bias", torch.full((64,), 1.5))


def lora(device="cpu", targets=("up",), **options):
    config = LoraConfig(r=4, lora_alpha=6, target_modules=list(targets), **options)
    return get_peft_model(Net(), config).to(device)


@torch.no_grad()
def train(model, version):
    """Every rank, and an unsharded copy, gets the same values."""
    generator = torch.Generator().manual_seed(version)
    for name, parameter in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            values = dyadic(parameter.shape, generator).to(parameter.device)
            if hasattr(parameter, "placements"):
                values = distribute_tensor(
                    values, parameter.device_mesh, parameter.placements, src_data_rank=None
                )
            local(parameter).copy_(local(values))
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def nbytes(module, *but):
    return sum(tensor.nbytes for name, tensor in module.state_dict().items() if name not in but)


def exhausted(*arguments):
    raise MemoryError("out of memory")


def test_16_bit_adapters_are_gathered_as_they_are(address, device):
    """Three ranks' shards end inside 32-bit words."""

    def adapted():
        config = LoraConfig(r=3, lora_alpha=3, target_modules=["0"])
        torch.manual_seed(0)
        return get_peft_model(nn.Sequential(nn.Linear(7, 11)), config).to(device, torch.bfloat16)

    def trainer(rank):
        model = train(fully_shard(adapted(), mesh=init_device_mesh(device, (3,))), 1)
        with Sender(model, address) as sender:
            sender.send()
            return [(one.dtype, one.length) for one in sender._rank._shards.factors.values()]

    def serve(rank):
        with Receiver(
            engine := nn.Sequential(nn.Linear(7, 11)).to(device, torch.bfloat16), address
        ) as receiver:
            receiver.receive()
        expected = train(adapted(), 1).float().merge_and_unload().bfloat16()
        assert_same(engine, expected)

    held, _ = run(Side(trainer, 3), Side(serve))
    assert held == 3 * [[("bfloat16", 24 + 33)]]


def test_a_hundred_syncs_with_one_failing_midway_leave_the_trainer_alone(address, monkeypatch):
    model, engine = lora(), poison(Net())
    with Sender(model, address, staging_bytes=1024) as sender, Receiver(engine, address) as receiver:
        for version in range(100):
            before = snapshot(train(model, version))
            if version == 50:
                with monkeypatch.context() as patch, fails("out of memory"):
                    patch.setattr(torch.Tensor, "add_", exhausted)
                    step(sender, receiver)
                assert receiver.broken
            else:
                report, _ = step(sender, receiver)
                assert_same(engine.state_dict(), merged(model))
                assert not receiver.broken and report.planned == (version in (0, 1, 51))
                assert report.skipped_bytes == (version and nbytes(engine, "up.weight"))
                assert report.bytes + report.skipped_bytes == nbytes(engine)
            assert_same(model, before)


def test_what_was_skipped_goes_again_when_either_side_changes_it(address, device):
    model, engine, arena = lora(device), Net().to(device), Arena(device)
    arena.adopt(engine, tag="weights", keep=False)
    adapted, bias, head = engine.up.weight.nbytes, engine.router_bias.nbytes, engine.head.weight.nbytes

    def sent():
        train(model, (receiver.version or 0) + 1)
        report, _ = step(sender, receiver)
        assert_same(engine.state_dict(), merged(model))
        return report.bytes

    with Sender(model, address, verify=False) as sender, Receiver(engine, address) as receiver:
        assert [sent(), sent()] == [nbytes(engine), adapted]
        # It has no gradient, and these steps would cancel in a linear checksum.
        model.router_bias[:4] += torch.tensor([1, -1, -1, 1], device=device) / 1024
        assert [sent(), sent()] == [adapted + bias, adapted]
        engine.head.weight.data[3, 3] = 7
        assert [sent(), sent()] == [adapted + head, adapted]
        arena.sleep()
        arena.wake()
        assert receiver.broken
        assert [sent(), sent()] == [nbytes(engine), adapted]


def test_a_tensor_that_changes_at_every_step_costs_no_planning(address):
    model, engine = lora(), Net()
    with Sender(model, address) as sender, Receiver(engine, address) as receiver:
        planned = []
        for _ in range(6):
            model.router_bias.add_(1)
            engine.head.weight.data.zero_()
            planned.append(step(sender, receiver)[0].planned)
            assert_same(engine.state_dict(), merged(model))
    assert planned == [True, True, False, False, False, False]


def test_a_new_replica_gets_the_base_too(address):
    model, old, new = train(lora(), 1), Net(), poison(Net())
    with Sender(model, address) as sender, Receiver(old, address, replica="old") as first:
        step(sender, first)
        with Receiver(new, address, replica="new") as second, ThreadPoolExecutor(1) as pool:
            joining = pool.submit(second.receive)
            for _ in range(1000):  # it joins the first sync that finds it waiting
                report, kept = step(sender, first)
                if report.bytes > kept.bytes:
                    break
            assert (kept.bytes, joining.result().bytes) == (old.up.weight.nbytes, nbytes(new))
    assert_same(new.state_dict(), merged(model))


class Computing(Net):
    """It wipes one tensor before it loads it, and adds to another afterwards."""

    @torch.no_grad()
    def load_weights(self, weights):
        self.embed.weight.zero_()
        for name, tensor in weights:
            self.state_dict()[name].copy_(tensor)
        self.head.weight += 1


def test_what_a_loader_wipes_or_computes_on_is_never_skipped(address):
    model, engine, fresh = lora(), Computing(), Computing()
    with Sender(model, address) as sender, Receiver(engine, address) as receiver:
        for version in VERSIONS:
            fresh.load_weights(merged(train(model, version)).items())
            report, _ = step(sender, receiver)
            assert_same(engine, fresh)
    assert report.skipped_bytes == nbytes(engine, "up.weight", "embed.weight", "head.weight")


def test_the_engine_follows_the_adapters_that_the_trainer_would_use(address, device):
    model = lora(device, ["embed", "up", "down"], use_rslora=True, modules_to_save=["head"])
    model.add_adapter("second", LoraConfig(r=2, lora_alpha=4, target_modules=["up"]))
    engine, inner = Net().to(device), model.base_model.model
    train(model.to(device), 1)

    def check(expected):
        poison(engine)
        step(sender, receiver)
        assert_same(engine.state_dict(), expected)

    with Sender(model, address) as sender, Receiver(engine, address) as receiver:
        check(merged(model))
        inner.up.scale_layer(0.5)
        check(merged(model))
        with model.disable_adapter():
            check(Net().state_dict())
        inner.up.set_adapter(["default", "second"])
        up = inner.up.weight + (inner.up.get_delta_weight("default") + inner.up.get_delta_weight("second"))
        check(merged(model) | {"up.weight": up})
        inner.up.set_adapter("default")
        expected = merged(model)
        model.merge_adapter()
        check(expected)
        inner.up = checkpoint_wrapper(inner.up)
        check(expected)


def test_an_offloaded_trainer_is_merged_from_the_host(address, device):
    model, engine = train(lora(device), 1), poison(Net().to(device))
    expected, offload = merged(model), Offload(model)
    offload.sleep()
    with Sender(model, address) as sender, Receiver(engine, address) as receiver:
        for _ in range(2):
            step(sender, receiver)
            assert_same(engine.state_dict(), expected)
    offload.wake()


def test_fsdp2_with_adapters_on_fused_experts(address, device):
    def build():
        config = LoraConfig(
            r=3,
            lora_alpha=5,
            target_modules=["q_proj", "o_proj"],
            target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        )
        return get_peft_model(random_model("moe"), config).to(device)

    def send(rank):
        model, mesh = build(), init_device_mesh(device, (3,))
        for module in (*model.base_model.model.model.layers, model):
            fully_shard(module, mesh=mesh)
        with Sender(model, address) as sender:
            for version in VERSIONS:
                before = snapshot(train(model, version))
                report = sender.send()
                assert_same(model, before)
        assert report.skipped_bytes and not report.planned

    def serve(rank):
        with Receiver(engine := poison(random_model("moe").to(device)), address) as receiver:
            for version in VERSIONS:
                receiver.receive()
                assert_same(engine.state_dict(), merged(train(build(), version)))

    run(Side(send, 3), Side(serve))


def test_a_rank_that_dies_while_adapters_are_gathered_is_named_before_any_write(address):
    def send(rank):
        model = fully_shard(lora(), mesh=init_device_mesh("cpu", (2,)))
        if rank == 1:
            torch.distributed.all_reduce = lambda *arguments, **options: os._exit(1)
        with Sender(model, address) as sender, fails("trainer rank 1"):
            sender.send()

    def serve(rank):
        with Receiver(Net(), address) as receiver:
            with fails("trainer rank 1"):
                receiver.receive()
            assert not receiver.broken

    run(Side(send, 2, dying=1), Side(serve))


def convolution():
    return get_peft_model(nn.Sequential(nn.Conv1d(4, 4, 1)), LoraConfig(target_modules=["0"]))


def injected():
    return peft.inject_adapter_in_model(peft.LoHaConfig(target_modules=["up"]), Net())


@pytest.mark.parametrize(
    ("build", "parts"),
    [
        (lambda: lora(use_dora=True), ["'default' of up is DoRA"]),
        (lambda: lora(lora_bias=True), ["of up", "lora_bias"]),
        (lambda: lora(trainable_token_indices={"embed": [1]}), ["of embed", "TrainableTokens"]),
        (
            lambda: get_peft_model(Net(), peft.IA3Config(target_modules=["up"], feedforward_modules=[])),
            ["IA3"],
        ),
        (convolution, ["of 0", "Conv1d"]),
        (injected, ["of up", "loha"]),
    ],
    ids=["DoRA", "bias", "tokens", "IA3", "convolution", "injected LoHa"],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(address, build, parts):
    engine = Net()
    with Sender(build(), address) as sender, Receiver(engine, address) as receiver:
        with fails("can't be merged", *parts):
            step(sender, receiver)
        assert not receiver.broken
    assert_same(engine, Net())


def test_an_adapter_on_one_of_two_tied_tensors_needs_an_engine_that_keeps_them_apart(address):
    def tied():
        net = Net()
        net.head.weight = net.embed.weight
        return net

    model = train(get_peft_model(tied(), LoraConfig(r=2, target_modules=["head"])), 1)
    with Sender(model, address) as sender:
        with Receiver(tied(), address) as receiver, fails("embed.weight", "head.weight", "same memory"):
            step(sender, receiver)
        with Receiver(engine := poison(Net()), address) as receiver:
            step(sender, receiver)
    assert engine.embed.weight.equal(model.embed.weight)
    assert engine.head.weight.equal(model.embed.weight + model.head.get_delta_weight("default"))


@pytest.mark.parametrize("wait", [True, False])
def test_tied_weights_that_share_their_adapter_stay_tied(address, wait):
    import transformers

    def tied(seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes)
        )

    config = LoraConfig(r=2, target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    model, engine, tokens = get_peft_model(tied(1), config), tied(0), torch.arange(9)[None]
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    # The oldest peft doesn't tie adapters. This is what later ones do.
    head.lora_A.default.weight.data = table.lora_embedding_B.default.data.t()
    head.lora_B.default.weight.data = table.lora_embedding_A.default.data.t()
    with Sender(model, address) as sender, Receiver(engine, address) as receiver:
        for _ in range(2):
            for parameter in model.parameters():
                parameter.data.add_(torch.randn_like(parameter) * parameter.requires_grad / 4)
            step(sender, receiver, wait=wait)
            torch.testing.assert_close(engine(tokens).logits, model(tokens).logits)
