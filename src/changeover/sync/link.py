"""`connect`: a Sender on every trainer rank, and the engines that receive from them, as one object."""

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Protocol, Self, runtime_checkable

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllgatherOptions

from changeover.errors import ChangeoverError, describe
from changeover.sync.report import Report
from changeover.sync.sender import Sender

_MEETING_SECONDS = 1800
"""How long ranks wait for each other in `connect`, where one of them may still be loading its engine."""
_NOTE_BYTES = 16384
_ERROR_CHARACTERS = 3000


@runtime_checkable
class Engine(Protocol):
    """What a link needs of an engine. The names are private because users never call them."""

    def _attach(self, address: str, replica: str, timeout: float) -> int:
        """Make a Receiver on each of the engine's ranks, and return how many there are."""

    def _check(self) -> None:
        """Raise if the engine can't take part in a sync."""

    def _receiving(self) -> AbstractContextManager[None]:
        """Every rank receives during the block. Leaving it waits for them, and raises if one failed."""

    def _detach(self) -> None:
        """Close the Receivers. The engine keeps its weights."""


class _Note(msgspec.Struct):
    """What one trainer rank tells the others after a step."""

    address: str = ""
    receivers: int = 0
    error: str | None = None


class _Trainers:
    """Runs steps on all trainer ranks so that a failure on one is raised on all."""

    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._size = dist.get_world_size() if dist.is_initialized() else 1
        self._group: Any = None
        if self._size > 1:
            # A group of our own takes CPU tensors whatever the job's backend is, and a deadline that
            # expires in it leaves the job's groups unharmed.
            try:
                self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=_MEETING_SECONDS))
            except RuntimeError as error:
                raise _out_of_step(error) from error

    def together(self, step: Callable[[], _Note | None], timeout: float) -> list[_Note]:
        failure = None
        try:
            note = step() or _Note()
        except Exception as error:
            failure, note = error, _Note(error=describe(error)[:_ERROR_CHARACTERS])
        notes = self._exchange(note, timeout)
        # A failed send has already been raised everywhere, but a rank with an engine may know more.
        errors = [note.error for note in notes if note.error is not None]
        if not errors:
            return notes
        rarest = min(errors, key=errors.count)
        if isinstance(failure, ChangeoverError) and rarest == note.error:
            raise failure
        rank = [note.error for note in notes].index(rarest)
        raise ChangeoverError(f"On trainer rank {rank}: {rarest}") from failure

    def _exchange(self, note: _Note, timeout: float) -> list[_Note]:
        if self._group is None:
            return [note]
        padded = bytearray(msgspec.json.encode(note).ljust(_NOTE_BYTES))
        mine = torch.frombuffer(padded, dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self._size)]
        options = AllgatherOptions()
        options.timeout = timedelta(seconds=timeout)
        try:
            self._group.allgather([everyone], [mine], options).wait()
        except RuntimeError as error:
            raise _out_of_step(error) from error
        return [msgspec.json.decode(one.numpy().tobytes(), type=_Note) for one in everyone]

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            with contextlib.suppress(ValueError):  # Gone with the default group that it came from.
                dist.destroy_process_group(self._group)
        self._group = None


def _out_of_step(error: Exception) -> ChangeoverError:
    return ChangeoverError(
        "A trainer rank died, or did not make this call in time. Every rank must call connect, and then "
        f"each sync. Close the link and connect again. ({describe(error)})"
    )


class Link:
    """Made by `connect`. Every trainer rank makes the same calls on it, in the same order."""

    def __init__(self, model: Any, engine: object, timeout: float, **options: Any) -> None:
        self._timeout = timeout
        self._engine: Engine | None = None
        self._sender: Sender | None = None
        self._made = contextlib.ExitStack()
        self._trainers = _Trainers()
        self._made.callback(self._trainers.close)
        try:
            self._open(model, engine, options)
        except BaseException:
            self.close()
            raise

    def _open(self, model: Any, engine: object, options: dict[str, Any]) -> None:
        def make_directory() -> _Note | None:
            if not isinstance(self._timeout, int | float) or not self._timeout > 0:
                raise ChangeoverError(f"timeout must be a positive number of seconds, not {self._timeout!r}.")
            if self._trainers.rank != 0:
                return None
            directory = tempfile.mkdtemp(prefix="changeover-")
            self._made.callback(weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True))
            return _Note(address=directory)

        def attach() -> _Note | None:
            if engine is None:
                return None
            if not isinstance(engine, Engine):
                raise ChangeoverError(
                    f"connect can't drive a {type(engine).__module__}.{type(engine).__qualname__}. Pass a "
                    "changeover.LocalEngine, or use Sender here and a Receiver in each engine process."
                )
            ranks = engine._attach(address, f"engine-{self._trainers.rank}", self._timeout)
            self._engine = engine
            self._made.callback(_detach, engine)
            return _Note(receivers=ranks)

        def make_sender() -> None:
            self._sender = Sender(model, address, receivers=receivers, timeout=self._timeout, **options)
            self._made.callback(self._sender.close)

        address = self._trainers.together(make_directory, _MEETING_SECONDS)[0].address
        receivers = sum(note.receivers for note in self._trainers.together(attach, _MEETING_SECONDS))
        if not receivers:
            raise ChangeoverError("No trainer rank gave connect an engine. Pass one on at least one rank.")
        self._trainers.together(make_sender, _MEETING_SECONDS)

    def sync(self) -> Report:
        """Copy the trainer's weights into every engine. Returns when all have committed the new version."""
        sender, engine = self._sender, self._engine
        if sender is None:
            raise ChangeoverError("The link is closed. Call changeover.connect for a new one.")
        reports = []

        def send() -> None:
            with engine._receiving() if engine else contextlib.nullcontext():
                reports.append(sender.send())

        # Without the check, an engine that has died would cost every other rank a whole timeout.
        self._trainers.together(engine._check if engine else lambda: None, self._timeout)
        # After a failed send, a rank may wait out one more timeout for its engine.
        self._trainers.together(send, 2 * self._timeout + 30)
        return reports[0]

    def rollout(self) -> "Rollout":
        """A block, for `with` or `async with`, in which the engines serve the trainer's current weights."""
        return Rollout(self)

    def close(self) -> None:
        """Release what `connect` made. Engines keep running on their last version. Not collective."""
        self._sender = self._engine = None
        self._made.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _detach(engine: Engine) -> None:
    # An engine that has died has no Receivers left, and its next call reports the death.
    with contextlib.suppress(ChangeoverError):
        engine._detach()


class Rollout:
    """Syncs on entry, and gives that sync's Report."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __enter__(self) -> Report:
        return self._link.sync()

    def __exit__(self, *exception: object) -> None:
        return None

    async def __aenter__(self) -> Report:
        # Not in another thread: the sync must follow this thread's current CUDA device and stream.
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__(*exception)


def connect(
    model: Any,
    engine: Engine | None,
    *,
    timeout: float = 60,
    verify: bool = True,
    ignore: Sequence[str] = (),
    route: str | None = None,
) -> Link:
    """Link a trainer's `model` to an engine on this host. No weights move until the first sync.

    With a process group initialised this is collective: each rank passes an engine that it holds, or None.
    Each engine is a replica of its own. `model` and the options are those of `Sender`.
    """
    return Link(model, engine, timeout, verify=verify, ignore=ignore, route=route)
