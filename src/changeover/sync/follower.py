"""Every rank but the leader: connect to it, say that we are ready, and answer until the sync is over."""

import time
from collections.abc import Callable
from typing import TypeVar

from changeover.transport.endpoint import Address
from changeover.transport.messages import Failed, Hello, Message, Ready
from changeover.transport.peer import Peer
from changeover.transport.switchboard import PeerError, Switchboard, reason_for

M = TypeVar("M", bound=Message)


class Follower:
    def __init__(
        self, board: Switchboard, address: Address, hello: Hello, name: str, on_loss: Callable[[], None]
    ) -> None:
        """`name` is what this rank is called in errors. `on_loss` runs when a leader has gone."""
        self._board, self._address, self._hello, self._name, self._on_loss = (
            board,
            address,
            hello,
            name,
            on_loss,
        )
        self._leader: Peer | None = None
        self._standing = False
        """We said Ready and gave up waiting, without taking it back."""

    def follow(self, ready: Ready, answer: Callable[[Message], Message], last: type[M]) -> M:
        joined = False
        try:
            leader = self._join(ready)
            joined, self._board.vital = True, [leader]
            while not isinstance(request := self._board.expect(leader, Message), last):
                leader.send(answer(request))
            return request
        except BaseException as error:
            # An engine may call receive() in a loop with a short timeout. If it withdrew each time, a sync
            # that began between two calls would fail. This way the next call takes it up.
            self._standing = not joined and self._hello.role == "engine"
            if self._leader is not None and not self._standing:
                self._leader.send(Failed(reason_for(error, self._name)))
            raise
        finally:
            self._board.vital = []

    def tell(self, message: Message) -> None:
        assert self._leader is not None
        self._leader.send(message)

    def _join(self, ready: Ready) -> Peer:
        """Wait for the leader's first word. A trainer that is replaced before then does no harm."""
        board, started, lost = self._board, time.monotonic(), ""

        def announce(leader: Peer) -> None:
            leader.turn += 1
            leader.send(ready)

        def joined() -> Peer | None:
            nonlocal lost
            leader = self._leader
            if leader is not None and leader.head() is not None:
                return leader
            if leader is not None and leader.gone:
                lost = f"trainer rank 0 {leader.gone}, and "
                board.drop(leader)
                leader = self._leader = None
                self._on_loss()
            if leader is None and (sock := self._address.connect(0)) is not None:
                leader = self._leader = board.add(sock, "trainer rank 0")
                leader.send(self._hello)
                announce(leader)
            if time.monotonic() - max(started, leader.heard if leader else started) > board.timeout:
                cause = f"{lost}no Sender appeared"
                if leader is not None:
                    cause = "trainer rank 0 didn't call send(), or this rank's replica wasn't complete"
                raise PeerError(
                    f"{self._name} waited {board.timeout:g} s at {self._address}: {cause}; "
                    "check the address and the trainer's log, or raise the timeout"
                )
            return None

        standing, self._standing = self._standing, False
        if standing and self._leader is not None:
            self._leader.read()
            standing = not any(isinstance(message, Failed) for _, message in self._leader.inbox)
        if self._leader is not None and not standing:
            announce(self._leader)
        return board.wait(joined, poll=0.02)
