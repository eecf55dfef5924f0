"""The `Engine` of a link, for any engine that a Channel reaches."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Protocol, TypeVar, runtime_checkable

import msgspec

from changeover.engines.base.messages import GRACE_SECONDS, Answer, Command, LinkConfig, Verb
from changeover.errors import ChangeoverError

T = TypeVar("T")
POLL_SECONDS = 0.2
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


def in_background(work: Callable[[], T]) -> "Future[T]":
    """On a daemon thread, so that an engine which never answers can't keep this process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="changeover-engine", daemon=True).start()
    return future


class EngineClient:
    def __init__(self, channel: Channel, config: LinkConfig) -> None:
        self._channel, self._config = channel, config
        self._ranks: list[Answer] = []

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
        answers = in_background(lambda: self._channel.call(Command("receive", self._config), None))
        try:
            yield
        except Exception as error:
            try:
                self._finish(answers)
            except ChangeoverError as own:
                if str(error) not in str(own):
                    raise ChangeoverError(f"{error}\n{own}") from error
            raise
        except BaseException:
            in_background(lambda: self._finish(answers))  # the caller has gone, and the deadline still holds
            raise
        self._finish(answers)

    def _finish(self, answers: "Future[list[Answer]]") -> None:
        seconds = self._config.timeout + GRACE_SECONDS
        try:
            checked(self._channel.name, answers.result(seconds))
        except TimeoutError:
            self._channel.close()
            raise silence(self._channel.name, seconds) from None

    def _tell(self, verb: Verb, ranks_on: dict[str, int] | None = None) -> list[Answer]:
        seconds = self._config.timeout + GRACE_SECONDS
        return checked(
            self._channel.name, self._channel.call(Command(verb, self._config, ranks_on or {}), seconds)
        )


def checked(name: str, answers: list[Answer]) -> list[Answer]:
    """Raises the error of the fewest ranks, which the others' errors are likely to follow from."""
    failed = [answer for answer in answers if answer.error is not None]
    if not failed:
        return answers
    errors = [answer.error for answer in failed]
    rarest = min(failed, key=lambda answer: errors.count(answer.error))
    where = "" if errors.count(rarest.error) == len(answers) else f", rank {rarest.rank}"
    raise ChangeoverError(f"{name}{where}: {rarest.error}")


@cache
def _warn_once(text: str) -> None:
    logging.getLogger("changeover").warning("%s", text)


def silence(name: str, seconds: float) -> ChangeoverError:
    return ChangeoverError(f"{name} didn't answer in {seconds:g} s. See its log, or raise the timeout.")
