"""Which of the trainer's chunks can stay on their device, if some of it must be left free."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch

from changeover.errors import ChangeoverError
from changeover.memory import cuda, host
from changeover.memory.chunk import Chunk


def memory(device: torch.device) -> tuple[int, int]:
    """The bytes that are free on a device, and all its bytes."""
    return cuda.memory(device) if device.type == "cuda" else host.memory()


class Room:
    def __init__(self, leave_free: Any) -> None:
        amount: Any = leave_free if isinstance(leave_free, Real) and not isinstance(leave_free, bool) else -1
        if not (0 <= amount <= 1 or 1 << 20 <= amount <= 1 << 50):
            raise ChangeoverError(
                f"leave_free is {leave_free!r:.80}; give a share of the GPU from 0 to 1, or a number of "
                "bytes from 2**20 to 2**50"
            )
        self._amount = float(amount)
        self.more = 0.0
        """The share of the device that the engine has turned out to need beyond that."""

    def wanted(self, total: int) -> int:
        return int(self.more * total + (self._amount * total if self._amount <= 1 else self._amount))

    def staying(
        self, chunks: Iterable[Chunk], granted: Mapping[torch.device, int] | None = None
    ) -> set[Chunk]:
        """Given those that may leave, the first to be needed first. Ranks that share a GPU each make up all
        that is lacking, so they may free more than they have to, and never less. The engine has
        already taken what is `granted`."""
        awake, lacking, kept = [chunk for chunk in chunks if chunk.awake], {}, set()
        for device in {chunk.device for chunk in awake}:
            free, total = memory(device)
            dropped = sum(chunk.nbytes for chunk in awake if chunk.device == device and not chunk.keep)
            lacking[device] = self.wanted(total) - free - dropped - (granted or {}).get(device, 0)
        for chunk in reversed(awake):
            if chunk.keep and lacking[chunk.device] > 0:
                lacking[chunk.device] -= chunk.nbytes
            elif chunk.keep:
                kept.add(chunk)
        return kept
