"""The engine's end."""

import dataclasses
import os
import socket
import time
from collections.abc import Iterable
from typing import Literal

import torch.distributed as dist
from msgspec.structs import replace
from torch import nn

from changeover.arguments import patterns, place_of_copy, seconds, whole_number
from changeover.control.address import address_of, is_store
from changeover.control.messages import MAX_RANKS, PROTOCOL, Commit, Committed, Failed, Hello, Ready
from changeover.control.participant import Participant
from changeover.control.waits import Waits, fault_of
from changeover.errors import ChangeoverError, Fault, describe
from changeover.formats.base import format_named
from changeover.interrupts import held
from changeover.layout.inventory import unwrap
from changeover.memory.devices import aside
from changeover.store.objects import Store
from changeover.store.team import Team
from changeover.sync.atomic_rank import AtomicRank
from changeover.sync.endpoint import Endpoint, process_group
from changeover.sync.engine_rank import EngineRank
from changeover.sync.report import Report
from changeover.sync.slots import Slot
from changeover.sync.subscriber import Subscriber
from changeover.tracing.sandbox import Loader

_TIMEOUT = "Receiver(timeout=...)"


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
        quantize: a format, such as "fp8-block", whose matrices and scales are filled from wider sources.
        atomic: a version lands beside the module, and is applied whole or not at all. That takes room for two
            more copies of the weights: with True on their device, and with "host" in pinned memory.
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
        atomic: bool | Literal["host"] = False,
    ) -> None:
        spares = place_of_copy("atomic", atomic)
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
        timeout = seconds("timeout", timeout)
        place = (
            Store(str(address), timeout, _TIMEOUT)
            if is_store(address)
            else address_of(address, timeout, token)
        )
        rank = group[0] if (group := process_group()) else None
        hello = Hello(
            PROTOCOL, "engine", rank, replica_size, None if replica is None else str(replica), os.getpid()
        )
        if group and group[1] > 1 and replica_size:
            store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
            hello = replace(hello, group=store.compare_set("changeover/group", "", place.endpoint).decode())
        name = hello.describe(socket.gethostname() if place.contact.host else "")
        waits = Waits(place.loop, name, _TIMEOUT)
        parts = module, load, patterns("frozen", frozen), format_, place, waits
        self._rank = EngineRank(*parts) if spares is None else AtomicRank(spares == "host", *parts)
        self._alone = (replica_size or (group[1] if group else 1)) == 1
        self._fetched: Report | None = None
        self._version: int | None = None
        self._participant: Participant | Subscriber
        if isinstance(place, Store):
            team = Team.of_replica(waits, str(place), hello.replica, replica_size, group[1] if group else 1)
            self._participant = Subscriber(place, team, waits, self._rank)
            super().__init__(place, waits, self._rank, self._participant.close)
        else:
            self._participant = Participant(place, waits, hello, self._rank.forget_plan)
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
        """Wait for the trainer's next `send`, and return once this rank's whole replica has the weights. From
        a store it takes the newest version, if that was published after its own."""
        rank = self._rank
        with held(), self._call():
            version = self._follow(in_step=True)
            if isinstance(rank, AtomicRank):
                try:
                    self._apply(rank)
                except BaseException as error:
                    rank.broken |= not self._alone  # its other ranks have moved on
                    rank.landed = None
                    self._participant.tell(Failed(fault_of(error, self._waits.name)))
                    raise
            self._version = version
            self._participant.tell(Committed())
            if not isinstance(rank, AtomicRank):
                rank.count_write()
            return self._report(version, rank.planned, rank.written)

    def prefetch(self) -> int:
        """Wait for the trainer's next `send`, and return its version once that lies beside the module, whole
        and verified, on every rank of the replica. The engine may serve meanwhile, on another thread."""
        rank = self._atomic("prefetch")
        with held(), aside(), self._call():
            version = self._follow(in_step=False)
            self._participant.tell(Committed())
            self._fetched = self._report(version, rank.planned, rank.written)
            return version

    def apply(self) -> Report:
        """Copy the version that `prefetch` brought into the module. The engine must be still. After a failure
        the module has the version that it had, unless `broken`."""
        rank, start = self._atomic("apply"), time.perf_counter()
        with held(), self._turn():
            self._apply(rank)
        assert self._fetched is not None
        return dataclasses.replace(self._fetched, seconds=time.perf_counter() - start)

    def rollback(self) -> int | None:
        """Go back to the version before, and return it. The engine must be still, and no trainer is needed.
        It is possible once after each version, until the next begins to arrive."""
        rank = self._atomic("rollback")
        with held(), self._turn():
            self._switch(rank, self._before())
        return self._version

    def _atomic(self, call: str) -> AtomicRank:
        if not isinstance(self._rank, AtomicRank):
            raise ChangeoverError(f"{call}() needs a spare copy of the weights; give Receiver(atomic=True)")
        return self._rank

    def _follow(self, *, in_step: bool) -> int:
        """`in_step`: the replica's other ranks write as soon as they hear the commit."""
        rank = self._rank
        rank.planned = False
        try:
            if isinstance(self._participant, Subscriber):
                commit = self._participant.follow(
                    self._answering(rank.answer), self._begin, needy=self.broken
                )
            else:
                commit = self._participant.follow(
                    Ready(broken=rank.broken), self._answering(rank.answer), Commit
                )
        except BaseException:
            # If the trainer fell silent at the very end, they may have heard what we never did.
            in_doubt = self._waits.status().phase == "commit" and not self._participant.told_of_failure
            rank.broken |= in_doubt and in_step and not self._alone
            raise
        rank.commit()
        if isinstance(rank, AtomicRank) and rank.landed is not None:
            rank.landed.version = commit.version
        return commit.version

    def _before(self) -> Slot:
        slots = self._atomic("rollback").slots
        if slots is None or slots.before is None:
            raise ChangeoverError(
                "there is no version to go back to: that is possible once after each sync, until the next "
                "begins, and after the first only if the engine's loader just copies; sync the weights you "
                "want"
            )
        return slots.before

    def _apply(self, rank: AtomicRank) -> None:
        if (slot := rank.landed) is None:
            raise ChangeoverError("no version is waiting to be applied; call prefetch() first")
        rank.keep_first(self._version)
        self._switch(rank, slot)

    def _switch(self, rank: AtomicRank, slot: Slot) -> None:
        whole = not self.broken
        try:
            rank.write(slot)
        except Exception as cause:
            error = Fault.of(cause).on(self._waits.name).error()
            if whole and rank.broken and rank.slots is not None and rank.slots.live is not None:
                try:
                    rank.write(rank.slots.live)
                except Exception as again:
                    error.add_note(f"The version before couldn't be restored either: {describe(again)}")
            error.engine_serves = not self.broken
            if isinstance(self._participant, Subscriber) and slot is rank.landed:
                self._participant.forget()
            raise error from cause
        rank.settle(slot)
        self._version = slot.version

    def _serves(self, fault: Fault) -> bool:
        return not self.broken
