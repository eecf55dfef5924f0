"""A LocalEngine's side in the caller's process: its Channel, its Scheduler, and its talk with the workers.

Threads take turns, and a turn lasts until the workers have answered. So no request is ever in flight when a
command begins, and `in_flight` has nothing to decide.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from changeover.engines.base.admission import Scheduler
from changeover.engines.base.client import checked
from changeover.engines.base.gate import Gate
from changeover.engines.base.messages import Answer, Command
from changeover.engines.base.state import State
from changeover.engines.local.messages import LOAD_SECONDS, Control, Generate, Load, Progress, Request, Result
from changeover.engines.local.workers import Workers
from changeover.errors import ChangeoverError
from changeover.sync.report import Phase

_KEPT_PHASES = 4096
_POLL_SECONDS = 1.0


class _Turns(Scheduler):
    def admit(self, request: Any) -> None:
        """The thread that brought it goes on to run it."""

    def refuse(self, request: Any, reason: str) -> None:
        raise ChangeoverError(reason)

    def running(self) -> bool:
        return False

    def suspend(self, *, keep_kv: bool) -> bool:
        return True

    def resume(self) -> None:
        """Nothing is ever suspended."""

    def abort(self, reason: str | None = None) -> None:
        """Nothing is ever running."""

    def clear_caches(self) -> None:
        """No KV outlasts a call."""

    def publish(self, version: int) -> None:
        """Each worker puts its Guard's version in its completions."""


class Front:
    name = "LocalEngine"

    def __init__(self, load: Load, size: int) -> None:
        """Returns once the model is loaded."""
        self.phases: deque[tuple[int, Phase]] = deque(maxlen=_KEPT_PHASES)
        """What each rank has done lately, for a trace."""
        self._size, self._timeout, self._patience = size, load.timeout, load.timeout
        self._turn = threading.Condition()
        self._linked = self._receiving = False
        self._results: dict[int, Result] = {}
        self._owing: set[int] = set()
        self._gate = Gate(_Turns())
        self.workers = Workers("changeover.engines.local.worker", size, Progress | Result, "engine")
        try:
            checked(self.name, self._exchange(load, max(load.timeout, LOAD_SECONDS)))
        except BaseException:
            self.workers.close()
            raise

    @property
    def version(self) -> int:
        return self._results[0].answer.version

    @property
    def state(self) -> State:
        order: list[State] = ["asleep", "broken", "mapped", "serving"]
        states = (result.answer.state for result in self._results.values())
        return "updating" if self._receiving else min(states, key=order.index)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For the engine's own methods, which wait while admission is closed."""
        admission = self._gate.admission
        with self._turn:
            while admission.closed:
                self._turn.wait(_POLL_SECONDS)
                admission.poll()
            self._settle()
            yield

    def request(self, request: Request) -> Result:
        with self.turn():
            if isinstance(request, Generate):
                # If only some ranks refused, the others would wait for them in a collective.
                self._gate.admission.arrive(request)
            checked(self.name, self._exchange(request, self._timeout))
            return self._results[0]

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        """A command's wait has the engine's own timeout. That of `receive` lasts until `close`."""
        answers: list[Answer] = []
        # Its sleep knows only what a checkpoint holds, so it has nothing frozen.
        command = msgspec.structs.replace(command, config=msgspec.structs.replace(command.config, frozen=()))
        with self._turn:
            if command.verb == "attach" and self._linked:
                raise ChangeoverError("The engine already has a link. Close that one first.")
            self._linked &= command.verb != "detach"
            try:
                self._gate.submit(command, self._ask, answers.extend)
            finally:
                self._turn.notify_all()
            self._linked |= command.verb == "attach" and not any(answer.error for answer in answers)
        return answers

    def close(self) -> None:
        if self._receiving:
            self.workers.close("The engine never finished a sync, and was ended. Start a new LocalEngine.")

    def _ask(self, command: Command) -> list[Answer]:
        self._receiving = command.verb == "receive"
        try:
            extra = command.config.timeout if command.verb == "attach" else 0
            return self._exchange(Control(command), math.inf if self._receiving else self._timeout + extra)
        finally:
            self._receiving = False

    def _exchange(self, request: Request, patience: float) -> list[Answer]:
        self._settle()
        self.workers.send(request, self._timeout)
        self._owing, self._patience = set(range(self._size)), patience
        return self._settle()

    def _settle(self) -> list[Answer]:
        """Wait for the answers to the last request, which an interrupted call leaves outstanding."""
        try:
            while self._owing:
                rank, message = self.workers.next(self._owing, self._patience)
                if isinstance(message, Result):
                    self._results[rank] = message
                    self._owing.remove(rank)
                    self.phases.extend((rank, phase) for phase in message.phases)
            self.workers.check()
        except ChangeoverError as error:
            remedy = " To go on, start a new LocalEngine." if len(self._results) == self._size else ""
            raise ChangeoverError(f"{error}{remedy}") from None
        return self._gate.observe([self._results[rank].answer for rank in sorted(self._results)])
