"""Tiny transformers configurations, by model type. An engine's sweep picks from these and adds its own."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SMALL = {
    "vocab_size": 250, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
HEADS = {"head_dim": 32}
MHA = {"num_key_value_heads": 4}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROUTED = MOE | {
    "n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
}  # fmt: skip
MLA = MHA | {
    "kv_lora_rank": 32, "q_lora_rank": 48, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 10000.0, "factor": 2.0, "original_max_position_embeddings": 256,
        "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
    },
}  # fmt: skip
LINEAR = HEADS | {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 32,
    "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6], "mrope_interleaved": True}
QWEN3_5 = LINEAR | {"head_dim": 128, "rope_parameters": MROPE | {"partial_rotary_factor": 0.25}}
GEMMA4 = HEADS | {
    "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 64,
    "vocab_size_per_layer_input": 250, "hidden_size_per_layer_input": 16,
}  # fmt: skip
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
TOWER = {
    "depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 128,
    "patch_size": 2, "num_position_embeddings": 16,
}  # fmt: skip
TOWERS = {
    "gemma4": {
        "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2,
        "num_key_value_heads": 2, "head_dim": 32, "patch_size": 2, "position_embedding_size": 16,
        "use_clipped_linears": True, "standardize": True,
    },
    "qwen3_5": TOWER | {"deepstack_visual_indexes": []},
    "qwen3_5_moe": TOWER | {"deepstack_visual_indexes": []},
    "qwen3_vl": TOWER | {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": TOWER | {"deepstack_visual_indexes": [0]},
}  # fmt: skip
"""Of the vision-language models. Their entries below are for the language model."""

ARCHITECTURES = {
    "llama": {},
    "mistral": HEADS,
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": HEADS,
    "gemma": HEADS,
    "gemma2": HEADS,
    "gemma3_text": HEADS,
    "phi": MHA,
    "phi3": {},
    "olmo": {},
    "olmo2": {},
    "granite": {},
    "cohere": {},
    "cohere2": {},
    "starcoder2": {},
    "stablelm": {},
    "glm4": HEADS,
    "gpt2": MHA,
    "gpt_bigcode": {},
    "opt": MHA | {"ffn_dim": 192},
    "mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 16},
    "nemotron_h": HEADS | {
        "hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 8, "mamba_head_dim": 32,
        "n_groups": 2, "ssm_state_size": 16,
    },
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen2_moe": MOE | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "qwen3_moe": MOE | HEADS | {"num_experts": 4},
    "olmoe": MOE | MHA | {"num_experts": 4},
    "phimoe": MOE | {"num_local_experts": 4},
    "granitemoe": MOE | {"num_local_experts": 4},
    "deepseek_v2": ROUTED | MLA,
    "deepseek_v3": ROUTED | MLA | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": ROUTED | HEADS,
    "gpt_oss": MOE | HEADS | {"num_local_experts": 4},
    "gemma4_text": GEMMA4 | GEMMA4_MOE,
    "gemma4": GEMMA4,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | MOE | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "qwen3_vl": HEADS | {"rope_parameters": MROPE},
    # Each expert's gate_up_proj is square, so only its values show which way round it is.
    "qwen3_vl_moe": HEADS | MOE | {"rope_parameters": MROPE, "num_experts": 4, "norm_topk_prob": True},
}  # fmt: skip


def build(model_type, settings, version):
    """A bf16 model in which every weight, norms and biases too, depends on the version."""
    fields, auto = deepcopy(SMALL | settings), AutoModelForCausalLM
    if model_type in TOWERS:
        fields = {"text_config": fields, "vision_config": deepcopy(TOWERS[model_type])}
        auto = AutoModelForImageTextToText
    config = AutoConfig.for_model(model_type, **fields)
    return randomise(auto.from_config(config, dtype=torch.bfloat16), version)


@torch.no_grad()
def randomise(model, version):
    generator = torch.Generator().manual_seed(version)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            centre = 1.0 if tensor.dim() == 1 and "norm" in name and name.endswith("weight") else 0.0
            tensor.copy_(centre + 0.1 * torch.randn(tensor.shape, generator=generator))
    return model
