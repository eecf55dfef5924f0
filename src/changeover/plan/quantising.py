"""Plan the copies that quantise, or that merge an adapter, beside the plain ones."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from operator import mul

from changeover.formats.base import Format
from changeover.layout.boxes import Box, carve, counts, intersect
from changeover.layout.records import Delta, Piece, View
from changeover.plan.copies import MAX_ELEMENTS, PLAIN_BLOCK, Copy, Transform
from changeover.plan.manifest import Manifest
from changeover.plan.packing import elements_of, is_quantised, pack_of, packed
from changeover.plan.planner import Distance, Remote, plan, sources_of
from changeover.plan.scales import Table

_SIDE = 1 << 14
"""A square with this side is the largest copy."""
assert _SIDE * _SIDE <= MAX_ELEMENTS


class Planner:
    """One engine rank's copies.

    Args:
        table_of: from a trainer rank and one of its buffers to the table of scales on that device.
        in_place: whether a trainer rank's buffer is read in place into all of some local buffers.
    """

    def __init__(
        self,
        manifest: Manifest,
        format_: Format | None,
        distance: Distance,
        remote: Remote,
        table_of: Callable[[int, int], int],
        in_place: Callable[[int, int, tuple[int, ...]], bool],
    ) -> None:
        self._manifest, self._distance, self._remote = manifest, distance, remote
        self._table_of, self._in_place = table_of, in_place
        self._format = format_
        self._tables = cache(lambda format_, rank: Table(format_, manifest.held[rank]))
        self._unfilled: dict[str, dict[Piece, list[Box]]] = defaultdict(dict)
        self.measured: dict[str, list[Box]] = defaultdict(list)
        """The blocks whose scales the trainer has to work out."""

    def plan(self, pieces: list[Piece], scales: Sequence[Piece], reader: int) -> dict[int, list[Copy]]:
        """By the trainer rank that they read. Each of the `scales` has the name of the tensor it scales."""
        manifest, format_ = self._manifest, self._format
        for piece in scales:
            self._unfilled[piece.tensor][piece] = [piece.box]

        def quantises(piece: Piece) -> bool:
            return piece.tensor in self._unfilled and is_quantised(manifest, format_, piece)

        plain: list[Piece] = []
        others: list[Piece] = []
        for piece in pieces:
            (others if quantises(piece) or piece.tensor in manifest.adapted else plain).append(piece)
        copies = defaultdict(list, plan(manifest, plain, self._distance, reader, self._remote))
        stored = {elements_of(manifest, format_, piece): piece for piece in others}
        for wanted, box, rank, source in sources_of(
            manifest, [*stored], self._distance, reader, self._remote
        ):
            piece = stored[wanted]
            if format_ and quantises(piece):
                copies[rank] += self._quantising(format_, rank, source, piece, box)
            else:
                copies[rank] += transformed(source, box, piece.view_of(box))
        for rank, found in self._remaining_scales(format_, reader).items() if format_ else ():
            copies[rank] += found
        return dict(sorted(copies.items()))

    def _quantising(
        self, format_: Format, rank: int, source: Piece, piece: Piece, box: Box
    ) -> Iterator[Copy]:
        """Whole blocks that are read directly find their scales on the way, and so are read only once."""
        name, rest, pack = piece.tensor, [box], pack_of(format_, piece.view)
        shape, unfilled = self._manifest.tensors[name].shape, self._unfilled[name]
        finds = source.delta is None and format_.block[0] > 1  # the rows' kernel has to be given its scales
        free = [inner] if finds and (inner := format_.covered(box, shape)) else []
        for home, holes in unfilled.items() if free else ():
            buffers = piece.view.buffer, home.view.buffer
            plain = home.view.dtype == "float32" and home.box[-2][2] == home.box[-1][2] == 1
            if plain and self._in_place(rank, source.view.buffer, buffers):
                for blocks in filter(None, [intersect(a, b) for a in free for b in holes]):
                    region = format_.elements(blocks, shape)
                    target = piece.view_of(packed(region, pack))
                    yield from transformed(
                        source, region, target, format_, home, finds_scales=True, pack=pack
                    )
                    free, rest = carve(free, blocks)[1], carve(rest, region)[1]
                    unfilled[home] = carve(unfilled[home], blocks)[1]
        for region in rest:
            self.measured[name].append(format_.touched(region))
            target, table = piece.view_of(packed(region, pack)), self._table(format_, rank, source)
            yield from transformed(source, region, target, format_, table, pack=pack)

    def _remaining_scales(self, format_: Format, reader: int) -> dict[int, list[Copy]]:
        """They are plain copies out of the tables."""
        pieces = []
        holders: dict[str, dict[Box, list[tuple[int, Piece]]]] = {}
        for name, unfilled in self._unfilled.items():
            holes = [Piece(name, b, home.view_of(b)) for home, rest in unfilled.items() for b in rest]
            if holes:
                pieces += holes
                self.measured[name] += [_adjacent(hole.box) for hole in holes]
                found = holders[name] = defaultdict(list)
                for box, replicas in self._manifest.holders[name].items():
                    found[format_.touched(box)] += [
                        (rank, self._table(format_, rank, source)) for rank, source in replicas
                    ]
        return plan(Manifest({}, holders, {}), pieces, self._distance, reader)

    def _table(self, format_: Format, rank: int, source: Piece) -> Piece:
        return self._tables(format_, rank).piece(source.tensor, self._table_of(rank, source.view.buffer))


def _adjacent(blocks: Box) -> Box:
    return (*blocks[:-2], *((first, (count - 1) * step + 1, 1) for first, count, step in blocks[-2:]))


def transformed(
    source: Piece,
    box: Box,
    target: View,
    format_: Format | None = None,
    scales: Piece | None = None,
    *,
    finds_scales: bool = False,
    pack: int = 1,
) -> Iterator[Copy]:
    """The copies of a box of `source`, with its delta added and then encoded with `scales`."""
    (top, rows, down), (left, columns, across) = box[-2:]
    view, delta = source.view_of(box), source.delta_of(box)
    divisors = scales.view_of(format_.touched(box)) if format_ and scales else None
    name, (height, width) = (format_.name, format_.block) if format_ else (None, PLAIN_BLOCK)
    for index in product(*map(range, counts(box)[:-2])):
        factors = delta and Delta(_at(delta.left, index), _at(delta.right, index), delta.rank, delta.scale)
        start = top % height, left % width
        transform = Transform(
            start, (down, across), factors, divisors and _at(divisors, index), finds_scales, name
        )
        plain = factors is None and divisors is None
        copy = Copy(
            (source.tensor,),
            rows,
            columns,
            _at(view, index),
            _at(target, index),
            None if plain else transform,
        ).packed(pack)
        if rows * columns <= MAX_ELEMENTS:
            yield copy
            continue
        # Cut between blocks, since a copy that finds its scales needs them whole.
        wide = min(columns, max(_SIDE - _SIDE % width, width))
        tall = MAX_ELEMENTS // wide // height * height or height
        for row, column in product(range(0, rows, tall), range(0, columns, wide)):
            yield copy.block(row, min(tall, rows - row), column // pack, min(wide, columns - column) // pack)


def _at(view: View, index: tuple[int, ...]) -> View:
    """The matrix at this index of the leading dimensions."""
    if not index:
        return view
    offset = view.offset + sum(map(mul, index, view.strides))
    return View(view.buffer, view.dtype, offset, view.strides[len(index) :])
