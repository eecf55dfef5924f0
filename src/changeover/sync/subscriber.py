"""An engine rank whose address is a store. Its replica's ranks coordinate among themselves."""

from collections.abc import Callable
from typing import Any, cast

import msgspec
import torch

from changeover.control import messages as m
from changeover.control.session import Answer
from changeover.control.waits import PeerError, Waits
from changeover.errors import Fault, MismatchError, VerificationError
from changeover.layout.boxes import Box, volume
from changeover.plan.catalogue import Catalogue, Holder
from changeover.plan.coverage import prove_used
from changeover.plan.packing import is_quantised
from changeover.store import format as f
from changeover.store.history import History, follows, poll_seconds
from changeover.store.loader import Loader, needs
from changeover.store.mirror import Mirror, refuse_rounded
from changeover.store.objects import Missing, Store
from changeover.store.team import Team
from changeover.sync.engine_rank import EngineRank

TRIES = 5
"""Versions in a row that may be pruned while they are being read."""
Taken = dict[str, list[Box]]
_SCHEDULE = m.Schedule(verify=True, node=0, streams=[], incoming=[], subscribers=[], groups={}, gateways={})


class _Pruned(Exception):
    """Raised on every rank, if any has found an object missing."""


class _Position(msgspec.Struct):
    record: f.Record | None
    """The last that this rank committed, unless it needs a version whichever it is."""


class Subscriber:
    """It stands where a `Participant` does."""

    def __init__(self, store: Store, team: Team, waits: Waits, rank: EngineRank) -> None:
        self._store, self._team, self._waits, self._rank = store, team, waits, rank
        self._history = History(store)
        self._mirror: Mirror | None = None
        self._own: f.Record | None = None
        self._proven = False

    @property
    def told_of_failure(self) -> bool:
        return self._team.told_of_failure

    def follow(self, answer: Answer, begin: Callable[[str], None], *, needy: bool) -> m.Commit:
        """A module that is `needy` has lost its version, and takes the newest even if that is the same."""
        team, self._store.done_bytes, self._store.total_bytes = self._team, 0, 0
        with team.call():
            record = team.decide(_Position(None if needy else self._own), _Position, self._next, f.Record)
            for tries in range(1, TRIES + 1):
                try:
                    self._fetch(record, answer, begin)
                    break
                except _Pruned as pruned:
                    newest = team.decide(None, None, lambda _: self._history.newest(), f.Record | None)
                    if newest in (None, record) or tries == TRIES:
                        raise PeerError(_lost(str(pruned), outrun=tries == TRIES)) from None
                    record = newest
            answer(_SCHEDULE)
            team.decide(None, None, lambda _: None, None)  # no rank writes until all can
            answer(m.Transfer([]))
            team.decide(None, None, lambda _: None, None)
        self._own = record
        return m.Commit(record.version)

    def tell(self, message: m.Message) -> None:
        """No trainer is listening."""

    def forget(self) -> None:
        """The version that was taken last didn't reach the module, so the next call needn't wait."""
        self._own = None

    def close(self) -> None:
        self._mirror = None
        self._team.close()

    def _next(self, positions: list[_Position]) -> f.Record:
        """The newest version, once it is one that some rank lacks."""
        waits, start = self._waits, self._waits.now()
        while True:
            newest = self._history.newest()
            if newest and any(follows(newest, one.record) for one in positions):
                return newest
            if (waited := waits.now() - start) > waits.timeout:
                state = f"its newest version is still {newest.version}" if newest else "it has no version"
                remedy = (
                    f"{state}; check the address and the trainer's log, call again if it is still training"
                )
                raise PeerError(waits.expired(f"{waits.name} waited at {self._store} for", remedy))
            self._team.idle(poll_seconds(waited))

    def _fetch(self, record: f.Record, answer: Answer, begin: Callable[[str], None]) -> None:
        """Everything up to the first write."""
        checked = cast(m.Checked, answer(m.Check()))
        contents = self._everywhere(lambda: self._history.contents(record))
        changed = (
            checked.changed or not self._proven or not self._mirror or self._mirror.contents is not contents
        )
        if self._team.decide(changed, bool, any, bool):
            self._proven = False
            begin("plan")
            self._team.decide(self._plan(contents), Taken, lambda taken: self._prove(contents, taken), None)
            self._proven = True
        begin("fetch")
        self._everywhere(lambda: cast(Mirror, self._mirror).update(record))

    def _everywhere(self, step: Callable[[], Any]) -> Any:
        result, missing = None, ""
        try:
            result = step()
        except Missing as error:
            missing = str(error)
        if missing := self._team.decide(missing, str, max, str):
            raise _Pruned(missing)
        return result

    def _plan(self, contents: f.Contents) -> Taken:
        rank, mirror = self._rank, self._mirror
        rank.forget_plan()
        rank.planned, destination = (
            True,
            rank._learn(Catalogue(contents.manifest, [Holder.of([], {}, None)], {})),
        )
        landing = rank._landing(destination)
        plain = (p for p in landing.pieces if not is_quantised(contents.manifest, rank._format, p))
        refuse_rounded(contents, ((p.tensor, p.view.dtype) for p in plain if volume(p.box)))
        wanted = needs(contents, landing.pieces, landing.scales, rank._format)
        device = next(iter(rank._devices.gpus), torch.device("cpu"))
        with rank._devices.current():
            if (
                not mirror
                or mirror.contents is not contents
                or (mirror.wanted, mirror.device) != (wanted, device)
            ):
                self._mirror = mirror = None
                self._mirror = mirror = Mirror(self._history, contents, wanted, device)
            parts = landing.pieces, landing.scales, landing.buffers, rank._format, self._waits.timeout
            rank._executor = cast(Any, Loader(mirror, *parts))
        return destination.taken()

    def _prove(self, contents: f.Contents, taken: list[Taken]) -> None:
        try:
            prove_used(contents.manifest, taken)
        except MismatchError as error:
            error.reword(
                {"receivers= counts every engine rank": "every rank gives the replica's replica_size="}
            )
            raise error.saying(f"the replica, with {len(taken)} of its ranks here: {error}") from None


def _lost(message: str, *, outrun: bool) -> Fault:
    remedy = (
        f"that has happened to {TRIES} versions in a row, so give the trainer a larger keep= or full_every="
        if outrun
        else "the next full version won't need it, and a new Sender starts with one"
    )
    return Fault.of(VerificationError(f"{message}; {remedy}"))
