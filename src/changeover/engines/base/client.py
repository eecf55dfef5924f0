"""The `Engine` of a link, for any engine that a Channel reaches."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Protocol, TypeVar

import msgspec

from changeover.engines.base.messages import Answer, Command, LinkConfig, Verb
from changeover.errors import ChangeoverError

T = TypeVar("T")
GRACE_SECONDS = 20.0
"""An engine rank keeps its own deadlines, and knows more about a failure. It gets this long to say so."""


class Channel(Protocol):
    name: str
    """What errors call the engine, such as "SGLang at http://localhost:30000"."""

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        """Every rank's answer. Raises ChangeoverError if they don't come. None waits until `close`."""

    def close(self) -> None:
        """Give up on a call that another thread is in. Later calls still work."""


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
    def __init__(self, channel: Channel, terms: LinkConfig) -> None:
        self._channel, self._terms = channel, terms
        self._ranks: list[Answer] = []

    def _attach(self, address: str, replica: str, timeout: float, token: str | None = None) -> int:
        self._terms = msgspec.structs.replace(
            self._terms, address=address, replica=replica, timeout=timeout, token=token
        )
        self._ranks = self._tell("attach")
        return len(self._ranks)

    def _gpus(self) -> list[str]:
        return [rank.gpu for rank in self._ranks if rank.gpu is not None]

    def _as_attached(self) -> list[Answer]:
        return self._ranks

    def _share(self, ranks_on: Mapping[str, int]) -> None:
        self._tell("share")

    def _sleep(self) -> None:
        self._tell("sleep")

    def _wake_weights(self) -> None:
        self._tell("wake_weights")

    def _restore(self) -> None:
        self._tell("restore")

    def _wake_cache(self) -> None:
        self._tell("wake_cache")

    def _detach(self) -> None:
        try:
            self._tell("detach")
        finally:
            self._channel.close()

    @contextmanager
    def _receiving(self) -> Iterator[None]:
        self._pause()
        with self._taking():
            yield

    def _pause(self) -> None:
        self._tell("pause")

    def _resume(self) -> None:
        with suppress(ChangeoverError):  # the failure that made it necessary is the one to report
            self._tell("resume")

    @contextmanager
    def _taking(self) -> Iterator[None]:
        # A sync may take any time while it makes progress, so the deadline starts when the sender is done.
        answers = in_background(lambda: self._channel.call(Command("receive", self._terms), None))
        try:
            yield
        except Exception as error:
            try:
                self._finish(answers)
            except ChangeoverError as own:
                if str(error) not in str(own):
                    raise ChangeoverError(f"{error}\n{own}") from error
            raise
        self._finish(answers)

    def _finish(self, answers: "Future[list[Answer]]") -> None:
        seconds = self._terms.timeout + GRACE_SECONDS
        try:
            self._checked(answers.result(seconds))
        except TimeoutError:
            self._channel.close()
            raise silence(self._channel.name, seconds) from None

    def _tell(self, verb: Verb) -> list[Answer]:
        seconds = self._terms.timeout + GRACE_SECONDS
        return self._checked(self._channel.call(Command(verb, self._terms), seconds))

    def _checked(self, answers: list[Answer]) -> list[Answer]:
        failed = [answer for answer in answers if answer.error is not None]
        if not failed:
            return answers
        errors = [answer.error for answer in failed]
        rarest = min(failed, key=lambda answer: errors.count(answer.error))
        where = "" if errors.count(rarest.error) == len(answers) else f", rank {rarest.rank}"
        raise ChangeoverError(f"{self._channel.name}{where}: {rarest.error}")


def silence(name: str, seconds: float) -> ChangeoverError:
    return ChangeoverError(f"{name} didn't answer in {seconds:g} s. See its log, or raise the timeout.")
