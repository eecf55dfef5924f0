"""Every name inside vLLM that isn't its public interface, as checked against the releases in CHECKED.

It loads without vLLM.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from changeover.engines.base import releases
from changeover.errors import ChangeoverError

T = TypeVar("T")
CHECKED = releases.CHECKED["vllm"]
_RELOAD = "vllm.model_executor.model_loader.reload"
_HEADS = "vllm.model_executor.layers.quantization.online.lm_head"
_MTP = "vllm.model_executor.model_loader.mtp_validation"
_FACTORY = "vllm.distributed.weight_transfer.factory:WeightTransferEngineFactory"
HOOKS = {
    "vllm.v1.engine.core:EngineCore": "pause_scheduler resume_scheduler is_scheduler_paused "
    "reset_prefix_cache reset_encoder_cache set_weight_version _set_kv_connector_handshake_metadata",
    "vllm.v1.engine.core:EngineCoreProc": "has_work _handle_client_request _notify_idle_state_callbacks "
    "_send_finish_outputs_to_client",
    "vllm.v1.engine:EngineCoreRequestType": "ADD ABORT WAKEUP",
    "vllm.v1.worker.gpu_worker:Worker": "sleep wake_up discard sleep_mode_backend get_model get_draft_model",
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin": "reset_lora_state",
    "vllm.outputs": "RequestError",
    "vllm.device_allocator": "get_mem_allocator_instance AllocationData.is_asleep",
    "vllm.entrypoints.llm:LLM": "_render_and_add_requests",
    "vllm.model_executor.layers.attention": "is_deferred_attention_layer",
    f"{_RELOAD}.layerwise": "get_layerwise_info _get_original_loader",
    f"{_RELOAD}.meta": "SKIP_TENSORS",
    f"{_RELOAD}.sanitize": "restore_layer_refs",
    _HEADS: "share_source_lm_heads restore_quantized_lm_heads",
    _MTP: "disable_mtp_completeness_check",
    _FACTORY: "register_engine",
}
TRANSFER_CALLS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "shutdown_weight_transfer_engine",
)
GUARDED_CALLS = ("sleep", "wake_up", "discard", "reload_weights", *TRANSFER_CALLS)
"""The workers' own methods that change what they hold."""
NOT_STATE = ("vllm.config", "vllm.distributed", "vllm.platforms", "transformers", "logging", "threading")
"""Objects from these packages lead from a layer to the rest of the program."""
DERIVED = frozenset(
    {"_combined_gate_weight", "_wp_fp32", "_stable_full_lm_head_weight", "_ll_weights", "_transformed_l1"}
)
"""See remote/derived.py."""
UNKNOWN_NAME = "There is no module or parameter named"
_WORKER_METHOD, _COMPANION = "changeover_on_worker", "_changeover"


@cache
def unfit() -> str | None:
    """Why the vLLM in this process is left alone, if it is."""
    version = resolve_name("vllm:__version__")
    for owner, names in HOOKS.items():
        for name in names.split():
            try:
                attrgetter(name)(resolve_name(owner))
            except (ImportError, AttributeError):
                return (
                    f"vLLM {version} has no {owner.replace(':', '.')}.{name}, which changeover relies on. "
                    f"Install vLLM {CHECKED[-1]}."
                )
    return None


def install(backend: str, on_core: Callable[..., Any], on_worker: Callable[..., str]) -> None:
    core = resolve_name("vllm.v1.engine.core:EngineCore")
    worker = resolve_name("vllm.v1.worker.worker_base:WorkerBase")
    if hasattr(worker, _WORKER_METHOD):
        return
    stock = core.collective_rpc

    def collective_rpc(
        self: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = method, timeout, args, kwargs
        return on_core(self, partial(stock, self, *call), *call)

    core.collective_rpc = collective_rpc
    setattr(worker, _WORKER_METHOD, on_worker)
    resolve_name(_FACTORY).register_engine(backend, "changeover.engines.vllm.backend", "Backend")


def companion(owner: Any, make: Callable[[], T]) -> T:
    """Our object for one of vLLM's, which lives as long as it does."""
    if _COMPANION not in vars(owner):
        if reason := unfit():
            raise ChangeoverError(reason)
        setattr(owner, _COMPANION, make())
    return getattr(owner, _COMPANION)


def backend_of(owner: Any) -> str | None:
    return getattr(getattr(owner.vllm_config, "weight_transfer_config", None), "backend", None)


def before_requests(llm: Any, admit: Callable[[Any], None]) -> None:
    """`LLM.generate` turns a refusal into empty outputs, so it has to ask first."""
    reference = weakref.ref(llm)  # a cycle would keep the engine's processes alive after `del llm`

    def add(*args: Any, **kwargs: Any) -> Any:
        llm: Any = reference()
        admit(llm)
        return type(llm)._render_and_add_requests(llm, *args, **kwargs)

    llm._render_and_add_requests = add


def has_died(llm: Any) -> bool:
    return bool(getattr(getattr(llm.llm_engine.engine_core, "resources", None), "engine_dead", False))


def shut_down(llm: Any) -> None:
    llm.llm_engine.engine_core.shutdown()


class Core:
    """The engine core. Its methods here are vLLM's own, whatever `divert` has put in their place."""

    def __init__(self, core: Any) -> None:
        self._core, self._executor = core, core.model_executor
        self._types = resolve_name("vllm.v1.engine:EngineCoreRequestType")
        self.has_loop = isinstance(core, resolve_name("vllm.v1.engine.core:EngineCoreProc"))
        """Otherwise it is in the caller's process, and moves only when the caller steps it."""
        self.config = core.vllm_config
        self.pause, self.resume = core.pause_scheduler, core.resume_scheduler
        self.is_paused, self.set_version = core.is_scheduler_paused, core.set_weight_version
        self._rpc, self._handle = self._executor.collective_rpc, getattr(core, "_handle_client_request", None)

    def divert(self, gate: Any) -> None:
        def rpc(method: Any, *rest: Any, **options: Any) -> Any:
            if method not in GUARDED_CALLS:
                return self._rpc(method, *rest, **options)
            options |= dict(zip(("timeout", "args", "kwargs"), rest, strict=False))
            return gate.stock(method, options.get("args") or (), options.get("kwargs") or {})

        def handle(kind: Any, message: Any) -> None:
            if kind == self._types.ADD:
                return gate.arrive(message[0].request_id, message)
            if kind == self._types.ABORT:
                gate.withdraw(message)
            elif kind == self._types.WAKEUP:
                gate.check_deadline()
            return self._handle(kind, message)  # type: ignore[misc]

        self._executor.collective_rpc, self._core._handle_client_request = rpc, handle
        self._core.pause_scheduler, self._core.resume_scheduler = gate.user_pause, gate.user_resume

    def ask_workers(self, *call: Any) -> list[str]:
        return self._rpc(_WORKER_METHOD, args=call)

    def admit(self, message: Any) -> None:
        self._handle(self._types.ADD, message)  # type: ignore[misc]

    def refuse(self, message: Any, reason: str) -> None:
        request, error = message[0], resolve_name("vllm.outputs:RequestError")("changeover", reason, True)
        finish = resolve_name("vllm.v1.engine:FinishReason").ERROR
        self._core._send_finish_outputs_to_client([request.request_id], request.client_index, finish, error)

    def unfinished(self) -> int:
        return self._core.scheduler.get_num_unfinished_requests()

    def when_idle(self, action: Callable[[], None]) -> None:
        def act(_: object) -> None:
            action()
            self.nudge()  # the loop goes on to wait for input, even if the action has given it work

        if self.has_loop and self._core.has_work():
            self._core._idle_state_callbacks.append(act)
        else:
            action()

    def nudge(self) -> None:
        """The one method that other threads may call."""
        if self.has_loop:
            self._core.input_queue.put_nowait((self._types.WAKEUP, None))

    def forget_caches(self) -> None:
        """Requests that were kept lose their KV blocks too, and compute them again."""
        if not self._core.reset_prefix_cache(True, True):
            raise ChangeoverError("Its KV connector didn't clear its cache. See the engine's log.")
        self._core.reset_encoder_cache()

    @property
    def sleeping_tags(self) -> set[str]:
        return self._executor.sleeping_tags

    def announce_cache(self) -> None:
        self._core._set_kv_connector_handshake_metadata()


class Allocation(NamedTuple):
    start: int
    end: int
    asleep: bool
    backed_up: bool


def pool_allocations(tag: str) -> list[Allocation]:
    allocator = resolve_name("vllm.device_allocator:get_mem_allocator_instance")()
    return [
        Allocation(start, start + data.handle[1], data.is_asleep, data.cpu_backup_tensor is not None)
        for start, data in allocator.pointer_to_data.items()
        if data.tag == tag
    ]


def unmap_all(worker: Any, level: int) -> None:
    """Unlike the worker's own sleep, it reads no weights, and so works when some have no memory."""
    worker.sleep_mode_backend.suspend(level)


def unmap_cache(worker: Any) -> None:
    worker.sleep_mode_backend.discard(("kv_cache",))


def transfer_engine(worker: Any) -> Any:
    return worker.weight_transfer_engine


def after_update(worker: Any) -> None:
    """As vLLM's own updates end: LoRA adapters are unloaded, and a draft's quantised head is made again."""
    worker.model_runner.reset_lora_state()


@contextmanager
def loadable(draft: nn.Module) -> Iterator[None]:
    """The draft with its target's head in place of any quantised copy, and content with part of a layer."""
    resolve_name(f"{_HEADS}:share_source_lm_heads")(draft)
    try:
        with resolve_name(f"{_MTP}:disable_mtp_completeness_check")():
            yield
    finally:
        resolve_name(f"{_HEADS}:restore_quantized_lm_heads")(draft, refresh=False)


def configured(config: Any) -> AbstractContextManager[None]:
    return resolve_name("vllm.config:set_current_vllm_config")(config)


@contextmanager
def as_when_loading(config: Any, device: torch.device) -> Iterator[None]:
    with (
        configured(config),
        resolve_name("vllm.utils.torch_utils:set_default_torch_dtype")(config.model_config.dtype),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.no_grad(),
    ):
        yield


def fp8_blocks(config: Any) -> list[int] | None:
    """The block size of an engine that was started from a block-FP8 checkpoint."""
    quantisation = config.quant_config
    blocks = getattr(quantisation, "weight_block_size", None)
    return list(blocks) if blocks and quantisation.get_name() == "fp8" else None


def is_attention(layer: nn.Module) -> bool:
    """Whether it derives weights from other layers', and so is processed after them all."""
    return resolve_name("vllm.model_executor.layers.attention:is_deferred_attention_layer")(layer)


def method_of(layer: nn.Module) -> Any:
    """What processes this layer's weights after loading, if anything does."""
    if "base_layer" in layer._modules:
        return None  # a LoRA wrapper passes its layer's attributes off as its own
    method = getattr(layer, "quant_method", None)
    return method if hasattr(method, "process_weights_after_loading") else None


def as_built(layer: nn.Module) -> tuple[dict[str, torch.Tensor], set[str]]:
    """Its parameters before processing, without values; and the other tensors that it had then."""
    parameters, buffers = resolve_name(f"{_RELOAD}.layerwise:get_layerwise_info")(layer).restore_metadata
    return dict(parameters), {*buffers, *resolve_name(f"{_RELOAD}.meta:SKIP_TENSORS")}


def parameter_like(built: Any, layer: nn.Module, data: torch.Tensor) -> Any:
    """A new parameter over `data`, of the class and with the attributes that loaders expect."""
    parameter: Any = torch.Tensor._make_subclass(type(built), data, False)
    parameter.__dict__.update(built.__dict__)
    resolve_name(f"{_RELOAD}.sanitize:restore_layer_refs")(parameter, layer)
    if hasattr(parameter, "weight_loader"):  # online quantisation wraps it, to process as it loads
        parameter.weight_loader = resolve_name(f"{_RELOAD}.layerwise:_get_original_loader")(parameter)
    return parameter


def unpadded(parameter: torch.Tensor) -> int:
    return getattr(parameter, "weight_loader_numel", parameter.numel())


def forget_processing(layer: nn.Module) -> None:
    """Some steps run only the first time, such as packing for a new MoE kernel."""
    for flag in ("_already_called_process_weights_after_loading", "_zentorch_processed_weights"):
        vars(layer).pop(flag, None)
    state = vars(method_of(layer))
    state.pop("processed", None)
    if "moe_kernel" in state and "old_quant_method" not in state:  # LoRA's wrapper keeps its kernel
        state["moe_kernel"] = None
