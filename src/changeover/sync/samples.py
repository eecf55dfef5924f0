"""Only one replica of a plain tensor is read, so at each step the trainer's ranks compare samples of
theirs."""

from collections import defaultdict

import numpy as np
import torch

from changeover.kernels.program import checksummer
from changeover.layout.records import View
from changeover.plan.copies import Copy
from changeover.sources.shards import Shards

_ROWS, _COLUMNS = 4, 64


class Samples:
    def __init__(self, shards: Shards) -> None:
        copies: dict[torch.device, list[Copy]] = defaultdict(list)
        for name, region in sorted(shards.replicated().items()):
            (height, *_, width), view = region.size, region.view
            step = -(-height // _ROWS)
            sample = View(view.buffer, view.dtype, view.offset, (step * view.strides[0], view.strides[-1]))
            copy = Copy((name,), -(-height // step), min(width, _COLUMNS), sample, sample)
            copies[shards.devices[view.buffer]].append(copy)
        self.names = [copy.tensors[0] for found in copies.values() for copy in found]
        self._programs = [checksummer(device, found, read_back=False) for device, found in copies.items()]

    def take(self, addresses: np.ndarray) -> list[int]:
        """A checksum for each name. The devices must be idle."""
        for program in self._programs:
            program.bind(addresses, addresses)
            program.run(0)
        return [value for program in self._programs for value in program.checksums().tolist()]
