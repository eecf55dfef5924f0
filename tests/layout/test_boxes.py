"""The geometry, against sets of indices."""

from itertools import product

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from changeover.layout.boxes import intersect, locate, subtract

seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)
runs = st.tuples(st.integers(0, 9), st.integers(1, 6), st.integers(1, 4)).map(
    lambda r: r if r[1] > 1 else (r[0], 1, 1)
)


def points(box):
    return list(product(*(range(start, start + count * step, step) for start, count, step in box)))


@seeded
@given(st.integers(0, 3).flatmap(lambda n: st.tuples(*[st.tuples(*[runs] * n)] * 2)))
def test_intersection_and_subtraction(pair):
    a, b = pair
    shared, expected = intersect(a, b), set(points(a)) & set(points(b))
    assert (set() if shared is None else set(points(shared))) == expected
    if shared is not None:
        assert sorted(p for box in subtract(a, shared) for p in points(box)) == sorted(
            set(points(a)) - expected
        )


@seeded
@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(1, 24), st.integers(0, 14)), max_size=3),
    st.integers(0, 40),
)
def test_any_view_falls_into_boxes_of_its_tensor(frame, dims, offset):
    size, strides = tuple(n for n, _ in dims), tuple(s for _, s in dims)
    last = offset + sum((n - 1) * s for n, s in dims)
    frame[0] += last // torch.Size(frame[1:]).numel()
    tensor = torch.arange(torch.Size(frame).numel()).view(frame)
    other = torch.full(size, -1).flatten()
    for box, at, steps in locate(tuple(frame), size, offset, strides, 0, torch.empty(size).stride()):
        place = other.as_strided([count for _, count, _ in box], steps, at)
        assert place.eq(-1).all()
        place.copy_(tensor[tuple(slice(a, a + n * s, s) for a, n, s in box)])
    assert other.view(size).equal(tensor.as_strided(size, strides, offset))


def test_common_views_take_few_boxes():
    assert len(locate((4096, 512), (32, 128, 512), 0, (65536, 512, 1), 0, (65536, 512, 1))) == 1
    assert len(locate((4096, 512), (4096, 256), 1, (512, 2), 0, (256, 1))) == 1
    assert len(locate((4096, 512), (1_000_000,), 77, (1,), 0, (1,))) == 3
