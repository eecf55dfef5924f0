"""One scheduler's weights and memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.derived import refuse_random_scales
from changeover.engines.base.drafts import Drafts
from changeover.engines.base.messages import LinkConfig
from changeover.engines.base.state import KV_CACHE, WEIGHTS
from changeover.engines.base.static import StaticState
from changeover.engines.sglang import releases
from changeover.engines.sglang.releases import HOOKS, message
from changeover.engines.sglang.scheduler import Ranks
from changeover.engines.sglang.slots import SGLangSlots
from changeover.engines.sglang.weights import Weights
from changeover.errors import ChangeoverError, UnsupportedError
from changeover.memory.devices import identify

GRAPHS = "cuda_graph"


class SGLangAdapter(EngineAdapter):
    """Making one raises if the engine is of a shape that changeover can't stand in."""

    tags = frozenset({WEIGHTS, KV_CACHE, GRAPHS})

    def __init__(self, scheduler: Any, ranks: Ranks) -> None:
        self._scheduler, self._ranks, self._updater = scheduler, ranks, releases.updater(scheduler)
        self._setting = setting = partial(releases.setting, scheduler)
        unsupported = {
            "pipeline parallelism": setting("pp_size") > 1,
            "local control broadcast": setting("enable_dp_attention_local_control_broadcast"),
            "distributed weight data parallelism (--dwdp-size)": (setting("dwdp_size") or 1) > 1,
            "prefill-decode disaggregation": scheduler.disaggregation_mode.value != "null",
            "the Rust server": getattr(scheduler, "rust_server", None) is not None,
        }
        if used := [feature for feature, on in unsupported.items() if on]:
            raise UnsupportedError(f"changeover can't drive SGLang with {used[0]} yet. Start it without.")
        copy = releases.data_parallel_copy(scheduler)
        self.group, self.group_size = f"/dp{copy}" if copy else "", ranks.size
        self.rank = copy * ranks.size + ranks.rank
        self._device = torch.device(scheduler.device)
        if self._device.type == "cuda":
            self._device = torch.device("cuda", torch.cuda.current_device())
        self.gpu = None if self._device.type == "cpu" else identify(self._device)
        self._can_sleep = bool(setting("enable_memory_saver"))
        self.keeps_weights = not self._can_sleep or bool(setting("enable_weights_cpu_backup"))
        self.dummy = setting("load_format") == "dummy"
        self.warning = HOOKS.warning(HOOKS.installed)

        self._runner, runners = scheduler.tp_worker.model_runner, releases.draft_runners(scheduler)
        model, config = self._runner.model, self._runner.model_config
        drafts = Drafts(
            model,
            [runner.model for runner in runners],
            layers=getattr(config.hf_text_config, "num_hidden_layers", None),
            one_checkpoint=all(runner.model_config.model_path == config.model_path for runner in runners),
            dummy=any(runner.load_config.load_format == "dummy" for runner in runners),
        )
        self.weights = Weights(model, drafts, releases.draft_tokens(scheduler))
        self.module, self.load_weights = self.weights.module, self.weights
        self.quantize, self.frozen = self.weights.quantize, self.weights.frozen
        if self.dummy and setting("kv_cache_dtype") not in ("auto", "bf16", "bfloat16"):
            refuse_random_scales(self.module, releases.KV_NUMBERS)
        self.static = StaticState(self.module, drafts.own)
        self._released = self.released()

    @property
    def weight_tags(self) -> frozenset[str]:  # type: ignore[override]
        # A layer may keep a tensor from the capture of a graph, and the static state is written back to it.
        return frozenset({WEIGHTS, GRAPHS} if releases.GRAPHS_SLEEP.get().get() else {WEIGHTS})

    def released(self) -> set[str]:
        return set(releases.RELEASED.of(self._updater))

    def check(self, config: LinkConfig) -> None:
        if reason := self._obstacle(config):
            raise ChangeoverError(reason)
        self.weights.check()

    def share(self, ranks_on: Mapping[str, int]) -> None:
        if self.gpu is not None and not self._can_sleep:
            raise UnsupportedError(
                "It can't give up its GPU memory. Start it with --enable-memory-saver, or connect with "
                "neither optimizer= nor offload=."
            )

    def release(self, tags: set[str], *, keep_weights: bool) -> None:
        # The memory saver ends the process if a tag is paused or resumed twice.
        if awake := tags - self.released():
            self._synchronize()
            self._released |= awake
            request = message("ReleaseMemoryOccupationReqInput", tags=sorted(awake))
            with releases.ignoring_queue(self._scheduler):
                output = releases.RELEASE.of(self._updater)(request)
            if reason := releases.error_in(output):
                raise ChangeoverError(reason)

    def resume(self, tags: set[str]) -> None:
        if asleep := tags & self.released():
            self.together(lambda: self._check_room(asleep))
            releases.RESUME.of(self._updater)(message("ResumeMemoryOccupationReqInput", tags=sorted(asleep)))
            self._released -= asleep
            self._synchronize()

    def slots(self) -> SGLangSlots:
        return SGLangSlots(self._scheduler, self._device)

    def prepare(self) -> None:
        self._synchronize()  # a request that is kept in place may have a forward pass under way

    @contextmanager
    def updating(self, config: LinkConfig, wrote: Callable[[], bool]) -> Iterator[None]:
        with self.weights.unpacked(config.frozen, wrote):
            yield
        self._synchronize()

    def together(self, step: Callable[[], None]) -> None:
        self._ranks.together(step)

    def _obstacle(self, config: LinkConfig) -> str | None:
        scheduler, setting = self._scheduler, self._setting
        if (quantisation := self._runner.model_config.quantization) not in (None, "fp8"):
            return (
                f"A model quantised as {quantisation} can't be synced. Serve it unquantised or in block FP8."
            )
        if setting("weight_cache_mode") not in (None, "off"):
            return "Its weights are shared with other engines. Start it with --weight-cache-mode off."
        if setting("cpu_offload_gb") or setting("offload_group_size") > 0:
            return "Weights on the host can't be synced. Drop --cpu-offload-gb and --offload-group-size."
        external = scheduler.enable_hicache_storage or setting("enable_lmcache") or setting("enable_flexkv")
        if external and not config.keep_cache:
            return (
                "Its external KV store would go stale. Start it without one. Pass keep_cache=True only if "
                "answers may depend on what older weights computed."
            )
        if releases.in_session(scheduler):
            return "One of SGLang's own updates is open. Send the rest of it, then call end_weight_update."
        if self.released() - self._released:
            return "Its memory has been released for a checkpoint of its processes. Restore that first."
        return releases.own_refusal(self._runner.model)

    def _check_room(self, tags: set[str]) -> None:
        """The memory saver also ends the process if it runs out. This sum is a lower bound."""
        if self.gpu is None or not self._can_sleep:
            return
        needed = 0
        if KV_CACHE in tags:
            pool = self._scheduler.token_to_kv_pool_allocator.get_kvcache()
            needed += int(getattr(pool, "mem_usage", 0) * 2**30)
        if WEIGHTS in tags:
            needed += self.weights.gpu_bytes
        if (free := torch.cuda.mem_get_info(self._device)[0]) < needed:
            raise ChangeoverError(
                f"Waking {' and '.join(sorted(tags))} needs {needed / 2**30:.2f} GiB on {self.gpu}, where "
                f"{free / 2**30:.2f} GiB is free. Offload more, or lower --mem-fraction-static."
            )

    def _synchronize(self) -> None:
        if self.gpu is not None:
            torch.cuda.synchronize(self._device)
