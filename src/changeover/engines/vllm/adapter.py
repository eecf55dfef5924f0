"""One vLLM worker, as the `Host` of a rank."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from changeover.engines.base.messages import LinkConfig
from changeover.engines.vllm import private
from changeover.engines.vllm.weights import Weights
from changeover.errors import ChangeoverError
from changeover.layout.fp8 import BLOCK, FORMAT
from changeover.memory.devices import Devices

log = logging.getLogger("changeover")
DEEPEST = 2


class WorkerAdapter:
    def __init__(self, worker: Any) -> None:
        self.worker, self.config, self.device = worker, worker.vllm_config, worker.device
        self.rank = worker.rank
        self.group, self.group_size = "", self.config.parallel_config.world_size
        self.gpu = Devices([self.device]).names.get(self.device)
        self.load_weights = Weights(worker.get_model(), worker.get_draft_model(), self.config, self.device)
        self.module = self.load_weights.module
        self.quantize = FORMAT if private.fp8_blocks(self.config) else None
        self.frozen: tuple[str, ...] = ()
        model = self.config.model_config
        self.frees = model.enable_sleep_mode and model.sleep_mode_backend == "cumem"
        """Whether sleep gives any memory up."""
        self.set_level(DEEPEST)

    def set_level(self, level: int) -> None:
        """Of the sleep that it is in, or is about to enter. At level 1 vLLM keeps the weights on the host."""
        self.level, self.keeps_weights = level, not self.frees or level < DEEPEST

    def caches(self) -> Iterable[torch.Tensor]:
        return ()

    def check(self, *, sleeps: bool) -> None:
        config, parallel = self.config, self.config.parallel_config
        if parallel.enable_eplb:
            raise ChangeoverError(
                "Expert rebalancing (enable_eplb) moves experts away from the slots that vLLM's loader "
                "fills. Start the engine without it."
            )
        if parallel.data_parallel_size > 1:
            raise ChangeoverError(
                "changeover can't drive data_parallel_size above 1. Start each copy as an engine of its own, "
                "and pass the list of them."
            )
        if config.offload_config.prefetch.offload_group_size or config.offload_config.uva.cpu_offload_gb:
            raise ChangeoverError(
                "Weights that vLLM offloads to the host can't be synced. Start the engine without "
                "cpu_offload_gb and offload_group_size."
            )
        if (blocks := private.fp8_blocks(config)) not in (None, [BLOCK, BLOCK]):
            raise ChangeoverError(
                f"Its FP8 blocks are {blocks}, and only {BLOCK} x {BLOCK} can be synced. Start the engine "
                "from such a checkpoint."
            )
        if hasattr(model := self.worker.get_model(), "process_weights_after_loading"):
            raise ChangeoverError(
                f"{type(model).__name__} has a step of its own after loading, which vLLM doesn't make "
                "repeatable, so it can't take new weights. Restart the engine on the new checkpoint."
            )
        if config.model_config.enable_sleep_mode and not self.frees:
            raise ChangeoverError(
                'Only the sleep_mode_backend "cumem" is supported. Start the engine with it.'
            )
        if sleeps and not self.frees and self.device.type != "cpu":
            raise ChangeoverError(
                "The engine can't give up its memory. Start it with enable_sleep_mode=True "
                "(--enable-sleep-mode), or give it GPUs of its own."
            )

    def is_unmapped(self, tag: str) -> bool:
        return self.frees and any(one.asleep for one in private.pool_allocations(tag))

    def has_dropped_weights(self) -> bool:
        allocations = private.pool_allocations("weights") if self.frees else []
        return any(one.asleep and not one.backed_up for one in allocations)

    def release(self) -> None:
        if not self.frees:
            return
        if self.is_unmapped("weights"):
            private.unmap_all(self.worker, self.level)
            return
        try:
            self.worker.sleep(self.level)
        except Exception:
            # It asserts that the GPU's free memory has grown, which another process can make untrue.
            if all(one.asleep for tag in ("weights", "kv_cache") for one in private.pool_allocations(tag)):
                log.warning("vLLM complained after it had gone to sleep", exc_info=True)
                return
            self.worker.wake_up(["weights"])  # the Guard still takes them to have memory
            raise

    def wake_weights(self) -> None:
        self._wake("weights", lambda: private.unmap_all(self.worker, self.level))

    def wake_cache(self) -> None:
        self._wake("kv_cache", lambda: private.unmap_cache(self.worker))

    @contextmanager
    def updating(self, terms: LinkConfig, wrote: Callable[[], bool]) -> Iterator[None]:
        with self.load_weights.unpacked():
            yield
        private.after_update(self.worker)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            if self.load_weights.study():
                torch.cuda.empty_cache()  # the KV cache may be about to need what repacking borrowed

    def _wake(self, tag: str, roll_back: Callable[[], None]) -> None:
        if not self.frees:
            return
        try:
            self.worker.wake_up([tag])
        except Exception as error:
            if tag == "kv_cache" or self.is_unmapped("kv_cache"):
                roll_back()
            raise ChangeoverError(
                f"Its {tag} memory couldn't be mapped again ({error}). Free some of the GPU and try again, "
                "or start the engine with a lower gpu_memory_utilization."
            ) from error
