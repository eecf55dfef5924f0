"""One scheduler's slots for LoRA adapters."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from changeover.engines.base.slots import Lora, Slots, Target, targets_in
from changeover.engines.sglang import releases
from changeover.engines.sglang.releases import lora_reference
from changeover.errors import ChangeoverError, UnsupportedError


class SGLangSlots(Slots):
    targets_option = "--lora-target-modules"

    def __init__(self, scheduler: Any, device: torch.device) -> None:
        releases.HOOKS.require(releases.LORA)
        manager: Any = getattr(scheduler.tp_worker.model_runner, "lora_manager", None)
        if manager is None or not scheduler.enable_lora:
            raise UnsupportedError(
                "It has no slots for adapters. Start it with --enable-lora, --max-lora-rank and "
                "--lora-target-modules, or leave out adapter= to send the weights merged."
            )
        unsupported = {
            "--enable-lora-overlap-loading": manager.enable_lora_overlap_loading,
            "data-parallel attention": getattr(manager, "attn_dp_enabled", False)
            or releases.setting(scheduler, "enable_dp_attention"),
        }
        if used := [feature for feature, on in unsupported.items() if on]:
            raise UnsupportedError(f"changeover can't send an adapter with {used[0]} yet. Start it without.")
        self._manager: Any = manager
        self.device, self.dtype, self.max_rank = device, manager.dtype, manager.max_lora_rank
        releases.clear_experts_on_load(manager.memory_pool)

    def targets(self) -> Iterator[Target]:
        for wrappers in self._manager.lora_modules:
            # SGLang tells a block's layers apart by their last names alone.
            counts = Counter(name.rpartition(".")[2] for name in wrappers)
            for name, wrapper in wrappers.items():
                parent, _, leaf = name.rpartition(".")
                layer = getattr(wrapper, "base_layer", None)
                if counts[leaf] == 1 and isinstance(layer, releases.LINEAR.get()):
                    if leaf in releases.LORA_PARTS:
                        yield from targets_in(layer, [f"{parent}.{one}" for one in releases.LORA_PARTS[leaf]])
                    elif releases.LORA_STACKS.get()(leaf) == 1:
                        yield from targets_in(layer, [name])

    def check(self, name: str) -> None:
        own = lora_reference(name).lora_id
        if any(one.lora_name == name and one.lora_id != own for one in self._manager.lora_refs.values()):
            raise ChangeoverError(
                f"It has loaded an adapter called {name!r} by itself. Unload that, or give another name."
            )

    def load(self, name: str, lora: Lora) -> None:
        self.unload(name)
        result = self._manager.load_lora_adapter_from_tensors(
            lora_reference(name), lora.tensors(), lora.config()
        )
        if not result.success:
            raise ChangeoverError(f"SGLang couldn't load the adapter: {result.error_message}")
        self._manager.fetch_new_loras(
            {lora_reference(name).lora_id}
        )  # a failure in a forward pass would end the engine
        self._synchronize()

    def unload(self, name: str) -> None:
        self._synchronize()  # a request that is kept in place may have a forward pass under way
        if (own := lora_reference(name)).lora_id in self._manager.lora_refs:
            result = self._manager.unload_lora_adapter(own)
            if not result.success:
                raise ChangeoverError(f"SGLang couldn't unload the adapter: {result.error_message}")
        releases.free_slot(self._manager.memory_pool, own.lora_id)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
