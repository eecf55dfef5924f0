"""A LocalEngine's side in the caller's process: its Channel, its Scheduler, and its talk with the workers.

Threads take turns, and a turn lasts until the workers have answered. A command that isn't to drain requests
halts the call that is generating. That call gives up its turn, and goes on afterwards unless it is aborted.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from changeover.engines.base.admission import Scheduler
from changeover.engines.base.client import checked
from changeover.engines.base.gate import Gate
from changeover.engines.base.messages import RESTING, Answer, Command
from changeover.engines.base.state import State, furthest
from changeover.engines.local.messages import (
    LOAD_SECONDS,
    Completion,
    Control,
    Generate,
    Halt,
    Load,
    Progress,
    Request,
    Result,
)
from changeover.engines.local.workers import Workers
from changeover.errors import ChangeoverError, TimedOutError
from changeover.sync.report import Phase
from changeover.sync.wording import TIMEOUT

_KEPT_PHASES = 4096
_POLL_SECONDS = 1.0
_OWN_TIMEOUT = "LocalEngine(timeout=...)"


def _halts(command: Command) -> bool:
    return command.config.in_flight != "drain" or command.verb == "prefetch"


class _Halted:
    aborted = False
    reason: str | None = None


class _Turns(Scheduler):
    def __init__(self) -> None:
        self.halted: set[_Halted] = set()
        """The calls in flight. While a command has its turn, none of them runs."""

    def admit(self, request: Any) -> None:
        """The thread that brought it goes on to run it."""

    def refuse(self, request: Any, reason: str) -> None:
        raise ChangeoverError(reason)

    def running(self) -> bool:
        return bool(self.halted)

    def suspend(self, *, keep_kv: bool) -> bool:
        return True

    def resume(self) -> None:
        """Each call goes on by itself, once the engine serves."""

    def abort(self, reason: str | None = None) -> None:
        while self.halted:
            call = self.halted.pop()
            call.aborted, call.reason = True, reason

    def clear_caches(self) -> None:
        """No KV outlasts a turn."""

    def publish(self, version: int) -> None:
        """Each worker puts its Guard's version in its completions."""


class Front:
    name = "LocalEngine"
    ignores_frozen = True
    """Its sleep knows only what a checkpoint holds."""

    def __init__(self, load: Load, size: int) -> None:
        """Returns once the model is loaded."""
        self.phases: deque[tuple[int, Phase]] = deque(maxlen=_KEPT_PHASES)
        """What each rank has done lately, for a trace."""
        self._size, self._timeout = size, load.timeout
        self._turn = threading.Condition()
        self._linked = self._receiving = False
        self._results: dict[int, Result] = {}
        self._owing: set[int] = set()
        self._commands: list[Command] = []
        """Those that are waiting for a turn, which they get before any request."""
        self._turns = _Turns()
        self._gate = Gate(self._turns)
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
        return "updating" if self._receiving else furthest(one.answer.state for one in self._results.values())

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For the engine's own methods, which wait while admission is closed."""
        admission = self._gate.admission
        with self._turn:
            while admission.closed or self._commands:
                self._turn.wait(_POLL_SECONDS)
                admission.poll()
            self._settle(self._timeout)
            yield

    def request(self, request: Request) -> Result:
        with self.turn():
            checked(self.name, self._exchange(request, self._timeout))
            return self._results[0]

    def generate(self, request: Generate) -> list[Completion]:
        with self.turn():
            # If only some ranks refused, the others would wait for them in a collective.
            self._gate.admission.arrive(request)
            while True:
                checked(self.name, self._exchange(request, self._timeout))
                result = self._results[0]
                if not (result.halted and self._outlasts_halt()):
                    return result.completions
                request = msgspec.structs.replace(request, begun=result.completions)

    def _outlasts_halt(self) -> bool:
        """Give up the turn until the engine serves again. False if the call is aborted meanwhile."""
        admission, call, deadline = self._gate.admission, _Halted(), time.monotonic() + self._timeout
        self._turns.halted.add(call)
        try:
            while not call.aborted and (admission.closed or self._commands or admission.refusal):
                if time.monotonic() > deadline:
                    raise TimedOutError(
                        f"A call that a sync or sleep had halted couldn't go on within {self._timeout:g} s. "
                        f"Begin the next rollout sooner, or raise {_OWN_TIMEOUT}."
                    )
                self._turn.wait(_POLL_SECONDS)
                self.workers.check()
                admission.poll()
        finally:
            self._turns.halted.discard(call)
        if call.reason is not None:
            raise ChangeoverError(call.reason)
        return not call.aborted

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        """The link's timeout governs a command's waits. That of `receive` lasts until `close`."""
        answers: list[Answer] = []
        self._linked &= command.verb != "detach"
        self._commands.append(command)
        try:
            has_turn = self._turn.acquire(timeout=(limit := seconds or command.config.timeout))
        finally:
            self._commands.remove(command)
        if not has_turn:
            raise TimedOutError(
                f"{self.name}: Requests were still running after {limit:g} s, and nothing has changed; "
                f'wait for them, or raise {TIMEOUT}, or give connect(in_flight="abort") or "keep"',
                ranks=[self.name],
                engine_serves=self.state == "serving" or None,
            )
        try:
            if command.verb == "attach" and self._linked:
                raise ChangeoverError("The engine already has a link. Close that one first.")
            if command.verb in RESTING and not _halts(command):
                self._let_halted_finish(limit)
            # All that could drain has done so by now.
            in_flight = "abort" if command.config.in_flight == "abort" else "keep"
            config = msgspec.structs.replace(command.config, frozen=(), in_flight=in_flight)
            command = msgspec.structs.replace(command, config=config)
            self._gate.submit(command, partial(self._ask, limit), answers.extend)
            self._linked |= command.verb == "attach" and not any(answer.error for answer in answers)
        finally:
            self._turn.notify_all()
            self._turn.release()
        return answers

    def _let_halted_finish(self, seconds: float) -> None:
        """A `prefetch` has halted them only for a moment, and they are to drain as any others do."""
        admission, deadline = self._gate.admission, time.monotonic() + seconds
        while (
            self._turns.halted and not (admission.closed or admission.refusal) and time.monotonic() < deadline
        ):
            self._turn.notify_all()
            self._turn.wait(0.01)

    def close(self) -> None:
        if self._receiving:
            self.workers.close("The engine never finished a sync, and was ended.")

    def _ask(self, seconds: float, command: Command) -> list[Answer]:
        self._receiving = command.verb == "receive"
        try:
            return self._exchange(Control(command), math.inf if self._receiving else seconds, TIMEOUT)
        finally:
            self._receiving = False

    def _exchange(self, request: Request, seconds: float, setting: str = _OWN_TIMEOUT) -> list[Answer]:
        self._settle(seconds, setting)
        with self._ending():
            self.workers.send(request, self._timeout if seconds == math.inf else seconds, setting)
        self._owing = set(range(self._size))
        return self._settle(seconds, setting)

    @contextmanager
    def _ending(self) -> Iterator[None]:
        """When one worker fails, all are ended."""
        try:
            yield
        except ChangeoverError as error:
            if self.workers.failure is None or len(self._results) < self._size:
                raise
            error.engine_serves = False
            raise error.saying(f"{error} To go on, start a new LocalEngine.") from None

    def _settle(self, seconds: float, setting: str = _OWN_TIMEOUT) -> list[Answer]:
        """Wait for the answers to the last request, which an interrupted call leaves outstanding."""
        halted = False
        with self._ending():
            while self._owing:
                rank, message = self.workers.next(self._owing, seconds, setting)
                if isinstance(message, Result):
                    self._results[rank] = message
                    self._owing.remove(rank)
                    self.phases.extend((rank, phase) for phase in message.phases)
                elif not halted and any(map(_halts, self._commands.copy())):
                    self.workers.send(Halt(), self._timeout, _OWN_TIMEOUT)
                    halted = True
            self.workers.check()
        return self._gate.observe([self._results[rank].answer for rank in sorted(self._results)])
