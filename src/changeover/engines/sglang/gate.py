"""Stands at a scheduler's intake, where every request passes, whichever front end it came by.

A control request that needs the engine at rest waits here while the scheduler's loop goes on, so nothing
blocks while requests drain. Work that arrives meanwhile is held, and then admitted or refused.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from changeover.engines.base.client import GRACE_SECONDS
from changeover.engines.base.messages import Answer, Command, InFlight, decode_command, encode
from changeover.engines.base.rank import Rank
from changeover.engines.sglang import private
from changeover.engines.sglang.adapter import Ranks, SchedulerAdapter
from changeover.engines.sglang.client import MARK, to_message
from changeover.engines.sglang.private import Seat
from changeover.engines.sglang.stock import StockRoutes
from changeover.errors import ChangeoverError, describe

log = logging.getLogger("changeover")


class _NotYet(Exception):
    """Requests are still in flight. Try again on the loop's next turn."""


class Gate:
    def __init__(self, seat: Seat) -> None:
        self._seat, self._ranks = seat, Ranks(seat)
        self._host = SchedulerAdapter(seat, self._ranks)
        self._rank = Rank(self._host)
        self._guard = self._rank.guard
        self._stock = StockRoutes(seat, self._ranks, self._host, self._rank)
        self._controls: deque[Any] = deque()
        self._held: list[Any] = []
        self._since: float | None = None
        """When the first of the controls began to wait."""
        self._reserved_until: float | None = None
        """Admission stays closed between `pause` and `receive`, but not for a trainer that has died."""
        self._stopped = False
        """We have stopped the scheduler, with requests in it."""
        self._paused = seat.paused
        """The user has, with /pause_generation."""

    @property
    def closed(self) -> bool:
        return bool(self._controls) or self._reserved_until is not None

    def intake(self, requests: list[Any], dispatch: Callable[[list[Any]], None]) -> None:
        kinds = [private.kind_of(request) for request in requests]
        if not (self.closed or self._guard.refusal) and {None, "work", "abort"}.issuperset(kinds):
            dispatch(requests)
            return
        for request, kind in zip(requests, kinds, strict=True):
            if kind == "work":
                self._held.append(request)
            elif kind in (None, "abort"):
                dispatch([request])
                if kind == "abort" and self._held:
                    self._held.append(request)  # again, after those that it may be meant for
            else:
                self._controls.append(request)
                self._advance()
            self._admit(dispatch)
        self._advance()
        if self._reserved_until is not None and self._ranks.any(time.monotonic() > self._reserved_until)[0]:
            self._reserved_until = None
        self._admit(dispatch)
        dispatch([])

    def _admit(self, dispatch: Callable[[list[Any]], None]) -> None:
        if self.closed:
            return
        reason, held, self._held = self._guard.refusal, self._held, []
        if self._stopped and (reason is None or self._guard.state == "broken"):
            self._restart()
        for request in held:
            if reason is not None and private.kind_of(request) == "work":
                self._seat.refuse(request, reason)
            else:
                dispatch([request])

    def _advance(self) -> None:
        while self._controls:
            request = self._controls[0]
            try:
                output = self._handle(request)
            except _NotYet:
                return
            except Exception as error:
                log.error(
                    "%s failed: %s",
                    type(request).__name__,
                    error,
                    exc_info=not isinstance(error, ChangeoverError),
                )
                if private.kind_of(request) in ("pause", "continue"):
                    output = None
                else:
                    output = private.output_for(request, False, describe(error))
            self._controls.popleft()
            self._since = None
            if self._guard.state == "broken":
                self._stop(in_place=False)
                self._seat.abort_all(self._guard.refusal)
            if output is not None:
                self._seat.send(output, request)

    def _handle(self, request: Any) -> Any:
        match private.kind_of(request):
            case "read" if (text := private.carried(request)).startswith(MARK):
                return private.output_for(request, True, to_message(self._answers(text.removeprefix(MARK))))
            case "read":
                return self._stock.read(request)
            case "release":
                if self._stock.tags(request) - self._seat.released:
                    self._rest("drain", self._rank.terms.timeout, in_place=False)
                return self._stock.release(request)
            case "resume":
                return self._stock.resume(request)
            case "pause":
                self._paused = True
                return self._seat.run(request)
            case "continue":
                self._paused = False
                # Requests in the queue must not run on memory that is released.
                self._stopped |= self._guard.refusal is not None
                return None if self._stopped else self._seat.run(request)
        return self._stock.update(request)

    def _answers(self, text: str) -> list[Answer]:
        received = False
        try:
            command = decode_command(text)
            self._prepare(command)
        except ChangeoverError as error:
            mine = self._rank.status(str(error))
        else:
            mine, received = self._rank.answer(command), command.verb == "receive"
        answers = [
            msgspec.json.decode(one, type=list[Answer])[0] for one in self._ranks.gather(encode([mine]))
        ]
        if len({(answer.state, answer.version) for answer in answers}) > 1:
            self._guard.end_update(None, wrote=True)  # a rank that served alone would hang in a collective
        if received:
            self._stock.sync_failed = self._guard.state == "broken"
            if all(answer.error is None for answer in answers):
                self._seat.set_version(self._guard.version)
        return answers

    def _prepare(self, command: Command) -> None:
        """Whatever must hold on every rank before any of them carries out the command."""
        verb, terms = command.verb, command.terms
        if verb in ("receive", "resume", "detach"):
            self._reserved_until = None
        if verb not in ("pause", "receive", "sleep"):
            return
        if self._since is None:
            self._ranks.together(lambda: self._check(command))
        self._rest(terms.in_flight, terms.timeout, in_place=terms.keep_cache and verb != "sleep")
        if verb == "sleep":
            self._ranks.together(self._rank.keep)
        if verb == "pause":
            self._reserved_until = time.monotonic() + terms.timeout + GRACE_SECONDS

    def _check(self, command: Command) -> None:
        self._rank.adopt(command.terms)
        self._host.check_update(command.terms)

    def _rest(self, in_flight: InFlight, seconds: float, *, in_place: bool) -> None:
        """Return once no request is running, on any rank."""
        seat = self._seat
        self._since = self._since or time.monotonic()
        halted = self._paused or self._stopped  # such requests would never drain
        if in_flight == "abort":
            if halted:
                self._stop(in_place=False)
            seat.abort_all()
        busy, late = self._ranks.any(seat.busy(), time.monotonic() - self._since > seconds)
        if busy and (halted or in_flight == "keep"):
            self._stop(in_place=in_place)
            (busy,) = self._ranks.any(not in_place and seat.busy(counting_queue=False))
            if busy and not halted:
                self._restart()  # a grammar is being compiled, or a cache written, and that needs the loop
        if busy and late:
            raise ChangeoverError(
                f"Requests were still running after {seconds:g} s, and nothing has changed. Wait for them, "
                'raise the timeout, or connect with in_flight="abort" or "keep".'
            )
        if busy:
            raise _NotYet

    def _stop(self, *, in_place: bool) -> None:
        self._seat.stop(in_place=in_place)
        self._stopped = True

    def _restart(self) -> None:
        self._stopped = False
        if not self._paused:
            self._seat.go()
