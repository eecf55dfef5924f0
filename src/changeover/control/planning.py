"""The rounds of messages that make a plan. What is decided in them is decided in `changeover.plan`.

The coordinator never sees a copy. Engine ranks plan their own from one catalogue of the trainer's shards, and
trainer ranks arrange their own streams. It proves that everything is taken, and sizes the rings.
"""

import logging
import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from changeover.control import messages as m
from changeover.control.network import Peer
from changeover.control.session import Session
from changeover.errors import ChangeoverError, Fault, UnsupportedError
from changeover.plan.catalogue import pack
from changeover.plan.coverage import prove_used
from changeover.plan.feeds import Placement, Scope, needs_rails, owners
from changeover.plan.manifest import Manifest, check_replicas
from changeover.plan.scales import Exchange
from changeover.plan.schedule import Timetable
from changeover.plan.stream import Stream
from changeover.progress import progress

_log = logging.getLogger("changeover")


@dataclass
class Plan:
    """What the coordinator keeps of one."""

    trainers: list[Peer]
    readers: list[Peer]
    gateways: set[Peer] | None = None
    needs: dict[Peer, set[Peer]] = field(default_factory=dict)
    """The readers that are each reader's gateways."""
    exchange: Exchange | None = None
    merges: bool = False
    name: str = field(default_factory=lambda: secrets.token_hex(8))


class Planning:
    def __init__(
        self, session: Session, verify: bool, scopes: Mapping[Peer, Scope], finite_only: bool
    ) -> None:
        self._session, self._verify, self._scopes, self._finite_only = session, verify, scopes, finite_only
        self._plan = Plan(session.trainers, session.engines())
        self._numbers = {peer: number for number, peer in enumerate(self._plan.readers)}

    def run(self) -> Plan:
        """The plan isn't complete if the session has had a setback."""
        session, plan = self._session, self._plan
        session.follow(plan.readers, None)
        shards = session.ask_trainers(m.Describe(), m.ShardMetadata)
        manifest = Manifest.of([one.layout for one in shards])
        check_replicas([one.samples for one in shards])
        self._publish(manifest, shards)
        reads = session.hear_engines(m.ReadPlan)
        self._prove(manifest, reads)
        self._survey(manifest, reads)
        self._introduce(shards, reads)
        self._schedule(shards, reads)
        return plan

    def _publish(self, manifest: Manifest, shards: list[m.ShardMetadata]) -> None:
        catalogue = pack(manifest, [one.holder for one in shards], [one.digests for one in shards])
        figures = len(manifest.tensors), len(shards), len(self._numbers)
        _log.info("trainer rank 0: planning %d tensors, from %d trainer ranks to %d engine ranks", *figures)
        far = [m.Contact(ip=one.contact.ip, port=one.contact.port) for one in shards]
        relays = set(owners([one.neighbour.gpu for one in shards]).values())
        hosts: dict[str, tuple[list[int], dict[Peer, str]]] = defaultdict(lambda: ([], {}))
        for rank, one in enumerate(shards):
            hosts[one.contact.host][0].append(rank)
        for peer in self._numbers:
            assert peer.hello is not None
            hosts[peer.hello.host][1][peer] = peer.hello.endpoint
        for number, (ranks, peers) in enumerate(hosts.values()):
            if peers:
                progress()
                contacts, neighbours = list(far), {}
                for rank in ranks:
                    contacts[rank], found = shards[rank].contact, shards[rank].neighbour
                    neighbours[rank] = found if rank in relays else replace(found, gpu=None)
                readers = {endpoint: (self._numbers[peer], peer.name) for peer, endpoint in peers.items()}
                request = m.Plan(self._plan.name, number, readers, catalogue, contacts, neighbours)
                next(iter(peers)).network.broadcast(peers, request)

    def _prove(self, manifest: Manifest, reads: Mapping[Peer, m.ReadPlan]) -> None:
        """Replicas that take the same share one proof."""
        faults, proven = {}, []
        for replica in self._session.replicas:
            progress()
            if (taken := [reads[peer].taken for peer in replica.ranks]) not in proven:
                try:
                    prove_used(manifest, taken)
                    proven.append(taken)
                except ChangeoverError as error:
                    named = error.saying(f"{replica}, with {len(replica.ranks)} of its ranks here: {error}")
                    faults[replica.ranks[0]] = Fault.of(named)
        self._session.fail(faults)

    def _survey(self, manifest: Manifest, reads: Mapping[Peer, m.ReadPlan]) -> None:
        session, self._plan.merges = self._session, bool(manifest.adapted)
        if asking := [peer for peer in session.engines() if reads[peer].measured]:
            name = reads[asking[0]].format or ""
            text = f"another engine is quantised as {name}; give each format a Sender of its own"
            session.fail(
                {p: Fault.of(UnsupportedError(text)).on(p.name) for p in asking if reads[p].format != name}
            )
            exchange = self._plan.exchange = Exchange.of(
                manifest, len(session.trainers) + 1, name, (reads[p].measured for p in session.engines())
            )
            session.ask_trainers(lambda rank: m.Survey(exchange.blocks[rank]), m.Done)

    def _introduce(self, shards: list[m.ShardMetadata], reads: Mapping[Peer, m.ReadPlan]) -> None:
        readers: list[dict[str, list[int]]] = [defaultdict(list) for _ in shards]
        for peer in self._session.engines():
            progress()
            for transport, ranks in reads[peer].sources.items():
                for rank in ranks:
                    readers[rank][transport].append(self._numbers[peer])
        name = self._plan.name
        self._session.ask_trainers(lambda n: m.Listen(name, readers[n], m.digest(shards[n].layout)), m.Done)

    def _schedule(self, shards: list[m.ShardMetadata], reads: Mapping[Peer, m.ReadPlan]) -> None:
        session, plan = self._session, self._plan
        present = {self._numbers[peer]: peer for peer in session.engines()}
        trainers = [Placement(one.contact.host, one.neighbour.gpu, cumem=one.contact.cumem) for one in shards]
        readers = {
            number: Placement(
                reads[peer].contact.host,
                reads[peer].gpu,
                self._scopes.get(peer, Scope.HOST),
                reads[peer].contact.cumem,
            )
            for number, peer in present.items()
        }
        rails = needs_rails(trainers, readers, {number: reads[peer].fed for number, peer in present.items()})
        demands = session.ask_trainers(m.Arrange(trainers, readers, rails), m.Demands)
        _warn_of_gloo([stream for one in demands for stream in one.streams], readers)
        table = Timetable([one.streams for one in demands], [one.staging_bytes for one in shards])
        if table.incoming:
            plan.gateways = {present[node - len(shards)] for node in table.incoming if node >= len(shards)}
            session.follow(plan.readers, plan.gateways)
            for number, nodes in table.gateways.items():
                plan.needs[plan.readers[number]] = {
                    plan.readers[n - len(shards)] for n in nodes if n >= len(shards)
                }
        contacts = [(f"trainer rank {rank}", one.contact) for rank, one in enumerate(shards)]
        contacts += [
            (peer.name, reads[peer].contact if peer in reads else m.Contact()) for peer in plan.readers
        ]

        def schedule(node: int) -> m.Schedule:
            progress()
            return m.Schedule(
                verify=self._verify,
                finite_only=self._finite_only,
                trainers=len(shards),
                node=node,
                streams=table.demanded[node] if node < len(shards) else [],
                incoming=table.incoming.get(node, []),
                subscribers=sorted(table.subscribers.get(node, ())),
                groups=table.groups_of(node),
                gateways={
                    other: contacts[other] for other in sorted(table.gateways.get(node - len(shards), ()))
                },
            )

        for number, peer in present.items():
            peer.send(schedule(len(shards) + number))
        session.ask_trainers(schedule, m.Done)
        session.hear_engines(m.Done)
        # Pass on the members' keys until all have joined their process groups. Each has a deadline for that.
        keys = m.Keys({}, joined=not table.incoming)
        while session.replicas and session.setback is None and not keys.joined:
            answers = session.ask_all(keys, m.Keys) + list(session.hear_engines(m.Keys).values())
            news = {key: value for answer in answers for key, value in answer.keys.items()}
            keys = m.Keys(news, all(answer.joined for answer in answers))


def _warn_of_gloo(streams: list[Stream], readers: Mapping[int, Placement]) -> None:
    slow = (s for s in streams if s.fed and s.medium == "host" and any(readers[n].gpu for n in s.readers))
    if nbytes := sum(stream.nbytes for stream in slow):
        _log.warning(
            "%.2f GB of each sync will reach GPUs over gloo, which is far slower than NCCL. The usual cause "
            "is a "
            "trainer whose parameters are offloaded to the host; load them before the sync. Others are ranks "
            "that share a GPU, and processes on one host that differ in NCCL_CUMEM_ENABLE.",
            nbytes / 1e9,
        )
