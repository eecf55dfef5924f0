"""Block FP8 on any CPU. Its own kernels need AMX, so vLLM is given those that it uses on a GPU.

Their processing of weights is vLLM's. Their arithmetic is plain torch, which reads the experts' scales where
the real kernel does: from the configuration that was made for it at start-up.
"""

import torch
import torch.nn.functional as F
from cpu_kernels import mix_experts


def _widened(weight, scales):
    rows, columns = weight.shape[-2:]
    return weight.float() * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]


def _linear(method, layer, x, bias=None):
    return F.linear(x, _widened(layer.weight, layer.weight_scale_inv).to(x.dtype), bias)


def _experts(method, layer, x, topk_weights, topk_ids, *args, **kwargs):
    config = method.moe_quant_config
    w13, w2 = _widened(layer.w13_weight, config.w1_scale), _widened(layer.w2_weight, config.w2_scale)
    return mix_experts(x, w13, w2, topk_weights, topk_ids).to(x.dtype)


def _route(weights, chosen, indices, logits, renormalize, *args):
    top = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    chosen.copy_(top.indices)


def install(fp8):
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle

    kernels, backend = linear._POSSIBLE_FP8_BLOCK_KERNELS, oracle.Fp8MoeBackend.TRITON
    kernel = next(one for one in kernels[linear.PlatformEnum.CUDA] if one.__name__.startswith("Triton"))
    kernel.is_supported = classmethod(lambda *args, **kwargs: (True, None))
    kernels[linear.PlatformEnum.CPU] = [kernel]
    fp8.select_fp8_moe_backend = lambda **_: (backend, oracle.backend_to_kernel_cls(backend)[0])
    fp8.Fp8LinearMethod.apply, fp8.Fp8MoEMethod.apply = _linear, _experts
    torch.ops._moe_C.topk_softmax = _route
