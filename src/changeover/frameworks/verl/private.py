"""All that touches verl's objects. `releases` lists the names.

The entry point imports this while verl itself is being imported, so everything else is imported late.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from changeover.frameworks.verl.releases import MANAGER_USERS, SGLANG, VLLM

BACKEND = "changeover"
ADAPTER = "actor"
"""The name under which the engines serve the actor's LoRA adapter."""


def asks(config: Any) -> bool:
    try:
        return bool(config.actor_rollout_ref.rollout.checkpoint_engine.backend == BACKEND)
    except AttributeError:
        return False


@contextmanager
def _replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


# In the driver


@contextmanager
def setting_up(trainer: Any, make_manager: Callable[["Fleet"], Any]) -> Iterator[None]:
    """While the trainer starts its workers and servers. The workers are told of verl's simplest checkpoint
    engine, which holds nothing and is never called."""
    stock = import_module("verl.checkpoint_engine").CheckpointEngineManager
    registry = import_module("verl.workers.rollout.replica").RolloutReplicaRegistry
    loaders = {
        name: partial(_replica_class, registry._registry[name], server)
        for name, server in {"sglang": _sglang_server, "vllm": _vllm_server}.items()
    }
    with ExitStack() as stack:
        engine = trainer.config.actor_rollout_ref.rollout.checkpoint_engine
        stack.enter_context(_replaced(engine, "backend", "naive"))
        stack.enter_context(_replaced(registry, "_registry", registry._registry | loaders))
        for module in map(import_module, MANAGER_USERS):
            manager = lambda **given: make_manager(Fleet(stock(**given)))  # noqa: E731
            stack.enter_context(_replaced(module, "CheckpointEngineManager", manager))
        yield


def add_metrics(trainer: Any, take: Callable[[], dict[str, float]]) -> None:
    stock = trainer._consume_sync_metrics
    trainer._consume_sync_metrics = lambda: {**stock(), **take()}


def syncs_after_each_update(trainer: Any) -> bool:
    return bool(trainer.parameter_sync_step == 1)


class Fleet:
    """The trainer's workers and one group of replicas, as one of verl's managers has them."""

    def __init__(self, manager: Any) -> None:
        self.stock = manager
        self.size: int = manager.actor_wg.world_size

    @property
    def colocated(self) -> bool:
        return any(replica.rollout_mode.value == "hybrid" for replica in self.stock.replicas)

    def servers(self) -> list[tuple[int, str, Any]]:
        """For each replica: the trainer rank nearest to it, its URL and its Ray actor."""
        step = self.stock.replicas[0].world_size if self.colocated else 1
        return [
            (number * step % self.size, f"http://{replica.server_address}", replica.server_handle)
            for number, replica in enumerate(self.stock.replicas)
        ]

    def hosts(self) -> list[str]:
        """The address of each worker's host. Trainer rank 0's is the first."""
        ray = import_module("ray")
        workers = [*self.stock.actor_wg.workers, *(w for one in self.stock.replicas for w in one.workers)]
        return list(
            ray.get([w.__ray_call__.remote(lambda _: ray.util.get_node_ip_address()) for w in workers])
        )

    def on_workers(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Calls `function(process, *args)` on every trainer rank."""
        return self.begin_on_workers(function, *args)()

    def begin_on_workers(self, function: Callable[..., Any], *args: Any) -> Callable[[], list[Any]]:
        """Gives a function that waits for the results."""
        calls = [worker.__ray_call__.remote(function, *args) for worker in self.stock.actor_wg.workers]
        return lambda: list(import_module("ray").get(calls))

    def stamp(self, step: int) -> None:
        stamp([replica.server_handle for replica in self.stock.replicas], step, None)

    def sleep(self) -> None:
        self.stock.sleep_replicas()

    def pause(self) -> None:
        """Ends running requests, which verl's clients continue later, and holds new ones."""
        self.stock.abort_replicas()

    def resume(self) -> None:
        self.stock.resume_generation_replicas()


def _replica_class(load: Callable[[], Any], server: Callable[[], type]) -> type:
    class Replica(load()):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.server_class = import_module("ray").remote(server())

    return Replica


def _sglang_server() -> type:
    class SGLangHttpServer(import_module(SGLANG).SGLangHttpServer):  # type: ignore[misc]
        async def launch_server(self, *args: Any, **kwargs: Any) -> None:
            # verl lists SGLang's options only to turn on a copy of the weights on the host, and each of our
            # syncs would overwrite what that restores. It takes them for a dataclass, as they were once.
            def fields(options: Any) -> Any:
                if self.rollout_mode.value == "hybrid":
                    return ()
                kind = dataclasses if dataclasses.is_dataclass(options) else import_module("msgspec").structs
                return kind.fields(options)

            vars(import_module(SGLANG))["SGLANG_LORA_NAME"] = ADAPTER
            with _replaced(import_module(SGLANG), "dataclasses", SimpleNamespace(fields=fields)):
                await super().launch_server(*args, **kwargs)

    return SGLangHttpServer


def _vllm_server() -> type:
    from changeover.engines.vllm.releases import LORA_PATH

    class vLLMHttpServer(import_module(VLLM).vLLMHttpServer):  # type: ignore[misc]
        async def ask_workers(self, method: str, timeout: float | None, args: tuple[str, ...]) -> Any:
            """verl's own `collective_rpc` discards the results."""
            return await self.engine.collective_rpc(method, timeout, args)

        async def generate(self, *args: Any, **kwargs: Any) -> Any:
            """verl would fall back on the base whenever vLLM doesn't list an adapter of verl's own id."""
            if self.lora_as_adapter:
                names = vars(import_module(VLLM))
                names.update(VLLM_LORA_NAME=ADAPTER, VLLM_LORA_PATH=LORA_PATH)

                async def list_loras() -> set[int]:
                    return {names["VLLM_LORA_INT_ID"]}

                self.engine.list_loras = list_loras
            return await super().generate(*args, **kwargs)

        async def abort_all_requests(self, *args: Any, **kwargs: Any) -> Any:
            """verl pauses vLLM with an argument that later releases have replaced by `mode`."""
            stock = type(self.engine).pause_generation if self.node_rank == 0 else None
            if stock and "wait_for_inflight_requests" not in inspect.signature(stock).parameters:
                pause = partial(stock, self.engine)
                self.engine.pause_generation = lambda wait_for_inflight_requests=False, **rest: pause(
                    **{"mode": "wait" if wait_for_inflight_requests else "abort"} | rest
                )
            return await super().abort_all_requests(*args, **kwargs)

    return vLLMHttpServer


def stamp(servers: list[Any], step: int, timeout: float | None) -> None:
    """verl marks each answer with the step of the weights that gave it."""
    import_module("ray").get([server.set_global_steps.remote(step) for server in servers], timeout=timeout)


def ask_vllm(server: Any, method: str, timeout: float | None, args: list[str]) -> "Future[Any]":
    future: Future[Any] = server.ask_workers.remote(method, timeout, tuple(args)).future()
    return future


# In a worker


def trainers_in(process: Any) -> tuple["Trainer", list["Trainer"]]:
    """The actor, and the reference and the critic if this process has them."""
    actors, others = [], []
    for worker in process.worker_dict.values():
        if getattr(worker, "actor", None) is not None:
            actors.append(worker.actor.engine)
        if getattr(worker, "ref", None) is not None:
            others.append(worker.ref.engine)
        if hasattr(worker, "engine"):
            others.append(worker.engine)
    (actor,) = actors
    return Trainer(actor), list(map(Trainer, others))


def after_sync() -> None:
    """verl turns this on after its own first sync, against fragmentation in training."""
    import_module("verl.utils.device").set_expandable_segments(True)


class Trainer:
    """One of verl's model engines."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._to = engine, engine.to
        self.model, self.optimizer = engine.module, engine.optimizer
        self.offloads_parameters = bool(engine.is_param_offload_enabled)
        self.offloads_state = bool(engine.is_optimizer_offload_enabled)
        self.is_megatron = engine.engine_config.strategy == "megatron"
        self.hf_config = engine.bridge if self.is_megatron else None

    @property
    def can_be_taken_over(self) -> bool:
        """FSDP itself keeps a reference on the host. What `Offload` doesn't know stays with verl."""
        config = self._engine.engine_config
        if self.is_megatron:
            return not (config.use_megatron_fsdp or config.override_ddp_config.get("nccl_ub"))
        return config.strategy in ("fsdp", "fsdp2") and not config.forward_only

    def load(self, *, parameters: bool, gradients: bool, state: bool) -> None:
        """With verl's own functions, as is `unload`."""
        device = import_module("verl.workers.engine.base").get_device_name()
        self._to(device, model=parameters or gradients, optimizer=state, grad=gradients)

    def unload(self) -> None:
        self._to("cpu", model=True, optimizer=False, grad=False)

    def forget_host_copies(self) -> None:
        """verl keeps Megatron's parameter buffers pinned on the host for its next offload."""
        for chunk in self.model if self.is_megatron else ():
            if hasattr(chunk, "expert_parallel_buffers"):
                for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
                    vars(buffer.param_data).pop("cpu_data", None)

    def drop_workspaces(self) -> None:
        """The caches of Megatron and TransformerEngine that verl's offload empties."""
        if self.is_megatron:
            utilities = import_module("verl.utils.megatron_utils")
            for chunk in self.model:
                utilities._clear_te_fp8_weight_workspaces(chunk)
            utilities.get_global_memory_buffer().buffer.clear()
            getattr(sys.modules.get("transformer_engine.pytorch.module.base"), "_dummy_wgrads", {}).clear()

    def divert(self, load: Callable[..., None], unload: Callable[..., None]) -> None:
        """Have verl call these wherever it would have moved this model. Both take the keywords of `load`, and
        `unload` may be told that the model has just been `updated`."""
        engine = self._engine

        def to(device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
            if device == "cpu":
                # Gradients always leave with the parameters, and verl names them only after an update.
                unload(parameters=model, gradients=model, state=optimizer, updated=grad)
            else:
                load(parameters=model, gradients=grad, state=optimizer)

        def checkpointing(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # These two would call verl's functions directly, and Megatron's resize the storages.
            moved = self.offloads_parameters
            load(parameters=moved, gradients=moved, state=self.offloads_state)
            with (
                _replaced(engine, "_is_offload_param", False),
                _replaced(engine, "_is_offload_optimizer", False),
            ):
                result = stock(*args, **kwargs)
            unload(parameters=moved, gradients=moved, state=self.offloads_state)
            return result

        engine.to = to
        engine.save_checkpoint = partial(checkpointing, engine.save_checkpoint)
        engine.load_checkpoint = partial(checkpointing, engine.load_checkpoint)
