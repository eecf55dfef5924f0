"""compressed-tensors' INT4 and per-channel FP8 on any CPU, with the kernels that vLLM picks on an H100.

Those are Machete or else Marlin for INT4, Marlin for its experts, and CUTLASS for FP8. Their processing of
weights is vLLM's, around packing that gives the real shapes. Their arithmetic is plain torch, which reads the
weights as that processing leaves them.
"""

import torch
from cpu_kernels import mix_experts


def _packed(words, rows):
    return words.roll(1, 0).reshape(rows, -1).contiguous()


def _widened(packed, scales):
    """As [inputs, outputs]."""
    words = packed.reshape(-1, scales.shape[1]).roll(-1, 0)
    values = (words[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1) - 8
    return values * scales.repeat_interleave(len(values) // len(scales), 0)


def _from_marlin(packed, scales, inputs=None):
    """vLLM orders the scales by `inputs`, which for the experts' first matrix isn't its own width."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales

    width, places = 16 * len(packed), torch.arange(scales.numel()).view(scales.shape)
    order = marlin_permute_scales(places, inputs or width, scales.shape[1], width // len(scales))
    return _widened(packed, scales.flatten()[order.flatten().argsort()].view(scales.shape))


def _machete(kernel, layer, x, bias=None):
    return _product(x, _widened(layer.weight_packed, layer.weight_scale), bias)


def _marlin(kernel, layer, x, bias=None):
    assert bias is None
    inputs, outputs = kernel.config.partition_weight_shape
    return _product(x, _from_marlin(layer.weight_packed, layer.weight_scale)[:inputs, :outputs], None)


def _cutlass(kernel, layer, x, bias=None):
    return _product(x, layer.weight.float() * layer.weight_scale.view(1, -1), bias)


def _product(x, weight, bias):
    return x @ weight.to(x.dtype) + (0 if bias is None else bias)


def _marlin_experts(method, layer, x, topk_weights, topk_ids, *args, **kwargs):
    config, inputs = method.moe_quant_config, layer.intermediate_size_per_partition
    w13, w2 = (
        [_from_marlin(*one, inputs).T for one in zip(*pair, strict=True)]
        for pair in ((layer.w13_weight, config.w1_scale), (layer.w2_weight, config.w2_scale))
    )
    return mix_experts(x, w13, w2, topk_weights, topk_ids).to(x.dtype)


def _cutlass_experts(method, layer, x, topk_weights, topk_ids, *args, **kwargs):
    config = method.moe_quant_config
    w13, w2 = layer.w13_weight.float() * config.w1_scale, layer.w2_weight.float() * config.w2_scale
    return mix_experts(x, w13, w2, topk_weights, topk_ids).to(x.dtype)


def _agree(*args, **kwargs):
    return True, None


def _suits_machete(kernel, config):
    inputs, outputs = config.partition_weight_shape
    return config.group_size in (64, 128) and not (inputs % 64 or outputs % 128), "its shape"


def install(module):
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    def chosen(kernels, prefix, apply, suits=_agree):
        kernel = next(one for one in kernels[linear.PlatformEnum.CUDA] if one.__name__.startswith(prefix))
        kernel.is_supported, kernel.can_implement = classmethod(_agree), classmethod(suits)
        kernel.apply_weights = apply
        return kernel

    int4, fp8, cpu = linear._POSSIBLE_KERNELS, linear._POSSIBLE_FP8_KERNELS, linear.PlatformEnum.CPU
    int4[cpu] = [chosen(int4, "Machete", _machete, _suits_machete), chosen(int4, "Marlin", _marlin)]
    fp8[cpu] = [chosen(fp8, "Cutlass", _cutlass)]
    torch.ops._C.machete_prepack_B = lambda words, *_: _packed(words, len(words))
    torch.ops._C.gptq_marlin_repack = lambda words, *_: _packed(words, len(words) // 2)
    marlin_utils.num_compute_units = lambda *_: 132
    config = module.CompressedTensorsConfig
    config._check_scheme_supported = staticmethod(lambda *args, **kwargs: True)


def install_int4_experts(module):
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16 as oracle

    backend = oracle.WNA16MoEBackend.MARLIN
    module.select_wna16_moe_backend = lambda **_: (backend, oracle.backend_to_kernel_cls(backend)[0])
    for name in ("CompressedTensorsWNA16MarlinMoEMethod", "CompressedTensorsWNA16MoEMethod"):
        if name in vars(module):
            vars(module)[name].apply = _marlin_experts


def install_fp8_experts(module):
    from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle

    backend = oracle.Fp8MoeBackend.VLLM_CUTLASS
    module.select_fp8_moe_backend = lambda **_: (backend, oracle.backend_to_kernel_cls(backend)[0])
    module.CompressedTensorsW8A8Fp8MoEMethod.apply = _cutlass_experts
