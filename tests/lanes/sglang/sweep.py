"""Generates SGLang's column in docs/engines.md. Each model is built by SGLang's own ModelRunner."""

import logging
from importlib import import_module, metadata

import torch

from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.static import StaticState
from changeover.engines.sglang.weights import Weights
from tests.lanes.sweep.architectures import GEMMA4_MOE, LINEAR, MOE
from tests.lanes.sweep.driver import RANKS, Case, main
from tests.lanes.sweep.fp8 import BlockFP8


class NemotronH(Case):
    def model(self, version):
        """SGLang reads the published spelling of the layer types, and transformers saves another."""
        model = super().model(version)
        save = model.save_pretrained

        def save_as_published(folder):
            save(folder)
            text = (folder / "config.json").read_text()
            text = text.replace('"linear_attention"', '"mamba"').replace('"full_attention"', '"attention"')
            (folder / "config.json").write_text(text)

        model.save_pretrained = save_as_published
        return model


# Published configurations have these fields, and SGLang needs them.
DEEPSEEK = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
TRITON = {"attention_backend": "triton"}
TOWER_SCALARS = ("vision_tower.*.layer_scalar",)  # SGLang has them, and transformers doesn't
HYBRID = {"full_attention_interval": 2}
CASES = [
    *(Case(name) for name in (
        "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "phi", "phi3", "olmo", "olmo2",
        "granite", "cohere", "cohere2", "starcoder2", "stablelm", "glm4", "gpt2", "opt", "mixtral",
        "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "glm4_moe", "persimmon", "qwen3_vl", "qwen3_vl_moe",
    )),
    Case("gemma2", {"hidden_act": "gelu_pytorch_tanh"}, frozen=("model.normalizer",)),
    Case("gpt_bigcode", {"multi_query": False}),
    Case("gpt_bigcode", variant="multi-query"),
    Case("mamba2", {"rms_norm": True, "intermediate_size": 256}),
    NemotronH("nemotron_h", {"n_groups": 8}),  # as published; SGLang takes no other number from these files
    Case("qwen3_next", LINEAR | HYBRID | MOE | {"num_experts": 4, "shared_expert_intermediate_size": 64}),
    Case("qwen3_5", HYBRID),
    Case("qwen3_5_moe", HYBRID),
    Case("gemma4", options=TRITON, frozen=TOWER_SCALARS),
    Case("gemma4", GEMMA4_MOE, TRITON, "with experts", TOWER_SCALARS),
    Case("gpt_oss", options=TRITON),
    Case("deepseek_v2", DEEPSEEK | {"scoring_func": "softmax", "topk_method": "greedy"}),
    Case("deepseek_v3", DEEPSEEK),
    Case("deepseek_v3", DEEPSEEK, {"enforce_shared_experts_fusion": True}, "shared expert fused"),
    BlockFP8("qwen3_moe", variant="block FP8"),
    BlockFP8("deepseek_v3", DEEPSEEK, variant="block FP8"),
]  # fmt: skip
_place = {}


def start(rank, port):
    _place.update(rank=rank, port=port)
    logging.getLogger("sglang").setLevel(logging.ERROR)
    for kernel in (
        "sigmoid_mul",
        "qk_gemma_rmsnorm",
        "qk_gemma_rmsnorm_with_gate",
        "qkvzba_split_reshape_cat_contiguous",
    ):
        setattr(
            torch.ops.sgl_kernel, f"fused_{kernel}_cpu", None
        )  # Qwen3.5's file looks them up as it is imported


class Adapter(EngineAdapter):
    """The plugin's own handling of the weights, with no scheduler around it."""

    group_size, keeps_weights = RANKS, True

    def __init__(self, model):
        self._weights, self.rank = Weights(model), _place["rank"]
        self.quantize, self.frozen = self._weights.quantize, self._weights.frozen
        self.module, self.load_weights = self._weights.module, self._weights
        self.static = StaticState(self.module)

    def updating(self, config, wrote):
        return self._weights.unpacked(config.frozen, wrote)

    def check(self, config):
        self._weights.check()

    def release(self, tags, *, keep_weights):
        import_module("torch_memory_saver").torch_memory_saver.pause("weights")

    def resume(self, tags):
        import_module("torch_memory_saver").torch_memory_saver.resume("weights")


def load(folder, options):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(
        model_path=folder, device="cpu", tp_size=RANKS, max_total_tokens=256, max_running_requests=2,
        skip_tokenizer_init=True, disable_overlap_schedule=True, disable_radix_cache=True,
        mem_fraction_static=0.8, **{"attention_backend": "torch_native"} | options,
    )  # fmt: skip
    factory._ROPE_DICT.clear()  # a process keeps these for its one model
    start_runner = _oldest_runner if metadata.version("sglang") == "0.5.12" else _runner
    return Adapter(start_runner(arguments, lambda: ModelConfig.from_server_args(arguments)).model)


def _runner(arguments, make_config):
    from sglang.srt import runtime_context
    from sglang.srt.distributed import bootstrap
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.model_executor.model_runner import ModelRunner

    ranks = runtime_context.SpawnRanks(world_rank=_place["rank"], gpu_id=_place["rank"])
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    initialize_moe_config()
    config = make_config()
    if not _place.get("joined"):
        bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=_place["port"])
        _place["joined"] = True
    bootstrap.init_layer_runtime(model_config=config)
    runtime_context.get_resources().expert_location_metadata = None
    return ModelRunner(config, 0.8, _place["rank"], _place["port"], arguments)


def _oldest_runner(arguments, make_config):
    from sglang.srt.eplb import expert_location
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.model_executor import model_runner

    initialize_moe_config(arguments)
    expert_location._global_expert_location_metadata = None
    rank, port = _place["rank"], _place["port"]
    runner = model_runner.ModelRunner(make_config(), 0.8, rank, rank, RANKS, 0, 1, 0, 1, port, arguments)
    model_runner.initialize_model_parallel = lambda **_: None  # later runners find the groups made
    return runner


if __name__ == "__main__":
    main("docs/engines.md", CASES, start, load, at_least=20)
