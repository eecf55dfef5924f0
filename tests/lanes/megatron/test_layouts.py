"""Megatron's layouts into a plainly sharded engine. What it must hold comes from the checkpoint's file."""

from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import changeover
from tests.lanes.megatron.trainers import Trainer, checkpoint, save, save_with_mtp
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import VERSIONS, Tensors, assert_same, poison


class Shards(nn.Module):
    """Rank `rank` of `size`. It has whole KV heads, so with few of them, ranks hold the same."""

    def __init__(self, weights, rank, size, kv_heads=2):
        super().__init__()
        self.rank, self.size, self.kv_heads = rank, size, kv_heads
        self.names = {name: number for number, name in enumerate(weights)}
        self.held = nn.ParameterList(torch.empty_like(self.cut(name, t)) for name, t in weights.items())

    def cut(self, name, tensor):
        if "k_proj" in name or "v_proj" in name:
            parts = min(self.size, self.kv_heads)
            return tensor.chunk(parts)[self.rank * parts // self.size]
        if "o_proj" in name or "down_proj" in name:
            return tensor.chunk(self.size, 1)[self.rank]
        whole = "norm" in name or "_a_proj" in name or ".gate." in name
        return tensor if whole else tensor.chunk(self.size)[self.rank]

    def load_weights(self, weights):
        for name, tensor in weights:
            self.held[self.names[name]].data.copy_(self.cut(name, tensor))

    def poison(self):
        for weight in self.held:
            weight.data.fill_(torch.nan)

    def wrong(self, weights):
        return [n for n, t in weights.items() if not torch.equal(self.held[self.names[n]], self.cut(n, t))]


def engine(address, folders, size):
    def serve(rank):
        module = Shards(checkpoint(folders[0]), rank, size)
        with changeover.Receiver(
            module, address, timeout=200, replica=f"tp{size}", replica_size=size
        ) as receiver:
            for folder in folders:
                module.poison()
                report = receiver.receive()
                assert module.wrong(checkpoint(folder)) == []
                assert (report.bytes, report.fallback) == (sum(weight.nbytes for weight in module.held), 0)

    return Side(serve, size, grouped=False)


CASES = {
    "parts of heads": ("llama", 8, {"tp": 8}, (1, 2, 4)),
    "local numbering": ("qwen3-moe", 8, {"pp": 2, "tp": 2, "ep": 2, "etp": 2, "first": 3, "last": 1}, (2,)),
    "virtual stages": ("deepseek", 4, {"pp": 2, "vp": 2, "ep": 2}, (2,)),
    "tied across stages": ("qwen2.5", 4, {"pp": 2, "vp": 2, "tp": 2}, (1,)),
    "experts cut otherwise": ("moonlight", 4, {"tp": 2, "ep": 4, "etp": 1}, (2,)),
    "fused names": ("qwen3-moe", 4, {"tp": 2, "ep": 2, "etp": 2, "fused_names": True}, (2,)),
    "fused names with MLA": ("deepseek", 4, {"pp": 2, "ep": 2, "fused_names": True}, (1,)),
    "context and data parallel": ("qwen2.5", 4, {"cp": 2}, (2,)),
}
USUAL = ["virtual stages", "tied across stages", "fused names"]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in USUAL else pytest.mark.long) for case in CASES]
)
def test_exact(tmp_path, case):
    shape, ranks, layout, engines = CASES[case]
    folders, address = [save(shape, tmp_path / str(v), v) for v in VERSIONS], tmp_path / "address"

    def train(rank):
        trainer = Trainer(folders[0], **layout)
        with changeover.Sender(trainer.chunks, address, sum(engines), timeout=200) as sender:
            for version, folder in enumerate(folders, 1):
                trainer.load(folder)
                trainer.poison_padding()
                report = sender.send()
                assert (set(report.routes), report.planned) == ({"direct"}, version == 1)

    run(Side(train, ranks), *(engine(address, folders, size) for size in engines))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"pp": 2}),
        pytest.param(2, {"tp": 2, "ep": 2, "etp": 1}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2, "vp": 2, "tp": 2}, marks=pytest.mark.long),
    ],
)
def test_an_mtp_layer_is_sent_and_the_last_stages_embedding_is_not(tmp_path, ranks, layout):
    folders, address = [save_with_mtp(tmp_path / str(v), v) for v in VERSIONS], tmp_path / "address"

    def train(rank):
        trainer = Trainer(folders[0], **layout)
        last = unwrap(trainer.chunks[-1])
        with changeover.Sender(trainer.chunks, address, 2, timeout=200) as sender:
            for folder in folders:
                trainer.load(folder)
                trainer.poison_padding()
                if last.mtp_process and not last.pre_process:
                    last.embedding.word_embeddings.weight.data.fill_(torch.nan)
                sender.send()

    def unwrap(chunk):
        return unwrap(chunk.module) if hasattr(chunk, "module") else chunk

    run(Side(train, ranks), engine(address, folders, 2))


def test_a_sync_uses_no_collective_and_reads_each_byte_once(tmp_path):
    folder, address = save("moonlight", tmp_path / "model"), tmp_path / "address"

    def train(rank):
        trainer = Trainer(folder, pp=2, tp=2, ep=2, etp=1, first=2, last=1)
        groups = list(torch.distributed.distributed_c10d._world.pg_map)
        before = [group._get_sequence_number_for_group() for group in groups]
        with changeover.Sender(trainer.chunks, address, timeout=200) as sender:
            assert sender.send().bytes == sum(tensor.nbytes for tensor in checkpoint(folder).values())
        assert any(before) and before == [group._get_sequence_number_for_group() for group in groups]

    run(Side(train, 4), engine(address, [folder], 1))


def test_mappings_that_stack_experts_or_do_arithmetic(tmp_path):
    """Models that use these of the Bridge's mappings need kernels that only GPUs have."""
    folders, address = [save("qwen3-moe", tmp_path / str(v), v) for v in VERSIONS], tmp_path / "address"
    meet = barrier(5)

    def train(rank):
        from megatron.bridge.models.conversion import param_mapping as mappings
        from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry

        trainer = Trainer(folders[0], tp=2, ep=2, etp=2, fused_names=True)
        kind = type(trainer.bridge._model_bridge)
        stock, ours, theirs = kind.mapping_registry, "decoder.layers.*.", "model.layers.*."

        def unusual(self):
            return MegatronMappingRegistry(
                mappings.FusedGatedExpertMapping(
                    ours + "mlp.experts.linear_fc1.weight*", theirs + "mlp.experts.gate_up_proj"
                ),
                mappings.FusedExpertMapping(
                    ours + "mlp.experts.linear_fc2.weight*",
                    theirs + "mlp.experts.down_proj",
                    transpose_on_export=True,
                ),
                mappings.RMSNorm2ZeroCenteredRMSNormMapping(
                    "decoder.final_layernorm.weight", "model.norm.weight"
                ),
                mappings.RMSNorm2ZeroCenteredRMSNormMapping(
                    ours + "self_attention.linear_proj.weight", theirs + "self_attn.o_proj.weight"
                ),
                *stock(self).mappings,
            )

        with changeover.Sender(trainer.chunks, address, timeout=200) as sender:
            for version, folder in enumerate(folders, 1):
                kind.mapping_registry = stock
                trainer.load(folder)
                kind.mapping_registry = unusual
                expected = trainer.exported()
                assert expected["model.layers.3.mlp.experts.down_proj"].shape == (4, 32, 64)
                assert expected["model.norm.weight"].equal(checkpoint(folder)["model.norm.weight"] + 1)
                if rank == 0:
                    save_file(expected, tmp_path / f"expected {version}")
                meet(version)
                sender.send()

    def serve(rank):
        meet(1)
        module = Tensors(load_file(tmp_path / "expected 1"))
        with changeover.Receiver(module, address, timeout=200) as receiver:
            for version in VERSIONS:
                if version > 1:
                    meet(version)
                poison(module)
                receiver.receive()
                assert_same(module, load_file(tmp_path / f"expected {version}"))

    run(Side(train, 4), Side(serve))


def test_a_model_has_to_say_what_it_is(tmp_path):
    folder, address = save("llama", tmp_path / "model"), tmp_path / "address"
    config = transformers.AutoConfig.from_pretrained(folder, architectures=None)

    def train(rank):
        trainer = Trainer(folder, tp=2)
        (model,) = trainer.chunks
        model.config.hf_model_id = None
        with fails("doesn't say which architecture", "hf_config="):
            changeover.Sender(model, address)
        with fails("can't use this hf_config", "it is a int"):
            changeover.Sender(model, address, hf_config=5)
        with fails("hf_config is for a Megatron model"):
            changeover.Sender({}, address, hf_config=folder)
        for setting in ("fp8_param", "moe_single_grouped_weight", "moe_mlp_glu_interleave_size"):
            with patch.object(model.config, setting, 32), fails(f"with {setting} can't be sent"):
                changeover.Sender(model, address, hf_config=folder)
        model.value_head = nn.Linear(64, 1)
        refusal = fails("LlamaBridge has no checkpoint name for value_head.weight", "ignore=")
        with changeover.Sender(model, address, hf_config=folder, timeout=200) as sender, refusal:
            sender.send()
        for number, given in enumerate((folder, config, trainer.bridge)):
            with changeover.Sender(
                model, f"{address}{number}", hf_config=given, ignore="value_head.*"
            ) as sender:
                sender.send()

    def refused(rank):
        with changeover.Receiver(nn.Linear(1, 1), address, timeout=200) as receiver, fails("value_head"):
            receiver.receive()

    run(Side(train, 2), Side(refused), *(engine(f"{address}{number}", [folder], 1) for number in range(3)))
