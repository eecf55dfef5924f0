"""Run steps on all trainer ranks together, so that a failure on one is raised on all."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllgatherOptions, AllreduceOptions

from changeover.errors import ChangeoverError, describe

MEETING_SECONDS = 1800
"""How long ranks wait for each other where one may still be loading its engine, or pinning memory."""
_ERROR_CHARACTERS = 3000


class Note(msgspec.Struct):
    """What one trainer rank tells the others after a step."""

    address: str = ""
    token: str | None = None
    receivers: int = 0
    gpus: list[str] = []
    hands_over: bool = False
    error: str | None = None
    left_with: str | None = None
    """The exception that ended its rollout."""


class OutOfStep(ChangeoverError):
    """The ranks can't meet any more."""


class TrainerGroup:
    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self._group: Any = None
        self._lost: str | None = None
        if self.size > 1:
            # A group of our own takes CPU tensors whatever the job's backend is, and a deadline that
            # expires in it leaves the job's groups unharmed.
            try:
                self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=MEETING_SECONDS))
            except RuntimeError as error:
                raise self._out_of_step(error) from error

    def together(self, step: Callable[[], Note | None], timeout: float) -> list[Note]:
        """A step and then a barrier. Returns every rank's note, or none if no rank had one."""
        failure = None
        try:
            note = step()
        except Exception as error:
            failure, note = error, Note(error=describe(error)[:_ERROR_CHARACTERS])
        try:
            notes = self._exchange(note, timeout)
        except OutOfStep as error:
            raise error from failure or error.__cause__
        # A failed send has already been raised everywhere, but a rank with an engine may know more.
        errors = [one.error for one in notes if one.error is not None]
        if not errors:
            return notes
        rarest = min(errors, key=errors.count)
        if isinstance(failure, ChangeoverError) and note is not None and rarest == note.error:
            raise failure
        rank = [one.error for one in notes].index(rarest)
        raise ChangeoverError(f"On trainer rank {rank}: {rarest}") from failure

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            with contextlib.suppress(ValueError):  # Gone with the default group that it came from.
                dist.destroy_process_group(self._group)
        self._group = None

    def _exchange(self, note: Note | None, timeout: float) -> list[Note]:
        if self._lost is not None:
            raise OutOfStep(self._lost)
        if self._group is None:
            return [] if note is None else [note]
        body = msgspec.json.encode(note or Note())
        # Most steps have nothing to say, so they cost one small reduction.
        longest = torch.tensor([note is not None, len(body)], device="cpu")
        reduce, gather = AllreduceOptions(), AllgatherOptions()
        reduce.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        reduce.timeout = gather.timeout = timedelta(seconds=timeout)
        try:
            self._group.allreduce([longest], reduce).wait()
            if not longest[0]:
                return []
            mine = torch.frombuffer(bytearray(body.ljust(int(longest[1]))), dtype=torch.uint8)
            everyone = [torch.empty_like(mine) for _ in range(self.size)]
            self._group.allgather([everyone], [mine], gather).wait()
        except RuntimeError as error:
            raise self._out_of_step(error) from error
        return [msgspec.json.decode(one.numpy().tobytes(), type=Note) for one in everyone]

    def _out_of_step(self, error: Exception) -> OutOfStep:
        self._lost = (
            "A trainer rank died, or did not make this call in time. Every rank must call connect, and then "
            f"each sync and rollout. Close the link and connect again. ({describe(error)})"
        )
        return OutOfStep(self._lost)
