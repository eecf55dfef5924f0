"""What the two ends' executors have in common: a rank's halves of all transports, in one plan."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Generic, TypeVar

from changeover.control.event_loop import Connection
from changeover.control.messages import Keys, Lost
from changeover.control.waits import Task
from changeover.transports.base import Context, Half

H = TypeVar("H", bound=Half)


class Executor(Generic[H]):
    def __init__(self, context: Context) -> None:
        self._context, self._waits, self._devices = context, context.waits, context.devices
        self.halves: list[H] = []
        self._connections: list[Connection] = []
        self.prepared = False

    @property
    def usable(self) -> bool:
        return self.prepared and not any(half.aborted for half in self.halves)

    def rendezvous(self, theirs: Keys) -> Keys:
        answers = [half.rendezvous(theirs) for half in self.halves]
        news = {key: value for answer in answers for key, value in answer.keys.items()}
        return Keys(news, all(answer.joined for answer in answers))

    def abort(self) -> None:
        for half in self.halves:
            half.abort()

    def close(self) -> None:
        self.prepared = False
        with ExitStack() as stack:
            while self._connections:
                stack.callback(self._waits.network.drop, self._connections.pop())
            while self.halves:
                stack.callback(self.halves.pop().close)

    def _lost(self) -> Lost:
        return {reader: fault for half in self.halves for reader, fault in half.lost.items()}

    def _start(self, absent: Iterable[int]) -> Sequence[Task]:
        gone = set(absent)
        return [task for half in self.halves for task in half.start(gone)]


def set_going(tasks: Iterable[Task]) -> None:
    """Take those that then go on by themselves as far as they can get now."""
    for task in tasks:
        while task.background and not task.done and task.advance():
            pass
