"""Every name of SGLang's that changeover relies on. They were checked against the releases in CHECKED.

SGLang's modules are imported late, so that a release in which one has gone can still be told so.
"""

import asyncio
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import psutil
import sglang
import torch
import zmq
from torch import nn

from changeover.engines.base import releases
from changeover.errors import ChangeoverError, some
from changeover.layout.fp8 import BLOCK, FP8, SUFFIX
from changeover.layout.records import dtype_name

CHECKED = releases.CHECKED["sglang"]
WEIGHTS, GRAPHS = "weights", "cuda_graph"
CACHE_TAGS = frozenset({"kv_cache", GRAPHS})
KV_SCALES = ("*.k_scale", "*.v_scale")
"""Parameters that an FP8 model's attention layers have, and that no trainer does."""
DERIVED = frozenset({
    "_mega_moe_weights_built", "_megamoe_weights_built", "_hpc_q_norm_w_fp32", "_attn_res_cw_cache",
    "_mix_up_weight_padded", "_split2_hi", "_qk_gamma_bf16",
})  # fmt: skip
"""See remote/derived.py. These are the ones for which SGLang doesn't refuse its own updates."""

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_FRONT = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"
INTAKE, IDLE = f"{_SCHEDULER}.process_input_requests", f"{_SCHEDULER}.maybe_sleep_on_idle"
CARRIERS = f"{_SCHEDULER}.handle_rpc_request", f"{_UPDATER}.check_weights"
MEMORY_ROUTES = f"{_FRONT}.release_memory_occupation", f"{_FRONT}.resume_memory_occupation"

KINDS = {
    "TokenizedGenerateReqInput": "work", "BatchTokenizedGenerateReqInput": "work",
    "TokenizedEmbeddingReqInput": "work", "BatchTokenizedEmbeddingReqInput": "work",
    "AbortReq": "abort", "PauseGenerationReqInput": "pause", "ContinueGenerationReqInput": "continue",
    "ReleaseMemoryOccupationReqInput": "release", "ResumeMemoryOccupationReqInput": "resume",
    "BeginWeightUpdateReqInput": "begin", "EndWeightUpdateReqInput": "end",
    "UpdateWeightsFromTensorReqInput": "write", "UpdateWeightsFromDistributedReqInput": "write",
    "UpdateWeightFromDiskReqInput": "reload", "UpdateWeightsFromIPCReqInput": "reload",
    "GetWeightsByNameReqInput": "read", "CheckWeightsReqInput": "read", "RpcReqInput": "read",
    "SendWeightsToRemoteInstanceReqInput": "read",
}  # fmt: skip
"""What a scheduler is sent, by class name, and what it means to the Guard."""
_NO_BARRIER = ("UpdateWeightFromDiskReqInput", "UpdateWeightsFromDistributedReqInput")
_EXPERT_MAP = "sglang.srt.eplb.expert_location.get_global_expert_location_metadata"
_LAYERS = "sglang.srt.model_loader.loader._modules_with_quant_method"
_OBSTACLE = (
    "sglang.srt.model_executor.model_runner_components.weight_updater._unsupported_derived_weight_cache_error"
)
_IMAGES = "sglang.srt.managers.mm_schedule.embedding_cache"
_GRAPHS_SLEEP = "sglang.srt.environ:envs.SGLANG_MEMORY_SAVER_CUDA_GRAPH"
_NEEDED = (
    INTAKE, IDLE, *CARRIERS, *MEMORY_ROUTES, _EXPERT_MAP, _LAYERS, _OBSTACLE, _IMAGES, _GRAPHS_SLEEP,
    *(f"sglang.srt.managers.io_struct.{name}" for name in KINDS),
    *(f"{_SCHEDULER}.{name}" for name in (
        "abort_request", "continue_generation", "flush_cache", "is_fully_idle", "pause_generation",
        "record_weight_version_change", "send_abort_output", "send_control_output",
    )),
    *(f"{_UPDATER}.{name}" for name in (
        "_select_runners", "_session", "offload_tags", "release_memory_occupation",
        "resume_memory_occupation",
    )),
)  # fmt: skip


def _io() -> Any:
    return import_module("sglang.srt.managers.io_struct")


def _settings() -> Any:
    return import_module("sglang.srt.runtime_context")


def exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def misfit() -> str | None:
    """Why the plugin must leave this installation alone, if it must."""
    if gone := [name for name in _NEEDED if not exists(name)]:
        return f"SGLang {sglang.__version__} has no {some(gone)}. Install SGLang {CHECKED[-1]}."
    return None


def hook(target: str, around: Callable[..., Any]) -> None:
    registry = import_module("sglang.srt.plugins.hook_registry")
    registry.HookRegistry.register(target, around, registry.HookType.AROUND)


def kind_of(request: Any) -> str | None:
    return KINDS.get(type(request).__name__)


def carried(request: Any) -> str:
    """The text in which a command may travel."""
    return str(getattr(request, "action", None) or getattr(request, "method", ""))


def output_for(request: Any, success: bool, message: str) -> Any:
    """An output that has no field for a message carries it in place of its request id."""
    kind = getattr(_io(), type(request).__name__.replace("Input", "Output"))
    if "message" in kind.__struct_fields__:
        return kind(rid=request.rid, success=success, message=message)
    empty = {"parameter": None} if "parameter" in kind.__struct_fields__ else {}
    return kind(rid=None if success else message, **empty)


async def memory_errors(front: Any, route: str, request: Any) -> list[str]:
    """In the front end: do what the route does, without discarding the schedulers' outputs."""
    front.auto_create_handle_loop()
    return [output.rid for output in await getattr(front, f"{route}_communicator")(request) if output.rid]


def packed_layers(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """The layers that may rearrange their weights after loading, each with the method that does it."""
    return iter(pkgutil.resolve_name(_LAYERS)(model))


def is_fp8(method: Any) -> bool:
    return type(getattr(method, "quant_config", None)).__name__ == "Fp8Config"


def fp8_misfit(layer: nn.Module, method: Any) -> str | None:
    """Why an FP8 layer doesn't hold a checkpoint's blocks and scales as they are, if it doesn't."""
    config, parameters = method.quant_config, dict(layer.named_parameters(recurse=False))
    if list(config.weight_block_size or ()) != [BLOCK, BLOCK]:
        blocks = config.weight_block_size
        return f"has blocks of {blocks}" if blocks else "has a scale for each tensor or channel"
    if config.scale_fmt == "ue8m0" or any(getattr(p, "format_ue8m0", False) for p in parameters.values()):
        return "has power-of-two scales (UE8M0)"
    if getattr(method, "use_marlin", False):
        return "is packed for Marlin"
    for name, parameter in parameters.items():
        if name + SUFFIX in parameters and dtype_name(parameter.dtype) != FP8:
            return f"keeps {name} as {dtype_name(parameter.dtype)}"
    return None


def unpack(layer: nn.Module, method: Any) -> None:
    if hasattr(method, "restore_weights_before_loading"):
        method.restore_weights_before_loading(layer)


def repack(layer: nn.Module, method: Any) -> None:
    method.process_weights_after_loading(layer)


def forget_positions(model: nn.Module) -> None:
    """Kimi-VL's tower keeps its position embeddings for each size of image that it has seen."""
    for module in model.modules():
        vars(module).get("_interpolated_pos_emb_cache", {}).clear()


def expert_slots() -> list[list[int]]:
    """Which expert each slot holds. Loaders read it from a global."""
    placement = pkgutil.resolve_name(_EXPERT_MAP)()
    return [] if placement is None else list(placement.physical_to_logical_map_cpu.tolist())


class Seat:
    """One scheduler process. Making one raises if the engine is of a shape that we can't stand in."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._updater, parallel = (
            scheduler,
            scheduler.weight_updater,
            _settings().get_parallel(),
        )
        unsupported = {
            "pipeline parallelism": parallel.pp_size > 1,
            "local control broadcast": parallel.enable_dp_attention_local_control_broadcast,
            "distributed weight data parallelism (--dwdp-size)": parallel.dwdp_size > 1,
            "prefill-decode disaggregation": scheduler.disaggregation_mode.value != "null",
            "the Rust server": scheduler.rust_server is not None,
        }
        if used := [feature for feature, on in unsupported.items() if on]:
            raise ChangeoverError(f"changeover can't drive SGLang with {used[0]} yet. Start it without.")
        self.group, self.size = self._updater.tp_cpu_group, parallel.tp_size
        self.copy = parallel.dp_rank if parallel.dp_size > 1 else 0
        self.rank = self.copy * self.size + parallel.tp_rank
        self.device = torch.device(scheduler.device)
        if self.device.type == "cuda":
            self.device = torch.device("cuda", torch.cuda.current_device())
        features = _settings().get_exec().features
        self.can_sleep = bool(features.enable_memory_saver)
        self.keeps_weights = not self.can_sleep or bool(features.enable_weights_cpu_backup)
        self.paused = bool(scheduler._engine_paused)

    def models(self) -> tuple[nn.Module, list[nn.Module], bool]:
        """The target, its drafts, and whether they come from its checkpoint, as MTP layers do."""
        target, *drafts = (runner for _, runner in self._updater._select_runners())
        paths = {runner.model_config.model_path for runner in (target, *drafts)}
        return target.model, [runner.model for runner in drafts], len(paths) == 1

    def obstacle(self, keep_cache: bool) -> str | None:
        scheduler, runner = self._scheduler, self._scheduler.tp_worker.model_runner
        if (quantisation := runner.model_config.quantization) not in (None, "fp8"):
            return (
                f"A model quantised as {quantisation} can't be synced. Serve it unquantised or in block FP8."
            )
        if _settings().get_model().weight_cache_mode != "off":
            return "Its weights are shared with other engines. Start it with --weight-cache-mode off."
        if (offload := _settings().get_exec().offload).cpu_offload_gb or offload.offload_group_size > 0:
            return "Weights on the host can't be synced. Drop --cpu-offload-gb and --offload-group-size."
        if not keep_cache and (scheduler.enable_hicache_storage or scheduler.enable_lmcache):
            return "Its external KV store would go stale. Start it without one, or pass keep_cache=True."
        reason: str | None = pkgutil.resolve_name(_OBSTACLE)(runner.model)
        return reason

    @property
    def graphs_sleep(self) -> bool:
        return bool(pkgutil.resolve_name(_GRAPHS_SLEEP).get())

    @property
    def in_session(self) -> bool:
        return self._updater._session is not None

    @property
    def released(self) -> set[str]:
        return set(self._updater.offload_tags)

    def release(self, tags: set[str]) -> None:
        self._updater.release_memory_occupation(_io().ReleaseMemoryOccupationReqInput(tags=sorted(tags)))

    def resume(self, tags: set[str]) -> None:
        self._updater.resume_memory_occupation(_io().ResumeMemoryOccupationReqInput(tags=sorted(tags)))

    def cache_bytes(self) -> int:
        return int(getattr(self._scheduler.token_to_kv_pool_allocator.get_kvcache(), "mem_usage", 0) * 2**30)

    def flush(self) -> bool:
        if (images := pkgutil.resolve_name(_IMAGES)) is not None:
            images.clear()  # the vision tower's outputs, which SGLang's own flush leaves
        return bool(self._scheduler.flush_cache(empty_cache=False))

    def set_version(self, version: int) -> None:
        self._scheduler.record_weight_version_change(str(version))

    def busy(self, *, counting_queue: bool = True) -> bool:
        return not self._scheduler.is_fully_idle(ignore_waiting=not counting_queue)

    def stop(self, *, in_place: bool) -> None:
        """Unless `in_place`, running requests give up their KV and go back to the queue."""
        mode = "in_place" if in_place else "retract"
        self._scheduler.pause_generation(_io().PauseGenerationReqInput(mode=mode))
        self._scheduler.cur_batch_for_debug = None  # or the watchdog takes a long sync for a hung batch

    def go(self) -> None:
        self._scheduler.continue_generation(_io().ContinueGenerationReqInput(torch_empty_cache=False))

    def abort_all(self, reason: str | None = None) -> None:
        self._scheduler.abort_request(_io().AbortReq(abort_all=True, finished_reason=_finish(reason)))

    def refuse(self, work: Any, reason: str) -> None:
        for request in getattr(work, "batch", [work]):
            for item in getattr(request.mm_inputs, "mm_items", ()):
                item.release_transport_proxies()
            abort = _io().AbortReq(rid=request.rid, finished_reason=_finish(reason))
            self._scheduler.send_abort_output(abort, request)

    def run(self, request: Any) -> Any:
        """SGLang's own handling of a request."""
        return self._scheduler._request_dispatcher(request)

    def after_failed(self, request: Any) -> None:
        """A handler that raised has missed the barrier at its end, in which the other ranks may wait."""
        if kind_of(request) != "read" and type(request).__name__ not in _NO_BARRIER:
            torch.distributed.barrier(self.group)

    def send(self, output: Any, request: Any) -> None:
        if not isinstance(output, _io().RpcReqOutput):
            self._scheduler.send_control_output(output, request)
        elif (socket := self._scheduler.ipc_channels.recv_from_rpc) is not None:
            _io().sock_send(socket, output)


def _finish(reason: str | None) -> dict[str, Any] | None:
    return None if reason is None else {"type": "abort", "status_code": 503, "message": reason}


def failed_writing(output: Any) -> bool:
    """Whether one of SGLang's own updates, which reports a failure, may have written."""
    if type(output).__name__ == "UpdateWeightsFromIPCReqOutput":
        return "ImportError" not in output.message
    return "partially updated" in output.message or "Rolling back" in output.message


def raised_writing(error: Exception) -> bool:
    frames = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
    return frames.isdisjoint({"deserialize_own_rank", "_parse_runner_selector"})


class Front:
    """In the process that made an sglang.Engine."""

    def __init__(self, engine: Any) -> None:
        try:
            self._socket, self._front, self._loop = engine.send_to_rpc, engine.tokenizer_manager, engine.loop
            self._poll = self._socket.poll
            self.data_parallel: bool = self._front.check_weights_communicator._fan_out > 1
            """If so, the RPC socket doesn't reach every scheduler."""
            self._processes = [psutil.Process(pid) for pid in engine.get_all_child_pids()]
        except (AttributeError, psutil.Error) as error:
            raise ChangeoverError(
                f"This sglang.Engine can't be driven ({error}). Pass one that is running, in the process "
                "that started it."
            ) from error

    def alive(self) -> bool:
        try:
            running = all(process.status() != psutil.STATUS_ZOMBIE for process in self._processes)
        except psutil.Error:
            return False
        return running and not self._socket.closed

    def send(self, method: str, ticket: str, seconds: float) -> bool:
        if ready := bool(self._poll(1000 * seconds, zmq.POLLOUT)):
            _io().sock_send(self._socket, _io().RpcReqInput(rid=ticket, method=method))
        return ready

    def receive(self, ticket: str, seconds: float) -> str | None:
        """Late answers to earlier calls are dropped. Without the plugin, an answer has no ticket."""
        if not self._poll(1000 * seconds, zmq.POLLIN):
            return None
        output = _io().sock_recv(self._socket)
        return str(output.message) if output.rid in (ticket, None) else None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        loop: asyncio.AbstractEventLoop = self._front.event_loop or self._loop
        return loop

    async def broadcast(self, action: str) -> str:
        _, message, *_ = await self._front.check_weights(_io().CheckWeightsReqInput(action=action))
        return str(message)

    def announce(self, version: str) -> None:
        self._front._update_weight_version_if_provided(version)
