"""compressed-tensors' INT4 and per-channel FP8 on any CPU, with kernels that vLLM uses on a GPU.

Their processing of weights is vLLM's. The arithmetic of linear layers is plain torch, which reads the weights
as that processing leaves them. Experts only load.
"""

import torch


def _int4(kernel, layer, x, bias=None):
    words, scales = getattr(layer, kernel.w_q_name), getattr(layer, kernel.w_s_name)
    values = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    return _product(x, values * scales.repeat_interleave(len(values) // len(scales), 0), bias)


def _fp8(kernel, layer, x, bias=None):
    return _product(x, layer.weight.float() * layer.weight_scale.view(1, -1), bias)


def _product(x, weight, bias):
    return x @ weight.to(x.dtype) + (0 if bias is None else bias)


def _agree(*args, **kwargs):
    return True, None


def install(module):
    from vllm.model_executor.kernels import linear

    for kernels, prefix, apply in (
        (linear._POSSIBLE_KERNELS, "TritonW4A16", _int4),
        (linear._POSSIBLE_FP8_KERNELS, "ChannelWiseTorch", _fp8),
    ):
        kernel = next(one for found in kernels.values() for one in found if one.__name__.startswith(prefix))
        kernel.is_supported = kernel.can_implement = classmethod(_agree)
        kernel.apply_weights, kernels[linear.PlatformEnum.CPU] = apply, [kernel]
    config = module.CompressedTensorsConfig
    config._check_scheme_supported = staticmethod(lambda *args, **kwargs: True)


def install_int4_experts(module):
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16 as oracle

    backend = oracle.WNA16MoEBackend.TRITON
    module.select_wna16_moe_backend = lambda **_: (backend, oracle.backend_to_kernel_cls(backend)[0])


def install_fp8_experts(module):
    from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle

    backend = oracle.Fp8MoeBackend.TRITON
    module.select_fp8_moe_backend = lambda **_: (backend, oracle.backend_to_kernel_cls(backend)[0])
