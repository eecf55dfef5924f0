"""Rearrange a model of Megatron's local layers under TransformerEngine's class and parameter names.

TransformerEngine needs a GPU and a compiler. The result holds weights, and can't compute.
"""

from torch import nn


def _module(kind, **parameters):
    module = type(kind, (nn.Module,), {})()
    for name, parameter in parameters.items():
        module.register_parameter(name, parameter)
    return module


def _fuse(norm_owner, norm, linear_owner, linear):
    weights = dict(getattr(linear_owner, linear).named_parameters())
    weights["layer_norm_weight"] = getattr(norm_owner, norm).weight
    setattr(linear_owner, linear, _module("TELayerNormColumnParallelLinear", **weights))
    setattr(norm_owner, norm, nn.Identity())


def rename(chunks):
    for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
        attention, mlp = layer.self_attention, layer.mlp
        if hasattr(attention, "linear_qkv"):
            _fuse(layer, "input_layernorm", attention, "linear_qkv")
        else:
            _fuse(attention, "q_layernorm", attention, "linear_q_up_proj")
            _fuse(attention, "kv_layernorm", attention, "linear_kv_up_proj")
        if not hasattr(mlp, "experts"):
            _fuse(layer, "pre_mlp_layernorm", mlp, "linear_fc1")
            continue
        experts, mlp.experts = mlp.experts.local_experts, nn.Module()
        for name, side in (("linear_fc1", "Column"), ("linear_fc2", "Row")):
            weights = {f"weight{n}": getattr(expert, name).weight for n, expert in enumerate(experts)}
            mlp.experts.add_module(name, _module(f"TE{side}ParallelGroupedLinear", **weights))
