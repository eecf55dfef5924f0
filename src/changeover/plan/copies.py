"""The copy: a matrix of elements that goes from one strided view to another."""

from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace

from changeover.formats.base import format_named
from changeover.layout.boxes import Shape, merge_dims
from changeover.layout.records import Delta, Record, View, itemsize

MAX_ELEMENTS = 1 << 28
"""A copy's indices stay well within 32 bits, and one copy never holds up a sign of progress for long."""
PLAIN_BLOCK = (128, 128)
"""The tiles in which a transform with no format is computed."""
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 8, 2048


class Transform(Record, frozen=True):
    """What happens to a copy's values on the way: `delta` is added, and then they are encoded with `scales`.

    Such a copy's rows and columns run along the checkpoint tensor's last two dimensions.
    """

    start: tuple[int, int]
    """Where its first element lies in its block."""
    steps: tuple[int, int]
    """How far apart its rows, and its columns, are in the checkpoint tensor."""
    delta: Delta | None = None
    scales: View | None = None
    """A float32 for each block that it touches, in one of the source's buffers."""
    finds_scales: bool = False
    """Its blocks are whole, so it takes their maxima itself. It writes `scales`, in the target's buffers."""
    format: str | None = None
    pack: int = 1
    """How many values each column stands for. Its step, and the strides of the source and the delta, are
    then from one column's first value to the next one's."""

    @property
    def block(self) -> tuple[int, int]:
        return PLAIN_BLOCK if self.format is None else format_named(self.format).block

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """How many blocks a copy of this size spans."""
        (row, column), (down, across), (height, width) = self.start, self.steps, self.block
        return (row + (rows - 1) * down) // height + 1, (column + (columns - 1) * across) // width + 1

    def at(self, row: int, column: int) -> "Transform":
        height, width = self.block
        down, top = divmod(self.start[0] + row * self.steps[0], height)
        across, left = divmod(self.start[1] + column * self.steps[1], width)
        delta = self.delta and self.delta.at((row, column), (1, 1))
        scales = self.scales and _shifted(self.scales, down, across)
        return Transform((top, left), self.steps, delta, scales, self.finds_scales, self.format, self.pack)


def _shifted(view: View, row: int, column: int) -> View:
    offset = view.offset + row * view.strides[0] + column * view.strides[1]
    return View(view.buffer, view.dtype, offset, view.strides)


def _across(view: View, times: int, over: int) -> View:
    """With another stride from column to column."""
    return replace(view, strides=(view.strides[0], view.strides[1] * times // over, *view.strides[2:]))


class Copy(Record, frozen=True, omit_defaults=True):
    """Both views have a row stride and a column stride. The values are cast to the target's dtype."""

    tensors: tuple[str, ...]
    """The checkpoint tensors that it carries parts of."""
    rows: int
    columns: int
    source: View
    target: View
    transform: Transform | None = None
    """Whoever reads the source applies it, so a ring or a network carries the result."""
    checksum: tuple[int, int] | None = None
    """Within a program: the number of the checksum that it is added to, and of its first word there."""

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * itemsize(self.target.dtype)

    def block(self, row: int, rows: int, column: int, columns: int) -> "Copy":
        source, target = _shifted(self.source, row, column), _shifted(self.target, row, column)
        transform = self.transform and self.transform.at(row, column)
        return Copy(self.tensors, rows, columns, source, target, transform, self.checksum)

    def unpacked(self) -> "Copy":
        """Its reading side, with a column for each value."""
        if (transform := self.transform) is None or (pack := transform.pack) == 1:
            return self
        delta = transform.delta and replace(transform.delta, right=_across(transform.delta.right, 1, pack))
        transform = replace(transform, steps=(transform.steps[0], 1), delta=delta, pack=1)
        return replace(
            self, columns=self.columns * pack, source=_across(self.source, 1, pack), transform=transform
        )

    def packed(self, pack: int) -> "Copy":
        """The reverse of `unpacked`."""
        if (transform := self.transform) is None or pack == 1:
            return self
        delta = transform.delta and replace(transform.delta, right=_across(transform.delta.right, pack, 1))
        transform = replace(transform, steps=(transform.steps[0], pack), delta=delta, pack=pack)
        return replace(
            self, columns=self.columns // pack, source=_across(self.source, pack, 1), transform=transform
        )

    def writes(self) -> list["Copy"]:
        """All that it writes, as plain copies of those elements onto themselves."""
        found = [Copy(self.tensors, self.rows, self.columns, self.target, self.target)]
        if (transform := self.transform) and transform.finds_scales and (scales := transform.scales):
            found.append(Copy(self.tensors, *transform.grid(self.rows, self.columns), scales, scales))
        return found

    def sample(self) -> "Copy":
        """A part of it: a few thousand elements from every megabyte, or its first block if it has blocks."""
        if self.transform is not None:
            height, width = self.transform.block
            return self.block(0, min(self.rows, height), 0, min(self.columns, width))
        if self.rows * self.columns <= _SAMPLE_ROWS * _SAMPLE_COLUMNS:
            return self
        count = max(self.nbytes >> 20, _SAMPLE_ROWS) * max(_SAMPLE_COLUMNS // self.columns, 1)
        down, across = (
            (0, self.columns // count // 64 * 64) if self.rows == 1 else (max(self.rows // count, 1), 0)
        )
        source, target = (
            View(v.buffer, v.dtype, v.offset, (down * v.strides[0] + across * v.strides[1], v.strides[1]))
            for v in (self.source, self.target)
        )
        rows = -(-self.rows // down) if down else count
        return Copy(self.tensors, rows, min(self.columns, _SAMPLE_COLUMNS), source, target)

    @property
    def needs_trainer(self) -> bool:
        """Whether it reads scales or factors, which only the trainer has, and so can't go direct."""
        return self.transform is not None and not self.transform.finds_scales

    def between(self, start: int, stop: int) -> Iterator["Copy"]:
        """Its elements from `start` to `stop`, in row-major order, as at most three copies."""
        while start < stop:
            row, column = divmod(start, self.columns)
            rows = 0 if column else (stop - start) // self.columns
            columns = self.columns if rows else min(self.columns - column, stop - start)
            yield self.block(row, max(rows, 1), column, columns)
            start += max(rows, 1) * columns


def copies_of(tensor: str, size: Shape, source: View, target: View) -> Iterator[Copy]:
    """Flatten a copy of any dimension into matrices whose rows run along the target's memory."""
    dims = merge_dims(sorted(zip(size, target.strides, source.strides, strict=True), key=lambda d: -d[1]))
    columns = dims.pop() if dims else (1, 1, 1)
    rows = (1, 0, 0)
    if dims:
        # If the columns don't run along the source too, take for rows the dimension that does.
        along_source = [dim for dim in dims if dim[2] == 1 and columns[2] != 1]
        rows = along_source[0] if along_source else max(dims)
        dims.remove(rows)
    for index in product(*(range(dim[0]) for dim in dims)):
        to = target.offset + sum(i * dim[1] for i, dim in zip(index, dims, strict=True))
        at = source.offset + sum(i * dim[2] for i, dim in zip(index, dims, strict=True))
        copy = Copy(
            (tensor,),
            rows[0],
            columns[0],
            View(source.buffer, source.dtype, at, (rows[2], columns[2])),
            View(target.buffer, target.dtype, to, (rows[1], columns[1])),
        )
        elements = copy.rows * copy.columns
        if elements <= MAX_ELEMENTS:
            yield copy
        else:
            for start in range(0, elements, MAX_ELEMENTS):
                yield from copy.between(start, min(start + MAX_ELEMENTS, elements))


def merge(copies: list[Copy]) -> list[Copy]:
    """Put copies in the target's order, and join those that continue each other in both memories."""
    merged: list[Copy] = []
    for copy in sorted(copies, key=lambda c: (c.target.buffer, c.target.offset)):
        joined = _join(merged[-1], copy) if merged else None
        if joined is None:
            merged.append(copy)
        else:
            merged[-1] = joined
    return merged


def _join(a: Copy, b: Copy) -> Copy | None:
    if a.source.buffer != b.source.buffer or a.rows * a.columns + b.rows * b.columns > MAX_ELEMENTS:
        return None
    tensors = a.tensors if a.tensors[-1] == b.tensors[0] else a.tensors + b.tensors
    beside = a.block(0, b.rows, a.columns, b.columns)
    if a.rows == b.rows and (beside.source, beside.target) == (b.source, b.target):
        return Copy(tensors, a.rows, a.columns + b.columns, a.source, a.target)
    below = a.block(a.rows, b.rows, 0, b.columns)
    if a.rows > 1 and a.columns == b.columns and (below.source, below.target) == (b.source, b.target):
        return Copy(tensors, a.rows + b.rows, a.columns, a.source, a.target)
    return None
