"""Cutting a rank's box into tiles."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from changeover.store.tiles import cut


def slices(box):
    return tuple(slice(start, start + (count - 1) * step + 1, step) for start, count, step in box)


@st.composite
def boxes(draw):
    shape, box = (
        draw(st.sampled_from([(), (5,), (20000,), (130, 129), (3, 70, 90), (2, 3, 50, 61), (1100, 1000)])),
        [],
    )
    for length in shape:
        start, step = draw(st.integers(0, length - 1)), draw(st.integers(1, 3))
        count = draw(st.integers(1, (length - 1 - start) // step + 1))
        box.append((start, count, step if count > 1 else 1))
    return shape, tuple(box)


@settings(deadline=None, derandomize=True)
@given(boxes())
def test_tiles_hold_each_element_of_their_box_once(case):
    (shape, box), times = case, np.zeros(case[0], np.int8)
    for tile in cut(shape, box):
        times[slices(tile)] += 1
    times[slices(box)] -= 1
    assert not times.any()


@pytest.mark.parametrize(
    ("shape", "ranks"), [((151936, 2048), 8), ((2048, 2048), 8), ((1408, 2048), 4), ((128, 128), 2)]
)
def test_even_shards_by_rows_or_columns_cut_no_tile(shape, ranks):
    for tile in cut(shape, tuple((0, length, 1) for length in shape)):
        assert tile[0][1] * tile[1][1] <= 1 << 21
        for (start, count, _), length in zip(tile, shape, strict=True):
            assert start // (length // ranks) == (start + count - 1) // (length // ranks)
