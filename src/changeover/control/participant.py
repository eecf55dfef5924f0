"""Every rank but the leader: connect to it, say that we are ready, and answer until the sync is over."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from changeover.control.address import Address
from changeover.control.messages import Cut, Failed, Hello, Message, Ready
from changeover.control.peer import Peer
from changeover.control.switchboard import PeerError, Severed, reason_for

M = TypeVar("M", bound=Message)


class Follower:
    def __init__(self, address: Address, hello: Hello, on_loss: Callable[[], None]) -> None:
        """`on_loss` runs when a leader has gone."""
        self._hello = replace(hello, pid=os.getpid(), party=secrets.token_hex(8), host=address.contact.host)
        self._board, self._address, self._on_loss = address.board, address, on_loss
        self.name = self._hello.name(socket.gethostname() if address.contact.host else "")
        """What this rank is called in errors."""
        self._leader: Peer | None = None
        self._standing = False
        """We said Ready and gave up waiting, without taking it back."""
        self._announced = False

    def follow(self, ready: Ready, answer: Callable[[Message], Message], last: type[M]) -> M:
        joined = False
        try:
            leader = self._join(ready)
            joined, self._board.vital = True, [leader]
            while not isinstance(request := self._board.expect(leader, Message), last):
                if not isinstance(request, Cut):  # it came too late to interrupt anything
                    self._board.watch = self._heed
                    reply, self._board.watch = answer(request), None
                    leader.send(reply)
            return request
        except BaseException as error:
            # An engine may call receive() in a loop with a short timeout. If it withdrew each time, a sync
            # that began between two calls would fail. This way the next call takes it up.
            if self._leader is not None and not self._announced:  # interrupted: the leader may be half told
                self._board.drop(self._leader)
            self._standing = not joined and self._announced and self._hello.role == "engine"
            if self._leader is not None and not self._standing:
                self._leader.send(Failed(reason_for(error, self.name)))
            raise
        finally:
            self._board.vital, self._board.watch = [], None

    def tell(self, message: Message) -> None:
        assert self._leader is not None
        self._leader.send(message)

    def _heed(self) -> None:
        if self._leader is not None and isinstance(head := self._leader.head(), Cut):
            raise Severed(head.reason)

    def _join(self, ready: Ready) -> Peer:
        """Wait for the leader's first word. A trainer that is replaced before then does no harm."""
        board, started, lost = self._board, time.monotonic(), ""

        def announce(leader: Peer) -> None:
            leader.turn += 1
            leader.send(ready)
            self._announced = True

        def joined() -> Peer | None:
            nonlocal lost
            leader = self._leader
            if leader is not None and leader.head() is not None:
                return leader
            if leader is not None and leader.gone:
                board.drop(leader)
                self._leader = None
                if leader.refused:
                    raise PeerError(f"what listens at {self._address} {leader.gone}")
                if leader.trusted:
                    lost = f"trainer rank 0 {leader.gone}, and "
                    self._on_loss()
                leader = None
            elif leader is None and (sock := self._address.connect(0)) is not None:
                self._announced = False
                leader = self._leader = board.add(sock, "trainer rank 0")
                leader.send(self._hello)
                announce(leader)
            if (
                time.monotonic() - max(started, leader.heard if leader and leader.heard > leader.made else 0)
                > board.timeout
            ):
                cause = f"{lost}no Sender appeared"
                if leader is not None and not leader.trusted:
                    cause = "no Sender there has called send(), or its host can't be reached"
                elif leader is not None:
                    cause = "trainer rank 0 didn't call send(), or this rank's replica wasn't complete"
                raise PeerError(
                    f"{self.name} waited {board.timeout:g} s at {self._address}: {cause}; "
                    "check the address and the trainer's log, or raise the timeout"
                )
            return None

        standing, self._standing = self._standing, False
        if standing and self._leader is not None:
            self._leader.read()
            standing = not any(isinstance(message, Failed) for _, message in self._leader.inbox)
        self._announced = standing
        if self._leader is not None and not standing:
            announce(self._leader)
        return board.wait(joined, poll=0.02)
