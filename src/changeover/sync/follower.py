"""Every rank but the leader: connect to it, say that we are ready, and answer until the sync is over."""

import time
from collections.abc import Callable
from typing import TypeVar

from changeover.errors import describe
from changeover.transport.endpoint import Address
from changeover.transport.messages import Failed, Hello, Message, Ready
from changeover.transport.peer import Peer
from changeover.transport.switchboard import PeerError, Switchboard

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

    def follow(self, ready: Ready, answer: Callable[[Message], Message], last: type[M]) -> M:
        try:
            leader = self._join(ready)
            self._board.vital = [leader]
            while not isinstance(request := self._board.expect(leader, Message), last):
                leader.send(answer(request))
            return request
        except BaseException as error:
            reason = str(error) if isinstance(error, PeerError) else f"{self._name}: {describe(error)}"
            # Trainer ranks leave the verdict to the leader. Engine ranks also tell those who supply them.
            for peer in self._board.peers if self._hello.role == "engine" else filter(None, [self._leader]):
                peer.send(Failed(reason))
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
                cause = "trainer rank 0 didn't call send()" if leader else f"{lost}no Sender appeared"
                raise PeerError(
                    f"{self._name} waited {board.timeout:g} s at {self._address}: {cause}; "
                    "check the address and the trainer's log, or raise the timeout"
                )
            return None

        if self._leader is not None:
            announce(self._leader)
        return board.wait(joined, poll=0.02)
