"""The two ends of a page on any device: a differ and a coder for its sources, and its targets."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, Protocol

import numpy as np
import torch
from msgspec.structs import replace

from changeover.deltas import coding
from changeover.deltas.coding import INTEGERS, Bytes, Changes
from changeover.deltas.differ import Differ, HostDiffer
from changeover.deltas.steps import Steps
from changeover.kernels.program import checksummer
from changeover.kernels.views import tensor_at
from changeover.layout.records import itemsize
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.plan.pages import starts_of

Action = Literal["add", "write", "read"]


class _Scatter(Protocol):
    def run(self, targets: np.ndarray, action: Action, positions: torch.Tensor, values: torch.Tensor) -> None:
        """At each position, add a value to the targets, write it to them, or read it from them."""


def _with_triton(device: torch.device) -> bool:
    return device.type != "cpu"


def differ(device: torch.device, copies: Sequence[Copy]) -> Differ:
    if not _with_triton(device):
        return HostDiffer(device, copies)
    from changeover.deltas.gpu import GpuDiffer  # it imports Triton

    return GpuDiffer(device, copies)


def encode(changes: Changes) -> Steps[Bytes]:
    if not _with_triton(changes.moves.device):
        return coding.encode(changes)
    from changeover.deltas import gpu

    return (yield from gpu.encode(changes))


def decode(data: Bytes, elements: int, unit: int, device: torch.device) -> Changes:
    if not _with_triton(device):
        return coding.decode(data, elements, unit)
    from changeover.deltas import gpu

    return gpu.decode(data, elements, unit, device)


def _matrix(targets: np.ndarray, copy: Copy, device: torch.device) -> torch.Tensor:
    view = replace(copy.target, dtype=f"int{8 * itemsize(copy.target.dtype)}")
    return tensor_at(targets, view, (copy.rows, copy.columns), device)


class _HostScatter:
    def __init__(self, device: torch.device, copies: Sequence[Copy]) -> None:
        self._device, self._copies, self._starts = device, copies, starts_of(copies).astype(np.int32)

    def run(self, targets: np.ndarray, action: Action, positions: torch.Tensor, values: torch.Tensor) -> None:
        places, found = positions.numpy(), values.numpy()
        for number, (first, end) in enumerate(pairwise(np.searchsorted(places, self._starts).tolist())):
            if first < end:
                matrix = _matrix(targets, self._copies[number], self._device).numpy()
                index = places[first:end] - self._starts[number]
                if matrix.flags.c_contiguous:
                    matrix = matrix.reshape(-1)
                else:
                    index = np.divmod(index, matrix.shape[1])
                if action == "read":
                    found[first:end] = matrix[index]
                else:
                    matrix[index] = found[first:end] + matrix[index] if action == "add" else found[first:end]


class Targets:
    """Where a page's copies write. Each call is given the buffers' addresses, and the caller vouches for
    them. On a GPU, only `checksums` and `read_whole` wait for the work."""

    def __init__(self, device: torch.device, copies: Sequence[Copy]) -> None:
        self.device, self.copies = device, copies
        self.elements, self.unit = int(starts_of(copies)[-1]), itemsize(copies[0].target.dtype)
        self.nbytes = self.elements * self.unit
        self._summer = checksummer(device, copies, read_back=True)
        self._scatter: _Scatter = _HostScatter(device, copies)
        if _with_triton(device):
            from changeover.deltas.gpu import GpuScatter

            self._scatter = GpuScatter(device, copies)

    @property
    def suspects(self) -> list[Copy]:
        """After `checksums`: those that may have a NaN or an infinity."""
        return [self.copies[number] for number in self._summer.suspects]

    def add(self, addresses: np.ndarray, positions: torch.Tensor, moves: torch.Tensor) -> None:
        self._scatter.run(addresses, "add", positions, moves)

    def write(self, addresses: np.ndarray, positions: torch.Tensor, values: torch.Tensor) -> None:
        self._scatter.run(addresses, "write", positions.to(self.device), values.to(self.device))

    def read(self, addresses: np.ndarray, positions: torch.Tensor) -> torch.Tensor:
        values = torch.empty_like(positions, dtype=INTEGERS[self.unit])
        self._scatter.run(addresses, "read", positions, values)
        return values

    def write_whole(self, addresses: np.ndarray, number: int, values: torch.Tensor) -> None:
        """`values` has one copy's bytes, row after row."""
        matrix = _matrix(addresses, self.copies[number], self.device)
        matrix.copy_(values.view(matrix.dtype).view(matrix.shape))

    def read_whole(self, addresses: np.ndarray, number: int) -> torch.Tensor:
        """Into the host's memory."""
        matrix = _matrix(addresses, self.copies[number], self.device)
        return torch.empty(matrix.shape, dtype=matrix.dtype, device="cpu").copy_(matrix).view(-1)

    def read_back(self, addresses: np.ndarray, devices: Devices, timeout: float) -> np.ndarray:
        """Each part's checksum."""
        self.start_checksums(addresses)
        devices.wait(timeout)
        return self.checksums()

    def start_checksums(self, addresses: np.ndarray) -> None:
        self._summer.bind(addresses, addresses)
        self._summer.run(0)

    def checksums(self) -> np.ndarray:
        return self._summer.checksums()
