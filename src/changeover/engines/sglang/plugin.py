"""The entry point that SGLang calls in each of its processes.

Until something asks about memory or weights, all that the plugin does is look at each request's type. Where
it can't work, it only says why to whoever connects, and SGLang behaves as if it weren't installed.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from changeover.engines.base.messages import Answer
from changeover.engines.sglang import private
from changeover.engines.sglang.client import MARK, to_message
from changeover.errors import ChangeoverError, describe

if TYPE_CHECKING:
    from changeover.engines.sglang.gate import Gate

log = logging.getLogger("changeover")


def register() -> None:
    plugin = _Plugin(private.misfit())
    for target in filter(private.exists, private.CARRIERS):
        private.hook(target, plugin.decline)
    if plugin.reason is not None:
        log.warning("changeover's plugin is idle. %s", plugin.reason)
        return
    private.hook(private.INTAKE, plugin.intake)
    private.hook(private.IDLE, plugin.idle)
    for target in private.MEMORY_ROUTES:
        private.hook(target, partial(_raising, target.rpartition(".")[2]))


class _Plugin:
    def __init__(self, reason: str | None) -> None:
        self.reason = reason
        self._gate: Gate | None = None

    def intake(self, original: Callable[..., None], scheduler: Any, recv_reqs: list[Any]) -> None:
        if self._gate is None and self.reason is None:
            if all(private.kind_of(request) in (None, "work", "abort") for request in recv_reqs):
                return original(scheduler, recv_reqs)
            self._open(scheduler)
        if self._gate is None:
            return original(scheduler, recv_reqs)
        return self._gate.intake(recv_reqs, partial(original, scheduler))

    def idle(self, original: Callable[..., None], scheduler: Any) -> None:
        if self._gate is None or not self._gate.closed:
            original(scheduler)

    def decline(self, original: Callable[..., Any], owner: Any, recv_req: Any) -> Any:
        """A command gets this far only if no Gate has taken it."""
        if not private.carried(recv_req).startswith(MARK):
            return original(owner, recv_req)
        reason = self.reason or f"{private.INTAKE} is no longer called. Install SGLang {private.CHECKED[-1]}."
        return private.output_for(recv_req, True, to_message([Answer(error=reason)]))

    def _open(self, scheduler: Any) -> None:
        try:
            from changeover.engines.sglang.gate import Gate

            self._gate = Gate(private.Seat(scheduler))
        except ChangeoverError as error:
            self.reason = str(error)
        except Exception as error:
            log.exception("changeover's plugin is idle")
            self.reason = f"changeover's plugin doesn't fit this engine ({describe(error)}). See its log."


async def _raising(route: str, original: Any, front: Any, obj: Any, request: Any = None) -> None:
    if errors := await private.memory_errors(front, route, obj):
        raise ChangeoverError(errors[0])
