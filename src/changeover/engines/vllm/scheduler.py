"""vLLM's engine core, as the admission policy's `Scheduler`. A request is the core's ADD message."""

import logging
import threading
from typing import Any

from changeover.engines.base.admission import Scheduler
from changeover.engines.vllm import releases
from changeover.engines.vllm.lora_requests import LoraRequests
from changeover.engines.vllm.versions import Versions
from changeover.errors import ChangeoverError

log = logging.getLogger("changeover")


class CoreScheduler(Scheduler):
    """It keeps the core's own methods, whatever is put in their place afterwards."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self.has_loop = isinstance(core, releases.CORE_PROCESS.get())
        """Otherwise it is in the caller's process, and moves only when the caller steps it."""
        self.version = 0
        self._versions = None if releases.OWN_SPANS else Versions(core, has_loop=self.has_loop)
        self._loras = LoraRequests(core, has_loop=self.has_loop)
        self._handle: Any = core._handle_client_request if self.has_loop else None
        self._pause, self._resume = core.pause_scheduler, core.resume_scheduler
        self._messages = releases.MESSAGES.get()
        self._timer: threading.Timer | None = None
        self._logged: str | None = None

    def admit(self, request: Any) -> None:
        self._handle(self._messages.ADD, request)

    def refuse(self, request: Any, reason: str) -> None:
        if not releases.refuse(self._core, request[0], reason) and reason != self._logged:
            log.warning("Requests are being refused. %s", reason)
        self._logged = reason

    def running(self) -> bool:
        core = self._core
        if core.is_scheduler_paused() and any(core.scheduler.get_request_counts()):
            return True  # a paused scheduler says that it has nothing unfinished
        return bool(core.has_work() if self.has_loop else core.scheduler.has_unfinished_requests())

    def suspend(self, *, keep_kv: bool) -> bool:
        """Kept requests lose their KV in `clear_caches`."""
        self._pause(mode="keep", clear_cache=False)
        return not self._busy()

    def resume(self) -> None:
        self._resume()

    def abort(self, reason: str | None = None) -> None:
        core = self._core
        if self.has_loop:  # otherwise their caller can't be told, so they wait for whole weights
            aborted = releases.STATUSES.get().FINISHED_ABORTED
            core._send_abort_outputs(core.scheduler.finish_requests(None, aborted))

    def clear_caches(self) -> None:
        if not self._core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise ChangeoverError("Its KV connector didn't clear its cache. See the engine's log.")
        self._core.reset_encoder_cache()

    def publish(self, version: int) -> None:
        self.version = version
        releases.set_version(self._core, version)
        if self._versions is not None:
            self._versions.publish(str(version))

    def publish_lora(self, name: str, *, keep_cache: bool) -> bool:
        self._loras.publish(name, keep_cache=keep_cache)
        return True

    def poll_within(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if seconds is None:
            return
        if self.has_loop:
            self._timer = threading.Timer(seconds, self.nudge)
            self._timer.daemon = True
            self._timer.start()
        if self._busy():
            self._core._idle_state_callbacks.append(self.nudge)

    def nudge(self, *_: object) -> None:
        """Have the loop poll. This is the one method that other threads may call."""
        self._core.input_queue.put_nowait((self._messages.WAKEUP, None))

    def _busy(self) -> bool:
        """Whether a step is under way, or due."""
        return self.has_loop and bool(self._core.has_work())
