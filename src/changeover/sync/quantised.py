"""The tensors that an engine rank keeps in a format: what its loader is offered, and what the trainer is
asked for in return."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch

from changeover.errors import UnsupportedError
from changeover.formats.base import Format
from changeover.kernels.views import tensor_at
from changeover.layout.boxes import Box, counts, volume, whole
from changeover.layout.inventory import Buffer, matches
from changeover.layout.records import Piece, Spec, View
from changeover.plan.coverage import prove_blocks
from changeover.plan.manifest import Manifest
from changeover.plan.packing import LOOSE, Seam, cut_words, elements_of, is_quantised, split_seams, unpacked


def narrowed(pieces: Iterable[Piece], format_: Format | None, tensors: Mapping[str, Spec]) -> set[str]:
    """The matrices that these pieces would hold in the format, as they aren't yet offered."""
    if format_ is None:
        return set()
    stored = {piece.tensor for piece in pieces if piece.view.dtype == format_.dtype}
    return {
        n for n, spec in tensors.items() if n + format_.stored_suffix in stored and format_.applies_to(spec)
    }


class Quantised:
    def __init__(self, manifest: Manifest, format_: Format | None, names: Collection[str]) -> None:
        self._manifest, self._format = manifest, format_
        self.offered = manifest.quantised(format_, names)
        firsts = {name: manifest.aliases.get(name, name) for name in names}
        firsts |= {first: first for first in firsts.values()}
        self._values = {name + format_.stored_suffix: n for name, n in firsts.items()} if format_ else {}
        self._scales = {name + format_.suffix: n for name, n in firsts.items()} if format_ else {}
        self._cuts = cut_words(manifest, format_, self._values.values())
        self._seams: list[tuple[Seam, torch.device]] = []
        self._memory: list[torch.Tensor] = []

    def suits(self, manifest: Manifest) -> bool:
        """If the tensors are the same."""
        return cut_words(manifest, self._format, self._values.values()) == self._cuts

    def is_plain(self, piece: Piece) -> bool:
        """Of a piece of what was offered. A matrix that keeps its name may also go somewhere as it is."""
        if self._format and piece.tensor in self._values:
            return piece.view.dtype != self._format.dtype and not self._format.stored_suffix
        return piece.tensor not in self._scales

    def asked(self, offered: Iterable[Piece], buffers: list[Buffer]) -> tuple[list[Piece], list[Piece]]:
        """The pieces and the scales, under the trainer's names. It adds any buffers that they need."""
        pieces, scales, format_ = [], [], self._format
        loose: dict[torch.device, int] = {}
        for piece in offered:
            if format_ is None or self.is_plain(piece):
                pieces.append(piece)
            elif piece.tensor in self._scales:
                scales.append(Piece(self._scales[piece.tensor], piece.box, piece.view))
            elif piece.view.dtype != format_.dtype or (format_.pack > 1 and min(piece.box[-1][1:]) > 1):
                raise UnsupportedError(
                    f"the engine's loader casts {piece.tensor}, or takes only every few of its words; leave "
                    "that layer unquantised",
                    tensors=[self._values[piece.tensor]],
                )
            elif not (cuts := self._cuts.get(self._values[piece.tensor])):
                pieces.append(Piece(self._values[piece.tensor], piece.box, piece.view))
            else:
                name, device = self._values[piece.tensor], buffers[piece.view.buffer].device
                loose.setdefault(device, 0)
                start = View(len(buffers) + list(loose).index(device), LOOSE, loose[device], ())
                own = Piece(name, piece.box, piece.view)
                rest, seams = split_seams(own, cuts, format_.pack, start)
                pieces += [*rest, *(seam.values for seam in seams)]
                loose[device] += sum(volume(seam.values.box) for seam in seams)
                self._seams += [(seam, device) for seam in seams]
        buffers += [Buffer(device, nbytes) for device, nbytes in loose.items()]
        self._memory = [
            torch.empty(nbytes, dtype=torch.int8, device=device) for device, nbytes in loose.items()
        ]
        if format_ is not None:
            self._prove(format_, pieces, scales)
        return pieces, scales

    def addresses(self) -> list[int]:
        """Of the buffers that it added."""
        return [memory.data_ptr() for memory in self._memory]

    def join_seams(self, targets: np.ndarray) -> None:
        for (words, values), device in self._seams:
            assert self._format is not None
            loose = tensor_at(targets, values.view, counts(values.box), device)
            tensor_at(targets, words.view, counts(words.box), device).copy_(self._format.packed(loose))

    def taken(self, pieces: Iterable[Piece], discarded: Iterable[tuple[str, Box]]) -> dict[str, list[Box]]:
        """In the trainer's names and elements. `discarded` is of what was offered."""
        boxes, pack = defaultdict(list), self._format.pack if self._format else 1
        for piece in pieces:
            boxes[piece.tensor].append(elements_of(self._manifest, self._format, piece).box)
        for name, spec in self._manifest.tensors.items():
            if self._format and matches(name, self._format.constants):
                boxes[name].append(whole(spec.shape))
        for name, box in discarded:
            if name in self._values:
                boxes[self._values[name]].append(unpacked(box, pack))
            elif name not in self._scales:
                boxes[self._manifest.aliases.get(name, name)].append(box)
        return boxes

    def _prove(self, format_: Format, pieces: Sequence[Piece], scales: Sequence[Piece]) -> None:
        manifest = self._manifest
        narrow = [piece for piece in pieces if is_quantised(manifest, format_, piece)]
        for piece in scales:
            if piece.view.dtype not in ("float32", format_.scale_dtype):
                raise UnsupportedError(
                    f"the engine keeps the scales of {piece.tensor} in {piece.view.dtype}, which can't hold "
                    f"those of {format_.name}; choose the format for the engine's dtype",
                    tensors=[piece.tensor],
                )
        # Packed, a square matrix isn't square, so its shape shows which way round it is.
        for piece in narrow if format_.block[0] != format_.block[1] and format_.pack == 1 else ():
            rows, columns = self._manifest.tensors[piece.tensor].shape[-2:]
            if (
                rows == columns
                and min(counts(piece.box)[-2:]) > 1
                and piece.view.strides[-2] < piece.view.strides[-1]
            ):
                raise UnsupportedError(
                    f"the engine's loader transposes {piece.tensor}, so its scales might be taken along the "
                    "wrong side; leave that layer unquantised",
                    tensors=[piece.tensor],
                )
        prove_blocks(manifest, format_, (elements_of(manifest, format_, piece) for piece in narrow), scales)
