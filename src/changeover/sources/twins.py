"""Tied tensors that were stored twice, as a gathered state dict stores an embedding and its head.

An engine that ties them can take only one, so while they are equal, both names are sent from the first.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from msgspec.structs import replace

from changeover.kernels.views import tensor_at
from changeover.layout.boxes import counts, volume
from changeover.layout.records import Layout, Piece, Spec

_ROWS = 1024


class Twins:
    """Only a matrix whose shape no third tensor has is looked at, which keeps the comparisons few."""

    def __init__(self, layout: Layout, addresses: np.ndarray, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        alike: dict[Spec, list[str]] = defaultdict(list)
        for name, spec in layout.tensors.items():
            alike[spec].append(name)
        pairs = [names for spec, names in alike.items() if len(spec.shape) == len(names) == 2]
        held: dict[str, list[Piece]] = {name: [] for names in pairs for name in names}
        for piece in layout.pieces:
            if piece.tensor in held:
                held[piece.tensor].append(piece)
        self._pairs: list[tuple[Piece, Piece]] = []
        for first, second in pairs:
            found = list(zip(held[first], held[second], strict=False))
            if len(held[first]) == len(held[second]) and all(self._equal(*p, addresses) for p in found):
                self._pairs += [(a, b) for a, b in found if a.view != b.view]
        moved = {b: replace(b, view=a.view) for a, b in self._pairs}
        self.layout = Layout(layout.tensors, [moved.get(p, p) for p in layout.pieces]) if moved else layout

    def hold(self, addresses: np.ndarray) -> bool:
        return all(self._equal(*pair, addresses) for pair in self._pairs)

    def _equal(self, a: Piece, b: Piece, addresses: np.ndarray) -> bool:
        device = self._devices[a.view.buffer]
        if a.box != b.box or a.delta or b.delta or device != self._devices[b.view.buffer]:
            return False
        if a.view == b.view or not volume(a.box):
            return True
        return all(map(torch.equal, self._rows(a, addresses), self._rows(b, addresses)))

    def _rows(self, piece: Piece, addresses: np.ndarray) -> Iterator[torch.Tensor]:
        matrix = tensor_at(addresses, piece.view, counts(piece.box), self._devices[piece.view.buffer])
        return (rows.contiguous().flatten().view(torch.uint8) for rows in matrix.split(_ROWS))
