"""A link: a Sender on every trainer rank, the engines that receive from them, and the hand-over."""

import contextlib
import dataclasses
import logging
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

from changeover.arguments import seconds
from changeover.control.address import is_tcp
from changeover.control.reservation import reserve
from changeover.errors import ChangeoverError, describe
from changeover.sync.engine_interface import Engine
from changeover.sync.offloader import TrainerOffloader
from changeover.sync.report import Report
from changeover.sync.rollout import Rollout
from changeover.sync.sender import Sender
from changeover.sync.timeline import Timeline
from changeover.sync.trainer_group import MEETING_SECONDS, Note, TrainerGroup

_INTERRUPTED_SECONDS = 5
_log = logging.getLogger("changeover")


class Link:
    """Made by `connect`. Every trainer rank makes the same calls on it, in the same order."""

    def __init__(
        self,
        model: Any,
        engine: object,
        adapt: Callable[[object], Engine],
        optimizer: Any,
        offload: Any,
        timeout: float,
        address: str | None,
        token: str | None,
        **options: Any,
    ) -> None:
        self._adapt, self._timeout = adapt, timeout
        self._hands_over = optimizer is not None or offload is not None
        self._engine: Engine | None = None
        self._sender: Sender | None = None
        self._offloader: TrainerOffloader | None = None
        """None if both sides stay on their GPUs."""
        self._timeline: Timeline | None = None
        """Of the rollout that we are in."""
        self._busy = threading.Lock()
        self._made = contextlib.ExitStack()
        self._trainers = TrainerGroup()
        self._made.callback(self._trainers.close)

        def make_sender() -> None:
            self._sender = Sender(model, self._address, timeout=timeout, token=self._token, **options)
            self._made.callback(self._sender.close)
            if self._hands_over:
                self._offloader = TrainerOffloader(model, optimizer, offload, timeout)
                self._made.callback(self._offloader.close)

        try:
            self._address, self._token = self._agree(address, token)
            engines = self._attach(engine)
            self._trainers.together(make_sender, MEETING_SECONDS)
            self._admit(engines)
        except BaseException:
            self.close()
            raise

    def _agree(self, address: str | None, token: str | None) -> tuple[str, str | None]:
        """On rank 0's address and token."""

        def step() -> Note:
            seconds("timeout", self._timeout)
            if self._trainers.rank != 0:
                return Note(hands_over=self._hands_over)
            place, secret, release = reserve(address, token)
            self._made.callback(weakref.finalize(self, release))
            return Note(address=place, token=secret, hands_over=self._hands_over)

        notes = self._trainers.together(step, MEETING_SECONDS)
        if len({note.hands_over for note in notes}) > 1:
            raise ChangeoverError("Only some trainer ranks gave optimizer= or offload=. Give them on all.")
        return notes[0].address, notes[0].token

    def _attach(self, given: object) -> list[Note]:
        def step() -> Note | None:
            if not is_tcp(self._address) and not os.path.isdir(self._address):
                raise ChangeoverError(
                    f"This rank can't see rank 0's directory {self._address}. If the job has several hosts, "
                    'give connect address="tcp://HOST:0", with the IP address of rank 0\'s host.'
                )
            if given is None:
                return None
            engine = self._adapt(given)
            ranks = engine.attach(self._address, f"engine-{self._trainers.rank}", self._timeout, self._token)
            self._engine = engine
            return Note(receivers=ranks, gpus=engine.gpus() if self._hands_over else [])

        engines = self._trainers.together(step, MEETING_SECONDS)
        if not any(note.receivers for note in engines):
            raise ChangeoverError("No trainer rank gave connect an engine. Pass one on at least one rank.")
        return engines

    def _admit(self, engines: list[Note]) -> None:
        def step() -> None:
            assert self._sender is not None
            self._sender._expect(sum(note.receivers for note in engines))
            if self._hands_over and self._engine is not None:
                self._engine.share(Counter(gpu for note in engines for gpu in note.gpus))

        self._trainers.together(step, MEETING_SECONDS)

    def _detach(self) -> None:
        engine, self._engine = self._engine, None
        # An engine that has died has no Receivers left, and its next call reports the death.
        with contextlib.suppress(ChangeoverError):
            if engine is not None:
                engine.detach()

    def use(self, engine: Any) -> None:
        """From now on, sync into `engine`, which is as in `connect`. This is how replicas join and leave.

        Versions go on counting. After an error, call it again before the next sync.
        """
        with self._turn():
            if self._timeline is not None and self._hands_over:
                raise ChangeoverError("The link is in a rollout. Leave that block before changing engines.")
            self._trainers.together(self._detach, MEETING_SECONDS)
            self._admit(self._attach(engine))

    def sync(self) -> Report:
        """Copy the trainer's weights into every engine. Returns when all have committed the new version."""
        with self._turn():
            # Without a step first, an engine that has died would cost every other rank a whole timeout.
            self._engines("wake_weights", self._timeout)
            self._engines("restore")
            return self._send(settled=False)

    def rollout(self, timeout: float = 4 * 3600) -> Rollout:
        """A block, for `with` or `async with`, in which the engines serve the trainer's current weights.

        If `connect` was given `optimizer` or `offload`, the trainer is off the GPU during the block, and the
        engines sleep after it. A rank that leaves it waits `timeout` seconds for the others.
        """
        timeout = seconds("timeout", timeout)
        return Rollout(self._enter, lambda error: self._leave(error, timeout))

    def close(self) -> None:
        """Release what `connect` made. Engines stay as they are, serving or asleep. Not collective."""
        try:
            if self._offloader is not None and self._offloader.away:
                self._recover(self._offloader)
        finally:
            self._sender = self._offloader = self._timeline = None
            with self._made:
                self._detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _enter(self) -> Report:
        with self._turn():
            offloader, timeline = self._offloader, Timeline()
            if offloader is not None and self._timeline is not None:
                raise ChangeoverError("The link is already in a rollout. Leave that block first.")
            try:
                report = self._hand_over(offloader, timeline)
            except BaseException as error:
                if offloader is not None:
                    self._take_back_after(error, offloader, timeline, self._timeout)
                raise
            timeline.begin("rollout")
            self._timeline = timeline
            return dataclasses.replace(report, phases=timeline.phases)

    def _hand_over(self, offloader: TrainerOffloader | None, timeline: Timeline) -> Report:
        """Each step ends in a barrier, so no rank takes memory that a slower one hasn't given up yet."""
        if offloader is not None:
            timeline.begin("offload")
            self._engines("sleep", self._timeout)  # it is awake only before the first rollout
            self._trainers.together(offloader.leave_but_weights, MEETING_SECONDS)
        timeline.begin("wake_weights")
        self._engines("wake_weights", None if offloader else self._timeout)
        self._engines("restore")
        timeline.begin("sync")
        report = self._send(settled=offloader is not None)
        if offloader is not None:
            timeline.begin("offload_weights")
            self._trainers.together(offloader.leave, MEETING_SECONDS)
        timeline.begin("wake_cache")
        self._engines("wake_cache")
        return report

    def _leave(self, error: BaseException | None, timeout: float) -> None:
        offloader, timeline = self._offloader, self._timeline
        if timeline is None:  # closed, or an inner block of a link that hands nothing over has ended
            return
        timeline.end()
        if offloader is None:
            self._timeline = None
            return
        with self._turn(wait=2 * self._timeout + 30):
            self._timeline = None
            if error is None:
                for rank, note in enumerate(self._take_back(offloader, timeline, timeout, None)):
                    if note.left_with is not None:
                        raise ChangeoverError(f"Trainer rank {rank} left the rollout with {note.left_with}")
                return
            if self._trainers.size > 1:
                _log.warning("Waiting for the other ranks to leave the rollout, after %s", describe(error))
            self._take_back_after(error, offloader, timeline, timeout)

    def _take_back_after(
        self, error: BaseException, offloader: TrainerOffloader, timeline: Timeline, patience: float
    ) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            patience = min(patience, _INTERRUPTED_SECONDS)
        with _second_to(error):
            self._take_back(offloader, timeline, patience, Note(left_with=describe(error)[:3000]))

    def _take_back(
        self, offloader: TrainerOffloader, timeline: Timeline, patience: float, note: Note | None
    ) -> list[Note]:
        """Whatever fails, this rank's trainer still comes back if there is room. Returns the notes."""
        try:
            timeline.begin("wait")
            notes = self._trainers.together(lambda: note, patience)  # another rank may be using our engine
            timeline.begin("sleep")
            self._engines("sleep")
        except BaseException as error:
            with _second_to(error):
                self._recover(offloader)
            raise
        timeline.begin("reload")
        self._trainers.together(offloader.come_back, MEETING_SECONDS)
        timeline.end()
        return notes

    def _recover(self, offloader: TrainerOffloader) -> None:
        """Without the other ranks."""
        with contextlib.suppress(ChangeoverError):  # an engine that has died has no memory to give up
            if self._engine is not None:
                self._engine.sleep()
        offloader.come_back()

    def _send(self, *, settled: bool) -> Report:
        sender, engine, reports = self._sender, self._engine, []
        assert sender is not None

        def send() -> None:
            with engine.receiving() if engine else contextlib.nullcontext():
                reports.append(sender._send(None, settled=settled))

        # After a failed send, a rank may wait out one more timeout for its engine.
        self._trainers.together(send, 2 * self._timeout + 30)
        return reports[0]

    def _engines(self, step: str, timeout: float | None = None) -> None:
        """A step of every engine. Those have deadlines of their own, so only a call's first barrier needs the
        short `timeout`, for a rank that never made the call."""

        def run() -> None:
            if self._engine is not None:
                getattr(self._engine, step)()

        if timeout is not None:
            self._trainers.together(lambda: None, timeout)
        self._trainers.together(run, MEETING_SECONDS)

    @contextlib.contextmanager
    def _turn(self, wait: float = 0) -> Iterator[None]:
        if not self._busy.acquire(timeout=wait):
            raise ChangeoverError(
                "The link is in another call, on another thread or task. Make one at a time."
            )
        try:
            if self._sender is None:
                raise ChangeoverError("The link is closed. Call changeover.connect for a new one.")
            yield
        finally:
            self._busy.release()


@contextlib.contextmanager
def _second_to(first: BaseException) -> Iterator[None]:
    """The first error is the one to raise."""
    try:
        yield
    except ChangeoverError as error:
        first.add_note(f"While the trainer was taking its memory back: {error}")
