"""Shards described by rule come back as they were, and regular ones take little room."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from changeover.layout.records import Delta, Layout, Piece, Spec, View
from changeover.plan.catalogue import pack, unpack
from changeover.plan.manifest import Manifest

SMALL = st.integers(0, 3)


def through(layouts, digests=None):
    data = pack(Manifest.of(layouts), [], digests or [{} for _ in layouts])
    found = unpack(data)
    held = [
        (rank, piece)
        for boxes in found.manifest.holders.values()
        for pairs in boxes.values()
        for rank, piece in pairs
    ]
    sent = [(rank, piece) for rank, layout in enumerate(layouts) for piece in layout.pieces]
    assert sorted(held, key=repr) == sorted(sent, key=repr)
    return len(data), found


@st.composite
def pieces(draw):
    factors = (View(draw(st.integers(0, 1)), "float32", draw(SMALL), (1, 0, 2)) for _ in range(2))
    delta = Delta(*factors, 2, 0.5) if draw(st.booleans()) else None
    box = ((draw(SMALL), draw(st.integers(1, 2)), 1), (draw(SMALL), 2, 1))
    return Piece(draw(st.sampled_from("ab")), box, View(draw(SMALL), "int8", draw(SMALL), (2, 1)), delta)


@settings(max_examples=200, deadline=None)
@given(st.lists(st.lists(pieces(), max_size=4), min_size=1, max_size=12))
def test_any_shards_come_back(held):
    through([Layout(dict.fromkeys("ab", Spec((8, 8), "int8")), found) for found in held])


@pytest.mark.parametrize("mesh", [(1, 4096, 1), (4096, 1, 1), (64, 64, 1), (8, 64, 8)], ids=str)
def test_a_mesh_of_4096_ranks_takes_a_few_rules(mesh):
    """Replicas, then rows cut unevenly as torch.chunk cuts them, then columns."""
    _, rows, columns = mesh
    length, layouts = 3 * rows - 1, []
    for _, row, column in product(*map(range, mesh)):
        box = ((3 * row, min(3, length - 3 * row), 1), (5 * column, 5, 1))
        layouts.append(
            Layout({"w": Spec((length, 5 * columns), "int8")}, [Piece("w", box, View(0, "int8", 0, (5, 1)))])
        )
    assert through(layouts)[0] < 150


def test_a_tensor_is_steady_only_while_all_its_holders_say_the_same():
    specs = dict.fromkeys("ab", Spec((2,), "int8"))
    layouts = [
        Layout(specs, [Piece(name, ((n, 1, 1),), View(b, "int8", 0, (1,))) for b, name in enumerate("ab")])
        for n in range(2)
    ]
    before, after = (
        through(layouts, [{"a": b"0", "b": b"0"}, {"a": own}])[1].digests for own in (b"1", b"2")
    )
    assert before.keys() == after.keys() == {"a"} and before != after
