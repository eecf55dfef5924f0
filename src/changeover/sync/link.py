"""A link: a Sender on every trainer rank, and the engines that receive from them."""

import contextlib
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from changeover.arguments import seconds
from changeover.control.address import is_tcp
from changeover.control.reservation import reserve
from changeover.control.status import Status
from changeover.errors import ChangeoverError, MismatchError
from changeover.interrupts import held
from changeover.memory.room import Room
from changeover.sync.engine_interface import MAX_TIMEOUT, SERVES, EngineInterface
from changeover.sync.handover import HandOver
from changeover.sync.monitor import Monitor
from changeover.sync.offloader import TrainerOffloader
from changeover.sync.report import Report
from changeover.sync.rollout import Rollout
from changeover.sync.sender import Sender
from changeover.sync.trainer_group import RankStatus, TrainerGroup
from changeover.sync.wording import TIMEOUT, reword

_SETTINGS = ("ignore", "route", "frozen", "in_flight", "hf_config", "staging_bytes")


def _as_now(engine: object) -> object:
    """The caller may add to its list of replicas, and give that list again."""
    return list(engine) if isinstance(engine, list) else engine


class Link:
    """Made by `connect`. Every trainer rank makes the same calls on it, in the same order.

    A framework that moves the trainer's state itself gives its own TrainerOffloader as `offload`.
    """

    def __init__(
        self,
        model: Any,
        engine: object,
        adapt: Callable[[object], EngineInterface],
        *,
        optimizer: Any,
        offload: Any,
        timeout: float,
        address: str | None,
        token: str | None,
        group: Any,
        leave_free: float | None = None,
        **options: Any,
    ) -> None:
        self._adapt, self._hands_over = adapt, optimizer is not None or offload is not None
        self._steps: HandOver | None = None
        self._given = _as_now(engine)
        self._settings = {name: f"connect({name}={{}})" for name in _SETTINGS} | {"timeout": TIMEOUT}
        self._reword = partial(reword, settings=self._settings, phrases={"send()": "link.sync()"})
        self._busy = threading.Lock()
        self._made = contextlib.ExitStack()
        self._trainers = trainers = TrainerGroup(group)
        self._made.callback(trainers.close)
        self._monitor = Monitor(trainers)
        self._made.callback(weakref.finalize(self, self._monitor.close))

        def make_sender() -> None:
            sender = Sender(model, self._address, timeout=timeout, token=self._token, group=group, **options)
            self._made.callback(sender.close)
            offloader, room = offload, None if leave_free is None else Room(leave_free)
            if room is not None and not self._hands_over:
                raise ChangeoverError("leave_free is for a hand-over. Give optimizer= or offload= too.")
            if self._hands_over:
                if not isinstance(offloader, TrainerOffloader):
                    offloader = TrainerOffloader(model, optimizer, offload, timeout, room)
                self._made.callback(offloader.close)
            self._steps = HandOver(trainers, self._monitor, sender, offloader, self._reword)

        try:
            with self._call("connect"):
                trainers.open()
                self._address, self._token = self._agree(address, token, timeout)
                engines = self._attach(engine)
                trainers.together(make_sender)
                self._admit(engines)
        except BaseException:
            self.close()
            raise

    def use(self, engine: Any) -> None:
        """From now on, sync into `engine`, which is as in `connect`. This is how replicas join and leave.

        Versions go on counting. If an engine is refused, the link keeps those that it had.
        """
        with self._turn("connect") as steps:
            if steps.timeline is not None and self._hands_over:
                raise ChangeoverError("The link is in a rollout. Leave that block before changing engines.")
            try:
                self._replace(engine)
            except ChangeoverError as error:
                try:
                    self._replace(self._given)
                except ChangeoverError as again:
                    error.add_note(f"The link has no engine now, so call use() again: {again}")
                raise
            self._given = _as_now(engine)

    def sync(self) -> Report:
        """Copy the trainer's weights into every engine. Returns when all have committed the new version."""
        with held(), self._turn() as steps:
            return steps.sync()

    def rollout(self, timeout: float = 4 * 3600) -> Rollout:
        """A block, for `with` or `async with`, in which the engines serve the trainer's current weights.

        If `connect` was given `optimizer` or `offload`, the trainer is off the GPU during the block, and the
        engines sleep after it. A rank that leaves it waits `timeout` seconds for the others.
        """
        return Rollout(self._enter, partial(self._leave, seconds("timeout", timeout)))

    def status(self) -> Status:
        """The phase that this rank is in, and whom it is waiting for. For any thread."""
        if (steps := self._steps) is not None and (status := steps.sender.status()).phase != "idle":
            return status
        return self._monitor.status()

    @held()
    def close(self) -> None:
        """Release what `connect` made. Engines stay as they are, serving or asleep. Not collective."""
        steps, self._steps, self._given = self._steps, None, None
        with self._made, contextlib.ExitStack() as stack, self._call():
            stack.callback(self._detach)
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

    def _attach(self, given: object) -> list[RankStatus]:
        trainers = self._trainers

        def step() -> RankStatus | None:
            if not is_tcp(self._address) and not os.path.isdir(self._address):
                raise ChangeoverError(
                    f"This rank can't see rank 0's directory {self._address}. If the job has several hosts, "
                    'give connect address="tcp://HOST:0", with the IP address of rank 0\'s host.'
                )
            if given is None:
                return None
            engine = self._adapt(given)
            ranks = engine.attach(self._address, f"engine-{trainers.rank}", trainers.timeout, self._token)
            trainers.engine, gpus = engine, engine.gpus() if self._hands_over else []
            return RankStatus(receivers=ranks, gpus=gpus, ignores_frozen=engine.ignores_frozen)

        engines = trainers.together(step)
        if not any(one.receivers for one in engines):
            raise ChangeoverError("No trainer rank gave connect an engine. Pass one on at least one rank.")
        self._settings["frozen"] = "connect(frozen={})"
        if any(one.ignores_frozen for one in engines):
            del self._settings["frozen"]
        return engines

    def _admit(self, engines: list[RankStatus]) -> None:
        def step() -> None:
            assert self._steps is not None
            self._steps.sender._expect(sum(one.receivers for one in engines))
            if self._hands_over and self._trainers.engine is not None:
                self._trainers.engine.share(Counter(gpu for one in engines for gpu in one.gpus))

        self._trainers.together(step)

    def _replace(self, engine: object) -> None:
        self._trainers.together(self._detach)
        self._admit(self._attach(engine))

    def _detach(self) -> None:
        engine, self._trainers.engine = self._trainers.engine, None
        # An engine that has died has no Receivers left, and its next call reports the death.
        with contextlib.suppress(ChangeoverError):
            if engine is not None:
                engine.detach()

    def _enter(self) -> Report:
        with self._turn() as steps:
            return steps.enter()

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
