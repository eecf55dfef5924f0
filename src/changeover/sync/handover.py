"""The steps of a sync and of a hand-over, in their order, and the way back from a failure in any of them."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from functools import partial

from changeover.errors import ChangeoverError, Fault, PeerLostError, TimedOutError, describe
from changeover.sync.monitor import Monitor
from changeover.sync.offloader import TrainerOffloader
from changeover.sync.report import Report
from changeover.sync.sender import Sender
from changeover.sync.timeline import Timeline
from changeover.sync.trainer_group import ERROR_CHARACTERS, RankStatus, TrainerGroup
from changeover.sync.wording import ROLLOUT_TIMEOUT, TIMEOUT

_INTERRUPTED_SECONDS = 5
_WIDENINGS = (0.04, 0.16, 0.8)
_log = logging.getLogger("changeover")


@dataclasses.dataclass
class HandOver:
    """Each step ends in a barrier, so no rank takes memory that a slower one hasn't given up yet."""

    trainers: TrainerGroup
    monitor: Monitor
    sender: Sender
    offloader: TrainerOffloader | None
    """None if both sides stay on their GPUs."""
    reword: Callable[[ChangeoverError], None]
    timeline: Timeline | None = None
    """Of the rollout that we are in."""

    def sync(
        self, version: int | None, timeline: Timeline | None = None, *, offloaded: bool = False
    ) -> Report:
        # Without a step first, an engine that has died would cost every other rank a whole timeout.
        self._begin("wake_weights", timeline)
        if self.offloader is not None:
            self.offloader.land()
        self._engines("wake_weights")
        self._engines("restore")
        if offloaded and self.offloader is not None:
            self.offloader.weights_woke()
        self._begin("sync", timeline)
        engine, reports = self.trainers.engine, []

        def send() -> None:
            with engine.receiving() if engine else contextlib.nullcontext():
                reports.append(self.sender._send(version, settled=offloaded))

        self.trainers.together(send, self.trainers.step_seconds)
        return reports[0]

    def enter(self, sync: Callable[[Timeline], Report]) -> Report:
        offloader, timeline = self.offloader, Timeline()
        if offloader is not None and self.timeline is not None:
            raise ChangeoverError("The link is already in a rollout. Leave that block first.")
        try:
            if offloader is not None:
                self._begin("offload", timeline)
                self._engines("sleep", first=True)  # it is awake only before the first rollout
                self.trainers.together(offloader.leave_but_weights)
            report = sync(timeline)
            if offloader is not None:
                self._begin("offload_weights", timeline)
                self.trainers.together(offloader.leave)
            self._begin("wake_cache", timeline)
            self._wake_cache()
        except BaseException as error:
            if offloader is not None:
                self._take_back_after(error, offloader, timeline, self.trainers.timeout, TIMEOUT)
            raise
        self._begin("rollout", timeline)
        self.timeline = timeline
        if _log.isEnabledFor(logging.INFO):
            _log.info(
                "%s: handed over version %d: %s", self.trainers.name, report.version, timeline.summary()
            )
        return dataclasses.replace(report, phases=timeline.phases)

    def leave(self, error: BaseException | None, timeout: float) -> None:
        offloader, timeline, self.timeline = self.offloader, self.timeline, None
        if timeline is None:  # an inner block of a link that hands nothing over has ended
            return
        timeline.end()
        if offloader is None:
            return
        if error is not None:
            if self.trainers.size > 1:
                _log.warning("Waiting for the other ranks to leave the rollout, after %s", describe(error))
            self._take_back_after(error, offloader, timeline, timeout, ROLLOUT_TIMEOUT)
            return
        for rank, status in enumerate(self._take_back(offloader, timeline, timeout, ROLLOUT_TIMEOUT, None)):
            if (fault := status.left_with) is not None:
                message = f"Trainer rank {rank} left the rollout with {fault.message}"
                ranks = fault.ranks or (f"trainer rank {rank}",)
                raise dataclasses.replace(fault, message=message, ranks=ranks).error()

    def recover(self, offloader: TrainerOffloader) -> None:
        """Without the other ranks, whose engines may then be doing the same."""
        if self.trainers.size > 1 and self.trainers.others_serve:
            self.trainers.others_serve = None
        with contextlib.suppress(ChangeoverError):  # an engine that has died has no memory to give up
            if self.trainers.engine is not None:
                self.trainers.engine.sleep()
        offloader.come_back()

    def _wake_cache(self) -> None:
        """If `leave_free` was too small, more of the trainer leaves, from now on."""
        offloader = self.offloader
        for more in _WIDENINGS if offloader is not None and offloader.leaves_some else ():
            try:
                return self._engines("wake_cache")
            except (TimedOutError, PeerLostError):
                raise
            except ChangeoverError as error:
                assert offloader is not None
                _log.warning(
                    "leave_free seems too small, so %.0f%% more of the GPU is freed. %s", 100 * more, error
                )
                self.trainers.together(partial(offloader.make_room, more))
        return self._engines("wake_cache")

    def _take_back_after(
        self, error: BaseException, offloader: TrainerOffloader, timeline: Timeline, wait: float, setting: str
    ) -> None:
        hurried = isinstance(error, KeyboardInterrupt | SystemExit) and wait > _INTERRUPTED_SECONDS
        fault = Fault.of(error)
        own = RankStatus(left_with=Fault(fault.message[:ERROR_CHARACTERS], fault.kind, fault.ranks))
        with self._second_to(error):
            if hurried:
                self._take_back(offloader, timeline, _INTERRUPTED_SECONDS, None, own)
            else:
                self._take_back(offloader, timeline, wait, setting, own)

    def _take_back(
        self,
        offloader: TrainerOffloader,
        timeline: Timeline,
        wait: float,
        setting: str | None,
        own: RankStatus | None,
    ) -> list[RankStatus]:
        """Whatever fails, this rank's trainer still comes back if there is room."""
        try:
            self._begin("wait", timeline)
            found = self.trainers.together(lambda: own, wait, setting)  # another rank may be using our engine
            self._begin("sleep", timeline)
            self._engines("sleep")
        except BaseException as error:
            with self._second_to(error):
                self.recover(offloader)
            raise
        self._begin("reload", timeline)
        self.trainers.together(offloader.come_back)
        timeline.end()
        return found

    def _begin(self, phase: str, timeline: Timeline | None) -> None:
        self.monitor.begin(phase)
        if timeline is not None:
            timeline.begin(phase)

    def _engines(self, step: str, *, first: bool = False) -> None:
        """A step of every engine. A call's `first` is after a barrier for a rank that never made the call."""
        trainers = self.trainers

        def run() -> None:
            if trainers.engine is not None:
                getattr(trainers.engine, step)()

        if first:
            trainers.together(lambda: None, trainers.timeout)
        trainers.together(run, trainers.step_seconds)

    @contextlib.contextmanager
    def _second_to(self, first: BaseException) -> Iterator[None]:
        """The first error is the one to raise."""
        try:
            yield
        except ChangeoverError as error:
            self.reword(error)
            first.add_note(f"While the trainer was taking its memory back: {error}")
