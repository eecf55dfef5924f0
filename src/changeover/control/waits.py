"""Every wait on other ranks, and the failure detector that ends it.

A rank that is working or waiting sends heartbeats. So silence means a rank that is stuck, stopped or absent,
and `timeout` measures only that, however long the work takes. Heartbeats also say whether their sender has
worked, so that the coordinator can end a sync in which everyone waits.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from changeover.background import may_spin
from changeover.control.messages import Failed, Message
from changeover.control.network import Network, Peer
from changeover.control.status import Status
from changeover.errors import ChangeoverError, Fault, PeerLostError, TimedOutError, some
from changeover.interrupts import safe_point
from changeover.plan.feeds import Scope

M = TypeVar("M", bound=Message)
P = TypeVar("P", bound=Peer)
T = TypeVar("T")
_SPIN_SECONDS = 0.1
_STANDSTILL_TIMEOUTS = 3
"""Longer than any other wait, since those can name a cause."""
_log = logging.getLogger("changeover")


class PeerError(Exception):
    """Another rank failed. The fault already says which."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class PlanCut(Exception):
    """The plan can't go on, though nothing is wrong with this rank. It answers Stranded."""

    def __init__(self, fault: Fault, scope: Scope | None = None) -> None:
        super().__init__(fault.message)
        self.fault, self.scope = fault, scope


def fault_of(error: BaseException, name: str) -> Fault:
    """What other ranks are told of an error that the rank called `name` has met."""
    return error.fault if isinstance(error, PeerError) else Fault.of(error).on(name)


class Task(ABC):
    """Work that shares a thread with other work, and so never waits."""

    background = False
    """Once started, it goes on while the rank does something else."""

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def advance(self) -> bool:
        """Do what can be done now. False if that was nothing. It must give up by a deadline, as `poll`
        does."""

    @property
    def pause(self) -> float | None:
        """How soon to try again, if what it waits for won't wake the event loop."""
        return None

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes that it has moved, and all that it will. Another thread may ask."""
        return 0, 0


class Waits:
    def __init__(self, network: Network, name: str, setting: str) -> None:
        """`name` is what this rank is called, and `setting` how the user changes its timeout."""
        self.network, self.name, self.setting = network, name, setting
        self.timeout, self.now = network.timeout, network.now
        self._vital: Sequence[Peer] = ()
        self._interrupt: Callable[[], None] | None = None
        self._referee = False
        self.cancelled = False
        """Another thread sets it to end the call that is under way."""
        self._awaited: dict[Peer, None] = {}
        self._absent: Callable[[], list[str]] = list
        self._tasks: Sequence[Task] = ()
        self._warned: set[Peer] = set()
        self._phase, self._began = "idle", self.now()
        self._started = self._worked = self._spin_until = self._next_sweep = self._next_notice = 0.0
        self._alarms = self.sweeps = 0
        """A wait that follows the network's news looks at everyone again when `sweeps` changes."""

    def begin(self, phase: str) -> None:
        """Silence before a call's "meet", or before the "check" that follows it, doesn't count."""
        now, before = self.now(), self._phase
        if before != "idle":
            _log.debug("%s: %s took %.3f s", self.name, before, now - self._began)
        if phase != "idle":
            _log.debug("%s: %s begins", self.name, phase)
        if phase == "meet":
            self.network.wake()
        if phase == "idle":  # a failed task may hold a ring
            self._tasks, self._warned = (), set()
        if phase in ("meet", "check"):
            self._started = now
        self._phase, self._began, self._awaited = phase, now, {}
        self._next_notice = now + self._notice_seconds

    def status(self) -> Status:
        figures = [task.progress for task in self._tasks]
        return Status(
            phase=self._phase,
            seconds=self.now() - self._began,
            done_bytes=sum(done for done, _ in figures),
            total_bytes=sum(total for _, total in figures),
            waiting_for=tuple(dict.fromkeys([peer.name for peer in list(self._awaited)] + self._absent())),
        )

    def progress(self) -> None:
        self._safe_point()
        self._worked = now = self.now()
        if now >= self.network.next_heartbeat:
            self.network.heartbeat(now)

    def spin(self) -> None:
        """Don't sleep in waits for a moment. Beside a GPU's sync, waking up is slow, and cores are spare."""
        self._spin_until = self.now() + _SPIN_SECONDS * may_spin()

    @contextmanager
    def depending_on(self, peers: Sequence[Peer], *, referee: bool = False) -> Iterator[None]:
        """If one of these fails, every wait fails. For a `referee`, so it does when nobody works for long."""
        before = self._vital, self._referee
        self._vital, self._referee, self._alarms = [*self._vital, *peers], referee or self._referee, -1
        try:
            yield
        finally:
            self._vital, self._referee = before

    @contextmanager
    def interrupted_by(self, check: Callable[[], None] | None) -> Iterator[None]:
        """It runs in every wait, and may end it by raising."""
        before, self._interrupt = self._interrupt, check
        try:
            yield
        finally:
            self._interrupt = before

    def expired(self, what: str, remedy: str, ranks: Iterable[str] = (), seconds: float = 0) -> Fault:
        message = f"{what} {seconds or self.timeout:g} s; {remedy}, or raise {self.setting}"
        return Fault.of(TimedOutError(message, ranks=ranks))

    def trouble(self, peer: Peer, *, awaited: bool = True) -> Fault | None:
        """Why nothing more can be expected from a peer in this turn."""
        if peer.inbox:
            if awaited and (head := peer.head()) is not None:
                return head.fault if isinstance(head, Failed) else None
            for turn, message in peer.inbox:
                if turn == peer.turn and isinstance(message, Failed):
                    return message.fault
        if peer.gone:
            remedy = "check the network between the hosts" if peer.lapsed else "see its log, restart it"
            return Fault.of(
                PeerLostError(f"{peer.name} {peer.gone}; {remedy} and sync again", ranks=[peer.name])
            )
        if self.silent(peer):
            remedy = "see whether it is stuck, stopped, cut off or busy elsewhere"
            return self.expired(f"{peer.name} has made no progress for", remedy, [peer.name])
        return None

    def silent(self, peer: Peer, share: float = 1) -> bool:
        limit = self.now() - share * self.timeout
        if peer.heard >= limit or self._started >= limit:
            return False
        peer.read()  # it may be we who weren't listening
        return not peer.gone and peer.heard < limit

    def poll(self, peer: Peer, kind: type[M] | tuple[type[M], ...]) -> M | Fault | None:
        """The peer's next message, or why none will come, or None for "not yet"."""
        message = peer.head() if peer.inbox else None
        if message is None:
            if (fault := self.trouble(peer)) is None:
                self._awaited[peer] = None
                return None
        elif isinstance(message, Failed):
            fault = message.fault
        elif isinstance(message, kind):
            self._awaited.pop(peer, None)
            peer.inbox.popleft()
            return message
        else:
            fault = Fault(
                f"{peer.name} sent {type(message).__name__} out of turn; sync again", ranks=(peer.name,)
            )
        self._awaited.pop(peer, None)
        return fault

    def expect(self, peer: Peer, kind: type[M], error: Callable[[Fault], Exception] = PeerError) -> M:
        answer = self.wait(lambda: self.poll(peer, kind))
        if isinstance(answer, Fault):
            raise error(answer)
        return answer

    def each(
        self, waiting: dict[P, None], kind: type[M], unless: type[Message] = Failed
    ) -> Iterator[tuple[P, Any]]:
        """Each peer's next message as it comes, or why none will. The caller may take peers out of
        `waiting`."""
        news, sweeps, self._awaited = self.network.news, self.sweeps, cast(dict[Peer, None], waiting)
        due: list[Any] = [peer for peer in waiting if peer.inbox or peer.gone]
        try:
            while True:
                news.clear()
                for peer in due:
                    if peer not in waiting:
                        continue
                    if (inbox := peer.inbox) and inbox[0][0] == peer.turn and type(inbox[0][1]) is kind:
                        del waiting[peer]  # the usual case, spelled out because it runs thousands of times
                        yield peer, inbox.popleft()[1]
                    elif (answer := self.poll(peer, (kind, unless))) is not None:
                        yield peer, answer
                if not waiting:
                    return
                self.network.linger(len(waiting))
                self.idle(0 if news else None)
                due, sweeps = list(news if sweeps == self.sweeps else waiting), self.sweeps
        finally:
            self._awaited = {}

    def gather(self, peers: Iterable[P], kind: type[M]) -> tuple[dict[P, M], dict[P, Fault]]:
        """One message from each peer, and the fault of each that won't send it."""
        answers: dict[P, M] = {}
        faults: dict[P, Fault] = {}
        for peer, answer in self.each(dict.fromkeys(peers), kind):
            if isinstance(answer, Fault):
                faults[peer] = answer
            else:
                answers[peer] = answer
        return answers, faults

    def callers(self, topic: str, readers: Collection[int]) -> dict[int, Peer]:
        """The data connections that these readers open, or those that come in time."""
        deadline, wanted = self.now() + self.timeout, set(readers)
        found: dict[int, Peer] = {}

        def all_here() -> bool | None:
            for peer in self.network.peers:
                if (hello := peer.hello) and hello.topic == topic and hello.rank in wanted:
                    found[hello.rank or 0], peer.name = peer, hello.name
            return True if len(found) == len(wanted) or self.now() > deadline else None

        self.wait(all_here, absent=lambda: [f"{len(wanted) - len(found)} engine ranks to connect"])
        plan, kept = topic.partition("/")[0], set(found.values())
        for peer in list(self.network.peers):  # what earlier plans have left
            if (hello := peer.hello) and hello.role == "data":
                if not hello.topic.startswith(plan) or (hello.topic == topic and peer not in kept):
                    self.network.drop(peer)
            elif peer.accepted and peer.gone and not hello:
                self.network.drop(peer)
        return dict(sorted(found.items()))

    def wait(
        self, ready: Callable[[], T | None], poll: float | None = None, absent: Callable[[], list[str]] = list
    ) -> T:
        """Until `ready` gives something. It must give up by a deadline. `absent` says whom it waits for."""
        self._absent = absent
        try:
            while (result := ready()) is None:
                self.idle(poll)
            return result
        finally:
            self._absent = list

    def drive(self, tasks: Sequence[Task]) -> None:
        """Until all are done."""
        self._tasks = tasks
        while tasks := [task for task in tasks if not task.done]:
            if sum(task.advance() for task in tasks):
                self.progress()
            else:
                self.idle(min((task.pause for task in tasks if task.pause is not None), default=None))

    def idle(self, seconds: float | None = None) -> None:
        """One round of any wait. It ends early if a message comes."""
        self._safe_point()
        network, now = self.network, self.now()
        if sweep := now >= self._next_sweep:
            self._sweep(now)
        if sweep or self._alarms != network.alarms:
            self._alarms = network.alarms
            for peer in self._vital:
                if fault := self.trouble(peer, awaited=False):
                    raise PeerError(fault)
        if self._interrupt is not None:
            self._interrupt()
        if now >= network.next_heartbeat:
            network.heartbeat(self._worked)
        if seconds is None:
            seconds = 0 if now < self._spin_until else min(network.next_heartbeat, self._next_sweep) - now
        network.pump(0 if sweep else min(seconds, 0.1))

    def _safe_point(self) -> None:
        safe_point()
        if self.cancelled:
            self.cancelled = False
            raise ChangeoverError("the sync was called off before the weights had arrived; sync again")

    @property
    def _notice_seconds(self) -> float:
        return min(self.timeout / 3, 10)

    def _sweep(self, now: float) -> None:
        """What only the passing of time can show."""
        self._next_sweep = now + min(self.timeout / 20, 1)
        self.sweeps += 1
        if now - self._started < self._notice_seconds:
            return
        quiet = [p for p in {*self._awaited, *self._vital} - self._warned if self.silent(p, 1 / 3)]
        if quiet:
            self._warned.update(quiet)
            _log.warning(
                "%s: in phase %s, nothing has been heard from %s for %.0f s. The sync fails after %g s.",
                *(
                    self.name,
                    self._phase,
                    some([peer.name for peer in quiet]),
                    self.timeout / 3,
                    self.timeout,
                ),
            )
        if now >= self._next_notice and (names := self.status().waiting_for):
            self._next_notice = now + self._notice_seconds
            seconds = now - self._began
            _log.info(
                "%s: %.0f s into phase %s, waiting for %s", self.name, seconds, self._phase, some([*names])
            )
        limit = _STANDSTILL_TIMEOUTS * self.timeout
        worked = (peer.worked for peer in self.network.peers)
        if self._referee and now - max(self._started, self._worked, *worked) > limit:
            what = "every rank is alive, but all have been waiting for each other for three timeouts,"
            remedy = "check that both sides run the same release of changeover and sync again"
            raise PeerError(self.expired(what, remedy, self.status().waiting_for, limit))


def out_of_turn(request: Message) -> ChangeoverError:
    return ChangeoverError(f"the coordinator sent {type(request).__name__} out of turn; sync again")
