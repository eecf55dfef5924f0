"""The network as sockets: a rank's listeners, its connections, and those that come through relays."""

import contextlib
import selectors
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import msgspec

from changeover.control import sockets
from changeover.control.frames import (
    DIED,
    MAX_FRAME_BYTES,
    FrameSocket,
    addressed,
    addressees,
    frame,
    frames_in,
)
from changeover.control.messages import Bye, Heartbeat, Message, decode, encode
from changeover.control.network import Network, Peer
from changeover.errors import ChangeoverError

_MAX_HELLO_BYTES = 4096
_MAX_STRANGERS = 256
_STRANGER_SECONDS = 10
_MAX_RELAYED = 4096
_CROWD = 64
_NONSENSE = (msgspec.DecodeError, RecursionError, UnicodeError, struct.error)
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Connection(Peer):
    """A peer at the other end of a socket."""

    def __init__(
        self, loop: "EventLoop", sock: socket.socket, name: str, token: bytes, *, accepted: bool
    ) -> None:
        super().__init__(loop, name, accepted=accepted)
        self.frames = FrameSocket(sock, token, self._on_frame, accepted=accepted)
        self.frames.limit = _MAX_HELLO_BYTES if accepted else MAX_FRAME_BYTES
        self.remote, self.ip = self.frames.over_tcp, sockets.far_ip(sock)
        self.relayed: dict[int, Relayed] = {}
        """If this is a relay, the ranks behind it."""

    @property
    def trusted(self) -> bool:  # type: ignore[override]
        return self.frames.trusted

    def read(self, *, to_the_end: bool = True) -> None:
        if self.gone:
            return
        frames = self.frames
        if frames.read(to_the_end=to_the_end):
            self.heard = self.network.now()
        if frames.ended:
            for peer in (self, *self.relayed.values()):
                peer.refused, peer.lapsed = frames.refused, frames.lapsed
                peer.end(frames.ended)

    def descriptors(self, count: int) -> list[int]:
        """Those of the message that was taken last. The caller closes them."""
        if len(self.frames.descriptors) < count:
            raise ChangeoverError(f"{self.name} sent fewer file descriptors than planned; sync again")
        return [self.frames.descriptors.popleft() for _ in range(count)]

    def hang_up(self) -> None:
        """Unlike a message, which might have to queue, this is sure to be seen at the peer's next read."""
        with contextlib.suppress(OSError):
            self.frames.sock.shutdown(socket.SHUT_RDWR)

    def _on_frame(self, number: int, body: bytes) -> None:
        try:
            if self.hello is not None and self.hello.role == "relay":
                self._fan_in(*addressees(number, body))
                return
            self.network.deliver((self,), number, decode(body))
        except _NONSENSE as error:
            self.end(f"sent something that is no changeover message ({error})")
        if self.hello is not None and self.hello.role == "relay":
            self.network.peers.pop(self, None)  # only the ranks behind it are spoken to
        self.frames.limit, self.frames.ended = MAX_FRAME_BYTES, self.gone

    def _fan_in(self, channels: Sequence[int], frames: bytes) -> None:
        relayed = self.relayed
        if not frames:
            for channel in relayed.keys() & channels:
                relayed.pop(channel).end(DIED)
            return
        if len(relayed) + len(channels) > _MAX_RELAYED:
            raise struct.error("too many ranks on one host")
        peers = [relayed.get(channel) or Relayed(self, channel) for channel in channels]
        for turn, body in frames_in(frames):
            self.network.deliver(peers, turn, decode(body))


class Relayed(Peer):
    __slots__ = ("channel", "relay")

    def __init__(self, relay: Connection, channel: int) -> None:
        super().__init__(relay.network, "a new rank", accepted=True)
        self.relay, self.channel, self.ip = relay, channel, relay.ip
        relay.relayed[channel] = self

    def read(self) -> None:
        self.relay.read()


class EventLoop(Network):
    now = staticmethod(time.monotonic)

    def __init__(self, timeout: float, token: bytes = b"") -> None:
        super().__init__(timeout)
        self._token, self._selector = token, selectors.DefaultSelector()
        self.connections: dict[Connection, int] = {}
        """With the events that the selector looks for."""
        self._strangers: set[Connection] = set()
        """Those who have connected over TCP, and have yet to show the token and say who they are."""
        self._listeners: dict[socket.socket, bool] = {}
        """With whether each is being heard."""
        self._wake_up: tuple[socket.socket, ...] = ()
        self.sent_bytes = 0

    def add(self, sock: socket.socket, name: str, *, accepted: bool = False) -> Connection:
        connection = Connection(self, sock, name, self._token, accepted=accepted)
        self._selector.register(sock, _READ, partial(self._serve, connection))
        self.connections[connection] = _READ
        return connection

    def listen(self, listener: socket.socket) -> None:
        self._selector.register(listener, _READ, partial(self._accept, listener))
        self._listeners[listener] = True

    def waker(self) -> Callable[[], None]:
        """A function with which another thread ends the current or the next `pump`."""
        if not self._wake_up:
            self._wake_up = tuple(map(sockets.prepared, socket.socketpair()))
            self._selector.register(self._wake_up[0], _READ, partial(self._wake_up[0].recv, 4096))
        end = self._wake_up[1]

        def wake() -> None:
            with contextlib.suppress(OSError):  # closed, or woken often enough
                end.send(b"!", socket.MSG_NOSIGNAL)

        return wake

    def broadcast(self, peers: Iterable[Peer], message: Message, descriptors: Sequence[int] = ()) -> None:
        if len(body := encode(message)) > MAX_FRAME_BYTES - 4 * _MAX_RELAYED - 12:
            raise ChangeoverError(
                f"a {type(message).__name__} message has {len(body)} bytes, over the limit of 1 GiB; "
                "no model this large can be synced"
            )
        framed: dict[int, bytes] = {}
        channels: dict[tuple[Connection, int], list[int]] = defaultdict(list)
        dispensable = isinstance(message, Heartbeat)
        for peer in peers:
            if peer.gone:
                continue
            if type(peer) is Relayed:
                channels[peer.relay, peer.turn].append(peer.channel)
            elif isinstance(peer, Connection):
                data = framed.get(peer.turn) or framed.setdefault(peer.turn, frame(peer.turn, body))
                self._write(peer, data, descriptors, dispensable)
        for (relay, turn), found in channels.items():
            self._write(relay, addressed(found, frame(turn, body)), (), dispensable)

    def pump(self, seconds: float) -> None:
        if self._strangers:
            self._limit_strangers()
        for key, _ in self._selector.select(seconds):
            key.data()

    def linger(self, awaited: int) -> None:
        """Waking up costs more than reading a message does, so let a crowd's messages pile up."""
        if awaited > _CROWD:
            time.sleep(min(awaited * 1e-5, 0.01))

    def drop(self, peer: Peer) -> None:
        if isinstance(peer, Relayed) and not peer.gone and not peer.relay.gone:
            self._write(peer.relay, addressed([peer.channel], b""), (), False)
        elif isinstance(peer, Connection):
            self._forget(peer)
            peer.frames.close()
        super().drop(peer)

    def flush(self) -> None:
        """Give the last words of a call a moment to leave, since nothing pumps between calls."""
        deadline = self.now() + min(self.timeout, 1)
        while any(events & _WRITE for events in self.connections.values()) and self.now() < deadline:
            self.pump(0.05)

    def close(self) -> None:
        self.broadcast(self.peers, Bye())
        for peer in (*self.connections, *self.peers):
            self.drop(peer)
        for sock in (*self._listeners, *self._wake_up):
            sock.close()
        self._selector.close()

    def _write(
        self, connection: Connection, data: bytes, descriptors: Sequence[int], dispensable: bool
    ) -> None:
        frames = connection.frames
        if dispensable and frames.backlog:
            frames.flush()
        else:
            self.sent_bytes += len(data)
            frames.write(data, descriptors)
        if frames.backlog:
            self._watch(connection)

    def _serve(self, connection: Connection) -> None:
        connection.read(to_the_end=False)
        if not connection.gone:
            if connection.frames.backlog or self.connections[connection] & _WRITE:
                connection.frames.flush()
                self._watch(connection)
        elif connection in self.peers:  # whoever holds it may still read its last words
            self._forget(connection)
        else:
            self.drop(connection)

    def _watch(self, connection: Connection) -> None:
        events = _READ | _WRITE * connection.frames.backlog
        if self.connections.get(connection, events) != events:
            self._selector.modify(connection.frames.sock, events, partial(self._serve, connection))
            self.connections[connection] = events

    def _forget(self, connection: Connection) -> None:
        if self.connections.pop(connection, None):
            self._selector.unregister(connection.frames.sock)

    def _accept(self, listener: socket.socket) -> None:
        for sock in sockets.accept(listener, _MAX_STRANGERS - len(self._strangers)):
            connection = self.add(sock, "a new connection", accepted=True)
            if connection.remote:
                self._strangers.add(connection)
            self._serve(connection)

    def _limit_strangers(self) -> None:
        """Those who can't be let in wait in the kernel's queue, and cost us nothing."""
        for peer in list(self._strangers):
            if peer.hello or peer.gone or self.now() - peer.made > _STRANGER_SECONDS:
                peer.read()  # it may be we who weren't listening
                self._strangers.remove(peer)
                self.refusals += peer.refused
                if peer.hello is None:
                    self.drop(peer)
        for listener, heard in self._listeners.items():
            room = len(self._strangers) < _MAX_STRANGERS or listener.family == socket.AF_UNIX
            if room and not heard:
                self.listen(listener)
            elif heard and not room:
                self._selector.unregister(listener)
                self._listeners[listener] = False
