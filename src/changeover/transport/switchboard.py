"""All of a rank's links, and every wait on them.

A rank that is working or waiting sends pulses. So silence means a rank that is stuck, stopped or absent,
and `timeout` measures only that, however long the work takes.
"""

import select
import socket
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from changeover.errors import ChangeoverError, describe
from changeover.transport import endpoint
from changeover.transport.messages import Bye, Failed, Message, Pulse
from changeover.transport.peer import Peer

M = TypeVar("M", bound=Message)
T = TypeVar("T")
_SPIN_SECONDS = 0.1


class PeerError(ChangeoverError):
    """Another rank failed. The message already says which."""


def reason_for(error: BaseException, name: str) -> str:
    """What other ranks are told of an error that the rank called `name` has met."""
    return str(error) if isinstance(error, PeerError) else f"{name}: {describe(error)}"


class Switchboard:
    def __init__(self, timeout: float, listener: socket.socket | None = None) -> None:
        self.timeout = timeout
        self.peers: list[Peer] = []
        self.vital: list[Peer] = []
        """If one of these fails, every wait fails."""
        self._listener = listener
        self._interval = min(timeout / 4, 0.1)
        self._started = self._next_pulse = self._spin_until = 0.0

    def start(self) -> None:
        """Begin a call. Silence before it doesn't count."""
        self._started = time.monotonic()
        self._next_pulse = self._started + self._interval

    def hurry(self) -> None:
        """Don't sleep in waits for a moment. Beside a GPU's sync, waking up is slow, and cores are spare."""
        self._spin_until = time.monotonic() + _SPIN_SECONDS

    def add(self, sock: socket.socket, name: str) -> Peer:
        self.peers.append(Peer(sock, name))
        return self.peers[-1]

    def drop(self, peer: Peer) -> None:
        peer.close()
        if peer in self.peers:
            self.peers.remove(peer)

    def tick(self) -> None:
        """Show that this rank is making progress. Cheap enough for inner loops."""
        now = time.monotonic()
        if now >= self._next_pulse:
            self._next_pulse = now + self._interval
            for peer in self.peers:
                peer.flush() if peer.backlog else peer.send(Pulse())

    def pump(self, seconds: float) -> None:
        """Move messages both ways, waiting up to `seconds` for something to happen."""
        poller, peers = select.poll(), {}
        for peer in self.peers:
            if not peer.gone:
                peers[peer.sock.fileno()] = peer
                poller.register(peer.sock, select.POLLIN | (select.POLLOUT if peer.backlog else 0))
        if self._listener is not None:
            poller.register(self._listener, select.POLLIN)
        for fd, _ in poller.poll(seconds * 1000):
            if fd in peers:
                peers[fd].flush()
                peers[fd].read()
            elif self._listener is not None:
                for sock in endpoint.accept(self._listener):
                    self.peers.append(Peer(sock, f"pid {endpoint.credentials(sock)[0]}", accepted=True))
                    self.peers[-1].read()

    def trouble(self, peer: Peer, *, awaited: bool = True) -> str | None:
        """Why nothing more can be expected from a peer in this turn."""
        head = peer.head()
        if isinstance(head, Failed):
            return head.reason
        if head is not None and awaited:
            return None
        for turn, message in peer.inbox:
            if turn == peer.turn and isinstance(message, Failed):
                return message.reason
        if peer.gone:
            return f"{peer.name} {peer.gone}; see its log, restart it and sync again"
        if self.silent(peer):
            return (
                f"{peer.name} has made no progress for {self.timeout:g} s; "
                "see whether it is stuck, stopped or busy elsewhere, or raise the timeout"
            )
        return None

    def silent(self, peer: Peer) -> bool:
        if time.monotonic() - max(peer.heard, self._started) <= self.timeout:
            return False
        peer.read()  # it may be we who weren't listening
        return not peer.gone and time.monotonic() - peer.heard > self.timeout

    def wait(self, ready: Callable[[], T | None], poll: float | None = None) -> T:
        """Pump until `ready` gives something. It must give up by a deadline, as `trouble` does."""
        while (result := ready()) is None:
            self.idle(poll)
        return result

    def idle(self, seconds: float | None = None) -> None:
        """One round of any wait. It ends early if a message comes."""
        for peer in self.vital:
            if reason := self.trouble(peer, awaited=False):
                raise PeerError(reason)
        self.tick()
        if seconds is None:
            seconds = 0 if time.monotonic() < self._spin_until else self._interval
        self.pump(seconds)

    def poll(self, peer: Peer, kind: type[M]) -> M | str | None:
        """The peer's next message, or why none will come, or None for "not yet"."""
        if reason := self.trouble(peer):
            return reason
        message = peer.head()
        if message is None:
            return None
        if not isinstance(message, kind):
            return f"{peer.name} sent {type(message).__name__} in place of {kind.__name__}; sync again"
        peer.inbox.popleft()
        return message

    def expect(self, peer: Peer, kind: type[M]) -> M:
        answer = self.wait(lambda: self.poll(peer, kind))
        if isinstance(answer, str):
            raise PeerError(answer)
        return answer

    def gather(self, peers: Iterable[Peer], kind: type[M]) -> tuple[dict[Peer, M], dict[Peer, str]]:
        """One message from each peer, and the reason for each that won't send it."""
        answers: dict[Peer, M] = {}
        failures: dict[Peer, str] = {}
        waiting = list(peers)

        def done() -> bool | None:
            for peer in list(waiting):
                if (answer := self.poll(peer, kind)) is not None:
                    waiting.remove(peer)
                    if isinstance(answer, str):
                        failures[peer] = answer
                    else:
                        answers[peer] = answer
            return None if waiting else True

        self.wait(done)
        return answers, failures

    def flush(self) -> None:
        """Give the last words of a failed call a moment to leave, since nothing pumps between calls."""
        deadline = time.monotonic() + min(self.timeout, 1)
        while any(p.backlog and not p.gone for p in self.peers) and time.monotonic() < deadline:
            self.pump(self._interval)

    def close(self) -> None:
        while self.peers:
            peer = self.peers.pop()
            peer.send(Bye())
            peer.close()
        if self._listener is not None:
            self._listener.close()
            self._listener = None
