"""The engine's end."""

import os
import socket
from collections.abc import Iterable

import torch.distributed as dist
from msgspec.structs import replace
from torch import nn

from changeover.arguments import patterns, seconds, whole_number
from changeover.control.address import address_of
from changeover.control.messages import MAX_RANKS, PROTOCOL, Commit, Committed, Hello, Ready
from changeover.control.participant import Participant
from changeover.control.waits import Waits
from changeover.errors import ChangeoverError, Fault
from changeover.formats.base import format_named
from changeover.interrupts import held
from changeover.layout.inventory import unwrap
from changeover.sync.endpoint import Endpoint, process_group
from changeover.sync.engine_rank import EngineRank
from changeover.sync.report import Report
from changeover.tracing.sandbox import Loader


class Receiver(Endpoint):
    """Made on every engine rank. It doesn't wait for the trainer; `receive` does.

    Args:
        module: this rank's part of the model.
        address: the Sender's.
        load_weights: the engine's loader, which takes an iterable of (checkpoint name, tensor). The default
            is `module.load_weights`; for a transformers model, its checkpoint names; else state-dict names.
        timeout: the longest time, in seconds, for which another rank may make no progress.
        frozen: glob patterns of the module's parameters and buffers that need no source.
        replica: a name shared by the ranks that commit or fail together. Those with none form one engine.
        replica_size: how many ranks the replica has, so that it never joins a sync with fewer.
        token: the Sender's, for a TCP address. The default is in CHANGEOVER_TOKEN.
        quantize: "fp8-block" fills the FP8 matrices, and their `_scale_inv`, from 16- or 32-bit sources.
    """

    def __init__(
        self,
        module: nn.Module,
        address: str | os.PathLike[str],
        load_weights: Loader | None = None,
        timeout: float = 60,
        frozen: str | Iterable[str] = (),
        replica: str | int | None = None,
        replica_size: int | None = None,
        *,
        token: str | None = None,
        quantize: str | None = None,
    ) -> None:
        format_ = None if quantize is None else format_named(quantize)
        if not isinstance(module, nn.Module):
            raise ChangeoverError(
                f"can't receive into a {type(module).__name__}; give the engine's nn.Module"
            )
        load = getattr(unwrap(module), "load_weights", None) if load_weights is None else load_weights
        if load is not None and not callable(load):
            raise ChangeoverError(
                f"load_weights is {load!r}; give a function of an iterable of (name, tensor)"
            )
        if replica is not None and not (isinstance(replica, str | int) and len(str(replica)) <= 256):
            raise ChangeoverError(f"replica is {replica!r:.80}; give a name of at most 256 characters")
        if replica_size is not None:
            replica_size = whole_number("replica_size", replica_size, 1, MAX_RANKS)
        place = address_of(address, seconds("timeout", timeout), token)
        rank = group[0] if (group := process_group()) else None
        hello = Hello(
            PROTOCOL, "engine", rank, replica_size, None if replica is None else str(replica), os.getpid()
        )
        if group and group[1] > 1 and replica_size:
            store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
            hello = replace(hello, group=store.compare_set("changeover/group", "", place.endpoint).decode())
        name = hello.describe(socket.gethostname() if place.contact.host else "")
        waits = Waits(place.loop, name, "Receiver(timeout=...)")
        self._rank = EngineRank(module, load, patterns("frozen", frozen), format_, place, waits)
        self._participant = Participant(place, waits, hello, self._rank.forget_plan)
        self._version: int | None = None
        super().__init__(place, waits, self._rank)

    @property
    def version(self) -> int | None:
        """The last version committed here. None before the first."""
        return self._version

    @property
    def broken(self) -> bool:
        """True from a sync's first write until it commits, and from when an arena drops the weights until
        the next commit. Serve nothing while it is."""
        return self._rank.broken or self._rank.dropped()

    def receive(self) -> Report:
        """Wait for the trainer's next `send`, and return once this rank's whole replica has the weights."""
        with held(), self._call():
            self._rank.planned = False
            commit = self._participant.follow(Ready(broken=self._rank.broken), self._answer, Commit)
            self._version = commit.version
            self._rank.commit()
            self._participant.tell(Committed())
            self._rank.count_write()
            return self._report(commit.version, self._rank.planned, self._rank.written)

    def _serves(self, fault: Fault) -> bool:
        return not self.broken
