"""Cases whose engine loads a block-FP8 checkpoint, quantised here by torch, from a bf16 trainer."""

import json
from dataclasses import dataclass, field

from safetensors.torch import load_file, save_file

from tests.lanes.sweep.architectures import ARCHITECTURES, build
from tests.lanes.sweep.driver import Case
from tests.support.formats import quantised_checkpoint

# Each of two ranks gets whole blocks. MLA's kv_a_proj ends in half a block, as DeepSeek-V3's does.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
HEADS = {
    "qwen3_moe": {"head_dim": 128},
    "deepseek_v3": {
        "q_lora_rank": 128, "kv_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
}  # fmt: skip
PLAIN = "model.layers.1.self_attn.o_proj"
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]


@dataclass
class BlockFP8(Case):
    quantization: dict = field(default_factory=dict)
    dummy: bool = False  # no trainer has the scales of the KV cache

    def model(self, version):
        settings = ARCHITECTURES[self.model_type] | self.settings | WIDE | HEADS[self.model_type]
        model = build(self.model_type, settings, version)
        save = model.save_pretrained

        def save_quantised(folder):
            save(folder)
            weights = {
                name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
            }
            weights = quantised_checkpoint(weights, lambda name: "_proj" in name and PLAIN not in name)
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
            config = json.loads((folder / "config.json").read_text())
            config["quantization_config"] = {
                "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
                "weight_block_size": [128, 128], "ignored_layers": [PLAIN, *ROUTERS],
            } | self.quantization  # fmt: skip
            (folder / "config.json").write_text(json.dumps(config))

        model.save_pretrained = save_quantised
        return model
