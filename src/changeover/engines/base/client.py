"""A link's client of any engine that a Channel reaches."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any, Protocol, runtime_checkable

import msgspec

from changeover.background import Background
from changeover.engines.base.messages import Answer, Command, LinkConfig, Verb
from changeover.errors import ChangeoverError, Fault, TimedOutError, merged
from changeover.sync.engine_interface import GRACE_SECONDS, answer_seconds
from changeover.sync.wording import TIMEOUT

POLL_SECONDS = 0.2
_CLOSING_SECONDS = 2
_WARNING = threading.Lock()


@runtime_checkable
class Channel(Protocol):
    name: str
    """What errors call the engine, such as "SGLang at http://localhost:30000"."""

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        """Every rank's answer. Raises ChangeoverError if they don't come. None waits until `close`."""

    def close(self) -> None:
        """Give up on a call that another thread is in. Later calls still work."""


class PolledChannel:
    """For a Channel whose engine's own waits have no deadline, and may not end when it dies."""

    name: str
    _closings = 0

    def close(self) -> None:
        self._closings += 1

    def check_alive(self) -> None:
        """Raise if the engine has died."""

    def watch(self, seconds: float | None) -> Callable[[], None]:
        """A function to call while waiting, which raises once the wait must end."""
        start, closings = time.monotonic(), self._closings

        def check() -> None:
            waited = time.monotonic() - start
            self.check_alive()
            if closings != self._closings or (seconds is not None and waited > seconds):
                raise silence(self.name, seconds or round(waited))

        return check

    def wait(self, future: "Future[Any]", seconds: float | None) -> None:
        check = self.watch(seconds)
        while not wait([future], POLL_SECONDS).done:
            check()


class EngineClient:
    def __init__(self, channel: Channel, config: LinkConfig) -> None:
        self._channel, self._config, self.name = channel, config, channel.name
        self.serves: bool | None = None
        self.ignores_frozen: bool = getattr(channel, "ignores_frozen", False)
        self._ranks: list[Answer] = []
        self._waiting = False
        self._unfinished: list[Background[Any]] = []

    def awaited(self) -> list[str]:
        return [self._channel.name] * self._waiting

    def attach(self, address: str, replica: str, timeout: float, token: str | None = None) -> int:
        self._config = msgspec.structs.replace(
            self._config, address=address, replica=replica, timeout=timeout, token=token
        )
        self._ranks = self._tell("attach")
        for warning in {rank.warning for rank in self._ranks if rank.warning}:
            with _WARNING:  # replicas attach side by side
                _warn_once(warning)
        return len(self._ranks)

    def gpus(self) -> list[str]:
        return [rank.gpu for rank in self._ranks if rank.gpu is not None]

    def as_attached(self) -> list[Answer]:
        return self._ranks

    def members(self) -> list["EngineClient"]:
        return [self]

    def replicas(self) -> set[str]:
        return {rank.replica for rank in self._ranks}

    def prefetch(self) -> None:
        self._tell("prefetch")

    def apply(self, version: int) -> bool:
        return not any(rank.untraced for rank in self._tell("apply", version=version))

    def rollback(self) -> int:
        return self._tell("rollback")[0].version

    def withhold(self) -> None:
        self._tell("withhold")

    def share(self, ranks_on: Mapping[str, int]) -> None:
        self._tell("share", {gpu: ranks_on[gpu] for gpu in self.gpus()})

    def sleep(self) -> None:
        self._tell("sleep")

    def wake_weights(self) -> None:
        self._tell("wake_weights")

    def restore(self) -> None:
        self._tell("restore")

    def wake_cache(self) -> None:
        self._tell("wake_cache")

    def detach(self) -> None:
        try:
            self._tell("detach")
        finally:
            self._channel.close()
            while self._unfinished:
                self._unfinished.pop().join(_CLOSING_SECONDS)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        self.pause()
        with self.taking():
            yield

    def pause(self) -> None:
        self._tell("pause")

    def resume(self) -> None:
        with suppress(ChangeoverError):  # the failure that made it necessary is the one to report
            self._tell("resume")

    @contextmanager
    def taking(self) -> Iterator[None]:
        # A sync may take any time while it makes progress, so the deadline starts when the sender is done.
        answers = Background(lambda: self._call(Command("receive", self._config), None))
        try:
            yield
        except Exception as error:
            try:
                self._finish(answers)
            except ChangeoverError as own:
                if str(error) not in str(own):
                    raise merged([error, own]) from error
            raise
        except BaseException:  # the caller has gone, and the deadline still holds
            self._unfinished.append(Background(lambda: self._finish(answers)))
            raise
        self._finish(answers)

    def _finish(self, answers: Background[list[Answer]]) -> None:
        seconds, self._waiting = answer_seconds(self._config.timeout), True
        try:
            if not answers.join(seconds):
                self._channel.close()
                answers.join(_CLOSING_SECONDS)
                raise silence(self._channel.name, seconds)
        finally:
            self._waiting = False
        answers.result()

    def _tell(
        self, verb: Verb, ranks_on: dict[str, int] | None = None, version: int | None = None
    ) -> list[Answer]:
        timeout, self._waiting = self._config.timeout, True
        try:
            # The first command also has the engine load and check the plugin.
            seconds = timeout + GRACE_SECONDS if verb == "attach" else answer_seconds(timeout)
            return self._call(Command(verb, self._config, ranks_on or {}, version), seconds)
        finally:
            self._waiting = False

    def _call(self, command: Command, seconds: float | None) -> list[Answer]:
        self.serves = None
        try:
            answers = self._channel.call(command, seconds)
        except ChangeoverError as error:
            self.serves = error.engine_serves
            raise
        self.serves = not any(one.refusal for one in answers)
        return checked(self._channel.name, answers)


def checked(name: str, answers: list[Answer]) -> list[Answer]:
    """Raises the error of the fewest ranks, which the others' errors are likely to follow from."""
    faults = {answer.rank: answer.fault for answer in answers if answer.fault is not None}
    if not faults:
        return answers
    counts = Counter(fault.message for fault in faults.values())
    rank, fault = min(faults.items(), key=lambda item: counts[item[1].message])
    who = name if counts[fault.message] == len(answers) else f"{name}, rank {rank}"
    tensors = Fault.joined(faults.values()).tensors
    raise replace(
        fault, message=f"{who}: {fault.message}", ranks=fault.ranks or (who,), tensors=tensors
    ).error()


@cache
def _warn_once(text: str) -> None:
    logging.getLogger("changeover").warning("%s", text)


def silence(name: str, seconds: float) -> TimedOutError:
    return TimedOutError(
        f"{name} didn't answer in {seconds:g} s; see its log, or raise {TIMEOUT}", ranks=[name]
    )
