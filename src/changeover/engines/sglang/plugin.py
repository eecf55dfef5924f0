"""The entry point that SGLang calls in each of its processes.

Until something asks about memory or weights, all that the plugin does is look at what passes. Where it can't
work, it only says why to whoever connects, and SGLang behaves as if it weren't installed.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from changeover.engines.base.hooks import Hook
from changeover.engines.base.messages import Answer
from changeover.engines.sglang import front, releases, versions
from changeover.engines.sglang.carrier import command_in, to_message
from changeover.engines.sglang.releases import HOOKS
from changeover.errors import ChangeoverError, Fault, UnsupportedError, describe

if TYPE_CHECKING:
    from changeover.engines.sglang.dispatcher import Dispatcher

log = logging.getLogger("changeover")


def register() -> None:
    plugin = _Plugin(HOOKS.misfit())
    for carrier in filter(None, releases.CARRIERS):
        _wrap(carrier, plugin.decline)
    if plugin.reason is not None:
        log.warning("changeover's plugin is idle. %s", plugin.reason)
        return
    _wrap(releases.INTAKE, plugin.take)
    _wrap(releases.IDLE, plugin.idle)
    _wrap(releases.FRONT_CARRIER, front.carrying)
    for route in releases.FRONT_MEMORY:
        _wrap(route, partial(front.raising, route.name.rpartition(".")[2]))
    if not releases.RECORD_VERSION:
        _wrap(releases.FRONT_OUTPUTS, versions.unpacking)


def _wrap(target: Hook, around: Callable[..., Any]) -> None:
    releases.REGISTRY.get()(target.name, around, releases.AROUND.get())


class _Plugin:
    def __init__(self, reason: str | None) -> None:
        self.reason = reason
        self._dispatcher: Dispatcher | None = None

    def take(self, original: Callable[..., None], scheduler: Any, recv_reqs: list[Any]) -> None:
        if self._dispatcher is None and self.reason is None:
            if all(releases.kind_of(request) in (None, "work", "abort") for request in recv_reqs):
                return original(scheduler, recv_reqs)
            self._open(scheduler, partial(original, scheduler))
        if self._dispatcher is None:
            return original(scheduler, recv_reqs)
        return self._dispatcher.take(recv_reqs)

    def idle(self, original: Callable[..., None], scheduler: Any) -> None:
        if self._dispatcher is None or not self._dispatcher.admission.closed:
            original(scheduler)

    def decline(self, original: Callable[..., Any], owner: Any, recv_req: Any) -> Any:
        """A command gets this far only if no Dispatcher has taken it."""
        if command_in(recv_req) is None:
            return original(owner, recv_req)
        reason = self.reason or f"SGLang no longer calls {releases.INTAKE.name}. {HOOKS.remedy}"
        return releases.output_for(
            recv_req, True, to_message([Answer(fault=Fault.of(UnsupportedError(reason)))])
        )

    def _open(self, scheduler: Any, dispatch: Callable[[list[Any]], None]) -> None:
        try:
            from changeover.engines.sglang.dispatcher import Dispatcher

            self._dispatcher = Dispatcher(scheduler, dispatch)
        except ChangeoverError as error:
            self.reason = str(error)
        except Exception as error:
            log.exception("changeover's plugin is idle")
            self.reason = f"changeover's plugin couldn't start ({describe(error)}). See the engine's log."
