"""Cases whose engine loads a checkpoint that compressed-tensors itself has quantised, from a bf16 trainer."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from tests.lanes.sweep.architectures import ARCHITECTURES, build
from tests.lanes.sweep.driver import Case
from tests.lanes.sweep.fp8 import HEADS, PLAIN, ROUTERS, WIDE


def scheme_of(name):
    """(format, its group of the configuration)."""
    kind, size, _ = name.split("-")
    if kind == "int4":
        weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": int(size[1:])}
        return "pack-quantized", {"targets": ["Linear"], "weights": weights | {"symmetric": True}}
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    inputs = fp8 | {"strategy": "token", "dynamic": True}
    weights = fp8 | {"strategy": "channel"}
    return "float-quantized", {"targets": ["Linear"], "weights": weights, "input_activations": inputs}


def compress(matrix, name):
    """What a checkpoint holds of it, by the ends of the names."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(**scheme_of(name)[1]["weights"])
    groups = matrix.unflatten(1, (-1, args.group_size or matrix.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
    values = quantize(matrix, scales, zeros, args, dtype=args.pytorch_dtype())
    if args.num_bits == 8:
        return {"": values, "_scale": scales}
    return {"_packed": pack_to_int32(values, 4), "_scale": scales, "_shape": torch.tensor(matrix.shape)}


@dataclass
class Compressed(Case):
    name: str = "int4-g128-bf16"
    dummy: bool = False  # vLLM would give the KV cache random scales

    def model(self, version):
        sizes = WIDE | HEADS.get(self.model_type, {"head_dim": 128})
        model = build(self.model_type, ARCHITECTURES[self.model_type] | sizes | self.settings, version)
        save = model.save_pretrained

        def save_compressed(folder):
            save(folder)
            weights = {}
            for name, tensor in load_file(folder / "model.safetensors").items():
                chosen = "_proj" in name and PLAIN not in name and tensor.dim() == 2
                parts = compress(tensor, self.name) if chosen else {"": tensor.clone()}
                weights |= {name + end: part for end, part in parts.items()}
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
            (layout, group), config = scheme_of(self.name), json.loads((folder / "config.json").read_text())
            config["quantization_config"] = {
                "quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group},
                "ignore": ["lm_head", PLAIN, *ROUTERS], "quantization_status": "compressed",
            }  # fmt: skip
            (folder / "config.json").write_text(json.dumps(config))

        model.save_pretrained = save_compressed
        return model
