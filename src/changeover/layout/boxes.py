"""Geometry: boxes of a tensor, and how strided views fall into them. Pure functions over integers."""

from collections.abc import Iterator
from functools import lru_cache
from math import lcm, prod

Shape = tuple[int, ...]
Strides = tuple[int, ...]
Run = tuple[int, int, int]
"""Indices along one dimension: (start, count, step). The step of a single index is 1."""
Box = tuple[Run, ...]
Located = tuple[Box, int, Strides]
"""A box, with the offset and strides at which its elements lie in some other memory."""

MAX_BOXES = 1 << 16
"""The most boxes that one view may fall into."""

_Dim = tuple[int, int, int]  # count, stride in the frame, stride in the other memory


class TooScattered(Exception):
    """A view falls into more than MAX_BOXES boxes."""


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Box:
    return tuple([(0, n, 1) for n in shape])


def counts(box: Box) -> Shape:
    return tuple([run[1] for run in box])


def volume(box: Box) -> int:
    return prod([run[1] for run in box])


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape) -> Strides:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


@lru_cache(maxsize=4096)
def extent(size: Shape, strides: Strides) -> int:
    """How many elements lie between a view's first and last, both included."""
    return 0 if 0 in size else 1 + sum([(n - 1) * s for n, s in zip(size, strides, strict=True)])


def dense_frame(size: Shape, strides: Strides) -> Shape | None:
    """The view's shape in memory order, if it covers its extent exactly once."""
    dims = sorted([(s, n) for n, s in zip(size, strides, strict=True) if n != 1], reverse=True)
    frame = tuple([n for _, n in dims])
    return frame if dense_strides(frame) == tuple([s for s, _ in dims]) else None


def show(box: Box) -> str:
    runs = (f"{a}:{a + (n - 1) * s + 1}" + (f":{s}" if s > 1 else "") for a, n, s in box)
    return f"[{', '.join(runs)}]"


def _run(start: int, count: int, step: int) -> Run:
    return (start, count, step if count > 1 else 1)


@lru_cache(maxsize=4096)
def intersect(a: Box, b: Box) -> Box | None:
    shared = []
    for (a0, an, astep), (b0, bn, bstep) in zip(a, b, strict=True):
        first, last = max(a0, b0), min(a0 + (an - 1) * astep, b0 + (bn - 1) * bstep)
        step = lcm(astep, bstep)
        if step > 1:
            on_a = range(first + (a0 - first) % astep, min(first + step, last + 1), astep)
            first = next((i for i in on_a if (i - b0) % bstep == 0), last + 1)
        if first > last:
            return None
        shared.append(_run(first, (last - first) // step + 1, step))
    return tuple(shared)


def subtract(box: Box, inner: Box) -> list[Box]:
    """Disjoint boxes that make up `box` without `inner`, which must lie within it."""
    rest = []
    for dim, ((start, count, step), (first, kept, stride)) in enumerate(zip(box, inner, strict=True)):
        last = first + (kept - 1) * stride
        runs = [(start, (first - start) // step, step)]
        runs += [(first + shift, kept - 1, stride) for shift in range(step, stride, step)]
        runs.append((last + step, count - 1 - (last - start) // step, step))
        rest += [(*inner[:dim], _run(*run), *box[dim + 1 :]) for run in runs if run[1]]
    return rest


def carve(boxes: list[Box], cut: Box) -> tuple[list[Box], list[Box]]:
    """Split disjoint boxes into their parts inside `cut` and their parts outside it."""
    inside, outside = [], []
    for box in boxes:
        shared = intersect(box, cut)
        if shared is None:
            outside.append(box)
        else:
            inside.append(shared)
            if shared != box:
                outside += subtract(box, shared)
    return inside, outside


def restrict(box: Box, offset: int, strides: Strides, inner: Box) -> tuple[int, Strides]:
    """Where `inner` lies in memory, given where the `box` around it does."""
    if inner == box:
        return offset, strides
    narrowed = []
    for (start, _, step), (first, _, inner_step), stride in zip(box, inner, strides, strict=True):
        offset += (first - start) // step * stride
        narrowed.append(stride * (inner_step // step))
    return offset, tuple(narrowed)


def locate(
    frame: Shape, size: Shape, offset: int, strides: Strides, other_offset: int, other_strides: Strides
) -> list[Located]:
    """Express a view of a contiguous tensor of shape `frame` as boxes of that tensor.

    The view is (`size`, `offset`, `strides`). Its elements correspond one to one with those of another view
    of the same size, in other memory, and each box comes with its place there.
    """
    found = _locate(frame, size, offset, strides, other_strides)
    return [(box, other_offset + shift, steps) for box, shift, steps in found]


@lru_cache(maxsize=4096)
def _locate(frame: Shape, size: Shape, offset: int, strides: Strides, other: Strides) -> list[Located]:
    if 0 in size:
        return []
    if offset < 0 or offset + extent(size, strides) > prod(frame):
        raise ValueError(f"a view of size {size} at offset {offset} leaves a tensor of shape {frame}")
    dims = merge_dims(sorted(zip(size, strides, other, strict=True), key=lambda dim: -dim[1]))
    found = []
    for located in _split(frame, dense_strides(frame), dims, offset, 0):
        found.append(located)
        if len(found) > MAX_BOXES:
            raise TooScattered
    return found


def merge_dims(dims: list[_Dim]) -> list[_Dim]:
    """Drop dimensions of one element and join neighbours that continue each other in both memories."""
    merged: list[_Dim] = []
    for count, a, b in dims:
        if count == 1:
            continue
        if merged and merged[-1][1:] == (a * count, b * count):
            count *= merged.pop()[0]
        merged.append((count, a, b))
    return merged


def _split(frame: Shape, units: Strides, dims: list[_Dim], offset: int, other: int) -> Iterator[Located]:
    """Cut a view until each of its dimensions walks along one dimension of the frame, and stays in it."""

    def cut(index: int, skip: int, *replacement: _Dim) -> Iterator[Located]:
        kept = [*dims[:index], *(dim for dim in replacement if dim[0] > 1), *dims[index + 1 :]]
        return _split(frame, units, kept, offset + skip * dims[index][1], other + skip * dims[index][2])

    def each(index: int) -> Iterator[Located]:
        for skip in range(dims[index][0]):
            yield from cut(index, skip)

    axes: dict[int, int] = {}  # dimension of the frame -> dimension of the view
    for index, (count, stride, _) in enumerate(dims):
        axis = next((k for k, unit in enumerate(units) if unit <= stride and frame[k] > 1), None)
        if axis is None or stride % units[axis]:  # a broadcast, or a diagonal
            yield from each(index)
            return
        if axis in axes:
            # Unroll the outer one, which keeps rows long, unless the inner one is short.
            outer = axes[axis]
            yield from each(index if count < min(16, dims[outer][0]) else outer)
            return
        axes[axis] = index

    box = [(offset // unit % n, 1, 1) for unit, n in zip(units, frame, strict=True)]
    steps = [0] * len(frame)
    for axis, index in sorted(axes.items(), reverse=True):
        count, stride, other_stride = dims[index]
        start, step = box[axis][0], stride // units[axis]
        fits = (frame[axis] - 1 - start) // step + 1
        if count > fits:  # it wraps into the next dimension out
            laps = count // fits if fits * step == frame[axis] else 1
            yield from cut(index, 0, (laps, stride * fits, other_stride * fits), (fits, stride, other_stride))
            skip = laps * fits
            while skip < count:
                start = (offset + skip * stride) // units[axis] % frame[axis]
                taken = min(count - skip, (frame[axis] - 1 - start) // step + 1)
                if start < step and frame[axis] % step == 0:  # in step with the rows from here on
                    taken = count - skip
                yield from cut(index, skip, (taken, stride, other_stride))
                skip += taken
            return
        box[axis], steps[axis] = (start, count, step), other_stride
    yield tuple(box), other, tuple(steps)
