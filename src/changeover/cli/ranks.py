"""Run one function on several ranks on this host, as torchrun would, and stream back what they report.

The parent imports no torch and opens no GPU. The function looks like this:

    def work(rank: Rank, job: Job) -> None:
        rank.report(Event(...))

`Job` and `Event` are msgspec structs. It starts with its device selected and a process group initialised.
"""

import importlib
import tempfile
import traceback
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import msgspec

from changeover.engines.local.channel import Channel, Crash, Placement, meet_parent
from changeover.engines.local.workers import Workers
from changeover.errors import ChangeoverError, Fault

if TYPE_CHECKING:
    import torch


class _Start(msgspec.Struct, tag=True):
    function: str
    job: msgspec.Raw
    device: str | list[str] | None
    timeout: float


class _Event(msgspec.Struct, tag=True):
    body: msgspec.Raw


class _Finished(msgspec.Struct, tag=True):
    pass


@dataclass(frozen=True)
class Rank:
    index: int
    size: int
    device: "torch.device"
    report: Callable[[msgspec.Struct], None]
    """Send an event to the parent. Any rank's event counts as progress."""


class Ranks:
    """Starts `function` ("module:name") on `size` ranks at once. Leaving the `with` block ends them.

    `device` is "cpu", "cuda" (GPUs dealt out in turn, shared if too few), one name for each rank, or None
    for GPUs if there are any. `timeout` limits each collective, and the time between events. `setting`
    is how the user changes it.
    """

    def __init__(
        self,
        function: str,
        job: msgspec.Struct,
        *,
        size: int,
        device: str | Sequence[str] | None = None,
        timeout: float = 600,
        role: str = "trainer",
        setting: str = "--timeout",
    ) -> None:
        devices = device if device is None or isinstance(device, str) else list(device)
        start = _Start(function, msgspec.Raw(msgspec.json.encode(job)), devices, timeout)
        self._running = set(range(size))
        self._timeout, self._setting = timeout, setting
        self._workers = Workers("changeover.cli.ranks", size, _Event | _Finished, role)
        self._workers.send(start, timeout, setting)

    def events(self, kind: Any) -> Iterator[Any]:
        """Each event, decoded as `kind`, until all ranks have returned. Raises if one of them fails."""
        while self._running:
            rank, message = self._workers.next(self._running, self._timeout, self._setting)
            if isinstance(message, _Finished):
                self._running.remove(rank)
            else:
                yield msgspec.json.decode(message.body, type=kind)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._workers.close()


def _run(channel: Channel, placement: Placement, start: _Start) -> None:
    from changeover.engines.local.group import join_group, take_device

    # The parent removes this directory however the ranks end.
    tempfile.tempdir = placement.directory
    devices = take_device(placement, start.device)
    join_group(placement, devices, start.timeout)
    module, _, name = start.function.partition(":")
    function = getattr(importlib.import_module(module), name)
    job = msgspec.json.decode(start.job, type=typing.get_type_hints(function)["job"])

    def report(event: msgspec.Struct) -> None:
        channel.send(_Event(msgspec.Raw(msgspec.json.encode(event))))

    function(Rank(placement.rank, placement.size, devices[placement.rank], report), job)


def _serve() -> None:
    channel, placement = meet_parent(_Start)
    try:
        _run(channel, placement, channel.receive())
    except Exception as error:
        if not isinstance(error, ChangeoverError):
            traceback.print_exc()
        channel.send(Crash(Fault.of(error)))
    else:
        channel.send(_Finished())
    # Leaving now would break the collectives that slower ranks are still in, and hide the first cause.
    channel.receive()


if __name__ == "__main__":
    _serve()
