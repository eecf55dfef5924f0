"""Real Megatron ranks, built and loaded by Megatron-Bridge from tiny transformers checkpoints."""

import json
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.lanes.megatron.standins.fused_names import rename
from tests.support.processes import preload

preload("tests.lanes.megatron.standins.cpu")

COMMON = {
    "vocab_size": 250, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4,
    "num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 128,
    "tie_word_embeddings": False, "initializer_range": 0.1,
}  # fmt: skip
LATENT = {
    "model_type": "deepseek_v3", "num_key_value_heads": 8, "moe_intermediate_size": 32, "n_routed_experts": 4,
    "n_shared_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
    "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16,
    "first_k_dense_replace": 1, "num_nextn_predict_layers": 0,
}  # fmt: skip
SHAPES = {
    "qwen2.5": {"model_type": "qwen2", "tie_word_embeddings": True},
    "llama": {"model_type": "llama"},
    "qwen3-moe": {
        "model_type": "qwen3_moe", "head_dim": 16, "moe_intermediate_size": 32, "num_experts": 4,
        "num_experts_per_tok": 2, "norm_topk_prob": True,
    },
    "moonlight": LATENT | {"q_lora_rank": None, "num_hidden_layers": 3},
    "deepseek": LATENT | {"q_lora_rank": 24},
}  # fmt: skip
SIZES = {
    "tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size", "cp": "context_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size", "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}  # fmt: skip
UNFUSED = """apply_rope_fusion bias_activation_fusion bias_dropout_fusion cross_entropy_loss_fusion
masked_softmax_fusion gradient_accumulation_fusion moe_grouped_gemm moe_permute_fusion
moe_shared_expert_overlap persist_layer_norm parallel_output"""


def save(shape, folder, seed=0, **changes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**COMMON | SHAPES[shape] | changes)
    )
    for name, tensor in model.state_dict().items():
        if "norm" in name or "bias" in name:
            tensor.add_(torch.randn_like(tensor) / 10)
    model.save_pretrained(folder)
    return str(folder)


def save_with_mtp(folder, seed=0, **changes):
    """DeepSeek-V3, whose fifth layer becomes an MTP layer. transformers doesn't have those."""
    weights = checkpoint(save("deepseek", folder, seed, num_hidden_layers=5, **changes))
    width, path = COMMON["hidden_size"], Path(folder) / "config.json"
    for name in ("enorm", "hnorm", "shared_head.norm"):
        weights[f"model.layers.4.{name}.weight"] = 1 + torch.randn(width) / 10
    weights["model.layers.4.eh_proj.weight"] = torch.randn(width, 2 * width) / 10
    save_file(weights, Path(folder) / "model.safetensors")
    config = json.loads(path.read_text()) | {"num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    path.write_text(json.dumps(config))
    return str(folder)


def checkpoint(folder):
    return load_file(Path(folder) / "model.safetensors")


class Trainer:
    """Make it, and call it, on every rank. `layout` has SIZES, `first` and `last`."""

    def __init__(
        self, folder, *, dtype=torch.float32, replicator=None, fused_names=False, empty_on=None, **layout
    ):
        """`empty_on` is a device on which to leave the weights unset. The folder then needs only a config."""
        from megatron.bridge import AutoBridge
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.distributed import DistributedDataParallelConfig
        from megatron.core.process_groups_config import ProcessGroupCollection

        from tests.lanes.megatron.standins.cpu import OnHost

        on_gpu = empty_on == "cuda"
        self.on_host, self.bridge = nullcontext if on_gpu else OnHost, AutoBridge.from_hf_pretrained(folder)
        provider = self.provider = self.bridge.to_megatron_provider(load_weights=False)
        sizes = {name: layout[short] for short, name in SIZES.items() if short in layout}
        settings = sizes | dict.fromkeys(UNFUSED.split(), False)
        settings["context_parallel_size"] = 1  # only TransformerEngine computes with it; its groups are real
        settings |= {"params_dtype": dtype, "pipeline_dtype": dtype, "autocast_dtype": dtype, "fp16": False}
        settings |= {"bf16": dtype == torch.bfloat16, "use_cpu_initialization": not on_gpu, "seq_length": 128}
        settings["perform_initialization"] = empty_on is None
        settings["should_pad_vocab"] = layout.get("tp", 1) > 1  # the Bridge pads only as it scatters
        settings |= {"make_vocab_size_divisible_by": 32, "moe_aux_loss_coeff": 0.0}
        settings |= {"transformer_layer_spec": local_layers, "moe_router_load_balancing_type": "none"}
        settings["sequence_parallel"] = bool(provider.num_moe_experts) and layout.get("tp", 1) > 1
        settings["num_layers_in_first_pipeline_stage"] = layout.get("first")
        settings["num_layers_in_last_pipeline_stage"] = layout.get("last")
        for name, value in settings.items():
            setattr(provider, name, value)
        provider.finalize()
        with self.on_host():
            if not parallel_state.is_initialized():
                parallel_state.initialize_model_parallel(**sizes)
                tensor_parallel.model_parallel_cuda_manual_seed(0)
            self.chunks = provider.provide_distributed_model(
                ddp_config=DistributedDataParallelConfig(**replicator or {}),
                wrap_with_ddp=replicator is not None,
                use_cpu_initialization=not on_gpu,
                pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            )
        if fused_names:
            rename(self.chunks)
        if empty_on is None:
            self.load(folder)

    def load(self, folder):
        """With the Bridge's own scatters."""
        with self.on_host():
            self.bridge.load_hf_weights(self.chunks, folder)

    def poison_padding(self):
        from megatron.core import parallel_state

        for chunk in self.chunks:
            for name, weight in chunk.named_parameters():
                if name.endswith(("word_embeddings.weight", "output_layer.weight")):
                    start = len(weight) * parallel_state.get_tensor_model_parallel_rank()
                    weight.data[max(self.provider.vocab_size - start, 0) :] = torch.nan

    def exported(self):
        """With the Bridge's own gathers and broadcasts."""
        with self.on_host():
            weights = self.bridge.export_hf_weights(self.chunks, cpu=True, show_progress=False)
            vocabulary = self.provider.vocab_size
            return {
                n: (t[:vocabulary] if "embed_tokens" in n or "lm_head" in n else t).clone()
                for n, t in weights
            }

    def make_optimizer(self, **options):
        from megatron.core.distributed import finalize_model_grads
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        provider, replicator = self.provider, self.chunks[0].ddp_config
        config = OptimizerConfig(
            lr=0.01,
            clip_grad=0.0,
            bf16=provider.bf16,
            params_dtype=provider.params_dtype,
            use_distributed_optimizer=replicator.use_distributed_optimizer,
            overlap_param_gather=replicator.overlap_param_gather,
            **options,
        )
        provider.finalize_model_grads_func = finalize_model_grads
        with self.on_host():
            self.optimizer = get_megatron_optimizer(config, self.chunks)
        return self.optimizer

    def run(self, ids, *, backward):
        """The logits, on the last stage."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        found, (batch, length), vocabulary = [], ids.shape, self.provider.vocab_size
        ids = ids.to(next(self.chunks[0].parameters()).device)

        def loss(logits):
            found.append(logits.detach()[..., :vocabulary].float())
            return torch.nn.functional.cross_entropy(
                logits[..., :vocabulary].flatten(0, 1).float(), ids.flatten()
            ), {}

        def forward(_, model):
            future = torch.ones(1, 1, length, length, dtype=torch.bool, device=ids.device).triu(1)
            return model(ids, torch.arange(length, device=ids.device).expand(batch, length), future), loss

        with self.on_host(), torch.set_grad_enabled(backward):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[None] * len(self.chunks),
                model=self.chunks,
                num_microbatches=2,
                seq_length=length,
                micro_batch_size=batch,
                forward_only=not backward,
            )
        return found[0] if found else None

    def learn(self, seed):
        from megatron.core import parallel_state

        generator = torch.Generator().manual_seed(100 * seed + parallel_state.get_data_parallel_rank())
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.run(torch.randint(self.provider.vocab_size, (2, 16), generator=generator), backward=True)
        with self.on_host():
            self.optimizer.step()


def local_layers(config, vp_stage=None):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.identity_op import IdentityOp

    block = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=vp_stage)
    if config.multi_latent_attention and config.q_lora_rank is None:
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.q_layernorm = IdentityOp
    return block
