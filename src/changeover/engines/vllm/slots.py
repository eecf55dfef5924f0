"""One vLLM worker's slots for LoRA adapters."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch

from changeover.engines.base.slots import Lora, Slots, Target, targets_in
from changeover.engines.vllm import releases
from changeover.errors import ChangeoverError, UnsupportedError


def number_of(name: str) -> int:
    """The id of one of our adapters, in every process and for every version. vLLM's server counts from 1."""
    return 1 << 30 | zlib.crc32(name.encode()) >> 2


class WorkerSlots(Slots):
    targets_option = "lora_target_modules"

    def __init__(self, worker: Any) -> None:
        releases.HOOKS.require(releases.LORA)
        if (config := worker.vllm_config.lora_config) is None:
            raise UnsupportedError(
                "It has no slots for adapters. Start it with enable_lora=True (--enable-lora), or leave out "
                "adapter= to send the weights merged."
            )
        unsupported = {
            "pipeline parallelism": worker.vllm_config.parallel_config.pipeline_parallel_size > 1,
            "enable_tower_connector_lora": config.enable_tower_connector_lora,
        }
        if used := [feature for feature, on in unsupported.items() if on]:
            raise UnsupportedError(f"changeover can't send an adapter with {used[0]} yet. Start it without.")
        self.device, self.dtype, self.max_rank = worker.device, config.lora_dtype, config.max_lora_rank
        self._cache = worker.model_runner.lora_manager
        self._manager = self._cache._adapter_manager
        self._loras: dict[int, tuple[str, Lora]] = {}
        # vLLM calls this for an adapter that it has evicted, and would look for a file.
        self._from_file, self._cache._load_adapter = self._cache._load_adapter, self._read

    def targets(self) -> Iterator[Target]:
        for name, wrapper in self._manager.modules.items():
            if isinstance(wrapper, releases.LORA_LINEAR.get()):
                parts = self._manager.packed_modules.get(name, [name])
                yield from targets_in(wrapper.base_layer, parts)

    def check(self, name: str) -> None:
        if (other := self._loras.get(number_of(name), (name,))[0]) != name:
            raise ChangeoverError(f"The adapters {name!r} and {other!r} get the same id. Give another name.")

    def load(self, name: str, lora: Lora) -> None:
        self.check(name)
        self.unload(name)
        self._loras[number_of(name)] = name, lora
        with torch.inference_mode():
            self._cache.add_adapter(releases.LORA_REQUEST.get()(name, number_of(name), releases.LORA_PATH))
        self._synchronize()

    def unload(self, name: str) -> None:
        self._synchronize()
        self._cache.remove_adapter(number_of(name))
        self._loras.pop(number_of(name), None)
        self._manager._last_mapping = None  # or older releases would read the next batch from the old slot

    def _read(self, request: Any) -> Any:
        if request.lora_int_id not in self._loras:
            return self._from_file(request)
        lora = self._loras[request.lora_int_id][1]
        # vLLM multiplies the scale into each B, in place.
        tensors = {name: one.clone() if ".lora_B." in name else one for name, one in lora.tensors().items()}
        settings = releases.LORA_SETTINGS.get().from_dict(lora.config())
        return releases.LORA_MODEL.get().from_lora_tensors(
            request.lora_int_id, tensors, settings, device="cpu", dtype=self.dtype
        )

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
