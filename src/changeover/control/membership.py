"""Who takes part in a sync. The coordinator meets the trainer's ranks and the engines' replicas here."""

from collections.abc import Set
from dataclasses import dataclass, field

from changeover.control.messages import PROTOCOL, Failed, Hello, Ready, Reroute
from changeover.control.network import Peer
from changeover.control.waits import PeerError, Waits
from changeover.errors import ChangeoverError, Fault, MismatchError, PeerLostError, some

MAX_DIRECT_RANKS = 64
"""In a job with more, ranks connect through their hosts' relays."""
_HANDSHAKE_SECONDS = 0.5
_REROUTE_SECONDS = 3
"""How long a meeting waits for a newcomer who was in time, but has yet to show the token or find its
relay."""


@dataclass(eq=False)
class Replica:
    """Engine ranks that commit or fail together."""

    name: str | None
    size: int | None = None
    declared: int | None = None
    """Its `replica_size`. Without one, `size` is what it had in its last sync."""
    ranks: list[Peer] = field(default_factory=list)
    member: bool = False
    """It has been in a sync, so the next one waits for it."""
    departed: list[Peer] = field(default_factory=list)

    def __str__(self) -> str:
        return "the engine" if self.name is None else f"replica {self.name!r}"


@dataclass
class Meeting:
    trainers: list[Peer]
    """Ranks 1 and up, in order."""
    versions: list[int | None]
    replicas: list[Replica]
    broken: list[Replica]
    """Those of them that an earlier sync left half written."""
    absences: list[Fault]
    """Why each replica that was waited for is missing."""


def _admit(peer: Peer) -> Ready:
    assert peer.ready is not None
    (peer.turn, ready), peer.ready = peer.ready, None
    return ready


class Membership:
    def __init__(
        self, waits: Waits, ranks: int, receivers: int, address: str, token: tuple[bool, str] = (False, "")
    ) -> None:
        self._token = token
        self._waits, self._network, self._ranks, self._address = waits, waits.network, ranks, address
        self._trainers: dict[int, Peer] = {}
        self._replicas: dict[str | None, Replica] = {}
        self._known: dict[Peer, Hello] = {}
        self._endpoints: dict[str, Peer] = {}
        self._mixed: set[Replica] = set()
        """Those that have gained a rank since their ranks were last compared."""
        self._rerouted: dict[str, float] = {}
        self.chosen: Set[str] | None = None
        self.expect(receivers)

    def expect(self, receivers: int) -> None:
        """How many must come to the next meeting. After that, one whole replica is enough."""
        self._receivers, self._expected, self.chosen = receivers, receivers, None
        for replica in self._replicas.values():
            replica.member = False

    def choose(self, names: Set[str]) -> None:
        """From now on, meetings are of these replicas, and wait for each. Others are left as they are."""
        self.chosen, self._receivers = names, 1
        self._replicas = {name: replica for name, replica in self._replicas.items() if replica.ranks}
        for name in names:
            self._replicas.setdefault(name, Replica(name))
        for replica in self._replicas.values():
            replica.member = replica.name in names

    def meet(self) -> Meeting:
        present, self._rerouted = self._wait(), {}
        late = [r for r in self._replicas.values() if r.member and r not in present]
        absences = [self._absence(replica) for replica in late]
        faults = self._absent_trainers()
        if not faults and sum(len(replica.ranks) for replica in present) < self._receivers:
            faults = absences or [self._shortfall()]
        for replica, fault in zip(late, absences, strict=True):
            replica.member = False
            self._refuse(replica.ranks, fault)
        if faults:
            self._refuse(list(self._known), Fault.joined(faults))
            self._trainers = {rank: peer for rank, peer in self._trainers.items() if not peer.gone}
            raise PeerError(Fault.joined(faults))

        trainers = [self._trainers[rank] for rank in range(1, self._ranks)]
        versions = [_admit(peer).version for peer in trainers]
        broken = [replica for replica in present if any([_admit(peer).broken for peer in replica.ranks])]  # noqa: C419
        for replica in present:
            replica.member, replica.size, replica.departed = True, len(replica.ranks), []
        self._receivers, self._network.refusals = 1, 0
        return Meeting(trainers, versions, list(present), broken, absences)

    def _wait(self) -> dict[Replica, None]:
        """For everyone who is expected, as long as somebody new keeps arriving. Returns the whole
        replicas."""
        waits, network = self._waits, self._network
        network.pump(0)
        newcomers = [peer for peer in network.peers if peer.hello is None and peer.remote and peer.accepted]
        deadline, sweeps, arrived = waits.now() + waits.timeout, waits.sweeps, set[Peer]()
        expected = [
            *self._trainers.values(),
            *(p for r in self._replicas.values() if r.member for p in r.ranks),
        ]
        pending = set(expected)
        network.news.update(network.peers)

        def over() -> dict[Replica, None] | None:
            nonlocal deadline, sweeps
            news, now = list(network.news), waits.now()
            network.news.clear()
            if fresh := {peer for peer in news if peer.ready} - arrived:
                arrived.update(fresh)
                pending.difference_update(fresh)
                deadline = now + waits.timeout
            changed = self._update([peer for peer in news if peer.gone or peer not in self._known])
            # Thousands of ranks report one by one, so look at all only when that may end the meeting.
            if pending and not changed and sweeps == waits.sweeps:
                network.linger(len(pending))
                return None
            sweeps = waits.sweeps
            present = self._present()
            pending.intersection_update(self._known)
            everyone = all(r in present for r in self._replicas.values() if r.member)
            enough = everyone and sum(len(replica.ranks) for replica in present) >= self._receivers
            if enough and not self._late_trainers():
                shaking = (p.made + _HANDSHAKE_SECONDS for p in newcomers if not (p.gone or p in arrived))
                return present if now >= max([0, *shaking, *self._rerouted.values()]) else None
            dead = any(peer.gone for peer in self._trainers.values())
            return present if now > deadline or (dead and enough) else None

        return waits.wait(over, absent=self._awaited)

    def _present(self) -> dict[Replica, None]:
        while self._mixed:
            self._expel_leftovers(self._mixed.pop())
        present: dict[Replica, None] = {}
        for replica in list(self._replicas.values()):
            idle = [peer for peer in replica.ranks if not peer.ready]
            # With as many ranks waiting as it says it has, the others are stuck ones that have been replaced.
            if idle and replica.declared and len(replica.ranks) - len(idle) >= replica.declared:
                while idle:
                    self._remove(idle.pop())
            wanted = self.chosen is None or replica.name in self.chosen
            if wanted and not idle and len(replica.ranks) >= (replica.size or 1):
                present[replica] = None
        return present

    def _expel_leftovers(self, replica: Replica) -> None:
        """A rank that served an earlier job mustn't stand in for one of a new engine that is still
        loading."""
        hellos = {peer: self._known[peer] for peer in replica.ranks}
        if new := next((hello for hello in hellos.values() if hello.size and not hello.served), None):
            for peer, hello in hellos.items():
                if hello.served and (hello.size, hello.group) != (new.size, new.group):
                    text = (
                        f"this rank is left from an earlier job, and another engine now uses {self._address}"
                    )
                    self._refuse([peer], Fault.of(MismatchError(f"{text}; close it, or name its replica")))
                    self._remove(peer)
            replica.size = replica.declared = new.size

    def _update(self, peers: list[Peer]) -> bool:
        peers = [
            peer for peer in peers if peer.accepted and (peer.hello is None or peer.hello.role != "data")
        ]
        for peer in sorted(peers, key=lambda peer: (not peer.gone, peer.made)):
            if peer.gone:
                self._remove(peer)
            elif peer.hello is not None and peer.ready:
                self._add(peer, peer.hello)
        return bool(peers)

    def _add(self, peer: Peer, hello: Hello) -> None:
        if hello.protocol != PROTOCOL:
            text = f"the trainer speaks protocol {PROTOCOL} and this rank {hello.protocol}"
            error = MismatchError(f"{text}; install the same release of changeover on both sides")
            return self._refuse([peer], Fault.of(error))
        if (hello.token[0] or self._token[0]) and hello.token[1] != self._token[1]:
            text = f"the trainer at {self._address} has another token"
            error = MismatchError(
                f"{text}; give both sides the same token=, and each job an address of its own"
            )
            self._network.refusals += 1
            return self._refuse([peer], Fault.of(error))
        if peer.remote and not hello.direct and self._ranks + self._expected > MAX_DIRECT_RANKS:
            self._rerouted[hello.endpoint] = self._waits.now() + min(_REROUTE_SECONDS, self._waits.timeout)
            _admit(peer)
            return peer.send(Reroute())
        self._rerouted.pop(hello.endpoint, None)
        if old := self._endpoints.get(hello.endpoint):
            old.lapsed = True
            self._remove(old)
        if hello.role == "trainer":
            other = self._trainers.get(rank := hello.rank or 0)
            if hello.size != self._ranks or not 0 < rank < self._ranks or (other and not other.gone):
                text = f"another trainer is using {self._address}; give each job its own"
                return self._refuse([peer], Fault.of(ChangeoverError(text)))
            self._trainers[rank] = peer
        else:
            replica = self._replicas.setdefault(hello.replica, Replica(hello.replica))
            replica.size, replica.declared = hello.size or replica.size, hello.size
            replica.ranks.append(peer)
            replica.member |= hello.replica in (self.chosen or ())
            self._mixed.add(replica)
        peer.name, self._known[peer], self._endpoints[hello.endpoint] = hello.describe(peer.ip), hello, peer
        return None

    def _remove(self, peer: Peer) -> None:
        self._network.drop(peer)
        if (hello := self._known.pop(peer, None)) is None:
            return
        del self._endpoints[hello.endpoint]
        if hello.role == "trainer":
            if peer.lapsed and self._trainers.get(hello.rank or 0) is peer:  # only the network failed
                del self._trainers[hello.rank or 0]
            return
        replica = self._replicas[hello.replica]
        replica.ranks.remove(peer)
        replica.departed = [*replica.departed[-7:], peer]
        if replica.name in (self.chosen or ()):  # its engine has just answered, so it is connecting again
            return
        # A named replica may vanish. The one engine is waited for, unless it said goodbye.
        if not replica.ranks and replica.name is not None:
            del self._replicas[replica.name]
        elif not replica.ranks and all(rank.said_bye for rank in replica.departed):
            replica.member = False

    def _refuse(self, peers: list[Peer], fault: Fault) -> None:
        waiting = [peer for peer in peers if peer.ready]
        for peer in waiting:
            _admit(peer)
        self._network.broadcast(waiting, Failed(fault))

    def _late_trainers(self) -> list[int]:
        trainers = self._trainers
        return [rank for rank in range(1, self._ranks) if rank not in trainers or not trainers[rank].ready]

    def _awaited(self) -> list[str]:
        """Another thread may ask."""
        replicas = list(self._replicas.values())
        names = [f"trainer rank {rank}" for rank in self._late_trainers()]
        awaited = [replica for replica in replicas if replica.member] or replicas
        names += [peer.name for r in awaited for peer in list(r.ranks) if not peer.ready]
        sizes = sum(max(len(r.ranks), r.size or 0) for r in replicas)
        missing = max(self._receivers, sizes) - sum(len(r.ranks) for r in replicas)
        return names + [f"{missing} more of the engines' ranks to connect"] * (missing > 0)

    def _absent_trainers(self) -> list[Fault]:
        dead = [
            PeerLostError(
                f"{peer.name} {peer.gone}; see its log, then restart the trainer", ranks=[peer.name]
            )
            for peer in self._trainers.values()
            if peer.gone
        ]
        if dead or not (late := self._late_trainers()):
            return list(map(Fault.of, dead))
        what = f"trainer rank {some(list(map(str, late)))} didn't call send() within"
        remedy = "send() is collective, so call it on every rank, with the same address"
        return [self._waits.expired(what, remedy, [f"trainer rank {rank}" for rank in late])]

    def _absence(self, replica: Replica) -> Fault:
        causes = {peer.name: peer.gone for peer in replica.departed}
        causes |= {peer.name: "didn't call receive()" for peer in replica.ranks if not peer.ready}
        text = some([f"{name} {cause}" for name, cause in causes.items()]) or "it never connected"
        remedy = f"{text}; restart what has died and call receive() on every rank"
        return self._waits.expired(f"{replica} didn't come within", remedy, causes)

    def _shortfall(self) -> Fault:
        replicas = self._replicas.values()
        came = [
            f"{replica} has {sum(1 for p in replica.ranks if p.ready)}"
            + f" of {replica.size}" * bool(replica.size)
            for replica in replicas
        ]
        if idle := [peer.name for replica in replicas for peer in replica.ranks if not peer.ready]:
            what = f"{some(came)} ranks waiting: {some(idle)} is connected, but didn't call receive() within"
            return self._waits.expired(what, "see whether it is stuck or stopped, and restart it", idle)
        refused = f", but {self._network.refusals} callers had another token," * bool(self._network.refusals)
        return self._waits.expired(
            f"waited at {self._address} for the engines' ranks, {self._receivers} or more, and "
            f"{some(came) or 'none came'}{refused} in",
            "call receive() on every engine rank with this address, check receivers= and replica_size=",
        )
