"""Find the bytes that several engine ranks on one host want from one trainer rank, to send them once."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise, product

from changeover.layout.boxes import extent
from changeover.layout.records import View
from changeover.plan.copies import Copy
from changeover.plan.routes import Lane
from changeover.plan.stream import as_read

_Wish = tuple[Lane, Copy]


def bundle(wanted: Mapping[Lane, list[Copy]]) -> list[dict[Lane, list[Copy]]]:
    """Divide the copies by who takes them. In a bundle, every taker's n-th copy reads the same bytes."""
    if len(wanted) == 1:
        return [dict(wanted)]
    reads: dict[tuple[Copy, int], dict[Lane, Copy]] = defaultdict(dict)
    repeats: Counter[_Wish] = Counter()  # a taker may put the same bytes in two places
    for cluster in _clusters(wanted):
        for taker, copy in _cut_alike(cluster):
            read = as_read(copy)
            reads[read, repeats[taker, read]][taker] = copy
            repeats[taker, read] += 1
    bundles: dict[frozenset[Lane], dict[Lane, list[Copy]]] = defaultdict(lambda: defaultdict(list))
    for copies in reads.values():
        found = bundles[frozenset(copies)]
        for taker, copy in copies.items():
            found[taker].append(copy)
    return [dict(found) for found in bundles.values()]


def _end(copy: Copy) -> int:
    return copy.source.offset + extent((copy.rows, copy.columns), copy.source.strides)


def _clusters(wanted: Mapping[Lane, list[Copy]]) -> Iterator[list[_Wish]]:
    """Copies whose spans in the source run into each other, and that make the same cast."""
    kinds: dict[tuple[int, str, str], list[_Wish]] = defaultdict(list)
    for taker, copies in wanted.items():
        for copy in copies:
            kinds[copy.source.buffer, copy.source.dtype, copy.target.dtype].append((taker, copy))
    for wishes in kinds.values():
        wishes.sort(key=lambda wish: wish[1].source.offset)
        first, end = 0, _end(wishes[0][1])
        for index, (_, copy) in enumerate(wishes):
            if copy.source.offset >= end:
                yield wishes[first:index]
                first = index
            end = max(end, _end(copy))
        yield wishes[first:]


def _cut_alike(cluster: list[_Wish]) -> Iterator[_Wish]:
    """Replicas with different layouts read overlapping rectangles. Cut all of them along each one's edges.

    Copies that aren't rectangles of one matrix stay whole, and are shared only with their equals.
    """
    copies = [copy for _, copy in cluster]
    origin = copies[0].source.offset
    pitches = {copy.source.strides[0] for copy in copies if copy.rows > 1}
    pitch = min(pitches, default=max(map(_end, copies)) - origin)
    if len(pitches) > 1 or len(set(map(as_read, copies))) == 1 or not all(_fits(c, pitch) for c in copies):
        yield from cluster
        return
    placed = [
        (taker, part, *divmod(part.source.offset - origin, pitch))
        for taker, copy in cluster
        for part in _rectangles(copy, origin, pitch)
    ]
    rows = sorted({edge for _, part, row, _ in placed for edge in (row, row + part.rows)})
    columns = sorted({edge for _, part, _, column in placed for edge in (column, column + part.columns)})
    for taker, part, row, column in placed:
        for down, across in product(_spans(rows, row, part.rows), _spans(columns, column, part.columns)):
            yield taker, part.block(*down, *across)


def _fits(copy: Copy, pitch: int) -> bool:
    foldable = copy.rows == 1 and copy.transform is None
    return copy.source.strides[1] == 1 and (foldable or (copy.rows > 1 and copy.columns <= pitch))


def _rectangles(copy: Copy, origin: int, pitch: int) -> Iterator[Copy]:
    """Its parts in a matrix that starts at `origin`, and has rows of `pitch` elements."""
    column = (copy.source.offset - origin) % pitch
    if copy.rows > 1:
        room = min(copy.columns, pitch - column)
        yield copy.block(0, copy.rows, 0, room)
        if room < copy.columns:
            yield copy.block(0, copy.rows, room, copy.columns - room)
        return
    source, target = (
        View(v.buffer, v.dtype, v.offset - column * v.strides[1], (pitch * v.strides[1], v.strides[1]))
        for v in (copy.source, copy.target)
    )
    stop = column + copy.columns
    yield from Copy(copy.tensors, -(-stop // pitch), pitch, source, target).between(column, stop)


def _spans(edges: list[int], start: int, length: int) -> list[tuple[int, int]]:
    inside = edges[bisect_left(edges, start) : bisect_right(edges, start + length)]
    return [(low - start, high - low) for low, high in pairwise(inside)]
