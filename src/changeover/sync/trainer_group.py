"""Run steps on all trainer ranks together, so that a failure on one is raised on all."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllgatherOptions, AllreduceOptions, BroadcastOptions

from changeover.errors import ChangeoverError, Fault, PeerLostError, TimedOutError, describe, some
from changeover.sync.endpoint import process_group
from changeover.sync.engine_interface import SERVES, EngineInterface, answer_seconds
from changeover.sync.wording import TIMEOUT

LOADING_SECONDS = 1800.0
"""The least that ranks wait for each other where one may still be loading its engine, or pinning memory."""
ERROR_CHARACTERS = 3000


class RankStatus(msgspec.Struct):
    """What one trainer rank tells the others after a step."""

    address: str = ""
    token: str | None = None
    receivers: int = 0
    gpus: list[str] = []
    ignores_frozen: bool = False
    hands_over: bool = False
    replicas: list[str] = []
    """The names of its engines' replicas: all of them, those left out of a sync, or those done with a
    step."""
    owing: list[str] = []
    impatient: bool = False
    """Its engines that have yet to answer, and whether it has waited long enough for any rank's."""
    again: bool = False
    """One of its engines needs the send again."""
    version: int | None = None
    fault: Fault | None = None
    tensor_bytes: int = 0
    """The fault's tensors may be megabytes, so only those of the fault that is raised are sent, after it."""
    left_with: Fault | None = None
    """The exception that ended its rollout."""


class TrainerGroup:
    def __init__(self, group: Any) -> None:
        self.rank, self.size = process_group(group) or (0, 1)
        self.name = f"trainer rank {self.rank}"
        self.engine: EngineInterface | None = None
        """The one that this rank holds."""
        self.timeout = 0.0
        """That of `connect`, once it has been checked."""
        self.others_serve: bool | None = True
        """Whether all ranks' engines served at the last barrier. True if there is only this rank."""
        self._given: Any = group
        self._group: Any = None
        self._store: Any = None
        self._lost: Fault | None = None
        self._barriers = 0
        self._at: int | None = None
        """The number of the barrier that this rank is in."""
        self._seen: int | None = None
        self._posted: int | None = None
        self._absent: tuple[int, tuple[str, ...]] = -1, ()

    @property
    def step_seconds(self) -> float:
        """Outlasts every deadline within a step of the engines or a failed sync, since those know more."""
        return 3 * answer_seconds(self.timeout)

    def open(self) -> None:
        """A group of our own takes CPU tensors whatever the job's backend is, and a deadline that expires in
        it leaves the job's groups unharmed. `dist.new_group` would need the ranks that don't train, too."""
        if self.size > 1:
            store = (self._given or dist.group.WORLD).get_group_store()  # type: ignore[union-attr]
            with self._barrier(LOADING_SECONDS, None):
                links = store.add(f"changeover/links of {self.rank}", 1)
                self._store = dist.PrefixStore(f"changeover/link {links}", store)
                limit = timedelta(seconds=LOADING_SECONDS)
                self._group = dist.ProcessGroupGloo(self._store, self.rank, self.size, limit)

    def together(
        self, step: Callable[[], RankStatus | None], seconds: float = 0, setting: str | None = TIMEOUT
    ) -> list[RankStatus]:
        """A step and then a barrier. Returns every rank's status, or none if no rank had one.

        `seconds` comes from `setting`. Without it, there is time to load or to offload a model.
        """
        if not seconds:
            seconds = max(LOADING_SECONDS, self.step_seconds)
            setting = setting if seconds > LOADING_SECONDS else None
        failure, names = None, b""
        try:
            own = step()
        except Exception as error:
            failure, fault = error, Fault.of(error)
            names = msgspec.json.encode(fault.tensors)
            fault = replace(fault, message=fault.message[:ERROR_CHARACTERS], tensors=())
            own = RankStatus(fault=fault, tensor_bytes=len(names))
        with self._barrier(seconds, setting, failure):
            found = self._exchange(own, timedelta(seconds=seconds))
            faults = {rank: one.fault for rank, one in enumerate(found) if one.fault is not None}
            if not faults:
                return found
            # A failed send has already been raised everywhere, but a rank with an engine may know more.
            counts = Counter(fault.message for fault in faults.values())
            rank, fault = min(faults.items(), key=lambda item: counts[item[1].message])
            if self._group is not None:
                names = self._broadcast(names, found[rank].tensor_bytes, rank, timedelta(seconds=seconds))
        if isinstance(failure, ChangeoverError) and faults[self.rank].message == fault.message:
            raise failure
        raise replace(
            fault,
            message=f"On trainer rank {rank}: {fault.message}",
            ranks=fault.ranks or (f"trainer rank {rank}",),
            tensors=tuple(msgspec.json.decode(names)),
        ).error() from failure

    def awaited(self) -> tuple[str, ...]:
        """Who hasn't reached the barrier that this rank is in. For any thread."""
        at, (known, names) = self._at, self._absent
        return () if at is None else names if known == at and names else ("other trainer ranks",)

    def look(self) -> None:
        """For the monitor's thread. A collective can't say who is missing, so ranks that are still in the
        same barrier at a second look list themselves in the job's store."""
        at, seen, self._seen = self._at, self._seen, self._at
        if self._group is None or self._lost is not None:
            return
        with contextlib.suppress(RuntimeError):  # the store's host has gone, which the barrier will report
            if self._posted not in (None, at):
                self._store.delete_key(f"barrier {self._posted}")
                self._posted = None
            if at is not None and at == seen:
                if self._posted is None:
                    self._store.append(f"barrier {at}", f"{self.rank} ")
                    self._posted = at
                here = set(map(int, self._store.compare_set(f"barrier {at}", "", "").split()))
                self._absent = at, tuple(f"trainer rank {n}" for n in range(self.size) if n not in here)

    def close(self) -> None:
        self._group = None

    def _exchange(self, own: RankStatus | None, limit: timedelta) -> list[RankStatus]:
        if self._group is None:
            return [] if own is None else [own]
        body = msgspec.json.encode(own or RankStatus())
        # Most steps have nothing to say, so they cost one small reduction.
        serves = SERVES.index(self.engine.serves if self.engine else True)
        most = torch.tensor([own is not None, len(body), serves], device="cpu")
        reduce, gather = AllreduceOptions(), AllgatherOptions()
        reduce.reduceOp, reduce.timeout, gather.timeout = dist.ReduceOp(dist.ReduceOp.MAX), limit, limit
        self._group.allreduce([most], reduce).wait()
        anything, longest, serves = most.tolist()
        self.others_serve = SERVES[serves]
        if not anything:
            return []
        everyone = [torch.empty(longest, dtype=torch.uint8, device="cpu") for _ in range(self.size)]
        self._group.allgather([everyone], [_padded(body, longest)], gather).wait()
        return [msgspec.json.decode(one.numpy().tobytes(), type=RankStatus) for one in everyone]

    def _broadcast(self, data: bytes, length: int, root: int, limit: timedelta) -> bytes:
        options, tensor = BroadcastOptions(), _padded(data[:length], length)
        options.rootRank, options.timeout = root, limit
        self._group.broadcast([tensor], options).wait()
        return tensor.numpy().tobytes()

    @contextlib.contextmanager
    def _barrier(self, seconds: float, setting: str | None, cause: Exception | None = None) -> Iterator[None]:
        """After one has failed, the ranks can't meet any more."""
        if self._lost is not None:
            raise self._lost.error() from cause
        self._barriers += 1
        self._at, start = self._barriers, time.monotonic()
        try:
            yield
        except RuntimeError as error:
            absent = self._absent[1] if self._absent[0] == self._at else ()
            who, again = some([*absent]) or "A trainer rank", "close the link and connect again"
            failure: ChangeoverError = PeerLostError(
                f"{who} has died or given up ({describe(error)}); see its log, {again}", ranks=absent
            )
            if time.monotonic() - start >= 0.99 * seconds:
                limit = f", or raise {setting}" if setting else ". That limit is changeover's own."
                failure = TimedOutError(
                    f"{who} did not make this call in time ({seconds:g} s). Every rank must call connect, "
                    f"and then each sync and rollout; {again}{limit}",
                    ranks=absent,
                )
            self._lost, self.others_serve = Fault.of(failure), None
            raise failure from cause or error
        finally:
            self._at = None


def _padded(data: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)
