"""What vLLM runs at start in each of its processes. It must never keep an engine from starting.

It reads none of vLLM's source and checks no hook, which is left to the first command.
"""

import logging
from functools import wraps
from pkgutil import resolve_name
from typing import Any

from changeover.engines.vllm.methods import COMMAND, GREETING, STATUS
from changeover.engines.vllm.releases import ENGINE_CORE, FACTORY, HOOKS

log = logging.getLogger("changeover")
BACKEND = "changeover"
TRANSFER_CALLS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "shutdown_weight_transfer_engine",
)


def register() -> None:
    try:
        _install(resolve_name(ENGINE_CORE))
    except Exception:
        log.exception("changeover's plugin can't hook into this vLLM, so it won't be able to drive it")


def _install(engine_core: Any) -> None:
    stock = engine_core.collective_rpc
    if hasattr(stock, BACKEND):
        return

    @wraps(stock)
    def collective_rpc(core: Any, method: Any, timeout: Any = None, *rest: Any, **options: Any) -> Any:
        if (method, timeout) == GREETING:
            return [{COMMAND: HOOKS.misfit()}]
        if method not in (COMMAND, STATUS) and not (method in TRANSFER_CALLS and _is_backend(core)):
            return stock(core, method, timeout, *rest, **options)
        from changeover.engines.vllm.core import serve

        return serve(core, method, *rest, **options)

    setattr(collective_rpc, BACKEND, True)
    engine_core.collective_rpc = collective_rpc
    resolve_name(FACTORY).register_engine(BACKEND, "changeover.engines.vllm.backend", "Backend")


def _is_backend(core: Any) -> bool:
    return getattr(getattr(core.vllm_config, "weight_transfer_config", None), "backend", None) == BACKEND
