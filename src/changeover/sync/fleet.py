"""Syncs of an atomic link, in which each engine goes at its own pace.

An engine that misses a version just serves an older one, so nobody has to wait long for it.
"""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any, TypeVar

from changeover.background import Background
from changeover.errors import ChangeoverError, TimedOutError, merged, some
from changeover.sync.engine_interface import Member
from changeover.sync.monitor import Monitor
from changeover.sync.report import Report
from changeover.sync.sender import Sender
from changeover.sync.timeline import Timeline
from changeover.sync.trainer_group import RankStatus, TrainerGroup
from changeover.sync.wording import TIMEOUT

T = TypeVar("T")
_ROUND_SECONDS = 0.1
_log = logging.getLogger("changeover")


class Fleet:
    def __init__(self, trainers: TrainerGroup, monitor: Monitor, sender: Sender) -> None:
        self._trainers, self._monitor, self._sender = trainers, monitor, sender
        self._busy: dict[Member, Background[Any]] = {}
        """The calls that engines still owe from earlier steps."""
        self._errors: list[BaseException] = []
        self.last: int | None = None
        """The last version that any engine has applied, or may have."""
        self.current: int | None = None
        """The same, while that is what the Sender's snapshot holds."""

    @property
    def _grace(self) -> float:
        return max(self._trainers.timeout / 10, 1)

    def sync(
        self, version: int | None, engines: Sequence[Member], hurried: Callable[[], bool] | None
    ) -> Report:
        """`hurried` says whether the next call is waiting. It is None if this one is to wait for all."""
        version, timeline = (self.last or 0) + 1 if version is None else version, Timeline()
        self.current, self._errors = None, []
        earlier = self._collect()
        behind = [engine.name for engine in engines if engine in self._busy]
        due, report, applied = [engine for engine in engines if engine not in self._busy], None, []
        failure: ChangeoverError | None = None
        for _ in range(2):  # an engine's first sync stops when it has to trace its loader
            self._begin("sync", timeline)
            ready, found = self._each(due, lambda engine: engine.prefetch(), lambda: True)
            behind += _owing(found)
            if not (replicas := {name for one in found for name in one.replicas}):
                break
            self._sender._choose(replicas)
            try:
                report, failure = self._sender._send(version, settled=False), None
            except ChangeoverError as error:
                failure = error
            self._begin("apply", timeline)
            done, found = self._each(list(ready), lambda e: e.apply(version), hurried or (lambda: False))
            behind, due = behind + _owing(found), [engine for engine, whole in done.items() if not whole]
            applied += [engine.name for engine, whole in done.items() if whole]
            earlier = {engine: error for engine, error in earlier.items() if not done.get(engine)}
            in_doubt = _owing(found) or any(engine.serves is None for engine in ready)
            own = RankStatus(again=bool(due), version=version if applied or in_doubt else None)
            found = self._trainers.together(lambda: own, self._trainers.step_seconds)  # noqa: B023
            if any(one.version is not None for one in found):
                self.last = self.current = version
            if not any(one.again for one in found):
                break
        timeline.end()
        self._errors += earlier.values()
        behind = list(dict.fromkeys(_owing(self._trainers.together(lambda: RankStatus(owing=behind)))))
        if behind and (hurried is None or report is None):
            text = f"{some(behind)} didn't answer in time, and stays on an older version; see its log"
            self._errors.append(TimedOutError(f"{text}, or raise {TIMEOUT}", ranks=behind))
        self._raise(failure, f" (version {version} was committed by {some(applied)})" if applied else "")
        if behind:
            _log.warning("%s: version %d didn't wait for %s", self._trainers.name, version, some(behind))
        if report is None:
            raise ChangeoverError("No rank listed an engine to sync. Give at least one in engines=.")
        return dataclasses.replace(report, behind=tuple(behind), phases=timeline.phases)

    def rollback(self, engines: Sequence[Member]) -> int:
        self.current, self._errors = None, []
        wait([future for engine, future in self._busy.items() if engine in engines])
        self._errors += self._collect().values()
        self._begin("apply", None)
        done, _ = self._each(engines, lambda engine: engine.rollback(), lambda: False)
        self._raise(None, f" ({some([engine.name for engine in done])} went back)" if done else "")
        found = self._trainers.together(lambda: RankStatus(version=min(done.values(), default=None)))
        return min((one.version for one in found if one.version is not None), default=self.last or 0)

    def forget(self, engine: Member) -> bool:
        """Whether it owes an answer, and so might never take another call."""
        return self._busy.pop(engine, None) is not None

    def _collect(self) -> dict[Member, BaseException]:
        """How those failed that were left behind."""
        ended = [engine for engine, future in self._busy.items() if future.done()]
        return {e: error for e in ended if (error := self._busy.pop(e).exception()) is not None}

    def _each(
        self, engines: Sequence[Member], call: Callable[[Member], T], may_leave: Callable[[], bool]
    ) -> tuple[dict[Member, T], list[RankStatus]]:
        """The results of this rank's engines, and every rank's status.

        Once any rank's engine has answered, the others get a tenth of the timeout, if we `may_leave` them.
        """
        futures, first = {engine: Background(partial(call, engine)) for engine in engines}, math.inf
        while True:
            wait(futures.values(), _ROUND_SECONDS)
            ended = {engine: future.exception() for engine, future in futures.items() if future.done()}
            status = RankStatus(
                replicas=[name for engine, error in ended.items() if not error for name in engine.replicas()],
                owing=[engine.name for engine in futures if engine not in ended],
                impatient=time.monotonic() - first > self._grace and may_leave(),
            )
            found = self._trainers.together(lambda: status, self._trainers.step_seconds)  # noqa: B023
            if not _owing(found) or any(one.impatient for one in found):
                break
            if any(one.replicas for one in found):
                first = min(first, time.monotonic())
        self._errors += filter(None, ended.values())
        self._busy |= {engine: future for engine, future in futures.items() if engine not in ended}
        return {engine: futures[engine].result() for engine, error in ended.items() if not error}, found

    def _raise(self, failure: ChangeoverError | None, outcome: str) -> None:
        """On every rank. What the engines say comes first, since they have heard the Sender's failure too."""

        def own() -> None:
            if self._errors:
                error = merged(self._errors)
                raise error.saying(f"{error}{outcome}") from self._errors[0]

        def senders() -> None:
            if failure is not None:
                raise failure

        try:
            self._trainers.together(own, self._trainers.step_seconds)
        except ChangeoverError as error:
            if failure is None or str(failure) in str(error):
                raise
            raise merged([failure, error]) from failure
        self._trainers.together(senders, self._trainers.step_seconds)

    def _begin(self, phase: str, timeline: Timeline | None) -> None:
        self._monitor.begin(phase)
        if timeline is not None:
            timeline.begin(phase)


def _owing(found: list[RankStatus]) -> list[str]:
    return [name for one in found for name in one.owing]
