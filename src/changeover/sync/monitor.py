"""A link's phase and whom it waits for, for other threads and for the log."""

import logging
import threading
import time

from changeover.control.status import Status
from changeover.errors import some
from changeover.sync.trainer_group import TrainerGroup

_LOOK_SECONDS = 0.5
_log = logging.getLogger("changeover")


class Monitor:
    """A link's waits block in gloo or in an engine's client, so a thread watches them until `close`."""

    def __init__(self, trainers: TrainerGroup) -> None:
        self._trainers = trainers
        self._phase = "idle", time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="changeover-monitor", daemon=True)
        self._thread.start()

    def begin(self, phase: str) -> None:
        (before, began), now = self._phase, time.monotonic()
        if phase != before:
            self._phase = phase, now
            if before != "idle":
                _log.debug("%s: %s took %.3f s", self._trainers.name, before, now - began)
            if phase != "idle":
                _log.debug("%s: %s begins", self._trainers.name, phase)

    def status(self) -> Status:
        (phase, began), engine = self._phase, self._trainers.engine
        awaited = (*(engine.awaited() if engine else ()), *self._trainers.awaited())
        return Status(phase=phase, seconds=time.monotonic() - began, waiting_for=awaited)

    def close(self) -> None:
        self._closed.set()
        if self._thread is not threading.current_thread():  # the garbage collector runs on any thread
            self._thread.join(5)

    def _watch(self) -> None:
        phase, since = self._phase, time.monotonic()
        while not self._closed.wait(_LOOK_SECONDS):
            self._trainers.look()
            status, now = self.status(), time.monotonic()
            if not status.waiting_for or phase is not self._phase:
                phase, since = self._phase, now
            elif now - since >= min((self._trainers.timeout or 60) / 3, 10):
                since, figures = now, (status.seconds, status.phase, some([*status.waiting_for]))
                _log.info("%s: %.0f s into phase %s, waiting for %s", self._trainers.name, *figures)
