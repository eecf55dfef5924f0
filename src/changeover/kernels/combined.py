"""Several programs as one, for a list of copies that no single kernel can run."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Combined:
    def __init__(self, parts: Sequence[tuple[Any, Sequence[int]]], count: int) -> None:
        """Each program comes with the places, among `count` checksums, to which its own are added."""
        self._parts = [(program, np.array(places, dtype=np.int64)) for program, places in parts]
        self._count = count

    def bind(self, sources: np.ndarray, targets: np.ndarray) -> None:
        for program, _ in self._parts:
            program.bind(sources, targets)

    def run(self, batch: int) -> None:
        for program, _ in self._parts:
            program.run(batch)

    def checksums(self) -> np.ndarray:
        sums = np.zeros(self._count, dtype=np.uint64)
        for program, places in self._parts:
            np.add.at(sums, places, program.checksums())
        return sums
