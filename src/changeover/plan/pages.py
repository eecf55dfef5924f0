"""Copies as deltas see them. They are cut into parts, and parts are gathered into pages.

A part is what has a base and a checksum, and what is sent whole if a delta won't do. A page is what one pass
of a kernel compares, and what a patch's positions count through.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from changeover.errors import UnsupportedError, some
from changeover.layout.records import itemsize
from changeover.plan.copies import Copy
from changeover.plan.routes import HOST, Lane
from changeover.plan.stream import as_read
from changeover.progress import progress

DELTA = "delta"
"""The name of their route."""
PART_ELEMENTS = 1 << 21
GPU_PAGE_BYTES, HOST_PAGE_BYTES = 1 << 30, 64 << 20
K = TypeVar("K", bound=Hashable)


class Page(NamedTuple):
    device: str
    """Of its sources."""
    parts: list[Copy]
    takers: dict[Lane, list[int]]
    """For each lane that takes the page, which of the lane's parts those are."""


def parts_of(copies: Iterable[Copy]) -> list[Copy]:
    parts = []
    for copy in copies:
        if itemsize(copy.target.dtype) > 8:
            raise UnsupportedError(
                f"{copy.target.dtype} has no deltas, and is the dtype of {some([*copy.tensors])}; leave out "
                "Sender(delta=...)",
                tensors=copy.tensors,
            )
        height = max(PART_ELEMENTS // copy.columns, 1)
        parts += [
            copy.block(row, min(height, copy.rows - row), column, min(PART_ELEMENTS, copy.columns - column))
            for row in range(0, copy.rows, height)
            for column in range(0, copy.columns, PART_ELEMENTS)
        ]
    return parts


def starts_of(parts: Sequence[Copy]) -> np.ndarray:
    """The position of each one's first element in their page, and then the page's length."""
    return np.cumsum([0, *(part.rows * part.columns for part in parts)])


def runs(sizes: Mapping[K, int], most: int) -> Iterator[list[K]]:
    """The keys in order, in runs of at most this size, or of one key."""
    run, total = list[K](), 0
    for key, size in sizes.items():
        if run and total + size > most:
            yield run
            run, total = [], 0
        run.append(key)
        total += size
    if run:
        yield run


def paginate(lanes: Mapping[Lane, list[Copy]], most_bytes: int | None) -> list[Page]:
    """For one trainer rank. Lanes that read the same bytes share a page, and so a base and its patches."""
    reads: dict[tuple[Copy, int], dict[Lane, int]] = defaultdict(dict)
    for lane, copies in lanes.items():
        progress()
        repeats: Counter[Copy] = Counter()  # a lane may put the same bytes in two places
        for number, read in enumerate(map(as_read, parts_of(copies))):
            reads[read, repeats[read]][lane] = number
            repeats[read] += 1
    kinds: dict[tuple[tuple[Lane, ...], int], dict[tuple[Copy, int], int]] = defaultdict(dict)
    for key, takers in reads.items():
        kinds[tuple(takers), itemsize(key[0].target.dtype)][key] = key[0].nbytes
    pages = []
    for (takers_, _), sizes in kinds.items():
        device = takers_[0].source_device
        most = HOST_PAGE_BYTES if device == HOST else GPU_PAGE_BYTES
        for run in runs(sizes, min(most, most_bytes or most)):
            numbers = {lane: [reads[key][lane] for key in run] for lane in takers_}
            pages.append(Page(device, [read for read, _ in run], numbers))
    return pages
