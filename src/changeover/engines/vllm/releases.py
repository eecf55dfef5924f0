"""Every name of vLLM's that changeover relies on, and what differs between its releases.

Importing this needs neither vLLM nor torch. A hook is true if the installed release has it.
"""

import inspect
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from typing import Any

from changeover.engines.base.hooks import Hooks

HOOKS = Hooks("vllm", "vLLM", oldest="0.24.0", newest="0.36.0")
DRAFTS = "draft models"
need, members = HOOKS.need, HOOKS.members
CONSTANT = "weight_shape"
"""How the names end of parameters that only note a packed matrix's shape."""
GROUP_ORDER = ("weight_g_idx", "g_idx_sort_indices")
"""The same for those that older releases give Marlin's experts, and empty if no groups are reordered."""

# The plugin and the front end

ENGINE_CORE = "vllm.v1.engine.core:EngineCore"
FACTORY = "vllm.distributed.weight_transfer.factory:WeightTransferEngineFactory"
need(f"{ENGINE_CORE}.collective_rpc(method, timeout, args, kwargs)")
need(f"{FACTORY}.register_engine")
need("vllm.distributed.weight_transfer.base:WeightTransferEngine")
members("vllm.entrypoints.llm:LLM", "collective_rpc llm_engine _render_and_add_requests")
need("vllm.v1.engine.llm_engine:LLMEngine.engine_core")
members("vllm.v1.engine.core_client", "MPClient.resources MPClient.shutdown BackgroundResources.engine_dead")

# Settings

members(
    "vllm.config:VllmConfig",
    "model_config parallel_config offload_config quant_config speculative_config weight_transfer_config",
)
members("vllm.config", "VllmConfig.load_config LoadConfig.load_format")
members("vllm.config:ModelConfig", "dtype enable_sleep_mode hf_config hf_text_config")
members(
    "vllm.config:ParallelConfig", "world_size data_parallel_size enable_eplb distributed_executor_backend"
)
members("vllm.config.offload", "OffloadConfig.uva UVAOffloadConfig.cpu_offload_gb")
members("vllm.config.offload", "OffloadConfig.prefetch PrefetchOffloadConfig.offload_group_size")
need("vllm.config:WeightTransferConfig.backend")
members("vllm.model_executor.layers.quantization.fp8:Fp8Config", "get_name weight_block_size")
_SLEEP_BACKEND = need("vllm.config:ModelConfig.sleep_mode_backend", since="0.25")
_PRESERVED = need("vllm.config:ModelConfig.sleep_preserve_parameter_names", since="0.31")


def sleep_backend(model_config: Any) -> str:
    return _SLEEP_BACKEND.of(model_config) if _SLEEP_BACKEND else "cumem"


def preserved_in_sleep(model_config: Any) -> list[str]:
    return list(_PRESERVED.of(model_config)) if _PRESERVED else []


# The engine core

CORE_PROCESS = need("vllm.v1.engine.core:EngineCoreProc")
MESSAGES = need("vllm.v1.engine:EngineCoreRequestType")
STATUSES = need("vllm.v1.request:RequestStatus")
_REASONS = need("vllm.v1.engine:FinishReason")
members(
    ENGINE_CORE,
    "vllm_config scheduler model_executor step_fn pause_scheduler(mode,clear_cache) resume_scheduler "
    "is_scheduler_paused reset_prefix_cache(reset_running_requests,reset_connector) reset_encoder_cache",
)
members(
    f"{ENGINE_CORE}Proc",
    "has_work input_queue _handle_client_request _idle_state_callbacks _send_abort_outputs "
    "_send_finish_outputs_to_client",
)
members("vllm.v1.engine", "FinishReason.ERROR")
members("vllm.v1.engine:EngineCoreRequestType", "ADD ABORT WAKEUP")
members("vllm.v1.request", "Request.request_id Request.client_index RequestStatus.FINISHED_ABORTED")
members(
    "vllm.v1.core.sched.interface:SchedulerInterface",
    "finish_requests get_request_counts has_unfinished_requests",
)
members("vllm.v1.executor.abstract:Executor", "collective_rpc(method,args) sleeping_tags is_sleeping")
_SET_VERSION = need(f"{ENGINE_CORE}.set_weight_version", since="0.27")
_HANDSHAKE = need(f"{ENGINE_CORE}._set_kv_connector_handshake_metadata", since="0.33")
_WITH_ERROR = need(f"{ENGINE_CORE}Proc._send_finish_outputs_to_client(error)", since="0.33")
_REQUEST_ERROR = need("vllm.outputs:RequestError", since="0.33")
OWN_SPANS = need(
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest.return_weight_versions", since="0.33"
)
for _name in (
    "vllm.v1.engine.core:EngineCoreProc.output_queue",
    "vllm.v1.core.sched.scheduler:Scheduler.requests",
    "vllm.v1.request:Request.num_output_tokens",
    "vllm.v1.request:Request.sampling_params",
    "vllm.sampling_params:SamplingParams.stop",
    "vllm.v1.engine:EngineCoreOutputs.outputs",
    *(
        f"vllm.v1.engine:EngineCoreOutput.{one}"
        for one in ("request_id", "finish_reason", "kv_transfer_params")
    ),
):
    need(_name, until="0.33")


def set_version(core: Any, version: int) -> None:
    if _SET_VERSION:
        _SET_VERSION.of(core)(str(version))


def refuse(core: Any, request: Any, reason: str) -> bool:
    """Whether the reason went with it. Otherwise the client learns only that the request has failed."""
    error = [_REQUEST_ERROR.get()("changeover", reason, True)] if _WITH_ERROR else []
    core._send_finish_outputs_to_client(
        [request.request_id], request.client_index, _REASONS.get().ERROR, *error
    )
    return bool(error)


def set_sleeping(executor: Any, tags: Set[str]) -> None:
    """The executor ignores calls to sleep and wake that don't fit what it believes."""
    executor.sleeping_tags = set(tags)
    if "is_sleeping" in vars(executor):  # it became a property
        executor.is_sleeping = bool(tags)


def announce_cache(core: Any) -> None:
    """KV connectors learn where the cache is now."""
    if _HANDSHAKE:
        _HANDSHAKE.of(core)()


# A worker and its memory

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_CUMEM = "vllm.device_allocator.cumem"
need("vllm.v1.worker.worker_base:WorkerWrapperBase.worker")
members(
    _WORKER,
    "rank device vllm_config model_runner check_health get_model sleep(level) wake_up(tags) reload_weights "
    "init_weight_transfer_engine(init_info) start_weight_update update_weights finish_weight_update",
)
ALLOCATOR = need("vllm.device_allocator:get_mem_allocator_instance")
members(f"{_CUMEM}:CuMemAllocator", "pointer_to_data sleep(offload_tags)")
members("vllm.device_allocator:AllocationData", "handle tag cpu_backup_tensor")
DISCARD = need(f"{_WORKER}.discard(tags)", since="0.31")
_IS_ASLEEP = need("vllm.device_allocator:AllocationData.is_asleep", since="0.25")
_MAP = need(f"{_CUMEM}:create_and_map", until="0.25")
_UNMAP = need(f"{_CUMEM}:unmap_and_release", until="0.25")
_SAVED_BUFFERS = need(f"{_WORKER}._sleep_saved_buffers", until="0.34")
_AFTER_UPDATE = need(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.on_target_weights_replaced",
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin.reset_lora_state",
    since="0.28",
)


def track_allocations(allocator: Any, asleep: Set[str]) -> None:
    """Give every allocation an `is_asleep`, if the allocator doesn't. `asleep` has the tags that are."""
    if _IS_ASLEEP:
        return
    for data in allocator.pointer_to_data.values():
        data.is_asleep = data.tag in asleep
        type(data).is_asleep = False  # for those that come later

    def noting(stock: Callable[[Any], None], is_asleep: bool) -> Callable[[Any], None]:
        def call(handle: Any) -> None:
            stock(handle)
            if (data := allocator.pointer_to_data.get(handle[2])) is not None:
                data.is_asleep = is_asleep

        return call

    module: Any = inspect.getmodule(type(allocator))
    module.create_and_map, module.unmap_and_release = noting(_MAP.get(), False), noting(_UNMAP.get(), True)


def forget_saved_buffers(worker: Any) -> None:
    """Older workers write them back at the next wake of any tag, even into weights that have no memory."""
    if _SAVED_BUFFERS:
        _SAVED_BUFFERS.of(worker).clear()


def after_update(worker: Any) -> None:
    """As vLLM's own updates end: by unloading LoRA adapters, or renewing what a draft derives."""
    if _AFTER_UPDATE:
        _AFTER_UPDATE.of(worker.model_runner)()


# Draft models

_HEADS = "vllm.model_executor.layers.quantization.online.lm_head"
members("vllm.config:SpeculativeConfig", "method draft_load_config draft_model_config", feature=DRAFTS)
need("vllm.config:ModelConfig.model", feature=DRAFTS)
need(
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.weight_loader", feature=DRAFTS
)
_GET_DRAFT = need(f"{_WORKER}.get_draft_model", since="0.26", feature=DRAFTS)
need("vllm.v1.worker.gpu_model_runner:GPUModelRunner.drafter", until="0.26", feature=DRAFTS)
need("vllm.v1.worker.gpu.model_runner:GPUModelRunner.speculator", until="0.26", feature=DRAFTS)
need("vllm.compilation.breakable_cudagraph:BreakableCUDAGraphWrapper.unwrap", until="0.26", feature=DRAFTS)
_SHARE_HEADS = need(f"{_HEADS}:share_source_lm_heads", since="0.33", feature=DRAFTS)
_RESTORE_HEADS = need(f"{_HEADS}:restore_quantized_lm_heads(refresh)", since="0.33", feature=DRAFTS)
_PARTIAL_MTP = need(
    "vllm.model_executor.model_loader.mtp_validation:disable_mtp_completeness_check",
    since="0.27",
    until="0.34",
    feature=DRAFTS,
)


def draft_of(worker: Any) -> Any:
    if worker.vllm_config.speculative_config is None:
        return None
    HOOKS.require(DRAFTS)
    if _GET_DRAFT:
        return _GET_DRAFT.of(worker)()
    runner = worker.model_runner
    drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
    model: Any = getattr(drafter, "model", None)
    return model.unwrap() if hasattr(type(model), "unwrap") else model


def draft_origin(config: Any) -> tuple[bool, bool]:
    """Whether the draft is loaded from the target's checkpoint, and whether it has dummy weights."""
    if (drafting := config.speculative_config) is None:
        return False, False
    from_target = drafting.method == "mtp" and drafting.draft_model_config.model == config.model_config.model
    return from_target, (drafting.draft_load_config or config.load_config).load_format == "dummy"


@contextmanager
def loadable(draft: Any) -> Iterator[None]:
    """The draft with its target's head in place of any quantised copy, and content with part of a layer."""
    with ExitStack() as stack:
        if _SHARE_HEADS:
            _SHARE_HEADS.get()(draft)
            stack.callback(_RESTORE_HEADS.get(), draft, refresh=False)
        if _PARTIAL_MTP:
            stack.enter_context(_PARTIAL_MTP.get()())
        yield


# Layers, and their processing after loading

_LAYERS, _RELOAD = "vllm.model_executor.layers", "vllm.model_executor.model_loader.reload"
STEP = "process_weights_after_loading"
SET_CONFIG = need("vllm.config:set_current_vllm_config")
LAYER_INFO = need(f"{_RELOAD}.layerwise:get_layerwise_info")
ORIGINAL_LOADER = need(f"{_RELOAD}.layerwise:_get_original_loader")
UNRECORDED = need(f"{_RELOAD}.meta:SKIP_TENSORS")
RESTORE_REFERENCES = need(f"{_RELOAD}.sanitize:restore_layer_refs")
ATTENTION = need(f"{_LAYERS}.attention:Attention")
ATTENTION_KERNEL = need("vllm.v1.attention.backend:AttentionImplBase")
ANY_ATTENTION = need(f"{_LAYERS}.attention_layer_base:AttentionLayerBase")
ENCODER_ATTENTION = need(f"{_LAYERS}.attention:MMEncoderAttention")
members(f"{_LAYERS}.attention:Attention", f"impl {STEP}")
need(f"vllm.v1.attention.backend:AttentionImplBase.{STEP}")
need(f"{_RELOAD}.types:LayerReloadingInfo.restore_metadata")
need(f"{_LAYERS}.linear:LinearBase.quant_method")
need("vllm.model_executor.parameter:BasevLLMParameter.weight_loader")
need("vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA.base_layer")
_LORA_LOADS = need("vllm.lora.layers.base:BaseLayerWithLoRA.load_weights", since="0.28")
need(f"{_LAYERS}.fused_moe.fused_moe_method_base:FusedMoEMethodBase.moe_kernel")
need(f"{_LAYERS}.fused_moe.fused_moe_modular_method:FusedMoEModularMethod.old_quant_method")
need(f"{_LAYERS}.quantization.base_config:QuantizeMethodBase.{STEP}")
_METHOD = need(f"{_LAYERS}.quantization.base_config:QuantizeMethodBase")
_HPC = need(f"{_LAYERS}.hpc.hpc_module:HpcModule", since="0.25", until="0.34")
_ANY_STEP = need("vllm.model_executor.model_loader.weight_utils:finalize_model_weights", since="0.34")
need(f"{_LAYERS}.fused_moe.runner.moe_runner:MoERunner._fse_fuse_gate", since="0.34")
_PACK_HEAD = need(
    f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding._finalize_cpu_embedding", since="0.35"
)

# No class defines the names below. Some layers are given them, and they are read only where they are found.
ONCE_FLAGS = ("_already_called_process_weights_after_loading", "_zentorch_processed_weights", "processed")
"""A layer, or its method, that has one of these skips its processing."""
KV_SCALES = (
    "prob_scale",
    *(one.format(x) for x in "qkv" for one in ("{}_scale", "_{}_scale", "{}_zero_point")),
)
"""Optional parameters of attention, which older releases delete or rename once they have been read."""
KV_NUMBERS = ("_k_scale_float", "_v_scale_float")
"""What they become, if the KV cache is quantised."""
UNPADDED = "weight_loader_numel"
NOT_STATE = ("vllm.config", "vllm.distributed", "vllm.platforms", "transformers", "logging", "threading")
"""Objects from these packages lead from a layer to the rest of the program."""


def has_own_step(module: Any, *, is_model: bool) -> bool:
    """Whether vLLM lets this module, which isn't attention, do anything that it likes after loading."""
    has_step = hasattr(type(module), STEP) or STEP in vars(module)
    if not has_step or isinstance(module, _METHOD.get()) or head_packing(module):
        return False
    if _ANY_STEP:
        return bool(getattr(module, "_fse_fuse_gate", True))  # without it, an MoE runner's step is empty
    return is_model or (bool(_HPC) and isinstance(module, _HPC.get()))


@contextmanager
def through_lora(model: Any) -> Iterator[None]:
    """Older loaders can't find a layer inside its LoRA wrapper, and newer ones miss that a wrapped embedding
    is tied. So the wrappers step aside, but for those of experts, which newer loaders expect."""
    wrapped = [
        (parent._modules, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and "base_layer" in child._modules
        if not _LORA_LOADS or "weight" in child.base_layer._parameters
    ]
    try:
        for children, name, wrapper in wrapped:
            children[name] = wrapper.base_layer
        yield
    finally:
        for children, name, wrapper in wrapped:
            children[name] = wrapper


def head_packing(module: Any) -> Callable[[], None] | None:
    """On a CPU, the step in which an embedding or a head packs its weights, after all others have loaded."""
    step = vars(module).get(STEP)
    return step if step and _PACK_HEAD and getattr(step, "__func__", None) is _PACK_HEAD.get() else None


def finish_attention(layer: Any, dtype: Any) -> None:
    step = getattr(layer, STEP)
    step(*[dtype][: len(inspect.signature(step).parameters)])  # newer layers know their dtype


# LoRA adapters

LORA = "adapters"
LORA_PATH = "changeover"
"""What stands for the file of an adapter that a link sends."""
LORA_REQUEST = need("vllm.lora.request:LoRARequest", feature=LORA)
LORA_MODEL = need("vllm.lora.lora_model:LoRAModel", feature=LORA)
LORA_SETTINGS = need("vllm.lora.peft_helper:PEFTHelper", feature=LORA)
LORA_LINEAR = need("vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA", feature=LORA)
for _owner, _names in {
    ENGINE_CORE: "add_request add_lora(lora_request)",
    "vllm.config": "VllmConfig.lora_config ParallelConfig.pipeline_parallel_size",
    "vllm.config:LoRAConfig": "lora_dtype max_lora_rank enable_tower_connector_lora",
    "vllm.v1.request:Request": "lora_request block_hashes update_block_hashes",
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin": "lora_manager",
    "vllm.lora.request:LoRARequest": "lora_name lora_int_id lora_path",
    "vllm.lora.lora_model:LoRAModel": "from_lora_tensors(device,dtype)",
    "vllm.lora.peft_helper:PEFTHelper": "from_dict",
    "vllm.lora.worker_manager:WorkerLoRAManager": "_adapter_manager _load_adapter add_adapter remove_adapter",
    "vllm.lora.model_manager:LoRAModelManager": "modules packed_modules _last_mapping",
    f"{_LAYERS}.linear": "MergedColumnParallelLinear.output_sizes",
    f"{_LAYERS}.linear:LinearBase": "input_size output_size",
    f"{_LAYERS}.linear:QKVParallelLinear": "total_num_heads total_num_kv_heads head_size v_head_size",
}.items():
    members(_owner, _names, feature=LORA)
