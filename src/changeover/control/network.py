"""A rank's view of the others, in messages. A subclass brings the sockets and the clock."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence

from changeover.control.messages import Bye, Failed, Heartbeat, Hello, Message, Ready, Stranded

_BEATS_PER_TIMEOUT = 10
_LEAST_INTERVAL = 0.01


class Peer:
    """Each message carries a *turn*: the number of the send() or receive() that it belongs to, counted by
    the side that connected. So what is left over from a failed sync can't be taken for part of the next."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "accepted",
        "gone",
        "heard",
        "hello",
        "inbox",
        "ready",
        "turn",
        "worked",
    )
    trusted = True
    """It has shown that it has the token, or needs none."""
    remote = False
    """It has a TCP connection of its own."""
    ip = ""

    def __init__(self, network: "Network", name: str, *, accepted: bool = False) -> None:
        self.network, self.name, self.accepted = network, name, accepted
        self.hello: Hello | None = None
        self.turn, self.timeout = 0, network.timeout
        self.inbox: deque[tuple[int, Message]] = deque()
        self.ready: tuple[int, Ready] | None = None
        """If Ready is the last thing that it said, it is waiting for a sync."""
        self.made = self.heard = self.worked = network.now()
        self.gone: str | None = None
        """Why the connection has ended."""
        self.said_bye = self.refused = self.lapsed = False
        """It ended with a goodbye, with a wrong token, or because the network was down."""
        network.peers[self] = None

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """It never blocks. The descriptors must stay open until the message has been answered."""
        self.network.broadcast((self,), message, descriptors)

    def read(self) -> None:
        """Take in what has arrived, without waiting."""

    def head(self) -> Message | None:
        """The next message of this turn."""
        inbox = self.inbox
        while inbox and inbox[0][0] < self.turn:
            inbox.popleft()
        return inbox[0][1] if inbox and inbox[0][0] == self.turn else None

    def end(self, why: str) -> None:
        if self.gone is None:
            self.gone, self.ready = "has closed" if self.said_bye else why, None
            self.network.news.add(self)
            self.network.alarms += 1

    def introduce(self, message: Message) -> None:
        if not isinstance(message, Hello):
            self.end("didn't introduce itself")
            return
        self.hello = message
        self.hear_timeout(message.timeout or self.timeout)
        if message.role != "relay":
            self.send(Heartbeat(False, self.network.timeout))

    def hear_timeout(self, timeout: float) -> None:
        if timeout != self.timeout:
            self.timeout, network = timeout, self.network
            network.interval = min(network.interval, _interval(timeout))
            network.next_heartbeat = min(network.next_heartbeat, self.heard + network.interval)


def _interval(timeout: float) -> float:
    return max(timeout / _BEATS_PER_TIMEOUT, _LEAST_INTERVAL)


class Network(ABC):
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.peers: dict[Peer, None] = {}
        self.news: set[Peer] = set()
        """Those that have spoken or ended. A wait for thousands looks only at these, and empties it."""
        self.refusals = 0
        """How many callers have had another token."""
        self.alarms = 0
        """How many have failed, been stranded or ended, so that a wait can tell when to look for those."""
        self.next_heartbeat, self._last_heartbeat = 0.0, 0.0
        self.interval = _interval(timeout)

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def pump(self, seconds: float) -> None:
        """Move messages both ways, waiting up to `seconds` for something to happen."""

    @abstractmethod
    def broadcast(self, peers: Iterable[Peer], message: Message, descriptors: Sequence[int] = ()) -> None: ...

    def deliver(self, peers: Sequence[Peer], turn: int, message: Message) -> None:
        """These have all said the same."""
        now, item = self.now(), (turn, message)
        heartbeat = message if isinstance(message, Heartbeat) else None
        ready = (turn, message) if isinstance(message, Ready) else None
        queued = not isinstance(message, Heartbeat | Ready | Bye)
        for peer in peers:
            peer.heard = now
            if peer.gone:
                continue
            if peer.hello is None and peer.accepted:
                peer.introduce(message)
            elif queued:
                peer.inbox.append(item)
                peer.ready = None
            elif ready:
                peer.ready = ready
            elif heartbeat:
                peer.hear_timeout(heartbeat.timeout)
                if not heartbeat.busy:
                    continue
            else:
                peer.said_bye = True
            if turn == peer.turn:
                peer.worked = now
        if not heartbeat:
            self.news.update(peers)
        self.alarms += isinstance(message, Failed | Stranded)

    def linger(self, awaited: int) -> None:  # noqa: B027
        """Before a `pump`, in a wait that can't end until so many more peers have spoken."""

    def drop(self, peer: Peer) -> None:
        peer.gone = peer.gone or "has been disconnected"
        self.peers.pop(peer, None)
        self.news.discard(peer)

    def wake(self) -> None:
        """Begin a call. What it says first stands for a heartbeat."""
        self._last_heartbeat = self.now()
        self.next_heartbeat = self._last_heartbeat + self.interval

    def heartbeat(self, worked: float) -> None:
        """Due ten times in the shortest timeout of any peer. `worked` is when this rank last did."""
        busy = worked >= self._last_heartbeat
        self.interval = _interval(min([self.timeout, *[peer.timeout for peer in self.peers]]))
        self.wake()
        self.broadcast(list(self.peers), Heartbeat(busy, self.timeout))
