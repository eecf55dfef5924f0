"""One vLLM worker, as an `EngineAdapter`."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.derived import refuse_random_scales
from changeover.engines.base.messages import LinkConfig
from changeover.engines.base.state import KV_CACHE, WEIGHTS
from changeover.engines.vllm import releases
from changeover.engines.vllm.pool import Pool, PoolState
from changeover.engines.vllm.releases import HOOKS
from changeover.engines.vllm.slots import WorkerSlots
from changeover.engines.vllm.weights import Weights
from changeover.errors import ChangeoverError, UnsupportedError
from changeover.formats.base import format_for
from changeover.formats.compressed import described
from changeover.formats.fp8_block import Fp8Block
from changeover.layout.records import dtype_name
from changeover.memory.devices import Devices

log = logging.getLogger("changeover")


class WorkerAdapter(EngineAdapter):
    serves_in_session = False

    def __init__(self, worker: Any, asleep: set[str]) -> None:
        """`asleep` has the tags that vLLM has released so far. Raises if this engine can't be driven."""
        self._worker, self._device, self._asleep = worker, worker.device, asleep
        self._config = config = worker.vllm_config
        _check_settings(config)
        self.rank, self.group_size = worker.rank, config.parallel_config.world_size
        alone = config.parallel_config.distributed_executor_backend == "external_launcher"
        self.shares_gate = not alone or self.group_size == 1
        self.gpu = Devices([self._device]).names.get(self._device)
        self.warning = HOOKS.warning(HOOKS.installed)
        self.load_weights = self._weights = weights = Weights(
            worker.get_model(), releases.draft_of(worker), config, self._device
        )
        self.module, self.frozen = weights.module, weights.frozen
        self.quantize, weights.obstacle = _format_of(config)
        self.dummy = config.load_config.load_format == "dummy"
        if self.dummy:
            refuse_random_scales(self.module, releases.KV_NUMBERS)
        self.keeps_weights = not config.model_config.enable_sleep_mode
        self._pool = Pool(None if self.keeps_weights else releases.ALLOCATOR.get()(), asleep)
        if self._pool.has_dropped_weights():
            raise ChangeoverError(
                "The engine was put to sleep at level 2 before connect, which loses tensors that no sync "
                "rewrites. Connect first, or sleep at level 1."
            )
        preserved = releases.preserved_in_sleep(config.model_config)
        self.static = PoolState(
            self._pool, lambda frozen: weights.rewritten([*frozen, *preserved]), self._device
        )

    def released(self) -> set[str]:
        return self._asleep

    def check(self, config: LinkConfig) -> None:
        _check_settings(self._config)

    def share(self, ranks_on: Mapping[str, int]) -> None:
        if self.keeps_weights and self._device.type != "cpu":
            raise UnsupportedError(
                "The engine can't give up its memory. Start it with enable_sleep_mode=True "
                "(--enable-sleep-mode), or give it GPUs of its own."
            )

    def release(self, tags: set[str], *, keep_weights: bool) -> None:
        if self.keeps_weights:
            return
        self._wait_for_device()
        if WEIGHTS in tags:
            self._sleep(tags, 1 if keep_weights else 2)
        elif releases.DISCARD:
            releases.DISCARD.of(self._worker)((KV_CACHE,))
        else:
            self._pool.unmap(self._pool.awake({KV_CACHE}), keep=False)

    def resume(self, tags: set[str]) -> None:
        if self.keeps_weights:
            return
        try:
            with self._pool.waking():
                self._worker.wake_up(sorted(tags))
        except Exception as error:
            raise ChangeoverError(
                f"Its {' and '.join(sorted(tags))} memory couldn't be mapped again ({error}). Free some of "
                "the GPU and try again, or start the engine with a lower gpu_memory_utilization."
            ) from error

    def slots(self) -> WorkerSlots:
        return WorkerSlots(self._worker)

    def prepare(self) -> None:
        self._weights.study()

    @contextmanager
    def updating(self, config: LinkConfig, wrote: Callable[[], bool]) -> Iterator[None]:
        self._wait_for_device()
        with self._weights.drafts.updating(wrote), self._weights.unpacked(config.frozen):
            yield
        releases.after_update(self._worker)
        self._wait_for_device()
        if self._device.type == "cuda" and self._weights.study():
            torch.cuda.empty_cache()  # the KV cache may be about to need what repacking borrowed

    def _wait_for_device(self) -> None:
        """An idle engine may still have kernels queued, such as a draft's, which older releases ignore."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _sleep(self, tags: set[str], level: int) -> None:
        pool = self._pool
        try:
            with pool.showing(pool.awake()):
                self._worker.sleep(level)
        except Exception:
            if pool.awake(tags):
                self.resume(tags)  # the Guard still takes them to have memory
                raise
            # It asserts that the GPU's free memory has grown, which another process can make untrue.
            log.warning("vLLM complained after it had gone to sleep", exc_info=True)
        releases.forget_saved_buffers(self._worker)  # `static` has them too


def _check_settings(config: Any) -> None:
    parallel, offload = config.parallel_config, config.offload_config
    if parallel.enable_eplb:
        raise UnsupportedError(
            "Expert rebalancing (enable_eplb) moves experts away from the slots that vLLM's loader "
            "fills. Start the engine without it."
        )
    if parallel.data_parallel_size > 1 and parallel.distributed_executor_backend != "external_launcher":
        raise UnsupportedError(
            "changeover can drive data_parallel_size above 1 only under external_launcher. Start each copy "
            "as an engine of its own, and pass the list of them."
        )
    if offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb:
        raise UnsupportedError(
            "Weights that vLLM offloads to the host can't be synced. Start the engine without "
            "cpu_offload_gb and offload_group_size."
        )
    if (blocks := _fp8_blocks(config)) not in (None, list(Fp8Block.block)):
        raise UnsupportedError(
            f"Its FP8 blocks are {blocks}, and only 128 x 128 can be synced. Start the engine "
            "from such a checkpoint."
        )
    if config.model_config.enable_sleep_mode and releases.sleep_backend(config.model_config) != "cumem":
        raise UnsupportedError('Only the sleep_mode_backend "cumem" is supported. Start the engine with it.')


def _format_of(config: Any) -> tuple[str | None, str | None]:
    """The name of its checkpoint's format, or why that can't be written. The engine can still take a
    checkpoint that is quantised already, or weights for its other layers."""
    model = config.model_config
    if _fp8_blocks(config):
        return Fp8Block.name, None
    given = (getattr(one, "quantization_config", None) for one in (model.hf_config, model.hf_text_config))
    if not isinstance(settings := next(filter(None, given), None), Mapping):
        return None, None
    if format_ := format_for(settings, dtype_name(model.dtype)):
        return format_.name, None
    return None, (
        f"The engine's checkpoint is quantised as {described(settings)}, which changeover can't write. Start "
        "it from one that is unquantised, in block FP8, or in compressed-tensors' per-channel FP8 with "
        "dynamic activations or symmetric INT4 with groups of 32, 64 or 128."
    )


def _fp8_blocks(config: Any) -> list[int] | None:
    """The block size of an engine that was started from a block-FP8 checkpoint."""
    blocks = getattr(config.quant_config, "weight_block_size", None)
    return list(blocks) if blocks and config.quant_config.get_name() == "fp8" else None
