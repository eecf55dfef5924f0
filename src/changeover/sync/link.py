"""A link: a Sender on every trainer rank, and the engines that receive from them."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self, overload

from changeover.arguments import checked_version, seconds
from changeover.background import Pending
from changeover.control.reservation import reserve
from changeover.control.status import Status
from changeover.errors import ChangeoverError, MismatchError
from changeover.interrupts import held
from changeover.memory.devices import aside
from changeover.memory.room import Room
from changeover.sync.engine_interface import MAX_TIMEOUT, SERVES, EngineInterface, Member
from changeover.sync.fleet import Fleet
from changeover.sync.handover import HandOver
from changeover.sync.linked import LinkedEngines
from changeover.sync.monitor import Monitor
from changeover.sync.offloader import TrainerOffloader
from changeover.sync.report import Report
from changeover.sync.rollout import Rollout
from changeover.sync.sender import Sender
from changeover.sync.timeline import Timeline
from changeover.sync.trainer_group import RankStatus, TrainerGroup
from changeover.sync.wording import TIMEOUT, reword

_SETTINGS = ("ignore", "route", "frozen", "in_flight", "hf_config", "staging_bytes", "delta", "atomic")
_ASLEEP = "An engine that sleeps while the trainer runs has no version"


def _reword(settings: dict[str, str], engines: LinkedEngines, error: ChangeoverError) -> None:
    usable = {name: text for name, text in settings.items() if name != "frozen" or not engines.ignores_frozen}
    reword(error, usable, {"send()": "link.sync()"})


class Link:
    """Made by `connect`. Every trainer rank makes the same calls on it, in the same order.

    A framework that moves the trainer's state itself gives its own TrainerOffloader as `offload`.
    """

    def __init__(
        self,
        model: Any,
        engine: object,
        adapt: Callable[[object], EngineInterface],
        join: Callable[[Sequence[Member]], EngineInterface],
        *,
        atomic: bool,
        optimizer: Any,
        offload: Any,
        timeout: float,
        address: str | None,
        token: str | None,
        group: Any,
        leave_free: float | None = None,
        **options: Any,
    ) -> None:
        self._hands_over = optimizer is not None or offload is not None
        self._steps: HandOver | None = None
        self._fleet: Fleet | None = None
        self._pending = Pending()
        self._settings = {name: f"connect({name}={{}})" for name in _SETTINGS} | {"timeout": TIMEOUT}
        self._busy = threading.Lock()
        self._made = contextlib.ExitStack()
        self._trainers = trainers = TrainerGroup(group)
        self._made.callback(trainers.close)
        self._monitor = Monitor(trainers)
        self._made.callback(weakref.finalize(self, self._monitor.close))
        self._engines = engines = LinkedEngines(trainers, adapt, join, self._hands_over)
        self._reword = partial(_reword, self._settings, engines)

        def make_sender() -> None:
            sender = Sender(
                model, engines.address, timeout=timeout, token=engines.token, group=group, **options
            )
            self._made.callback(sender.close)
            offloader, room = offload, None if leave_free is None else Room(leave_free)
            if atomic and self._hands_over:
                raise ChangeoverError(
                    f"{_ASLEEP} to keep serving. Leave out either atomic=, or optimizer= and offload=."
                )
            if options.get("delta") and self._hands_over:
                raise ChangeoverError(
                    f"{_ASLEEP} to apply a delta to. Leave out either delta=, or optimizer= and offload=."
                )
            if room is not None and not self._hands_over:
                raise ChangeoverError("leave_free is for a hand-over. Give optimizer= or offload= too.")
            if self._hands_over:
                if not isinstance(offloader, TrainerOffloader):
                    offloader = TrainerOffloader(model, optimizer, offload, timeout, room)
                self._made.callback(offloader.close)
            self._steps = HandOver(trainers, self._monitor, sender, offloader, self._reword)
            self._fleet = Fleet(trainers, self._monitor, sender) if atomic else None

        try:
            with self._call("connect"):
                trainers.open()
                engines.address, engines.token = self._agree(address, token, timeout)
                attached = engines.attach(engine)
                trainers.together(make_sender)
                assert self._steps is not None
                engines.admit(engine, attached, self._steps.sender)
        except BaseException:
            self.close()
            raise

    def use(self, engine: Any) -> None:
        """From now on, sync into `engine`, which is as in `connect`. This is how replicas join and leave.

        Versions go on counting. If an engine is refused, the link keeps those that it had. On an atomic link,
        the engines that stay aren't disturbed, and a new one serves nothing until it has the link's weights.
        """
        self._settle()
        with self._turn("connect") as steps:
            if steps.timeline is not None and self._hands_over:
                raise ChangeoverError("The link is in a rollout. Leave that block before changing engines.")
            if self._fleet is not None:
                self._engines.regroup(engine, self._fleet, steps.sender)
            else:
                self._engines.replace(engine, steps.sender)

    @overload
    def sync(
        self, version: int | None = None, *, wait: Literal[True] = True, engines: Any = None
    ) -> Report: ...

    @overload
    def sync(
        self, version: int | None = None, *, wait: Literal[False], engines: Any = None
    ) -> Future[Report]: ...

    def sync(
        self, version: int | None = None, *, wait: bool = True, engines: Any = None
    ) -> Report | Future[Report]:
        """Copy the trainer's weights into every engine. Returns when all have committed the new version.

        `version` and `wait` are those of `Sender.send`. `engines` lists which of this rank's are updated; a
        rank that holds none of them gives an empty list.
        """
        version = checked_version(version)
        self._settle()
        chosen = self._engines.chosen(engines)
        if self._hands_over and not wait:
            raise ChangeoverError(f"{_ASLEEP} to serve meanwhile. Leave out wait=False.")
        with held(), self._turn() as steps:
            self._capture(steps, always=not wait)
            if wait:
                return self._sync(steps, version, chosen, None)

        @aside()
        def later() -> Report:
            with self._turn() as steps:
                return self._sync(steps, version, chosen, None, lambda: self._pending.awaited)

        return self._pending.start(later)

    def rollout(self, timeout: float = 4 * 3600, *, version: int | None = None) -> Rollout:
        """A block, for `with` or `async with`, in which the engines serve the trainer's current weights.

        If `connect` was given `optimizer` or `offload`, the trainer is off the GPU during the block, and the
        engines sleep after it. A rank that leaves it waits `timeout` seconds for the others.
        """
        enter = partial(self._enter, checked_version(version))
        return Rollout(enter, partial(self._leave, seconds("timeout", timeout)))

    def rollback(self, *, engines: Any = None) -> int:
        """Have each engine of an atomic link go back to the version before its last, and return that."""
        self._settle()
        chosen = self._engines.chosen(engines)
        with held(), self._turn():
            if self._fleet is None:
                raise ChangeoverError(
                    "rollback() needs a spare copy of the weights. Give connect(atomic=True)."
                )
            return self._fleet.rollback(chosen)

    def status(self) -> Status:
        """The phase that this rank is in, and whom it is waiting for. For any thread."""
        if (steps := self._steps) is not None and (status := steps.sender.status()).phase != "idle":
            return status
        return self._monitor.status()

    def close(self) -> None:
        """Release what `connect` made. Engines stay as they are, serving or asleep. Not collective."""
        try:
            self._pending.settle()
        finally:
            self._close()

    @held()
    def _close(self) -> None:
        steps, self._steps, self._fleet = self._steps, None, None
        with self._made, contextlib.ExitStack() as stack, self._call():
            stack.callback(self._engines.detach)
            if steps is not None and steps.offloader is not None and steps.offloader.away:
                steps.recover(steps.offloader)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _agree(self, address: str | None, token: str | None, timeout: float) -> tuple[str, str | None]:
        """On rank 0's address and token."""

        def step() -> RankStatus:
            self._trainers.timeout = limit = seconds("timeout", timeout, MAX_TIMEOUT)
            self._settings["timeout"] = f"{TIMEOUT}, which is {limit:g} s"
            if self._trainers.rank != 0:
                return RankStatus(hands_over=self._hands_over)
            place, secret, release = reserve(address, token)
            self._made.callback(weakref.finalize(self, release))
            return RankStatus(address=place, token=secret, hands_over=self._hands_over)

        found = self._trainers.together(step)
        if len({one.hands_over for one in found}) > 1:
            raise MismatchError(
                "Only some trainer ranks gave optimizer= or offload=. Give them on all.",
                ranks=[f"trainer rank {rank}" for rank, one in enumerate(found) if not one.hands_over],
            )
        return found[0].address, found[0].token

    def _settle(self) -> None:
        """If one rank went on while another raised, a later sync would join weights of different steps."""

        def everywhere(step: Callable[[], None]) -> None:
            with self._turn():
                self._trainers.together(step, self._trainers.step_seconds)

        self._pending.settle(everywhere) if self._trainers.size > 1 else self._pending.settle()

    def _capture(self, steps: HandOver, *, always: bool) -> None:
        if self._fleet is not None:
            self._fleet.current = None
        steps.sender._capture(always=always)

    def _sync(
        self,
        steps: HandOver,
        version: int | None,
        chosen: list[Member],
        timeline: Timeline | None,
        hurried: Callable[[], bool] | None = None,
    ) -> Report:
        if self._fleet is not None:
            return self._fleet.sync(version, chosen, hurried)
        if timeline is not None and self._hands_over:
            self._engines.choose_all(steps.sender)
            return steps.sync(version, timeline, offloaded=True)
        self._monitor.begin("wake_weights")
        with self._engines.only(chosen, steps.sender):  # its barrier finds a rank that never made the call
            return steps.sync(version, timeline)

    def _enter(self, version: int | None) -> Report:
        self._settle()
        with self._turn() as steps:
            self._capture(steps, always=False)
            return steps.enter(partial(self._sync, steps, version, self._engines.chosen(None)))

    def _leave(self, timeout: float, error: BaseException | None) -> None:
        if (steps := self._steps) is None:
            return
        if self._hands_over:
            with self._turn(wait=self._trainers.step_seconds):
                steps.leave(error, timeout)
        else:  # nothing moves, so a sync on another thread needn't end first
            steps.leave(error, timeout)
            if not self._busy.locked():
                self._monitor.begin("idle")

    @contextlib.contextmanager
    def _turn(self, phase: str | None = None, wait: float = 0) -> Iterator[HandOver]:
        if not self._busy.acquire(timeout=wait):
            raise ChangeoverError(
                "The link is in another call, on another thread or task. Make one at a time."
            )
        try:
            if self._steps is None:
                raise ChangeoverError("The link is closed. Call changeover.connect for a new one.")
            with self._call(phase):
                yield self._steps
        finally:
            self._busy.release()

    @contextlib.contextmanager
    def _call(self, phase: str | None = None) -> Iterator[None]:
        """Errors leave the link here, once any roll-back is over and the engines' states are final."""
        if phase is not None:
            self._monitor.begin(phase)
        try:
            yield
        except ChangeoverError as error:
            engine = self._trainers.engine
            states = (engine.serves if engine else True, self._trainers.others_serve)
            error.engine_serves = None if phase == "connect" else max(states, key=SERVES.index)
            self._reword(error)
            raise
        finally:
            self._monitor.begin("rollout" if self._steps and self._steps.timeline else "idle")
