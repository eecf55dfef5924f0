"""Pass slots between trainer ranks, for an engine rank that can map only its own GPU's memory."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from changeover.errors import ChangeoverError, describe
from changeover.transport.switchboard import Switchboard

Transfers = Sequence[tuple[torch.Tensor, int]]


class Relay:
    """A process group of our own, so that the trainer's collectives and ours can't interleave."""

    def __init__(self, ranks: list[int], device: torch.device | None, board: Switchboard) -> None:
        """Collective over every trainer rank. `device` is None on those that aren't in `ranks`."""
        self.ranks, self._device, self._board = ranks, device, board
        self._group: Any = None
        self._in_background(self._create)

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """Both ends list the transfers between them in the same order. On a GPU this only queues them."""
        operations = [dist.P2POp(dist.isend, tensor, rank, self._group) for tensor, rank in sends]
        operations += [dist.P2POp(dist.irecv, tensor, rank, self._group) for tensor, rank in receives]

        def run() -> None:
            for work in dist.batch_isend_irecv(operations):
                work.wait()

        if operations:
            self._in_background(run)

    def close(self, *, failed: bool) -> None:
        group, self._group = self._group, None
        if isinstance(group, dist.ProcessGroup) and dist.is_initialized():
            if failed:
                group.abort()
            dist.destroy_process_group(group)

    def _create(self) -> None:
        # Torch's own timeout only ends a thread that we have abandoned. On NCCL it ends the process, too.
        timeout = timedelta(seconds=max(10 * self._board.timeout, 600))
        on_host = self._device is not None and self._device.type == "cpu"
        self._group = dist.new_group(self.ranks, timeout, backend="gloo" if on_host else "nccl")
        if self._device is not None:  # NCCL needs every member in a group's first operation
            dist.all_reduce(torch.zeros(1, device=self._device), group=self._group)

    def _in_background(self, work: Callable[[], None]) -> None:
        """torch.distributed blocks. Meanwhile this thread sends pulses and watches the other ranks."""
        errors: list[Exception] = []
        on_gpu = self._device is not None and self._device.type == "cuda"
        stream = torch.cuda.current_stream(self._device) if on_gpu else None

        def run() -> None:
            try:
                if stream is not None:
                    torch.cuda.set_stream(stream)
                work()
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=run, name="changeover-relay", daemon=True)
        thread.start()
        deadline = time.monotonic() + 10 * self._board.timeout

        def finished() -> bool | None:
            thread.join(0.02)
            if time.monotonic() > deadline:
                errors.append(TimeoutError("every rank is alive, but nothing arrives"))
            return True if errors or not thread.is_alive() else None

        self._board.wait(finished, poll=0)
        if errors:
            raise ChangeoverError(
                f"relaying between trainer ranks {self.ranks} failed ({describe(errors[0])}); "
                "see the other ranks' logs, or let the engine see the trainer's GPUs"
            ) from errors[0]
