"""`changeover plan`. Expected figures are worked out here from the model's sizes. The Megatron lane holds it
against a real run."""

import json
import sys
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForImageTextToText

from changeover.cli.layouts import parse_layout
from changeover.cli.main import main
from changeover.cli.plan import engines, traffic, trainers
from changeover.cli.plan.model import Model
from changeover.cli.plan.units import quantity
from changeover.errors import ChangeoverError
from changeover.plan import planner
from changeover.plan.manifest import Manifest
from tests.support.fuzzing import spliced

HIDDEN, EXPERT, EXPERTS, LAYERS, VOCABULARY, HEAD = 64, 32, 8, 4, 512, 16
CONFIG = {
    "model_type": "qwen3_moe", "hidden_size": HIDDEN, "moe_intermediate_size": EXPERT, "num_experts": EXPERTS,
    "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "head_dim": HEAD, "num_attention_heads": 8,
    "num_key_value_heads": 2, "num_experts_per_tok": 2, "tie_word_embeddings": False,
}  # fmt: skip
# The bytes of a layer that tensor parallelism cuts, that it cuts into at most 2, and that it repeats.
CUT = 2 * (2 * 8 * HEAD * HIDDEN + EXPERTS * 3 * EXPERT * HIDDEN)
KV = 2 * 2 * 2 * HEAD * HIDDEN
REPEATED = 2 * (2 * HIDDEN + 2 * HEAD + EXPERTS * HIDDEN)
TABLE, NORM = 2 * VOCABULARY * HIDDEN, 2 * HIDDEN


def kept(tp):
    return LAYERS * (CUT // tp + KV // min(tp, 2) + REPEATED) + 2 * TABLE // tp + NORM


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    (tmp_path / "<a>&.json").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(tmp_path)

    def run(options, model="<a>&.json"):
        monkeypatch.setattr(sys, "argv", ["changeover", "plan", model, *options.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr().out
        return ended.value.code or (json.loads(output) if "--json" in options else output)

    return run


@pytest.mark.parametrize(
    "trainer",
    [
        "fsdp",
        "fsdp:dp=4",
        "megatron:tp=8",
        "megatron:pp=2,vp=2,ep=2,etp=2",
        "megatron:pp=2,first=3,cp=2,tp=2,ep=4,etp=1",
    ],
)
@pytest.mark.parametrize("engine", ["sglang:tp=4", "vllm:tp=4,ep=2"])
def test_each_rank_receives_just_what_it_keeps(plan, trainer, engine):
    found = plan(f"--trainer {trainer} --engine {engine} --gpus 8 --json")
    assert found["received"] == [kept(4)] * 8 and sum(found["sent"]) == 8 * kept(4)
    assert (found["model_bytes"], found["replicas"], found["network_bytes"]) == (kept(1), 2, 0)


@pytest.mark.parametrize("trainer", ["fsdp:dp=3", "megatron:tp=2,pp=2,ep=2,etp=1"])
def test_the_counted_bytes_are_those_of_each_ranks_own_plan(tmp_path, trainer):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    model, gpus, per_host = Model(str(tmp_path), None, False), 24, 5
    engine = engines.Described(model, parse_layout("sglang:tp=2", engines.KINDS, "", gpus), gpus)
    ranks = trainers.ranks_of(model, parse_layout(trainer, trainers.KINDS, "", gpus), gpus)
    manifest, layouts = Manifest.of([rank.layout for rank in ranks]), [engine.layout(0), engine.layout(1)]
    counted = traffic.measure(manifest, layouts.__getitem__, 2, gpus, per_host, lambda: None).matrix
    for reader in range(gpus):
        host = reader // per_host
        far = [(rank != reader) + (rank // per_host != host) for rank in range(gpus)]
        remote = planner.choose_remote(manifest, [rank for rank in range(gpus) if far[rank] < 2], host)
        pieces = planner.wanted_pieces(manifest, layouts[reader % 2])
        copies = planner.plan(manifest, pieces, lambda rank, *_, far=far: far[rank], reader, remote)
        assert list(counted[:, reader]) == [sum(c.nbytes for c in copies.get(r, ())) for r in range(gpus)]


def test_a_replica_on_the_same_gpu_is_read_first(plan):
    found = plan("--trainer megatron --engine sglang:tp=2 --gpus 4 --gpus-per-host 2 --json")
    assert [link["name"].rpartition(" ")[0] for link in found["links"]] == ["memory of GPU"]


def test_the_network_and_its_bound(plan):
    found = plan(
        "--trainer megatron:pp=4 --engine sglang:tp=2 --gpus 8 --gpus-per-host 2 --network 8Mb/s --json"
    )
    layer = CUT + KV + REPEATED
    # A middle stage's host lacks all but its layer. The last stage's has the most to give, to three others.
    assert found["network_lower_bound"] == kept(1) - layer
    assert found["network_bytes"] == 3 * (layer + TABLE + NORM)
    assert found["estimated_seconds"]["sync"] == pytest.approx(found["network_bytes"] / 1e6)
    assert max(found["sent"][6:]) < 1.05 * min(found["sent"][6:])  # its two ranks share the work
    assert (found["network_peers"], found["network_memory"]) == (6, (16 + 6 * 32) << 20)


def test_memory(plan):
    options = (
        "--trainer megatron:pp=2 --engine sglang:tp=2 --gpus 4 --gpu-memory 10MB --reserve 1.25MB --json"
    )
    memory = plan(options)["memory"]
    stage = LAYERS // 2 * (CUT + KV + REPEATED) + TABLE + NORM
    assert memory["phases"]["train"] == stage // 2 * (2 + 4 + 12 // 2)
    assert memory["phases"]["sync"] == stage + kept(2)
    assert (memory["gpu_memory_utilization"], memory["kv_cache"]) == (0.87, 8_700_000 - kept(2))
    assert memory["kv_tokens"] == memory["kv_cache"] // (LAYERS * 2 * HEAD * 2)
    share, free = memory["keeping_parameters"]
    assert memory["leave_free"] == 0.94 and free == pytest.approx(share + 0.07)
    assert 0 <= 8_750_000 - stage - share * 10_000_000 < 100_000


DENSE = {
    "hidden_size": HIDDEN, "intermediate_size": EXPERT, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY,
    "head_dim": HEAD, "num_attention_heads": 8, "num_key_value_heads": 2,
}  # fmt: skip
TOWER = {"depth": 6, "hidden_size": 18, "intermediate_size": 7, "num_heads": 2, "out_hidden_size": HIDDEN}
CLIPPED = {"num_hidden_layers": 1, "use_clipped_linears": True}  # its bounds have no dimensions
ALTERNATING = ["sliding_attention", "full_attention"] * 2
GEMMA = DENSE | {
    "layer_types": ALTERNATING, "sliding_window": 100, "global_head_dim": 2 * HEAD,
    "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8,
}  # fmt: skip
TOKEN = 2 * 2 * HEAD
"""The bytes of one KV head in one layer."""


def described(plan, tmp_path, config, options):
    (tmp_path / "other.json").write_text(json.dumps(config))
    return plan(f"{options} --json", "other.json")


@pytest.mark.parametrize("trainer", ["fsdp", "megatron:pp=2,tp=4,ep=2,etp=2"])
def test_stacked_experts_and_a_tower_are_cut_as_plain_experts_are(plan, tmp_path, trainer):
    text = {name: value for name, value in CONFIG.items() if name != "model_type"}
    config = {"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": TOWER}
    found = described(plan, tmp_path, config, f"--trainer {trainer} --engine vllm:tp=4,ep=2")
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config))
    tower = 2 * model.model.visual.num_parameters()
    assert found["received"] == [kept(4) + tower] * 8
    assert (found["tensors"], found["model_bytes"]) == (len(model.state_dict()), kept(1) + tower)


@pytest.mark.parametrize(
    ("config", "sequence"),
    [
        (DENSE | {"model_type": "mistral", "sliding_window": 100}, 4 * 100 * TOKEN),
        (DENSE | {"model_type": "mistral", "sliding_window": 4096}, 4 * 1000 * TOKEN),
        (DENSE | {"model_type": "gpt_oss", "num_local_experts": 4, "sliding_window": 100}, 2 * 1100 * TOKEN),
        ({"model_type": "qwen3_5", "text_config": DENSE, "vision_config": TOWER}, 1000 * TOKEN),
        ({"model_type": "gemma4", "text_config": GEMMA, "vision_config": CLIPPED}, 2 * 2100 * TOKEN),
        (GEMMA | {"model_type": "gemma4_text", "num_kv_shared_layers": 2}, (100 + 2 * 1000) * TOKEN),
        (
            GEMMA | {"model_type": "gemma4_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1},
            2 * (100 + 2 * 1000) * TOKEN,
        ),
        (
            {
                "model_type": "its_own", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 2,
                "auto_map": {"AutoConfig": "own.Config"}, "kv_lora_rank": 48, "qk_rope_head_dim": 16,
            },
            2 * 1000 * 2 * (48 + 16),
        ),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)  # fmt: skip
def test_the_cache_holds_what_each_layer_attends_to(plan, tmp_path, config, sequence):
    options = "--trainer megatron:tp=4 --engine sglang:tp=4 --context 1000"
    memory = described(plan, tmp_path, config, options)["memory"]
    assert memory["kv_tokens"] == memory["kv_cache"] * 1000 // sequence


@pytest.mark.parametrize(("layers", "sequence"), [(1, 100), (3, 2200)])
def test_fewer_layers_keep_their_types(plan, tmp_path, layers, sequence):
    options = f"--engine sglang:tp=2 --context 1000 --layers {layers}"
    memory = described(plan, tmp_path, GEMMA | {"model_type": "gemma4_text"}, options)["memory"]
    assert memory["kv_tokens"] == memory["kv_cache"] * 1000 // (sequence * TOKEN)


def test_a_model_without_attention_has_no_count_of_tokens(plan, tmp_path):
    config = {"model_type": "mamba2", "num_hidden_layers": 1}
    assert described(plan, tmp_path, config, "")["memory"]["kv_tokens"] is None
    assert "tokens" not in plan("", "other.json")


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (CONFIG | {"num_hidden_layers": 100, "num_experts": 4096}, "", "1,229,703 tensors"),
        (
            DENSE | {"model_type": "gpt_oss", "num_hidden_layers": 70, "num_local_experts": 4096},
            "",
            "tensors",
        ),
        (CONFIG | {"num_experts": 400}, "--trainer megatron --gpus 4096", "19,820,544 shards"),
        (CONFIG | {"num_experts": 400}, "--trainer fsdp:dp=1 --gpus 4096", "19,820,544 shards"),
        ({"model_type": "qwen3_vl", "vision_config": {"depth": 10**9}}, "", "depth in other.json"),
        ({"model_type": "its_own", "architectures": ["ItsOwnForCausalLM"]}, "", "its_own"),
    ],
)
def test_what_is_past_a_limit_or_unknown_is_refused(plan, tmp_path, config, options, message):
    assert message in described(plan, tmp_path, config, options)


def test_the_text_and_the_picture(plan, tmp_path):
    said = plan("--trainer megatron:pp=2 --gpus 4 --gpus-per-host 2 --picture traffic.svg")
    assert all(words in said for words in ("<a>&.json", "lower bound", "gather and broadcast", "Estimated"))
    titles = [
        node.text for node in ElementTree.parse(tmp_path / "traffic.svg").iter() if node.tag.endswith("title")
    ]
    pairs = {title.partition(":")[0] for title in titles}
    assert {"0 to 0", "0 to 2", "3 to 1"} <= pairs and "0 to 1" not in pairs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--trainer megatron:pp=3", "tp x cp x pp = 3 doesn't divide the 8 GPUs"),
        ("--trainer megatron:pp=8", "4 are left for 8 equal stages"),
        ("--trainer megatron:pp=2,first=3,last=2", "-1 are left"),
        ("--trainer megatron:pp=2,first=3,vp=2", "vp=2 doesn't divide the 3 layers"),
        ("--trainer megatron:first=2", "need pp above 1"),
        ("--trainer megatron:tp=2,ep=8", "etp x ep x pp = 16 doesn't divide"),
        ("--trainer megatron:ep=16 --gpus 16", "ep=16 doesn't divide the 8 experts"),
        ("--trainer megatron:dp=2", "no dimension 'dp'"),
        ("--engine sglang:tp=16 --gpus 16", "8 attention heads"),
        ("--engine sglang:tp=2,ep=4", "ep=4 doesn't divide the 2 ranks"),
        ("--gpu-memory 0.5MB --reserve 0", "The engine's weights take"),
        ("--trainer megatron --gpu-memory 1MB --reserve 0", "During a sync"),
        ("--gpu-memory lots", "such as 141GB"),
        ("--network 400gb/s", "bits or bytes"),
        ("--picture absent/a.svg", "a folder that exists"),
    ],
)
def test_what_is_impossible_is_named(plan, options, message):
    assert message in plan(options)


@pytest.mark.parametrize(
    ("text", "rate", "expected"),
    [("141GB", False, 141e9), ("80 gib", False, 80 << 30), ("80", False, 8e10), ("400Gbps", True, 5e10)],
)
def test_quantities(text, rate, expected):
    assert quantity("--option", text, rate=rate) == expected


@given(spliced("8", "0", ".", " ", "G", "g", "\u212a", "i", "B", "b", "bit", "/s", "ps", "٣"), st.booleans())
def test_any_text_gives_an_amount_or_our_error(text, rate):
    try:
        assert 1 <= quantity("--option", "4" + text, rate=rate) < 1e22
    except ChangeoverError as error:
        assert str(error).startswith("--option")


def test_a_preset_has_the_published_size():
    model = Model("moonlight-16b-a3b", None, False)
    assert (len(model.tensors), round(sum(t.nbytes for t in model.tensors) / 1e9, 1)) == (5317, 31.9)
