"""Who takes part in a sync. The leader meets the trainer's ranks and the engines' replicas here."""

import time
from dataclasses import dataclass, field

from changeover.control import sockets
from changeover.control.messages import PROTOCOL, Failed, Ready
from changeover.control.peer import Peer
from changeover.control.switchboard import PeerError, Switchboard
from changeover.errors import some

_HANDSHAKE_SECONDS = 0.5
"""How long a meeting waits for a newcomer over TCP, who was in time but has yet to show the token."""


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
    absences: list[str]
    """Why each replica that was waited for is missing."""


def _ready(peer: Peer) -> Ready | None:
    """A rank is waiting for us if Ready is the last thing that it said."""
    if peer.gone or not peer.inbox:
        return None
    while len(peer.inbox) > 1:
        peer.inbox.popleft()
    message = peer.inbox[0][1]
    return message if isinstance(message, Ready) else None


def _arriving(peer: Peer) -> bool:
    return not peer.gone and not peer.inbox


def _admit(peer: Peer) -> None:
    peer.turn = peer.inbox.pop()[0]


class Roster:
    def __init__(self, board: Switchboard, ranks: int, receivers: int, address: str) -> None:
        self._board, self._ranks, self._address = board, ranks, address
        self._receivers = receivers
        """How many must come. After the first meeting, one whole replica is enough."""
        self._trainers: dict[int, Peer] = {}
        self._replicas: dict[str | None, Replica] = {}
        self._known: set[Peer] = set()

    def expect(self, receivers: int) -> None:
        self._receivers = receivers
        for replica in self._replicas.values():
            replica.member = False

    def meet(self) -> Meeting:
        """Wait for everyone who is expected, for as long as somebody new keeps arriving."""
        board, deadline = self._board, time.monotonic() + self._board.timeout
        seen: set[Peer] = set()
        board.pump(0)
        newcomers = board.strangers()

        def over() -> bool | None:
            nonlocal deadline
            self._update()
            waiting = {peer for peer in self._known if _ready(peer)}
            if waiting - seen:
                seen.update(waiting)
                deadline = time.monotonic() + board.timeout
            present = self._present()
            everyone = all(r in present for r in self._replicas.values() if r.member)
            enough = sum(len(replica.ranks) for replica in present) >= self._receivers
            dead = any(peer.gone for peer in self._trainers.values())
            if not dead and everyone and enough and not self._absent_trainers():
                now = time.monotonic()
                arriving = any(now - peer.made < _HANDSHAKE_SECONDS for peer in newcomers if _arriving(peer))
                return None if arriving else True
            return True if time.monotonic() > deadline or (dead and everyone and enough) else None

        board.wait(over)
        present = self._present()
        late = [r for r in self._replicas.values() if r.member and r not in present]
        absences = [self._absence(replica) for replica in late]
        reasons = self._absent_trainers()
        if not reasons and sum(len(replica.ranks) for replica in present) < self._receivers:
            reasons = absences or [self._shortfall()]
        for replica, reason in zip(late, absences, strict=True):
            replica.member = False
            self._refuse(replica.ranks, reason)
        if reasons:
            self._refuse(list(self._known), "; ".join(reasons))
            self._trainers = {rank: peer for rank, peer in self._trainers.items() if not peer.gone}
            raise PeerError("; ".join(reasons))

        trainers = [self._trainers[rank] for rank in range(1, self._ranks)]
        versions = [ready.version for ready in map(_ready, trainers) if ready]
        for replica in present:
            replica.member, replica.size, replica.departed = True, len(replica.ranks), []
        for peer in trainers + [peer for replica in present for peer in replica.ranks]:
            _admit(peer)
        self._receivers = 1
        return Meeting(trainers, versions, present, absences)

    def _present(self) -> list[Replica]:
        whole = [r for r in self._replicas.values() if r.ranks and len(r.ranks) >= (r.size or 1)]
        return [replica for replica in whole if all(map(_ready, replica.ranks))]

    def _update(self) -> None:
        for peer in list(self._board.peers):
            if peer.hello is not None and peer.hello.role in ("data", "tap"):
                continue
            if peer.gone:
                self._remove(peer)
            elif peer.hello is not None and peer not in self._known and _ready(peer):
                self._add(peer)
        for replica in list(self._replicas.values()):
            # With as many ranks waiting as it says it has, the others are stuck ones that have been replaced.
            idle = [peer for peer in replica.ranks if not _ready(peer)]
            if replica.declared and len(replica.ranks) - len(idle) >= replica.declared:
                for peer in idle:
                    self._remove(peer)

    def _add(self, peer: Peer) -> None:
        hello = peer.hello
        assert hello is not None
        if not peer.compatible:
            reason = f"the trainer speaks protocol {PROTOCOL} and this rank {hello.protocol}"
            return self._refuse([peer], f"{reason}; install the same release of changeover on both sides")
        for old in [old for old in self._known if old.hello and old.hello.party == hello.party]:
            old.lapsed = True
            self._remove(old)
        if hello.role == "trainer":
            other = self._trainers.get(hello.rank or 0)
            if (
                hello.size != self._ranks
                or not 0 < (hello.rank or 0) < self._ranks
                or (other and not other.gone)
            ):
                return self._refuse(
                    [peer], f"another trainer is using {self._address}; give each job its own"
                )
            self._trainers[hello.rank or 0] = peer
        else:
            replica = self._replicas.setdefault(hello.replica, Replica(hello.replica))
            replica.size, replica.declared = hello.size or replica.size, hello.size
            replica.ranks.append(peer)
        peer.name = hello.name(sockets.far_ip(peer.sock))
        self._known.add(peer)
        return None

    def _remove(self, peer: Peer) -> None:
        self._board.drop(peer)
        self._known.discard(peer)
        if peer.lapsed:  # only the network failed, so a trainer rank will be back
            self._trainers = {rank: other for rank, other in self._trainers.items() if other is not peer}
        for replica in list(self._replicas.values()):
            if peer in replica.ranks:
                replica.ranks.remove(peer)
                replica.departed = [*replica.departed[-7:], peer]
                # A named replica may vanish. The one engine is waited for, unless it said goodbye.
                if not replica.ranks and replica.name is not None:
                    del self._replicas[replica.name]
                elif not replica.ranks and all(rank.said_bye for rank in replica.departed):
                    replica.member = False

    def _refuse(self, peers: list[Peer], reason: str) -> None:
        for peer in peers:
            if _ready(peer):
                _admit(peer)
                peer.send(Failed(reason))

    def _absent_trainers(self) -> list[str]:
        reasons, late = [], []
        for rank in range(1, self._ranks):
            peer = self._trainers.get(rank)
            if peer is not None and peer.gone:
                reasons.append(f"{peer.name} {peer.gone}; see its log, then restart the trainer")
            elif peer is None or not _ready(peer):
                late.append(str(rank))
        if late and not reasons:
            reasons.append(
                f"trainer rank {some(late)} didn't call send() within {self._board.timeout:g} s; "
                "send() is collective, so call it on every rank, with the same address"
            )
        return reasons

    def _absence(self, replica: Replica) -> str:
        causes = [f"{peer.name} {peer.gone}" for peer in replica.departed]
        causes += [f"{peer.name} didn't call receive()" for peer in replica.ranks if not _ready(peer)]
        return (
            f"{replica} didn't come within {self._board.timeout:g} s: {some(causes)}; "
            "restart what has died, and call receive() on every rank"
        )

    def _shortfall(self) -> str:
        came = [
            f"{replica} has {sum(1 for p in replica.ranks if _ready(p))}"
            + (f" of {replica.size}" if replica.size else "")
            for replica in self._replicas.values()
        ]
        return (
            f"waited {self._board.timeout:g} s at {self._address} for {self._receivers} receivers in whole "
            f"replicas, and {some(came) or 'none came'}; call receive() on every engine rank with this "
            "address, and check receivers= and replica_size="
        )
