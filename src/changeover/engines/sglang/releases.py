"""Every name of SGLang's that changeover relies on, and what differs between its releases.

It loads without SGLang or torch.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from typing import Any

from changeover.engines.base.hooks import Hook, Hooks

HOOKS = Hooks("sglang", "SGLang", oldest="0.5.12", newest="1.0.1")
DRAFTS, FP8, IN_PROCESS = "draft models", "FP8", "an sglang.Engine in the trainer's process"

_MANAGERS = "sglang.srt.managers"
_IO = f"{_MANAGERS}.io_struct"
_SCHEDULER = f"{_MANAGERS}.scheduler:Scheduler"
_UPDATER = f"{_MANAGERS}.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_CHANNELS = f"{_MANAGERS}.scheduler_components.ipc_channels:SchedulerIpcChannels"
_FRONT = f"{_MANAGERS}.tokenizer_control_mixin:TokenizerControlMixin"
_ENGINE = "sglang.srt.entrypoints.engine:Engine"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_CONTEXT = "sglang.srt.runtime_context"


def _of_updater(name: str) -> Hook:
    return HOOKS.need(f"{_UPDATER}.{name}", f"{_SCHEDULER}.{name}")


# What the plugin wraps.
REGISTRY = HOOKS.need("sglang.srt.plugins.hook_registry:HookRegistry.register")
AROUND = HOOKS.need("sglang.srt.plugins.hook_registry:HookType.AROUND")
INTAKE = HOOKS.need(f"{_SCHEDULER}.process_input_requests(recv_reqs)")
IDLE = HOOKS.need(f"{_SCHEDULER}.maybe_sleep_on_idle")
CARRIERS = HOOKS.need(f"{_SCHEDULER}.handle_rpc_request(recv_req)"), _of_updater("check_weights(recv_req)")
FRONT_CARRIER = HOOKS.need(f"{_FRONT}.check_weights(obj)")
FRONT_MEMORY = [HOOKS.need(f"{_FRONT}.{verb}_memory_occupation(obj)") for verb in ("release", "resume")]

# What is the same in every release.
HOOKS.members(
    _SCHEDULER,
    "_request_dispatcher abort_request continue_generation device disaggregation_mode draft_worker "
    "enable_hicache_storage flush_cache(empty_cache) is_fully_idle pause_generation process_batch_result "
    "server_args token_to_kv_pool_allocator tp_cpu_group tp_worker waiting_queue",
)
HOOKS.members(_RUNNER, "model model_config")
HOOKS.members(f"{_MANAGERS}.tp_worker", "TpModelWorker.model_runner")
HOOKS.members("sglang.srt.configs.model_config:ModelConfig", "hf_text_config model_path quantization")
HOOKS.members("sglang.srt.mem_cache.allocator", "BaseTokenToKVPoolAllocator.get_kvcache")
HOOKS.members("sglang.srt.eplb.expert_location", "ExpertLocationMetadata.physical_to_logical_map_cpu")
HOOKS.members(
    _IO,
    "AbortReq.abort_all AbortReq.finished_reason BaseReq.rid CheckWeightsReqInput.action "
    "ContinueGenerationReqInput.torch_empty_cache PauseGenerationReqInput.mode "
    "ReleaseMemoryOccupationReqInput.tags ResumeMemoryOccupationReqInput.tags RpcReqInput.method",
)
HOOKS.members(f"{_MANAGERS}.tokenizer_control_mixin", "_COMMUNICATOR_SPECS")
HOOKS.members(
    f"{_MANAGERS}.tokenizer_manager:TokenizerManager",
    "_update_weight_version_if_provided auto_create_handle_loop event_loop",
)
HOOKS.members(f"{_MANAGERS}.communicator:FanOutCommunicator", "_fan_out", feature=IN_PROCESS)
HOOKS.members(_ENGINE, "get_all_child_pids loop tokenizer_manager", feature=IN_PROCESS)
HOOKS.members("sglang.srt.layers.quantization.fp8:Fp8Config", "weight_block_size", feature=FP8)
HOOKS.members("sglang.srt.layers.quantization.fp8:Fp8LinearMethod", "use_marlin", feature=FP8)
HOOKS.members("sglang.srt.mem_cache.memory_pool:KVCache", "mem_usage")
EXPERT_MAP = HOOKS.need("sglang.srt.eplb.expert_location:get_global_expert_location_metadata")
GRAPHS_SLEEP = HOOKS.need("sglang.srt.environ:Envs.SGLANG_MEMORY_SAVER_CUDA_GRAPH")

# What has moved or been renamed.
RELEASE, RESUME = _of_updater("release_memory_occupation"), _of_updater("resume_memory_occupation")
RELEASED = _of_updater("offload_tags")
IMAGES = HOOKS.need(f"{_MANAGERS}.mm_schedule:embedding_cache", f"{_MANAGERS}.mm_utils:embedding_cache")
WATCHED_BATCH = HOOKS.need(f"{_SCHEDULER}.cur_batch_for_debug", f"{_SCHEDULER}.cur_batch")
_UPDATER_OF = HOOKS.need(f"{_SCHEDULER}.weight_updater", since="0.5.13")
_CHANNELS_OF = HOOKS.need(f"{_SCHEDULER}.ipc_channels", since="0.5.13")
_TO_FRONT = HOOKS.need(f"{_CHANNELS}.send_to_tokenizer", f"{_SCHEDULER}.send_to_tokenizer")
_PAUSE_STATE = HOOKS.need(f"{_SCHEDULER}.pause_state", since="1.0")
_PAUSED = HOOKS.need(
    f"{_MANAGERS}.scheduler_components.pause_state:PauseState.paused", f"{_SCHEDULER}._engine_paused"
)
_UNPROCESSED = HOOKS.need(f"{_SCHEDULER}.inflight_steps", f"{_SCHEDULER}.result_queue")
_RANKS_OF = HOOKS.need(f"{_SCHEDULER}.ps", since="0.5.13", until="0.5.21")
_OWN_DP_RANK = HOOKS.need(f"{_SCHEDULER}.dp_rank", until="0.5.13")

# What only some releases have.
RPC_SOCKET = HOOKS.need(f"{_ENGINE}.send_to_rpc", until="1.0", feature=IN_PROCESS)
RECORD_VERSION = HOOKS.need(f"{_SCHEDULER}.record_weight_version_change", since="0.5.19")
_LISTS_REQUESTS = HOOKS.need(f"{_SCHEDULER}.request_lists", since="1.0")
FRONT_OUTPUTS = HOOKS.need(
    f"{_MANAGERS}.tokenizer_manager:TokenizerManager._wait_one_response", until="0.5.19"
)
_TO_DETOKENIZER = HOOKS.need(
    f"{_CHANNELS}.send_to_detokenizer", f"{_SCHEDULER}.send_to_detokenizer", until="0.5.19"
)
for _owner, _names in (
    (f"{_SCHEDULER}.", "running_batch last_batch chunked_req"),
    (f"{_MANAGERS}.schedule_batch:", "Req.rid Req.output_ids"),
    (f"{_IO}:", "BatchTokenIDOutput.rids BatchTokenIDOutput.finished_reasons AbortReq.abort_message"),
):
    for _name in _names.split():
        HOOKS.need(_owner + _name, until="0.5.19")
HOOKS.need(f"{_MANAGERS}.schedule_batch:ScheduleBatch.reqs", until="1.0")
_FROM_RPC = HOOKS.need(f"{_CHANNELS}.recv_from_rpc", f"{_SCHEDULER}.recv_from_rpc", until="1.0")
_CODEC = HOOKS.need(f"{_IO}:sock_send", since="0.5.15")
HOOKS.members(_IO, "sock_recv", since="0.5.15")
_SEND_OUTPUT = HOOKS.need(f"{_SCHEDULER}.send_control_output", since="0.5.23")
_IGNORES_QUEUE = HOOKS.need(f"{_SCHEDULER}.is_fully_idle(ignore_waiting)", since="0.5.21")
_SESSION = HOOKS.need(f"{_UPDATER}._session", since="0.5.21")
HOOKS.members("sglang.srt.layers.quantization.fp8:Fp8Config", "scale_fmt", since="0.5.20", feature=FP8)
HOOKS.members(
    "sglang.srt.layers.quantization.base_config:QuantizeMethodBase",
    "restore_weights_before_loading",
    since="0.5.21",
)
HOOKS.members(_SCHEDULER, "rust_server", since="0.5.17")
HOOKS.members(
    "sglang.srt.multimodal.processors.base_processor:BaseMultimodalProcessor",
    "clear_preprocess_cache",
    since="0.5.18",
)
_OWN_REFUSAL = HOOKS.need(
    "sglang.srt.model_executor.model_runner_components.weight_updater:_unsupported_derived_weight_cache_error",
    since="0.5.17",
)
_LISTS_DRAFTS = HOOKS.need(f"{_UPDATER}._select_runners", since="0.5.21", feature=DRAFTS)
HOOKS.members(_RUNNER, "is_draft_worker load_config", feature=DRAFTS)
HOOKS.need("sglang.srt.configs.load_config:LoadConfig.load_format", feature=DRAFTS)
HOOKS.need("sglang.srt.layers.vocab_parallel_embedding:VocabParallelEmbedding.weight_loader", feature=DRAFTS)
HOOKS.need("sglang.srt.models.llama:LlamaForCausalLM.get_embed_and_head", feature=DRAFTS)
HOOKS.need("sglang.srt.speculative.eagle_worker_v2:EagleDraftWorker.hot_token_id", feature=DRAFTS)
HOOKS.need("sglang.srt.speculative.eagle_worker_v2:EAGLEWorkerV2.draft_worker", feature=DRAFTS)

_NAMESPACED = HOOKS.need(f"{_CONTEXT}:get_exec", since="0.5.17")
HOOKS.members(_CONTEXT, "get_memory get_model get_parallel get_serving", since="0.5.17")


def _setting(owner: str, name: str, **span: str) -> Hook:
    fields = f"sglang.srt.arg_groups.fields.{owner}.{name}"
    return HOOKS.need(fields, f"sglang.srt.server_args:ServerArgs.{name}", **span)


_SETTINGS = {
    name: (getter, path + name, _setting(owner, name, **span))
    for getter, path, owner, names, span in (
        ("get_parallel", "", "parallel:Parallel", "pp_size dp_size", {}),
        ("get_parallel", "", "parallel:Parallel", "enable_dp_attention_local_control_broadcast", {}),
        ("get_parallel", "", "parallel:Parallel", "enable_dp_attention", {"until": "1.0"}),
        ("get_parallel", "", "parallel:Parallel", "dwdp_size", {"since": "0.5.17"}),
        ("get_memory", "", "memory:Memory", "enable_lmcache", {}),
        ("get_memory", "", "memory:Memory", "enable_flexkv", {"since": "0.5.16"}),
        ("get_model", "", "model:Model", "load_format kv_cache_dtype", {}),
        ("get_model", "", "model:Model", "weight_cache_mode", {"since": "0.5.17"}),
        ("get_serving", "", "serving:Serving", "weight_version", {"until": "0.5.19"}),
        ("get_exec", "features.", "exec_:ExecFeatures", "enable_memory_saver enable_weights_cpu_backup", {}),
        ("get_exec", "offload.", "exec_:ExecOffload", "cpu_offload_gb offload_group_size", {}),
    )
    for name in names.split()
}

KINDS = {
    "TokenizedGenerateReqInput": "work", "BatchTokenizedGenerateReqInput": "work",
    "TokenizedEmbeddingReqInput": "work", "BatchTokenizedEmbeddingReqInput": "work",
    "AbortReq": "abort", "PauseGenerationReqInput": "pause", "ContinueGenerationReqInput": "continue",
    "ReleaseMemoryOccupationReqInput": "release", "ResumeMemoryOccupationReqInput": "resume",
    "BeginWeightUpdateReqInput": "begin", "EndWeightUpdateReqInput": "end",
    "UpdateWeightsFromTensorReqInput": "write", "UpdateWeightsFromDistributedReqInput": "write",
    "PluginWeightUpdateReqInput": "write",
    "UpdateWeightFromDiskReqInput": "reload", "UpdateWeightsFromIPCReqInput": "reload",
    "GetWeightsByNameReqInput": "read", "CheckWeightsReqInput": "read", "RpcReqInput": "read",
    "SendWeightsToRemoteInstanceReqInput": "read",
}  # fmt: skip
"""What a scheduler is sent, by class name, and what it means to the Guard."""
_ADDED = {"BeginWeightUpdateReqInput": "0.5.21", "EndWeightUpdateReqInput": "0.5.21"}
_ADDED |= {"PluginWeightUpdateReqInput": "1.0"}
for _name in KINDS:
    HOOKS.members(_IO, _name, since=_ADDED.get(_name))
ENDS_IN_BARRIER = frozenset({
    "BeginWeightUpdateReqInput", "EndWeightUpdateReqInput", "UpdateWeightsFromTensorReqInput",
    "UpdateWeightsFromIPCReqInput",
})  # fmt: skip
THROUGH_LOADER = (None, "flattened_bucket", "auto", "safetensors", "pt")
"""The values of `load_format` with which SGLang's updates write only by the model's `load_weights`."""
ABORTED_IN_QUEUE = "Abort in waiting queue"
"""What the front end says of an abort that came without a reason."""
KV_SCALES = ("*.k_scale", "*.v_scale")
"""Parameters that an FP8 model's attention layers have, and that no trainer does."""
KV_NUMBERS = ("k_scale_float", "v_scale_float")
"""What they become."""
PACKED_ONCE = frozenset({"_mega_moe_weights_built", "_megamoe_weights_built"})
"""Flags of a layer that has rearranged its parameters in place, and would skip that after an update."""
CASTS = {"_weight_fp32": "weight"}
"""Buffers that a layer fills from a parameter at its first forward pass, as GLM's router does before 0.5.19.
Each sync fills them again."""
FOLDS = {"_scale_fused": "fuse_scale"}
"""Flags of a layer that has folded a parameter into a child's buffer at its first forward pass, as Gemma 4's
router does, and the methods that do so. Each sync calls them again."""


def kind_of(request: Any) -> str | None:
    return KINDS.get(type(request).__name__)


def message(kind: str, **fields: Any) -> Any:
    return getattr(import_module(_IO), kind)(**fields)


def output_for(request: Any, success: bool, text: str) -> Any:
    """An output that has no field for a message carries an error in place of its request id."""
    kind = type(request).__name__.replace("Input", "Output")
    fields = inspect.signature(getattr(import_module(_IO), kind)).parameters
    if "message" in fields:
        return message(kind, rid=request.rid, success=success, message=text)
    return message(kind, rid=None if success else text, **dict.fromkeys({"parameter"} & fields.keys()))


def error_in(output: Any) -> str | None:
    """The reverse of `output_for`."""
    return (None if output.success else output.message) if hasattr(output, "success") else output.rid


def send(socket: Any, item: Any) -> None:
    _CODEC.get()(socket, item) if _CODEC else socket.send_pyobj(item)


def receive(socket: Any) -> Any:
    """From the engine's own socket, in the engine's own encoding."""
    return import_module(_IO).sock_recv(socket) if _CODEC else socket.recv_pyobj()


def setting(scheduler: Any, name: str) -> Any:
    """As SGLang has resolved it. None if this release has no such option."""
    getter, path, hook = _SETTINGS[name]
    if not hook:
        return None
    if _NAMESPACED:
        return attrgetter(path)(getattr(import_module(_CONTEXT), getter)())
    return getattr(scheduler.server_args, name)


def data_parallel_copy(scheduler: Any) -> int:
    """Copies that run apart. With data-parallel attention, all ranks are one copy."""
    if setting(scheduler, "dp_size") == 1 or setting(scheduler, "enable_dp_attention"):
        return 0
    if _OWN_DP_RANK or _RANKS_OF:
        return int((scheduler.ps if _RANKS_OF else scheduler).dp_rank)
    return int(import_module(_CONTEXT).get_parallel().dp_rank)


def updater(scheduler: Any) -> Any:
    """What has RELEASE, RESUME and RELEASED."""
    return scheduler.weight_updater if _UPDATER_OF else scheduler


def is_paused(scheduler: Any) -> bool:
    return bool(_PAUSED.of(scheduler.pause_state if _PAUSE_STATE else scheduler))


def in_session(scheduler: Any) -> bool:
    return bool(_SESSION) and _SESSION.of(updater(scheduler)) is not None


def to_front(scheduler: Any, output: Any, request: Any) -> None:
    _TO_FRONT.of(scheduler.ipc_channels if _CHANNELS_OF else scheduler).send_output(output, request)


def senders(scheduler: Any) -> list[Any]:
    """All that a request's end is reported through."""
    owner = scheduler.ipc_channels if _CHANNELS_OF else scheduler
    return [_TO_FRONT.of(owner), _TO_DETOKENIZER.of(owner)]


def unprocessed(scheduler: Any) -> Any:
    """The forward passes that have been launched, and whose tokens no request has been given yet."""
    return getattr(scheduler, _UNPROCESSED.name.rpartition(".")[2], ())  # only the overlapping loop has any


def unfinished(scheduler: Any) -> list[Any]:
    """Before 1.0. Some requests are listed twice."""
    batches = [scheduler.running_batch, scheduler.last_batch, *(batch for batch, _ in unprocessed(scheduler))]
    running = [request for batch in batches if batch is not None for request in batch.reqs]
    return [*running, *scheduler.waiting_queue, *filter(None, [scheduler.chunked_req])]


def record_version(scheduler: Any, version: str) -> None:
    """Before 1.0, SGLang would overlook the requests of a batch that it has only just launched."""
    if _LISTS_REQUESTS:
        RECORD_VERSION.of(scheduler)(version)
        return
    queue = scheduler.waiting_queue
    scheduler.waiting_queue = [*queue, *(one for batch, _ in unprocessed(scheduler) for one in batch.reqs)]
    try:
        RECORD_VERSION.of(scheduler)(version)
    finally:
        scheduler.waiting_queue = queue


def reply(scheduler: Any, output: Any, request: Any) -> None:
    if _FROM_RPC and type(output).__name__ == "RpcReqOutput":
        if (socket := _FROM_RPC.of(scheduler.ipc_channels if _CHANNELS_OF else scheduler)) is not None:
            send(socket, output)
    elif _SEND_OUTPUT:
        scheduler.send_control_output(output, request)
    else:
        to_front(scheduler, output, request)


@contextmanager
def ignoring_queue(scheduler: Any) -> Iterator[dict[str, bool]]:
    """A paused scheduler's queued requests hold no KV, so they needn't keep it from flushing or sleeping.
    Gives the arguments with which `is_fully_idle` agrees."""
    if _IGNORES_QUEUE or not is_paused(scheduler):
        yield {"ignore_waiting": is_paused(scheduler)} if _IGNORES_QUEUE else {}
        return
    queue, scheduler.waiting_queue = scheduler.waiting_queue, []
    try:
        yield {}
    finally:
        scheduler.waiting_queue = queue


def own_refusal(model: Any) -> str | None:
    """Why SGLang would refuse an update of its own."""
    if not _OWN_REFUSAL:
        return None
    function = _OWN_REFUSAL.get()
    reason: str | None = function(model) if inspect.signature(function).parameters else function()
    return reason


def draft_tokens(scheduler: Any) -> Any:
    """The tokens to which a draft is limited, or None."""
    workers = scheduler.draft_worker, getattr(scheduler.draft_worker, "draft_worker", None)
    lists = (vars(worker).get("hot_token_id") for worker in workers if worker is not None)
    return next((tokens for tokens in lists if tokens is not None), None)


def cut_heads(drafts: list[Any]) -> list[Any]:
    """With --speculative-token-map, a plain tensor replaces the parameter of a draft's head."""
    heads = (draft._modules.get("lm_head") for draft in drafts)
    return [head for head in heads if head is not None and "weight" in vars(head)]


def head_of(target: Any) -> Any:
    return target.get_embed_and_head()[1]


def draft_runners(scheduler: Any) -> list[Any]:
    if scheduler.draft_worker is None:
        return []
    HOOKS.require(DRAFTS)
    if _LISTS_DRAFTS:
        return [runner for _, runner in updater(scheduler)._select_runners("draft")]
    # Each kind of speculation keeps its runners under names of its own.
    seen: dict[int, Any] = {}
    waiting = [scheduler.draft_worker]
    for item in waiting:
        if isinstance(item, list):
            waiting += item
        elif id(item) not in seen:
            seen[id(item)] = item
            if any(kind.__name__.endswith("Worker") for kind in type(item).__mro__):
                waiting += vars(item).values()
    runner = type(scheduler.tp_worker.model_runner)
    return [item for item in seen.values() if isinstance(item, runner) and item.is_draft_worker]


# LoRA adapters

LORA = "adapters"
_LORA, _LINEAR = "sglang.srt.lora", "sglang.srt.layers.linear"
LINEAR = HOOKS.need(f"{_LINEAR}:LinearBase", feature=LORA)
LORA_STACKS = HOOKS.need(f"{_LORA}.utils:get_stacked_multiply", feature=LORA)
_REFERENCE = HOOKS.need(f"{_LORA}.lora_registry:LoRARef", feature=LORA)
_EMPTY_SLOT = HOOKS.need(f"{_LORA}.mem_pool:EMPTY_SLOT", feature=LORA)
for _owner, _names in {
    _SCHEDULER: "enable_lora",
    _RUNNER: "lora_manager",
    _IO: "TokenizedGenerateReqInput.lora_id TokenizedGenerateReqInput.extra_key "
    "TokenizedGenerateReqInput.session_params TokenizedEmbeddingReqInput.lora_id "
    "LoRAUpdateOutput.success LoRAUpdateOutput.error_message",
    f"{_MANAGERS}.tokenizer_manager:TokenizerManager": "lora_registry",
    f"{_LORA}.lora_registry:LoRARegistry": "get_all_adapters _register_adapter",
    f"{_LORA}.lora_registry:LoRARef": "lora_id lora_name lora_path pinned",
    f"{_LORA}.lora_manager:LoRAManager": "dtype max_lora_rank enable_lora_overlap_loading lora_modules "
    "lora_refs memory_pool fetch_new_loras load_lora_adapter_from_tensors unload_lora_adapter",
    f"{_LORA}.mem_pool:LoRAMemoryPool": "uid_to_buffer_id buffer_id_to_uid eviction_policy B_buffer "
    "load_lora_weight_to_buffer(uid,buffer_id)",
    f"{_LORA}.eviction_policy:EvictionPolicy": "remove",
    f"{_LORA}.layers:BaseLayerWithLoRA": "base_layer",
    _LINEAR: "LinearBase.input_size LinearBase.output_size MergedColumnParallelLinear.output_sizes",
    f"{_LINEAR}:QKVParallelLinear": "total_num_heads total_num_kv_heads head_size v_head_size",
}.items():
    HOOKS.members(_owner, _names, feature=LORA)
HOOKS.need(f"{_LORA}.lora_manager:LoRAManager.attn_dp_enabled", since="0.5.23", feature=LORA)
LORA_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""The fused layers whose parts' adapters SGLang joins."""


def lora_reference(name: str, *, pinned: bool = False) -> Any:
    """SGLang's record of one of our adapters. Its id is the same in every process and for every version."""
    own = f"changeover:{name}"
    return _REFERENCE.get()(lora_id=own, lora_name=name, lora_path=own, pinned=pinned)


def clear_experts_on_load(pool: Any) -> None:
    """For an adapter that has no experts, older releases keep those of the last one in its slot."""
    stock = pool.load_lora_weight_to_buffer

    def load(uid: str | None, buffer_id: int, *rest: Any, **options: Any) -> Any:
        for name, layers in pool.B_buffer.items():
            for slots in layers if name.endswith("_moe") else ():
                if slots is not None:
                    slots[buffer_id].zero_()
        return stock(uid, buffer_id, *rest, **options)

    pool.load_lora_weight_to_buffer = load


def free_slot(pool: Any, lora_id: str) -> None:
    """Older releases leave an adapter in its slot when they unload it."""
    if (slot := pool.uid_to_buffer_id.pop(lora_id, None)) is not None:
        pool.buffer_id_to_uid[slot] = _EMPTY_SLOT.get()
        pool.eviction_policy.remove(lora_id)
