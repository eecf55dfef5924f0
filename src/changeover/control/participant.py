"""Every rank but the coordinator: connect to it, say that we are ready, and answer until the sync is over."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from changeover.control.address import Address
from changeover.control.messages import Cut, Failed, Hello, Message, Ready, Reroute
from changeover.control.network import Peer
from changeover.control.session import Answer
from changeover.control.waits import PeerError, PlanCut, Waits, fault_of
from changeover.errors import Fault, MismatchError

M = TypeVar("M", bound=Message)
_COORDINATOR = "trainer rank 0"


class Participant:
    def __init__(self, address: Address, waits: Waits, hello: Hello, on_loss: Callable[[], None]) -> None:
        """`on_loss` runs when a coordinator has gone."""
        self._address, self._waits, self._on_loss = address, waits, on_loss
        self._hello = replace(
            hello,
            endpoint=address.endpoint,
            token=address.fingerprint,
            host=address.contact.host,
            timeout=waits.timeout,
        )
        self._coordinator: Peer | None = None
        self._standing = False
        """We said Ready and gave up waiting, without taking it back."""
        self._announced = self._relayed = False

    def follow(self, ready: Ready, answer: Answer, last: type[M]) -> M:
        waits, joined = self._waits, False
        try:
            coordinator, joined = self._join(ready), True
            with waits.depending_on([coordinator]):
                while not isinstance(request := waits.expect(coordinator, Message), last):
                    if not isinstance(request, Cut):  # it came too late to interrupt anything
                        with waits.interrupted_by(self._heed):
                            reply = answer(request)
                        coordinator.send(reply)
            if not self._hello.served:
                self._hello = replace(self._hello, served=True)
            return request
        except BaseException as error:
            # An engine may call receive() in a loop with a short timeout. If it withdrew each time, a sync
            # that began between two calls would fail. This way the next call takes it up.
            if self._coordinator is not None and not self._announced:  # interrupted: it may be half told
                waits.network.drop(self._coordinator)
            self._standing = not joined and self._announced and self._hello.role == "engine"
            if self._coordinator is not None and not self._standing:
                self._coordinator.send(Failed(fault_of(error, waits.name)))
            raise

    @property
    def told_of_failure(self) -> bool:
        """By the coordinator, which then lets no rank of this replica commit."""
        return self._coordinator is not None and isinstance(self._coordinator.head(), Failed)

    def tell(self, message: Message) -> None:
        assert self._coordinator is not None
        self._coordinator.send(message)

    def _heed(self) -> None:
        if self._coordinator is not None and isinstance(head := self._coordinator.head(), Cut):
            raise PlanCut(head.fault)

    def _join(self, ready: Ready) -> Peer:
        """Wait for the coordinator's first word. A trainer that is replaced before then does no harm."""
        waits, since, lost = self._waits, self._waits.now(), ""

        def joined() -> Peer | None:
            nonlocal lost, since
            if (peer := self._coordinator) is None:
                peer = self._connect(ready)
            elif (head := peer.head()) is not None and not isinstance(head, Reroute):
                return peer
            elif head is not None or peer.gone:
                lost = self._leave(peer, rerouted=head is not None) or lost
            if peer is not None and peer.trusted and peer.heard > peer.made:
                since = max(since, peer.heard)
            if waits.now() - since > waits.timeout:
                cause = f"{lost}no Sender appeared"
                if (peer := self._coordinator) is not None and not peer.trusted:
                    cause = "no Sender there has called send(), or its host can't be reached"
                elif peer is not None:
                    cause = f"{_COORDINATOR} didn't call send(), or this rank's replica wasn't complete"
                remedy = (
                    f"{cause}; check the address and the trainer's log, call again if it is still training"
                )
                raise PeerError(
                    waits.expired(f"{waits.name} waited at {self._address} for", remedy, [_COORDINATOR])
                )
            return None

        standing, self._standing = self._standing, False
        if standing and self._coordinator is not None:
            self._coordinator.read()
            standing = not any(isinstance(message, Failed) for _, message in self._coordinator.inbox)
        self._announced = standing
        if self._coordinator is not None and not standing:
            self._announce(self._coordinator, ready)
        return waits.wait(joined, poll=0.02, absent=lambda: [_COORDINATOR])

    def _connect(self, ready: Ready) -> Peer | None:
        try:
            sock = self._address.connect_relay() if self._relayed else self._address.connect(0)
        except OSError:
            if not self._relayed:
                raise
            sock, self._relayed, self._hello = None, False, replace(self._hello, direct=True)
        if sock is not None:
            self._announced = False
            self._coordinator = self._address.loop.add(sock, _COORDINATOR)
            self._coordinator.send(self._hello)
            self._announce(self._coordinator, ready)
        return self._coordinator

    def _announce(self, coordinator: Peer, ready: Ready) -> None:
        coordinator.turn += 1
        coordinator.send(ready)
        self._announced = True

    def _leave(self, peer: Peer, *, rerouted: bool) -> str:
        """Returns how an error begins, if this was the loss of a coordinator."""
        self._waits.network.drop(peer)
        if self._relayed and peer.heard == peer.made:
            self._hello = replace(self._hello, direct=True)
        self._coordinator, self._relayed = None, rerouted
        if peer.refused:
            raise PeerError(Fault.of(MismatchError(f"what listens at {self._address} {peer.gone}")))
        if rerouted or not peer.trusted:
            return ""
        self._on_loss()
        return f"{_COORDINATOR} {peer.gone}, and "
