"""Trainer rank 0 takes every rank through a sync: prepare, transfer, commit. See messages.py for the rounds.

If a replica fails, the others go on to commit, and the trainer then raises. This file knows neither sockets
nor tensors: it has a `Waits` for the former, and `own` answers for the latter as any other rank does.
"""

from collections import defaultdict
from dataclasses import replace
from weakref import WeakKeyDictionary

from changeover.control import messages as m
from changeover.control.membership import Meeting, Membership
from changeover.control.network import Peer
from changeover.control.planning import Plan, Planning
from changeover.control.session import Answer, Session
from changeover.control.waits import PeerError, Waits, fault_of
from changeover.errors import Fault, MismatchError, some
from changeover.plan.feeds import Scope

_TRIES = 2
"""Plans in a row that may be cut, while no rank is found to blame."""


class Coordinator:
    def __init__(self, waits: Waits, membership: Membership, verify: bool, finite_only: bool = False) -> None:
        self._finite_only = finite_only
        self._waits, self.membership, self._verify = waits, membership, verify
        self._version = 0
        self._plan: Plan | None = None
        self._scopes: WeakKeyDictionary[Peer, Scope] = WeakKeyDictionary()

    def sync(self, version: int | None, own: Answer) -> m.Finish:
        meeting, waits, before = self.membership.meet(), self._waits, self._plan
        session = Session(own, waits, meeting)
        try:
            with waits.depending_on(meeting.trainers, referee=True):
                waits.progress()
                version = self._agree(version, meeting)
                self._check(session)
                written = self._deliver(session)
            # From here on the weights are whole, and nothing that befalls a trainer rank can change that.
            self._commit(session, version)
        except BaseException as error:
            self._plan = None
            fault = replace(fault_of(error, waits.name), engine_serves=not session.broken)
            engines = [peer for replica in session.replicas + session.whole for peer in replica.ranks]
            waits.network.broadcast(session.trainers + engines, m.Failed(fault))
            if isinstance(error, Exception):
                raise PeerError(fault) from (None if isinstance(error, PeerError) else error)
            raise
        finish = m.Finish(version, self._plan is not before or before is None, _total(written))
        waits.network.broadcast(session.trainers, finish)
        return finish

    def _agree(self, version: int | None, meeting: Meeting) -> int:
        for rank, theirs in enumerate(meeting.versions, 1):
            if theirs != version:
                text = f"trainer rank 0 sends version={version} and rank {rank} version={theirs}"
                error = MismatchError(f"{text}; pass the same on every rank", ranks=[f"trainer rank {rank}"])
                raise PeerError(Fault.of(error))
        return self._version + 1 if version is None else version

    def _check(self, session: Session) -> None:
        checks = session.ask_all(m.Check(self._verify and bool(session.trainers)), m.Checked)
        samples = {check.samples for check in checks if check.samples}
        drifted = len(dict(samples)) < len(samples)  # planning then names the tensor
        checks += session.hear_engines(m.Checked).values()
        if drifted or not self._suits(session) or any([check.changed for check in checks]):  # noqa: C419
            self._plan = None

    def _suits(self, session: Session) -> bool:
        """A plan also does for some of its readers, if the others were left out on purpose and may be
        back."""
        plan, present = self._plan, set(session.engines())
        if plan is None or plan.trainers != session.trainers or not present.issubset(plan.readers):
            return False
        if not (missing := set(plan.readers) - present):
            return True
        needed = any(not missing.isdisjoint(plan.needs.get(peer, ())) for peer in present)
        return self.membership.chosen is not None and not needed and not any(peer.gone for peer in missing)

    def _deliver(self, session: Session) -> list[m.Written]:
        """Until every replica is whole or has failed."""
        written: list[m.Written] = []
        tries = 0
        while session.replicas:
            replicas = len(session.replicas)
            plan = self._prepare(session)
            if session.setback is None:  # a rank that is stranded has let go of what a transfer would read
                written += self._transfer(session, plan)
            if session.setback is not None:
                self._plan = None
                tries = 0 if self._narrow(session) or len(session.replicas) < replicas else tries + 1
                if tries == _TRIES:
                    remedy = (
                        "see that all hosts can reach each other on any port, and which interface is used"
                    )
                    fault = replace(session.setback, message=f"{session.setback.message}; {remedy}")
                    session.fail(dict.fromkeys(session.engines(), fault))
        return written

    def _prepare(self, session: Session) -> Plan:
        """All that comes before the first write."""
        if (plan := self._plan) is None:
            plan = self._plan = Planning(session, self._verify, self._scopes, self._finite_only).run()
        else:
            session.follow(plan.readers, plan.gateways and plan.gateways.intersection(session.engines()))
        if (plan.merges or plan.exchange) and session.setback is None:
            measured = session.ask_trainers(m.Measure(), m.Maxima)
            if plan.exchange and session.setback is None:
                maxima = plan.exchange.combine([answer.maxima for answer in measured])
                session.ask_trainers(lambda rank: m.Maxima(maxima[rank]), m.Done)
        return plan

    def _transfer(self, session: Session, plan: Plan) -> list[m.Written]:
        present = set(session.engines())
        session.broken.update(session.replicas)
        session.ask_all(m.Transfer([n for n, peer in enumerate(plan.readers) if peer not in present]), m.Sent)
        written = session.hear_engines(m.Written)
        whole = {replica: None for replica in session.replicas if written.keys() >= set(replica.ranks)}
        session.replicas = [replica for replica in session.replicas if replica not in whole]
        session.whole += whole
        return [written[peer] for replica in whole for peer in replica.ranks]

    def _commit(self, session: Session, version: int) -> None:
        self._waits.begin("commit")
        committing, session.whole, self._version = session.whole, [], version
        peers = [peer for replica in committing for peer in replica.ranks]
        self._waits.network.broadcast(peers, m.Commit(version))
        _, unconfirmed = self._waits.gather(peers, m.Committed)
        if session.faults or unconfirmed:
            good = [replica for replica in committing if unconfirmed.keys().isdisjoint(replica.ranks)]
            session.broken.difference_update(good)
            fault = Fault.joined([*session.faults, *unconfirmed.values()])
            outcome = f" (version {version} was committed by {some(list(map(str, good)))})" if good else ""
            raise PeerError(replace(fault, message=fault.message + outcome))

    def _narrow(self, session: Session) -> bool:
        """Whether any reader has said anew that there are rings which it can't map."""
        narrower = {
            peer: answer.scope
            for peer, answer in session.stranded.items()
            if answer.scope is not None and answer.scope > self._scopes.get(peer, Scope.HOST)
        }
        self._scopes.update(narrower)
        return bool(narrower)


def _total(written: list[m.Written]) -> m.Written:
    routes: dict[str, int] = defaultdict(int)
    for one in written:
        for route, nbytes in one.routes.items():
            routes[route] += nbytes
    named = tuple(dict.fromkeys([name for one in written for name in one.nonfinite]))[: m.MAX_NAMED]
    fallback, skipped = sum([w.fallback for w in written]), sum([w.skipped_bytes for w in written])
    return m.Written(dict(routes), fallback, skipped, named, sum([w.wire_bytes for w in written]))
