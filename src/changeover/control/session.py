"""The coordinator's exchanges with the ranks in one sync, and what follows when one of them fails.

A trainer rank's failure ends the sync for everyone. An engine rank's ends it for its replica. If that rank
was a gateway for others, the plan is cut, and they get a new one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from changeover.control import messages as m
from changeover.control.membership import Meeting, Replica
from changeover.control.network import Peer
from changeover.control.waits import PeerError, PlanCut, Waits
from changeover.errors import Fault, PeerLostError

M = TypeVar("M", bound=m.Message)
Answer = Callable[[m.Message], m.Message]


class Session:
    def __init__(self, own: Answer, waits: Waits, meeting: Meeting) -> None:
        """`own` does trainer rank 0's own part."""
        self._own, self._waits, self._network = own, waits, waits.network
        self.trainers, self.replicas, self.faults = meeting.trainers, meeting.replicas, meeting.absences
        self.whole: list[Replica] = []
        """Those that have all their weights, and wait only for the commit."""
        self.broken = set(meeting.broken)
        """Those that may be half written."""
        self.stranded: dict[Peer, m.Stranded] = {}
        self.setback: Fault | None = None
        """Why the plan can't be finished."""
        self._readers: Sequence[Peer] = ()
        self._gateways: Collection[Peer] | None = None
        self._waiting: dict[Peer, None] = {}
        self._cut, self._looked = False, (-1, -1)

    def engines(self) -> list[Peer]:
        return [peer for replica in self.replicas for peer in replica.ranks]

    def follow(self, readers: Sequence[Peer], gateways: Collection[Peer] | None) -> None:
        """With each plan: its readers by number, and those that are gateways, or None if it has no feeds."""
        self._readers, self._gateways = readers, gateways
        self._cut, self._looked, self.setback, self.stranded = False, (-1, -1), None, {}

    def ask_trainers(self, request: m.Message | Callable[[int], m.Message], kind: type[M]) -> list[M]:
        """By rank, unless there has been a setback."""
        if isinstance(request, m.Message):
            self._network.broadcast(self.trainers, request)
        else:
            for rank, peer in enumerate(self.trainers, 1):
                peer.send(request(rank))
            request = request(0)
        return self._hear_trainers(request, kind)

    def ask_all(self, request: m.Message, of_trainers: type[M]) -> list[M]:
        """Returns the trainer's answers. `hear_engines` has to follow."""
        self._network.broadcast(self.engines() + self.trainers, request)
        return self._hear_trainers(request, of_trainers)

    def hear_engines(self, kind: type[M]) -> dict[Peer, M]:
        return self._hear(self.engines(), kind)

    def fail(self, faults: Mapping[Peer, Fault]) -> None:
        """Take these ranks' replicas out of the sync, and tell all their ranks why."""
        if not faults:
            return
        for replica in list(self.replicas):
            if culprits := [peer for peer in faults if peer in replica.ranks]:
                fault = faults[culprits[0]]
                self.replicas.remove(replica)
                self.faults.append(fault)
                # The next sync waits for a replica that failed, but not for one that fell silent.
                replica.member = not any(peer.lapsed or self._waits.silent(peer) for peer in culprits)
                self._network.broadcast(replica.ranks, m.Failed(fault))
                for peer in replica.ranks:  # they won't answer now
                    self._waiting.pop(peer, None)
                if any(peer in (self._gateways or ()) for peer in replica.ranks):
                    self._cut_plan(fault)
        if not self.replicas and not self.whole:
            raise PeerError(Fault.joined(self.faults))

    def _hear_trainers(self, request: m.Message, kind: type[M]) -> list[M]:
        with self._waits.interrupted_by(self._interrupt if self._gateways is not None else None):
            own = self._own(request)
        self._note(None, own)
        others = self._hear(self.trainers, kind)
        return [answer for answer in (own, *map(others.get, self.trainers)) if isinstance(answer, kind)]

    def _hear(self, peers: list[Peer], kind: type[M]) -> dict[Peer, M]:
        answers: dict[Peer, M] = {}
        faults: dict[Peer, Fault] = {}
        self._waiting, may_lose = dict.fromkeys(peers), kind in (m.Done, m.Sent)
        with self._waits.interrupted_by(self._look_ahead if self._gateways is not None else None):
            for peer, answer in self._waits.each(self._waiting, kind, unless=m.Stranded):
                if isinstance(answer, kind):
                    answers[peer] = answer
                    if may_lose and answer.lost:  # type: ignore[attr-defined]
                        self._note(peer, answer)
                elif isinstance(answer, m.Stranded):
                    self._note(peer, answer)
                elif isinstance(answer, Fault):
                    if peers is self.trainers:
                        raise PeerError(answer)
                    faults[peer] = answer
                    if peer in (self._gateways or ()):
                        self._cut_plan(answer)
        self.fail(faults)
        return answers

    def _note(self, peer: Peer | None, answer: m.Message) -> None:
        if isinstance(answer, m.Stranded):
            if peer is not None:
                self.stranded[peer] = answer
            # A ring that can't be mapped holds up nobody, and other readers may have the same to say.
            if answer.scope is None:
                self._cut_plan(answer.fault)
            self.setback = self.setback or answer.fault
        elif isinstance(answer, m.Done | m.Sent):
            self.fail(
                {self._readers[n]: why or _never_came(self._readers[n]) for n, why in answer.lost.items()}
            )

    def _look_ahead(self) -> None:
        """For a gateway's failure, since those whom we are waiting for may be waiting for it."""
        if self._cut or self._looked == (now := (self._network.alarms, self._waits.sweeps)):
            return
        self._looked = now
        for peer in self._gateways or ():
            if fault := self._waits.trouble(peer):
                self._cut_plan(fault)
        for peer in self.trainers + self.engines():
            if peer.inbox and isinstance(head := peer.head(), m.Stranded) and head.scope is None:
                self._cut_plan(head.fault)

    def _interrupt(self) -> None:
        self._look_ahead()
        if self._cut and self.setback:
            raise PlanCut(self.setback)

    def _cut_plan(self, fault: Fault) -> None:
        self.setback = self.setback or fault
        if not self._cut:
            self._cut = True
            self._network.broadcast(self.trainers + self.engines(), m.Cut(fault))


def _never_came(peer: Peer) -> Fault:
    text = (
        f"{peer.name} never connected; give every rank the same address, and let all hosts reach each other"
    )
    return Fault.of(PeerLostError(text, ranks=[peer.name]))
