"""What vLLM runs at start in each of its processes. It must never keep an engine from starting."""

import logging
from collections.abc import Callable
from typing import Any

from changeover.engines.vllm import private

log = logging.getLogger("changeover")
BACKEND = "changeover"
COMMAND = "changeover"
"""As a method of `collective_rpc`, it takes a Command and gives every rank's Answer."""
REFUSAL = "changeover_refusal"
"""Gives the reason why a request would be refused now, or None."""
GREETING = ("check_health", 86399.25)
"""A method and a timeout. An unknown method leaves a multi-process engine's replies out of step for good, so
a client first asks in a way that vLLM without this plugin answers harmlessly."""


def register() -> None:
    try:
        private.install(BACKEND, _on_core, _on_worker)
    except Exception:
        log.exception("changeover's plugin can't hook into this vLLM, so it won't be able to drive it")


def _on_core(core: Any, stock: Callable[[], Any], method: Any, timeout: Any, args: Any, kwargs: Any) -> Any:
    if (method, timeout) == GREETING:
        return [{COMMAND: private.unfit()}]
    ours = method in private.TRANSFER_CALLS and private.backend_of(core) == BACKEND
    if not ours and method not in (COMMAND, REFUSAL):
        return stock()
    from changeover.engines.vllm.gate import Gate

    gate = private.companion(core, lambda: Gate(private.Core(core)))
    if ours:
        return gate.transfer(method, args, kwargs or {})
    return [gate.refusal] if method == REFUSAL else gate.command(args[0] if len(args) == 1 else None)


def _on_worker(worker: Any, *call: Any) -> str:
    from changeover.engines.vllm.rank import serve

    return serve(worker, *call)
