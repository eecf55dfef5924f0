"""transformers models go from FSDP2 into a second instance, at TP2 where transformers has a plan for it.

The reference is transformers' own: a model loaded afresh from files that it saved itself.
"""

from copy import deepcopy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import changeover
from tests.support.processes import Side, run
from tests.support.releases import TRANSFORMERS, tensor_parallel
from tests.support.weights import VERSIONS, Tensors, assert_same, overwrite, poison, step

SMALL = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
HEADS = {"head_dim": 8}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = MOE | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
LINEAR = HEADS | {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
GEMMA4 = HEADS | {
    "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16,
    "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8,
}  # fmt: skip
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
TOWER |= {"patch_size": 2, "num_position_embeddings": 16}
TOWERS = {
    "gemma4": {
        "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2,
        "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 16,
        "use_clipped_linears": True, "standardize": True,
    },
    "qwen3_5": TOWER,
    "qwen3_5_moe": TOWER,
    "qwen3_vl": TOWER | {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": TOWER | {"deepstack_visual_indexes": [0]},
}  # fmt: skip
ARCHITECTURES = {
    "llama": {},
    "mistral": HEADS,
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": HEADS,
    "gemma": HEADS,
    "gemma2": HEADS,
    "gemma3_text": HEADS,
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "granite": {},
    "cohere": {},
    "starcoder2": {},
    "smollm3": {},
    "glm4": HEADS,
    "gpt_neox": {},
    "gpt2": {},
    "falcon": {},
    "bloom": {},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 4},
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen2_moe": MOE | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": MOE | {"num_experts": 4},
    "olmoe": MOE | {"num_experts": 4},
    "phimoe": MOE | {"num_local_experts": 4},
    "granitemoe": MOE | {"num_local_experts": 4},
    "deepseek_v2": ROUTED | MLA,
    "deepseek_v3": ROUTED | MLA,
    "glm4_moe": ROUTED | HEADS,
    "gpt_oss": MOE | HEADS | {"num_local_experts": 4},
    "llama4_text": MOE | HEADS | {"num_local_experts": 4, "intermediate_size_mlp": 48},
    "jamba": MOE
    | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4": GEMMA4,
    "qwen3_5": LINEAR,
    "qwen3_5_moe": LINEAR | MOE | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_vl": HEADS | MROPE,
    "qwen3_vl_moe": HEADS | MROPE | MOE | {"num_experts": 4},  # so each expert's gate_up_proj is square
}
EVERYDAY = {"qwen2", "gpt2", "qwen3_moe", "deepseek_v3", "gpt_oss", "gemma4", "qwen3_vl_moe"}


def auto(name):
    return AutoModelForImageTextToText if name in TOWERS else AutoModelForCausalLM


def build(name, version, **changes):
    fields = deepcopy(SMALL | ARCHITECTURES[name] | changes)
    if name in TOWERS:
        fields = {"text_config": fields, "vision_config": dict(TOWERS[name])}
    model = auto(name).from_config(AutoConfig.for_model(name, **fields))
    torch.manual_seed(version)
    for tensor in model.state_dict().values():
        tensor.normal_() if tensor.is_floating_point() else tensor.random_(4)
    return model


def published(name, saved):
    """Qwen3-VL-MoE is published with experts as [E, in, out], and transformers saves [E, out, in]."""
    turned = name == "qwen3_vl_moe"
    return {key: t.mT.contiguous() if turned and ".experts." in key else t for key, t in saved.items()}


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def elements(model):
    return sum(getattr(weight, "_local_tensor", weight).numel() for weight in model.parameters())


def engine(name, folder):
    planned = bool(AutoConfig.from_pretrained(folder).get_text_config().base_model_tp_plan)
    if name == "gemma4" and TRANSFORMERS < (5, 16):  # it fails to shard the tower's scalars
        planned = False
    parallel = tensor_parallel(2) if planned else {}
    return auto(name).from_pretrained(folder, dtype=torch.bfloat16, **parallel), planned


@pytest.mark.parametrize(
    "name",
    [name if name in EVERYDAY else pytest.param(name, marks=pytest.mark.long) for name in ARCHITECTURES],
)
def test_from_fsdp2_into_a_second_instance(name, tmp_path, address):
    for version in (0, *VERSIONS):
        build(name, version).save_pretrained(tmp_path / str(version))

    def train(rank):
        model = sharded(build(name, 0))
        with changeover.Sender(model, address, receivers=2) as sender:
            for version in VERSIONS:
                overwrite(model.state_dict(), sharded(build(name, version)).state_dict())
                sender.send()

    def serve(rank):
        model, planned = engine(name, tmp_path / "0")
        assert planned == (elements(model) < elements(build(name, 0)))
        with changeover.Receiver(model, address) as receiver:
            for version in VERSIONS:
                poison(model.state_dict())
                assert receiver.receive().fallback == 0
                assert_same(model, engine(name, tmp_path / str(version))[0])  # unsaved buffers too

    run(Side(train, 2), Side(serve, 2))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_names_and_shapes_are_those_of_the_saved_checkpoint(name, tmp_path, address):
    """Both sides above could agree on wrong coordinates. Other engines' loaders need the real ones."""
    build(name, 1).save_pretrained(tmp_path)
    saved = published(name, load_file(tmp_path / "model.safetensors"))
    holder = Tensors({key: torch.zeros_like(tensor) for key, tensor in saved.items()})
    with (
        changeover.Sender(build(name, 1), address) as sender,
        changeover.Receiver(holder, address) as receiver,
    ):
        step(sender, receiver)
    assert_same(holder.state_dict(), saved)


@pytest.mark.parametrize("width", [16, 24, 32], ids=["square gate_up", "oblong", "square down"])
@pytest.mark.parametrize("source", ["loaded model", "published files", "saved files", "state dict"])
def test_experts_that_transformers_transposes_by_their_shape(source, width, tmp_path, address):
    name = "qwen3_vl_moe"
    trained, model = (build(name, version, moe_intermediate_size=width) for version in (1, 0))
    trained.save_pretrained(tmp_path / "saved")
    expected, files = trained.state_dict(), published(name, trained.state_dict())
    save_file(files, tmp_path / "published.safetensors")
    weights = {"published files": tmp_path / "published.safetensors", "saved files": tmp_path / "saved"}.get(
        source, expected
    )
    if source == "loaded model":
        weights = auto(name).from_pretrained(tmp_path / "saved")
        model, expected = Tensors({key: torch.zeros_like(t) for key, t in files.items()}), files
    with changeover.Sender(weights, address) as sender, changeover.Receiver(model, address) as receiver:
        step(sender, receiver)
    assert_same(model.state_dict(), expected)


def test_adapters_on_transposed_experts(address):
    name = "qwen3_vl_moe"
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(build(name, 1), config)
    files = published(name, deepcopy(adapted).merge_and_unload().state_dict())
    holder = Tensors({key: torch.zeros_like(tensor) for key, tensor in files.items()})
    with changeover.Sender(adapted, address) as sender, changeover.Receiver(holder, address) as receiver:
        step(sender, receiver)
    torch.testing.assert_close(dict(holder.state_dict()), files)


@pytest.mark.parametrize("source", ["folder", "sharded folder", "file", "fused state dict"])
def test_other_forms_of_the_same_weights(source, tmp_path, address):
    model, size = build("qwen3_moe", 0), "20KB" if source == "sharded folder" else "1GB"

    def save(version):
        build("qwen3_moe", version).save_pretrained(tmp_path / "saved", max_shard_size=size)
        overwrite(fused, build("qwen3_moe", version).state_dict())

    fused = build("qwen3_moe", 0).state_dict()
    save(0)
    weights = {"file": str(tmp_path / "saved/model.safetensors"), "fused state dict": fused}.get(
        source, tmp_path / "saved"
    )
    with changeover.Sender(weights, address) as sender, changeover.Receiver(model, address) as receiver:
        for version in VERSIONS:
            save(version)
            poison(model.state_dict())
            step(sender, receiver)
            assert_same(model.state_dict(), build("qwen3_moe", version).state_dict())
