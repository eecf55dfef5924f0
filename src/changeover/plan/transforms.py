"""Plan the copies that quantise, or that merge an adapter, beside the plain ones."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from operator import mul

from changeover.formats.fp8_block import BLOCK, FP8, SUFFIX, covered, elements, touched
from changeover.layout.boxes import Box, carve, counts, intersect
from changeover.layout.records import WIDE, Delta, Layout, Piece, View
from changeover.plan.copies import MAX_ELEMENTS, Copy, Transform
from changeover.plan.manifest import Manifest
from changeover.plan.planner import Distance, Remote, plan, sources_of
from changeover.plan.scales import Table

_SIDE = 1 << 14
"""A multiple of BLOCK. A square with this side is the largest copy."""
assert _SIDE * _SIDE <= MAX_ELEMENTS


def is_quantised(manifest: Manifest, piece: Piece) -> bool:
    """Of a piece in an engine that asks for block FP8."""
    return piece.view.dtype == FP8 and len(piece.box) > 1 and manifest.tensors[piece.tensor].dtype in WIDE


class Planner:
    """One engine rank's copies.

    Args:
        table_of: from a trainer rank and one of its buffers to the table of scales on that device.
        is_direct: whether a trainer rank's buffer is read directly into all of some local buffers.
    """

    def __init__(
        self,
        manifest: Manifest,
        layouts: Sequence[Layout],
        distance: Distance,
        remote: Remote,
        table_of: Callable[[int, int], int],
        is_direct: Callable[[int, int, tuple[int, ...]], bool],
    ) -> None:
        self._manifest, self._distance, self._remote = manifest, distance, remote
        self._table_of, self._is_direct = table_of, is_direct
        self._tables = cache(lambda rank: Table(layouts[rank]))
        self._unfilled: dict[str, dict[Piece, list[Box]]] = defaultdict(dict)
        self.measured: dict[str, list[Box]] = defaultdict(list)
        """The blocks whose scales the trainer has to work out."""

    def plan(self, pieces: list[Piece], scales: list[Piece], reader: int) -> dict[int, list[Copy]]:
        """By the trainer rank that they read. Each of the `scales` has the name of the tensor it scales."""
        manifest = self._manifest
        for piece in scales:
            self._unfilled[piece.tensor][piece] = [piece.box]

        def quantises(piece: Piece) -> bool:
            return piece.tensor in self._unfilled and is_quantised(manifest, piece)

        plain: list[Piece] = []
        others: list[Piece] = []
        for piece in pieces:
            (others if quantises(piece) or piece.tensor in manifest.adapted else plain).append(piece)
        copies = defaultdict(list, plan(manifest, plain, self._distance, reader, self._remote))
        for piece, box, rank, source in sources_of(manifest, others, self._distance, reader, self._remote):
            if quantises(piece):
                copies[rank] += self._quantising(rank, source, piece, box)
            else:
                copies[rank] += transformed(source, box, piece.view_of(box))
        for rank, found in self._remaining_scales(reader).items():
            copies[rank] += found
        return dict(sorted(copies.items()))

    def _quantising(self, rank: int, source: Piece, piece: Piece, box: Box) -> Iterator[Copy]:
        """Whole blocks that are read directly find their scales on the way, and so are read only once."""
        name, rest = piece.tensor, [box]
        shape, unfilled = self._manifest.tensors[name].shape, self._unfilled[name]
        free = [inner] if source.delta is None and (inner := covered(box, shape)) else []
        for home, holes in unfilled.items() if free else ():
            buffers = piece.view.buffer, home.view.buffer
            plain = home.view.dtype == "float32" and home.box[-2][2] == home.box[-1][2] == 1
            if plain and self._is_direct(rank, source.view.buffer, buffers):
                for blocks in filter(None, [intersect(a, b) for a in free for b in holes]):
                    region = elements(blocks, shape)
                    yield from transformed(source, region, piece.view_of(region), home, finds_scales=True)
                    free, rest = carve(free, blocks)[1], carve(rest, region)[1]
                    unfilled[home] = carve(unfilled[home], blocks)[1]
        for region in rest:
            self.measured[name].append(touched(region))
            yield from transformed(source, region, piece.view_of(region), self._table(rank, source))

    def _remaining_scales(self, reader: int) -> dict[int, list[Copy]]:
        """They are plain copies out of the tables."""
        pieces = []
        holders: dict[str, dict[Box, list[tuple[int, Piece]]]] = {}
        for name, unfilled in self._unfilled.items():
            holes = [
                Piece(name + SUFFIX, b, home.view_of(b)) for home, rest in unfilled.items() for b in rest
            ]
            if holes:
                pieces += holes
                self.measured[name] += [_adjacent(hole.box) for hole in holes]
                found = holders[name + SUFFIX] = defaultdict(list)
                for box, replicas in self._manifest.holders[name].items():
                    found[touched(box)] += [(rank, self._table(rank, source)) for rank, source in replicas]
        return plan(Manifest({}, holders, {}), pieces, self._distance, reader)

    def _table(self, rank: int, source: Piece) -> Piece:
        return self._tables(rank).piece(source.tensor, self._table_of(rank, source.view.buffer))


def _adjacent(blocks: Box) -> Box:
    return (*blocks[:-2], *((first, (count - 1) * step + 1, 1) for first, count, step in blocks[-2:]))


def transformed(
    source: Piece, box: Box, target: View, scales: Piece | None = None, *, finds_scales: bool = False
) -> Iterator[Copy]:
    """The copies of a box of `source`, with its delta added and then divided by `scales`."""
    (top, rows, down), (left, columns, across) = box[-2:]
    view, delta = source.view_of(box), source.delta_of(box)
    divisors = scales.view_of(touched(box)) if scales else None
    for index in product(*map(range, counts(box)[:-2])):
        factors = delta and Delta(_at(delta.left, index), _at(delta.right, index), delta.rank, delta.scale)
        start = top % BLOCK, left % BLOCK
        transform = Transform(start, (down, across), factors, divisors and _at(divisors, index), finds_scales)
        plain = factors is None and divisors is None
        copy = Copy(
            (source.tensor,),
            rows,
            columns,
            _at(view, index),
            _at(target, index),
            None if plain else transform,
        )
        if rows * columns <= MAX_ELEMENTS:
            yield copy
            continue
        for row, column in product(range(0, rows, _SIDE), range(0, columns, _SIDE)):
            yield copy.block(row, min(_SIDE, rows - row), column, min(_SIDE, columns - column))


def _at(view: View, index: tuple[int, ...]) -> View:
    """The matrix at this index of the leading dimensions."""
    if not index:
        return view
    offset = view.offset + sum(map(mul, index, view.strides))
    return View(view.buffer, view.dtype, offset, view.strides[len(index) :])
