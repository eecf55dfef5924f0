"""Trainer rank 0 leads a sync through the phases that transport/messages.py lists.

A trainer rank's failure ends the sync for everyone. An engine rank's ends it for its replica; the other
replicas go on to commit, and the trainer then raises.
"""

import secrets
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import msgspec

from changeover.errors import ChangeoverError
from changeover.plan.coverage import prove_used
from changeover.plan.manifest import Manifest, check_replicas
from changeover.plan.routes import relay_ranks, share_rings
from changeover.sync.roster import Meeting, Replica, Roster
from changeover.sync.trainer import TrainerRank
from changeover.transport import messages as m
from changeover.transport.peer import Peer
from changeover.transport.switchboard import PeerError, Switchboard, reason_for

M = TypeVar("M", bound=m.Message)


class Leader:
    def __init__(self, own: TrainerRank, board: Switchboard, roster: Roster, verify: bool) -> None:
        self._own, self._board, self._roster, self._verify = own, board, roster, verify
        self._version = 0
        self._readers: dict[Peer, int] = {}
        """The engine ranks in the current plan, and their numbers. Empty if there is no plan."""
        self._planned_trainers: list[Peer] = []
        self._trainers: list[Peer] = []
        self._replicas: list[Replica] = []
        self._failures: list[str] = []

    def send(self, version: int | None) -> m.Finish:
        meeting = self._roster.meet()
        self._trainers, self._replicas, self._failures = meeting.trainers, meeting.replicas, meeting.absences
        self._board.vital = meeting.trainers
        try:
            finish = self._sync(self._agree(version, meeting))
        except BaseException as error:
            reason = reason_for(error, "trainer rank 0")
            self._readers = {}
            for peer in self._trainers + self._engines():
                peer.send(m.Failed(reason))
            raise
        finally:
            self._board.vital = []
        for peer in self._trainers:
            peer.send(finish)
        return finish

    def _agree(self, version: int | None, meeting: Meeting) -> int:
        for rank, theirs in enumerate(meeting.versions, 1):
            if theirs != version:
                raise PeerError(
                    f"trainer rank 0 sends version={version} and rank {rank} version={theirs}; "
                    "pass the same on every rank"
                )
        return self._version + 1 if version is None else version

    def _sync(self, version: int) -> m.Finish:
        self._tell_engines(lambda _: m.Begin())
        checks = self._ask_trainers(m.Begin(), m.Checked) + list(self._hear_engines(m.Checked).values())
        same_ranks = self._readers.keys() == set(self._engines()) and self._trainers == self._planned_trainers
        planned = not same_ranks or any(check.changed for check in checks)
        if planned:
            self._plan()

        go = m.Go([self._readers[peer] for peer in self._engines()])
        self._tell_engines(lambda _: go)
        lost = {reader: why for sent in self._ask_trainers(go, m.Sent) for reader, why in sent.lost.items()}
        self._fail({peer: lost[reader] for peer, reader in self._readers.items() if reader in lost})
        written = self._hear_engines(m.Written)

        # From here on the weights are whole, and nothing that befalls a trainer rank can change that.
        self._board.vital = []
        self._tell_engines(lambda _: m.Commit(version))
        committing, self._replicas = self._replicas, []
        self._version = version
        _, unconfirmed = self._board.gather((peer for r in committing for peer in r.ranks), m.Committed)
        if self._failures or unconfirmed:
            good = [str(replica) for replica in committing if unconfirmed.keys().isdisjoint(replica.ranks)]
            outcome = f" (version {version} was committed by {', '.join(good)})" if good else ""
            raise PeerError("; ".join([*self._failures, *unconfirmed.values()]) + outcome)
        routes: Counter[str] = Counter()
        for report in written.values():
            routes.update(report.routes)
        return m.Finish(version, dict(routes), sum(report.fallback for report in written.values()), planned)

    def _plan(self) -> None:
        self._readers = {peer: number for number, peer in enumerate(self._engines())}
        self._planned_trainers = self._trainers
        offers = self._ask_trainers(m.Describe(self._verify and bool(self._trainers)), m.Offer)
        plan, encoded = secrets.token_hex(8), msgspec.Raw(m.encode(offers))
        manifest = Manifest.of([offer.layout for offer in offers])
        check_replicas([offer.samples for offer in offers])
        self._tell_engines(lambda peer: m.Offers(plan, self._readers[peer], encoded))
        needs = self._hear_engines(m.Needs)
        unused = {}
        for replica in self._replicas:
            self._board.tick()
            try:
                prove_used(manifest, (needs[peer].taken for peer in replica.ranks))
            except ChangeoverError as error:
                unused[replica.ranks[0]] = str(error) if replica.name is None else f"{replica}: {error}"
        self._fail(unused)

        wanted = [lane for peer in self._engines() for lane in needs[peer].lanes]
        lanes = share_rings(wanted, [offer.staging_bytes for offer in offers])
        relayed = any(lane.route == "relay" for lane in lanes)
        relays = sorted(relay_ranks([offer.relay for offer in offers])) if relayed else []
        names = {number: peer.name for peer, number in self._readers.items()}
        self._tell_engines(
            lambda peer: m.Schedule(
                plan, [lane for lane in lanes if lane.reader == self._readers[peer]], {}, [], self._verify
            )
        )
        self._ask_trainers(m.Schedule(plan, lanes, names, relays, self._verify), m.Planned)
        self._hear_engines(m.Planned)

    def _engines(self) -> list[Peer]:
        return [peer for replica in self._replicas for peer in replica.ranks]

    def _tell_engines(self, message: Callable[[Peer], m.Message]) -> None:
        for peer in self._engines():
            peer.send(message(peer))

    def _hear_engines(self, kind: type[M]) -> dict[Peer, M]:
        answers, failures = self._board.gather(self._engines(), kind)
        self._fail(failures)
        return answers

    def _ask_trainers(self, request: m.Message, kind: type[M]) -> list[M]:
        for peer in self._trainers:
            peer.send(request)
        own = self._own.answer(request)
        assert isinstance(own, kind)
        return [own, *(self._board.expect(peer, kind) for peer in self._trainers)]

    def _fail(self, failures: dict[Peer, str]) -> None:
        """Take these ranks' replicas out of the sync, and tell all their ranks why."""
        if not failures:
            return
        for replica in list(self._replicas):
            if reason := next((why for peer, why in failures.items() if peer in replica.ranks), None):
                self._replicas.remove(replica)
                self._failures.append(reason)
                # The next sync waits for a replica that failed, but not for one that fell silent.
                replica.member = not any(
                    self._board.silent(peer) for peer in replica.ranks if peer in failures
                )
                for peer in replica.ranks:
                    peer.send(m.Failed(reason))
        if not self._replicas:
            raise PeerError("; ".join(dict.fromkeys(self._failures)))
