"""The engine core's part in serving our LoRA adapters: a request that names one gets its current version."""

import uuid
from functools import wraps
from typing import Any

from changeover.engines.vllm import releases
from changeover.engines.vllm.slots import number_of
from changeover.errors import ChangeoverError


class LoraRequests:
    def __init__(self, core: Any, *, has_loop: bool) -> None:
        self._current: dict[str, Any] = {}
        """By name, what a request's own LoRARequest is replaced with."""
        if getattr(core.vllm_config, "lora_config", None) is None or releases.HOOKS.misfit(releases.LORA):
            return
        add_request, add_lora = core.add_request, core.add_lora

        @wraps(add_request)
        def adding_request(request: Any, *rest: Any, **options: Any) -> None:
            if (given := request.lora_request) is not None and given.lora_name in self._current:
                request.lora_request = self._current[given.lora_name]
                request.block_hashes.clear()
                request.update_block_hashes()
            elif (
                given is not None and given.lora_path == releases.LORA_PATH
            ):  # a worker that found no file would end
                if not has_loop:
                    raise _unknown(given)
                releases.refuse(core, request, str(_unknown(given)))
                return
            add_request(request, *rest, **options)

        @wraps(add_lora)  # vLLM reads the signature to decode a client's arguments
        def adding_lora(lora_request: Any) -> bool:
            if lora_request.lora_path != releases.LORA_PATH:
                if lora_request.lora_name in self._current:
                    raise ChangeoverError(
                        f"A link sends the adapter {lora_request.lora_name!r}. Give the file another name."
                    )
                return bool(add_lora(lora_request))
            if lora_request.lora_name not in self._current:
                raise _unknown(lora_request)
            return True

        core.add_request, core.add_lora = adding_request, adding_lora

    def publish(self, name: str, *, keep_cache: bool) -> None:
        """vLLM hashes a request's blocks with its adapter's name, so each version gets its own name."""
        if not keep_cache or name not in self._current:
            unique = f"{name}@{uuid.uuid4().hex}"
            self._current[name] = releases.LORA_REQUEST.get()(unique, number_of(name), releases.LORA_PATH)


def _unknown(request: Any) -> ChangeoverError:
    return ChangeoverError(f"No link has sent an adapter called {request.lora_name!r:.200}. Sync it first.")
