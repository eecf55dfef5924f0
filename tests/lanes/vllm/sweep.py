"""vLLM's column of the support table. Each model is built by vLLM's own loader, as a worker's is."""

import gc
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from tests.lanes.sweep.architectures import ARCHITECTURES, HEADS, LINEAR, MOE
from tests.lanes.sweep.compressed import Compressed
from tests.lanes.sweep.driver import RANKS, Case, main
from tests.lanes.sweep.fp8 import BlockFP8

LATENT = {"kv_lora_rank": 256, "qk_rope_head_dim": 64}  # vLLM's CPU back end takes few sizes
SPECIAL = {
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "mamba2": {"intermediate_size": 256},
    "olmoe": {"moe_intermediate_size": 192},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}
OPTIONS = {"phimoe": {"hf_overrides": {"architectures": ["PhiMoEForCausalLM"]}}}
EXPERTS = MOE | {"num_local_experts": 4}
EP = {"enable_expert_parallel": True}
CASES = [
    *(Case(name, SPECIAL.get(name, {}), OPTIONS.get(name, {})) for name in ARCHITECTURES),
    Case("gpt_neox"),
    Case("gptj", {"rotary_dim": 16}),
    Case("bloom"),
    Case("falcon"),
    Case("exaone4", HEADS),
    Case("nemotron", HEADS),
    Case("seed_oss", HEADS),
    Case("llama4_text", EXPERTS | HEADS | {"intermediate_size_mlp": 192}),
    Case("qwen3_next", MOE | LINEAR | {"num_experts": 4, "shared_expert_intermediate_size": 64}),
    Case("qwen3_moe", options=EP, variant="expert parallel"),
    Case("deepseek_v3", LATENT, {"fuse_shared": True}, variant="shared expert fused"),
    Case("qwen3_moe", {"moe_intermediate_size": 48}, variant="experts padded for the kernel"),
    Case("deepseek_v3", LATENT, EP, variant="expert parallel"),
    Case("qwen3_moe", options={"gpu_layout": "FLASHINFER_CUTLASS"}, variant="experts in FlashInfer's layout"),
    Case("qwen3_moe", options={"triton": True}, variant="experts for Triton's kernel"),
    Case("llama", options={"quantization": "fp8"}, variant="quantised to FP8 by vLLM"),
    BlockFP8("qwen3_moe", variant="block FP8"),
    BlockFP8("deepseek_v3", LATENT, variant="block FP8"),
    Compressed("qwen3_moe", variant="INT4"),
    Compressed("qwen3_moe", name="fp8-channel-bf16", variant="per-channel FP8"),
    Compressed("deepseek_v3", LATENT, name="int4-g32-bf16", variant="INT4"),
]  # fmt: skip
_place = {}


def start(rank, port):
    import vllm.v1.worker.cpu_worker  # noqa: F401

    _place.update(rank=rank, port=port)
    gc.freeze()  # every load collects garbage


def _use_layout(name):
    """Have vLLM convert experts as it does for a GPU's kernel, before the CPU's packing."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle

    def convert(backend, **weights):
        return oracle.convert_to_unquantized_kernel_format(
            oracle.UnquantizedMoeBackend[name] if name else backend, **weights
        )

    method.convert_to_unquantized_kernel_format = convert


def _fuse_shared_experts(fused):
    """vLLM does so only for AMD's kernels, but its loader needs none of them."""
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.model_executor.layers.fused_moe import expert_map_manager
    from vllm.model_executor.models import deepseek_v2

    deepseek_v2.resolve_layer_fused_shared_expert = lambda *args, **kwargs: fused
    deepseek_v2.rocm_aiter_ops = Mock(
        wraps=rocm_aiter_ops, is_fusion_moe_shared_experts_enabled=lambda: fused
    )
    expert_map_manager.init_aiter_topK_meta_data = lambda **sizes: None


def _use_triton_for_experts(wanted):
    """A GPU's usual kernel. Only its processing of weights runs."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle

    backend = oracle.UnquantizedMoeBackend.TRITON
    kernels = oracle.backend_to_kernel_cls(backend)
    chosen = backend, kernels[0] if isinstance(kernels, list) else kernels
    select = oracle.select_unquantized_moe_backend
    method.select_unquantized_moe_backend = (lambda **_: chosen) if wanted else select


def load(folder, options):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import (
        destroy_model_parallel,
        ensure_model_parallel_initialized,
        init_distributed_environment,
    )
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.model_loader import get_model

    from changeover.engines.vllm.adapter import WorkerAdapter

    options = dict(options)
    layout, fused = options.pop("gpu_layout", None), options.pop("fuse_shared", False)
    triton = options.pop("triton", False)
    config = EngineArgs(
        model=folder, model_impl="vllm", tensor_parallel_size=RANKS, skip_tokenizer_init=True,
        enforce_eager=True, max_model_len=128, use_tqdm_on_load=False, **options,
    ).create_engine_config()  # fmt: skip
    rotary_embedding._ROPE_DICT.clear()  # or two models would share their tables
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(
                RANKS, _place["rank"], f"tcp://127.0.0.1:{_place['port']}", _place["rank"], "gloo"
            )
        if _place.get("experts") != config.model_config.is_moe:  # only an MoE gets a group for its experts
            destroy_model_parallel()
            _place["experts"] = config.model_config.is_moe
        ensure_model_parallel_initialized(RANKS, 1)
        _use_layout(layout)
        _use_triton_for_experts(triton)
        _fuse_shared_experts(fused)
        model = get_model(vllm_config=config)
    assert not fused or not any("shared_experts" in name for name, _ in model.named_parameters())
    worker = SimpleNamespace(
        vllm_config=config,
        device=torch.device("cpu"),
        rank=_place["rank"],
        get_model=lambda: model,
        model_runner=SimpleNamespace(reset_lora_state=lambda: None, on_target_weights_replaced=lambda: None),
    )
    return WorkerAdapter(worker, set())


if __name__ == "__main__":
    main("docs/engines.md", CASES, start, load, at_least=29)
