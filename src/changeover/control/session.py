"""The leader's exchanges with the ranks in one sync, and what follows when one of them fails.

A trainer rank's failure ends the sync for everyone. An engine rank's ends it for its replica. If that rank
was receiving for others, the plan is cut, and they get a new one.
"""

import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from changeover.control import messages as m
from changeover.control.membership import Meeting, Replica
from changeover.control.peer import Peer
from changeover.control.switchboard import PeerError, Severed, Switchboard

M = TypeVar("M", bound=m.Message)
_WATCH_SECONDS = 0.02


class Conference:
    def __init__(self, own: Callable[[m.Message], m.Message], board: Switchboard, meeting: Meeting) -> None:
        self._own, self._board = own, board
        self.trainers, self.replicas, self.failures = meeting.trainers, meeting.replicas, meeting.absences
        self.whole: list[Replica] = []
        """Those that have all their weights, and wait only for the commit."""
        self.readers: Mapping[int, Peer] = {}
        self.stranded: dict[Peer, m.Stranded] = {}
        self.setback: str | None = None
        """Why the plan can't be finished."""
        self._gateways: Collection[Peer] | None = None
        self._cut = False
        self._next_watch = 0.0

    def engines(self) -> list[Peer]:
        return [peer for replica in self.replicas for peer in replica.ranks]

    def depend_on(self, gateways: Collection[Peer] | None) -> None:
        """With each plan: the engine ranks that receive feeds, or None if it has no feeds."""
        self._gateways, self._cut, self.setback, self.stranded = gateways, False, None, {}

    def tell_engines(self, message: Callable[[Peer], m.Message]) -> None:
        for peer in self.engines():
            peer.send(message(peer))

    def ask_trainers(self, request: Callable[[int], m.Message], kind: type[M]) -> list[M]:
        """By rank, unless there has been a setback."""
        for rank, peer in enumerate(self.trainers, 1):
            peer.send(request(rank))
        self._board.watch = self._interrupt if self._gateways is not None else None
        try:
            own = self._own(request(0))
        finally:
            self._board.watch = None
        self._note(None, own)
        others = self._hear(self.trainers, kind)
        answers = [own, *(others.get(peer) for peer in self.trainers)]
        return [answer for answer in answers if isinstance(answer, kind)]

    def hear_engines(self, kind: type[M]) -> dict[Peer, M]:
        return self._hear(self.engines(), kind)

    def fail(self, failures: Mapping[Peer, str]) -> None:
        """Take these ranks' replicas out of the sync, and tell all their ranks why."""
        for replica in list(self.replicas):
            if reason := next((why for peer, why in failures.items() if peer in replica.ranks), None):
                self.replicas.remove(replica)
                self.failures.append(reason)
                # The next sync waits for a replica that failed, but not for one that fell silent.
                replica.member = not any(
                    p.lapsed or self._board.silent(p) for p in replica.ranks if p in failures
                )
                for peer in replica.ranks:
                    peer.send(m.Failed(reason))
                if any(peer in (self._gateways or ()) for peer in replica.ranks):
                    self._cut_plan(reason)
        if failures and not self.replicas and not self.whole:
            raise PeerError("; ".join(dict.fromkeys(self.failures)))

    def _hear(self, peers: list[Peer], kind: type[M]) -> dict[Peer, M]:
        answers: dict[Peer, M] = {}
        failures: dict[Peer, str] = {}
        waiting, trainers = list(peers), peers is self.trainers

        def done() -> bool | None:
            for peer in list(waiting):
                answer = self._board.poll(peer, m.Stranded if isinstance(peer.head(), m.Stranded) else kind)
                if answer is None:
                    continue
                waiting.remove(peer)
                if isinstance(answer, str) and trainers:
                    raise PeerError(answer)
                if isinstance(answer, str):
                    failures[peer] = answer
                    if peer in (self._gateways or ()):
                        self._cut_plan(answer)
                else:
                    self._note(peer, answer)
                    if isinstance(answer, kind):
                        answers[peer] = answer
            if not trainers and waiting:  # a replica that has been given up on won't answer
                present = set(self.engines())
                waiting[:] = [peer for peer in waiting if peer in present]
            self._watch()
            return None if waiting else True

        self._board.wait(done)
        self.fail(failures)
        return answers

    def _note(self, peer: Peer | None, answer: m.Message) -> None:
        if isinstance(answer, m.Stranded):
            if peer is not None:
                self.stranded[peer] = answer
            # A ring that can't be mapped holds up nobody, and other readers may have the same to say.
            if answer.scope is None:
                self._cut_plan(answer.reason)
            self.setback = self.setback or answer.reason
        elif isinstance(answer, m.Bundles | m.Planned | m.Sent) and answer.lost:
            self.fail({self.readers[reader]: why for reader, why in answer.lost.items()})

    def _watch(self) -> None:
        """Look ahead for a gateway's failure, since those whom we are waiting for may be waiting for it."""
        if self._gateways is None or self._cut or time.monotonic() < self._next_watch:
            return
        self._next_watch = time.monotonic() + _WATCH_SECONDS
        for peer in self._gateways:
            if reason := self._board.trouble(peer):
                self._cut_plan(reason)
        for peer in self.trainers + self.engines():
            if isinstance(head := peer.head(), m.Stranded) and head.scope is None:
                self._cut_plan(head.reason)

    def _interrupt(self) -> None:
        self._watch()
        if self._cut:
            raise Severed(self.setback or "")

    def _cut_plan(self, reason: str) -> None:
        self.setback = self.setback or reason
        if not self._cut:
            self._cut = True
            for peer in self.trainers + self.engines():
                peer.send(m.Cut(reason))
