"""All of a rank's links, and every wait on them.

A rank that is working or waiting sends pulses. So silence means a rank that is stuck, stopped or absent,
and `timeout` measures only that, however long the work takes. Pulses also say whether their sender has
worked, so that the leader can end a sync in which everyone waits.
"""

import contextlib
import select
import socket
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol, TypeVar

from changeover.control import sockets
from changeover.control.messages import Bye, Failed, Message, Pulse
from changeover.control.peer import Peer
from changeover.errors import ChangeoverError, describe
from changeover.plan.feeds import Scope

M = TypeVar("M", bound=Message)
T = TypeVar("T")
_SPIN_SECONDS = 0.1
_STANDSTILL_TIMEOUTS = 3
"""Longer than any other wait, since those can name a cause."""
_MAX_STRANGERS = 256
_STRANGER_SECONDS = 10


class PeerError(ChangeoverError):
    """Another rank failed. The message already says which."""


class Severed(Exception):
    """The plan's feeds can't go on, though nothing is wrong with this rank. It answers Stranded."""

    def __init__(self, reason: str, scope: Scope | None = None) -> None:
        super().__init__(reason)
        self.scope = scope


class Task(Protocol):
    """Work that shares a thread with other work, and so never waits."""

    @property
    def done(self) -> bool: ...

    @property
    def pause(self) -> float | None:
        """How soon to try again, if what it waits for won't wake the switchboard."""

    def advance(self) -> bool:
        """Do what can be done now. False if that was nothing."""


def reason_for(error: BaseException, name: str) -> str:
    """What other ranks are told of an error that the rank called `name` has met."""
    return str(error) if isinstance(error, PeerError) else f"{name}: {describe(error)}"


class Switchboard:
    def __init__(self, timeout: float, token: bytes = b"") -> None:
        self.timeout, self._token = timeout, token
        self.peers: list[Peer] = []
        self.vital: list[Peer] = []
        """If one of these fails, every wait fails."""
        self.watch: Callable[[], None] | None = None
        """Runs in every wait, and may end it by raising."""
        self.referee = False
        """Whether waits fail when no rank has worked for long."""
        self._listeners: dict[int, socket.socket] = {}
        self._bell: tuple[socket.socket, ...] = ()
        self._interval = min(timeout / 4, 0.1)
        self._started = self._next_pulse = self._spin_until = self._worked = 0.0

    def start(self) -> None:
        """Begin a call. Silence before it doesn't count."""
        self._started = time.monotonic()
        self._next_pulse = self._started + self._interval

    def hurry(self) -> None:
        """Don't sleep in waits for a moment. Beside a GPU's sync, waking up is slow, and cores are spare."""
        self._spin_until = time.monotonic() + _SPIN_SECONDS

    def add(self, sock: socket.socket, name: str) -> Peer:
        self.peers.append(Peer(sock, name, self._token))
        return self.peers[-1]

    def listen(self, listener: socket.socket) -> None:
        self._listeners[listener.fileno()] = listener

    def bell(self) -> Callable[[], None]:
        """A function with which another thread ends the current or the next `pump`."""
        self._bell = self._bell or tuple(map(sockets.prepared, socket.socketpair()))
        rope = self._bell[1]

        def ring() -> None:
            with contextlib.suppress(OSError):  # closed, or rung often enough
                rope.send(b"!", socket.MSG_NOSIGNAL)

        return ring

    def strangers(self) -> list[Peer]:
        """Those who have connected over TCP, and have yet to show the token and say who they are."""
        return [peer for peer in self.peers if peer.accepted and peer.hello is None and peer.over_tcp]

    def callers(self, role: str, plan: str, readers: Collection[int]) -> dict[int, Peer]:
        """The links that these readers open for a plan, or those that come in time. Others are dropped."""
        deadline = time.monotonic() + self.timeout

        def found() -> dict[int, Peer] | None:
            hellos = [(peer.hello, peer) for peer in self.peers if peer.hello]
            links = {h.rank or 0: peer for h, peer in hellos if (h.role, h.plan) == (role, plan)}
            links = {reader: links[reader] for reader in sorted(readers) if reader in links}
            return links if len(links) == len(readers) or time.monotonic() > deadline else None

        links = self.wait(found)
        kept = set(links.values())
        for peer in list(self.peers):
            if peer.accepted and (peer.hello.role == role and peer not in kept if peer.hello else peer.gone):
                self.drop(peer)
        return links

    def drop(self, peer: Peer) -> None:
        peer.close()
        if peer in self.peers:
            self.peers.remove(peer)

    def tick(self) -> None:
        """Show that this rank is making progress. Cheap enough for inner loops."""
        self._worked = now = time.monotonic()
        if now >= self._next_pulse:
            self._pulse(now)

    def _pulse(self, now: float) -> None:
        pulse = Pulse(busy=self._worked >= self._next_pulse - self._interval)
        self._next_pulse = now + self._interval
        for peer in self.peers:
            peer.flush() if peer.backlog else peer.send(pulse)

    def _look_for_standstill(self, now: float) -> None:
        limit = _STANDSTILL_TIMEOUTS * self.timeout
        if now - max(self._started, self._worked, *(peer.worked for peer in self.peers)) > limit:
            raise PeerError(
                f"every rank is alive, but all have been waiting for each other for {limit:g} s; check that "
                "both sides run the same release of changeover, and sync again"
            )

    def pump(self, seconds: float) -> None:
        """Move messages both ways, waiting up to `seconds` for something to happen."""
        poller, peers, room = select.poll(), {}, self._room()
        for peer in self.peers:
            if not peer.gone:
                peers[peer.sock.fileno()] = peer
                poller.register(peer.sock, select.POLLIN | (select.POLLOUT if peer.backlog else 0))
        for fd, listener in self._listeners.items():
            if room or listener.family == socket.AF_UNIX:
                poller.register(fd, select.POLLIN)
        if self._bell:
            poller.register(self._bell[0], select.POLLIN)
        for fd, _ in poller.poll(seconds * 1000):
            if fd in peers:
                peers[fd].flush()
                peers[fd].read()
            elif fd in self._listeners:
                for sock in sockets.accept(self._listeners[fd], room):
                    self.peers.append(Peer(sock, "a new link", self._token, accepted=True))
                    self.peers[-1].read()
            else:
                self._bell[0].recv(4096)

    def _room(self) -> int:
        """For more strangers. Those who can't be let in wait in the kernel's queue, and cost us nothing."""
        strangers = self.strangers() if self._token else []
        room, now = _MAX_STRANGERS - len(strangers), time.monotonic()
        for peer in strangers:
            if peer.gone or now - peer.made > _STRANGER_SECONDS:
                peer.read()  # it may be we who weren't listening
                if peer.hello is None:
                    self.drop(peer)
        return max(room, 0)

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
            remedy = "check the network between the hosts" if peer.lapsed else "see its log, restart it"
            return f"{peer.name} {peer.gone}; {remedy} and sync again"
        if self.silent(peer):
            return (
                f"{peer.name} has made no progress for {self.timeout:g} s; "
                "see whether it is stuck, stopped, cut off or busy elsewhere, or raise the timeout"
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

    def drive(self, tasks: Sequence[Task]) -> None:
        """Until all are done. Each must give up by a deadline."""
        while tasks := [task for task in tasks if not task.done]:
            if sum(task.advance() for task in tasks):
                self.tick()
            else:
                self.idle(min((task.pause for task in tasks if task.pause is not None), default=None))

    def idle(self, seconds: float | None = None) -> None:
        """One round of any wait. It ends early if a message comes."""
        for peer in self.vital:
            if reason := self.trouble(peer, awaited=False):
                raise PeerError(reason)
        if self.watch is not None:
            self.watch()
        if (now := time.monotonic()) >= self._next_pulse:
            self._pulse(now)
            if self.referee:
                self._look_for_standstill(now)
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
        for sock in (*self._listeners.values(), *self._bell):
            sock.close()
        self._listeners, self._bell = {}, ()
