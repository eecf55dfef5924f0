"""Trainer rank 0 leads a sync through the phases that control/messages.py lists.

If a replica fails, the others go on to commit, and the trainer then raises.
"""

import secrets
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import msgspec

from changeover.control import messages as m
from changeover.control.membership import Meeting, Roster
from changeover.control.peer import Peer
from changeover.control.schedules import Schedules
from changeover.control.session import Conference
from changeover.control.switchboard import PeerError, Switchboard, reason_for
from changeover.errors import ChangeoverError
from changeover.plan.coverage import prove_used
from changeover.plan.feeds import Network, Scope, Seat, share_rings
from changeover.plan.manifest import Manifest, check_replicas
from changeover.plan.scales import Exchange
from changeover.progress import progress
from changeover.sync.trainer_rank import TrainerRank

_TRIES = 2
"""Plans in a row that may be cut, while no rank is found to blame."""


@dataclass
class _Plan:
    trainers: list[Peer]
    readers: dict[Peer, int]
    gateways: list[Peer] | None = None
    exchange: Exchange | None = None
    merges: bool = False
    name: str = field(default_factory=lambda: secrets.token_hex(8))


class Leader:
    def __init__(self, own: TrainerRank, board: Switchboard, roster: Roster, verify: bool) -> None:
        self._own, self._board, self.roster, self._verify = own, board, roster, verify
        self._version = 0
        self._current: _Plan | None = None
        self._scopes: WeakKeyDictionary[Peer, Scope] = WeakKeyDictionary()

    def send(self, version: int | None) -> m.Finish:
        meeting = self.roster.meet()
        ranks = Conference(self._own.answer, self._board, meeting)
        self._board.vital, self._board.referee = meeting.trainers, True
        try:
            progress()
            finish = self._sync(ranks, self._agree(version, meeting))
        except BaseException as error:
            reason = reason_for(error, "trainer rank 0")
            self._current = None
            for peer in ranks.trainers + [peer for r in ranks.replicas + ranks.whole for peer in r.ranks]:
                peer.send(m.Failed(reason))
            raise
        finally:
            self._board.vital, self._board.referee = [], False
        for peer in ranks.trainers:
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

    def _sync(self, ranks: Conference, version: int) -> m.Finish:
        ranks.tell_engines(lambda _: m.Begin())
        checks = ranks.ask_trainers(lambda _: m.Begin(), m.Checked)
        checks += ranks.hear_engines(m.Checked).values()
        plan = self._current
        same_ranks = plan and plan.readers.keys() == set(ranks.engines()) and plan.trainers == ranks.trainers
        if not same_ranks or any(check.changed for check in checks):
            self._current = None
        written = self._deliver(ranks)

        # From here on the weights are whole, and nothing that befalls a trainer rank can change that.
        self._board.vital = []
        committing, ranks.whole = ranks.whole, []
        peers = [peer for replica in committing for peer in replica.ranks]
        for peer in peers:
            peer.send(m.Commit(version))
        self._version = version
        _, unconfirmed = self._board.gather(peers, m.Committed)
        if ranks.failures or unconfirmed:
            good = [str(replica) for replica in committing if unconfirmed.keys().isdisjoint(replica.ranks)]
            outcome = f" (version {version} was committed by {', '.join(good)})" if good else ""
            raise PeerError("; ".join([*ranks.failures, *unconfirmed.values()]) + outcome)
        routes: Counter[str] = Counter()
        for report in written:
            routes.update(report.routes)
        planned = plan is None or self._current is not plan
        fallback, skipped = sum(r.fallback for r in written), sum(r.skipped_bytes for r in written)
        return m.Finish(version, dict(routes), fallback, planned, skipped)

    def _deliver(self, ranks: Conference) -> list[m.Written]:
        """Until every replica is whole or has failed."""
        written: list[m.Written] = []
        tries = 0
        while ranks.replicas:
            replicas = len(ranks.replicas)
            if self._current is None:
                self._current = self._plan(ranks)
            else:
                ranks.readers = {number: peer for peer, number in self._current.readers.items()}
                ranks.depend_on(self._current.gateways)
            if ranks.setback is None:
                written += self._write(ranks, self._current)
            if ranks.setback is not None:
                self._current = None
                tries = 0 if self._narrow(ranks) or len(ranks.replicas) < replicas else tries + 1
            if tries == _TRIES:
                remedy = "see that all hosts can reach each other on any port, and which interface is used"
                ranks.fail(dict.fromkeys(ranks.engines(), f"{ranks.setback}; {remedy}"))
        return written

    def _narrow(self, ranks: Conference) -> bool:
        """Whether any reader has said anew that there are rings which it can't map."""
        narrower = {
            peer: answer.scope
            for peer, answer in ranks.stranded.items()
            if answer.scope is not None and answer.scope > self._scopes.get(peer, Scope.HOST)
        }
        self._scopes.update(narrower)
        return bool(narrower)

    def _write(self, ranks: Conference, plan: _Plan) -> list[m.Written]:
        if plan.merges or plan.exchange:
            measured = ranks.ask_trainers(lambda _: m.Measure(), m.Maxima)
        if plan.exchange and ranks.setback is None:
            maxima = plan.exchange.combine([answer.maxima for answer in measured])
            ranks.ask_trainers(lambda rank: m.Maxima(maxima[rank]), m.Planned)
        if ranks.setback is not None:  # a rank that is stranded has let go of what Go would read
            return []
        go = m.Go([plan.readers[peer] for peer in ranks.engines()])
        ranks.tell_engines(lambda _: go)
        ranks.ask_trainers(lambda _: go, m.Sent)
        written = ranks.hear_engines(m.Written)
        whole = [replica for replica in ranks.replicas if all(peer in written for peer in replica.ranks)]
        ranks.replicas = [replica for replica in ranks.replicas if replica not in whole]
        ranks.whole += whole
        return [written[peer] for replica in whole for peer in replica.ranks]

    def _plan(self, ranks: Conference) -> _Plan:
        """It isn't complete if there has been a setback."""
        plan = _Plan(ranks.trainers, {peer: number for number, peer in enumerate(ranks.engines())})
        ranks.readers = dict(enumerate(plan.readers))
        ranks.depend_on(None)
        describe = m.Describe(self._verify and bool(ranks.trainers))
        offers = ranks.ask_trainers(lambda _: describe, m.Offer)
        needs = self._needs(ranks, plan, offers)
        names = {number: peer.name for peer, number in plan.readers.items()}
        schedules = Schedules(plan.name, offers, {plan.readers[p]: needs[p] for p in ranks.engines()}, names)

        feeds = []
        if any(lane.fed for lane in schedules.lanes):
            network = self._network(ranks, plan, offers, needs)
            pooled = ranks.ask_trainers(lambda rank: schedules.pool(rank, network.pools(rank)), m.Bundles)
            feeds = self._network(ranks, plan, offers, needs).feeds([answer.bundles for answer in pooled])
            schedules.keep({plan.readers[peer] for peer in ranks.engines()})
            gateways = {feed.gateway - len(offers) for feed in feeds}
            plan.gateways = [peer for peer, number in plan.readers.items() if number in gateways]
            ranks.depend_on(plan.gateways)
        schedules.arrange(*share_rings(schedules.lanes, feeds, [offer.staging_bytes for offer in offers]))
        ranks.tell_engines(lambda peer: schedules.of(len(offers) + plan.readers[peer], self._verify))
        ranks.ask_trainers(lambda rank: schedules.of(rank, self._verify), m.Planned)
        ranks.hear_engines(m.Planned)
        if feeds:
            _form_groups(ranks)
        return plan

    def _needs(self, ranks: Conference, plan: _Plan, offers: list[m.Offer]) -> dict[Peer, m.Needs]:
        encoded = msgspec.Raw(m.encode(offers))
        manifest = Manifest.of([offer.layout for offer in offers])
        check_replicas([offer.samples for offer in offers])
        homes = {peer: peer.hello.host if peer.hello else "" for peer in ranks.engines()}
        hosts = {
            host: n
            for n, host in enumerate(dict.fromkeys([*(o.contact.host for o in offers), *homes.values()]))
        }
        ranks.tell_engines(lambda peer: m.Offers(plan.name, plan.readers[peer], hosts[homes[peer]], encoded))
        needs = ranks.hear_engines(m.Needs)
        unused = {}
        for replica in ranks.replicas:
            progress()
            try:
                prove_used(manifest, (needs[peer].taken for peer in replica.ranks))
            except ChangeoverError as error:
                unused[replica.ranks[0]] = str(error) if replica.name is None else f"{replica}: {error}"
        ranks.fail(unused)
        layouts, wanted = (
            [offer.layout for offer in offers],
            (needs[peer].measured for peer in ranks.engines()),
        )
        plan.merges, plan.exchange = bool(manifest.adapted), Exchange.of(manifest, layouts, wanted)
        if exchange := plan.exchange:
            ranks.ask_trainers(lambda rank: m.Surveyed(exchange.surveys[rank]), m.Planned)
        return needs

    def _network(
        self, ranks: Conference, plan: _Plan, offers: list[m.Offer], needs: dict[Peer, m.Needs]
    ) -> Network:
        """Of the engine ranks that are still in the sync."""
        readers = {
            plan.readers[peer]: Seat(
                needs[peer].contact.host, needs[peer].gpu, self._scopes.get(peer, Scope.HOST)
            )
            for peer in ranks.engines()
        }
        lanes = [lane for peer in ranks.engines() for lane in needs[peer].lanes]
        return Network([Seat(offer.contact.host, offer.gpu) for offer in offers], readers, lanes)


def _form_groups(ranks: Conference) -> None:
    """Pass on the members' keys until all have joined. Each has a deadline for that."""
    keys = m.Keys({})
    while ranks.replicas and ranks.setback is None and not keys.joined:
        ranks.tell_engines(lambda _: keys)  # noqa: B023
        answers = ranks.ask_trainers(lambda _: keys, m.Keys)  # noqa: B023
        answers += ranks.hear_engines(m.Keys).values()
        news = {key: value for answer in answers for key, value in answer.keys.items()}
        keys = m.Keys(news, all(answer.joined for answer in answers))
