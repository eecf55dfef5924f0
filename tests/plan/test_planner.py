"""Decisions on described layouts and topologies. No memory or process is involved."""

import random

import pytest

from changeover.errors import MismatchError
from changeover.layout.records import Layout, Piece, Spec, View
from changeover.plan.manifest import Manifest
from changeover.plan.planner import choose_remote, plan, wanted_pieces
from tests.support.processes import fails


def rows(name, first, count, buffer, offset=0):
    return Piece(name, ((first, count, 1), (0, 4, 1)), View(buffer, "float32", offset, (4, 1)))


def layout(*pieces):
    return Layout({piece.tensor: Spec((8, 4), "float32") for piece in pieces}, list(pieces))


def test_neighbours_in_both_memories_become_one_copy():
    fused = [rows("gate", 0, 8, 0), rows("up", 0, 8, 0, 32)]
    ((copy,),) = plan(Manifest.of([layout(*fused)]), fused, lambda *_: 0).values()
    assert (copy.tensors, copy.rows * copy.columns) == (("gate", "up"), 64)


def test_the_nearest_replica_is_read_and_equal_ones_share_the_load():
    pieces = [rows(f"w{n}", 0, 8, n) for n in range(6)]
    manifest = Manifest.of([layout(*pieces)] * 3)
    assert list(plan(manifest, pieces, lambda rank, *_: rank != 2)) == [2]
    assert [len(copies) for copies in plan(manifest, pieces, lambda *_: 0).values()] == [2, 2, 2]
    assert [list(plan(manifest, pieces[:1], lambda *_: 0, reader)) for reader in range(3)] == [[0], [1], [2]]


def test_overlapping_shards_supply_each_element_once():
    manifest = Manifest.of([layout(rows("w", 0, 6, 0)), layout(rows("w", 3, 5, 0))])
    copies = plan(manifest, [rows("w", 0, 8, 0)], lambda *_: 0)
    assert [(c.target.offset, c.nbytes) for found in copies.values() for c in found] == [(0, 96), (24, 32)]


def test_a_box_that_nobody_holds_is_named():
    with fails("w[6:8, 0:4]"):
        plan(Manifest.of([layout(rows("w", 0, 6, 0))]), [rows("w", 0, 8, 0)], lambda *_: 0)


def test_errors_list_every_tensor():
    manifest = Manifest.of([layout(*(rows(name, 0, 6, 0) for name in "abcdefg"))])
    with pytest.raises(MismatchError) as unheld:
        plan(manifest, [rows(name, 0, 8, 0) for name in "abcdefg"], lambda *_: 0)
    with pytest.raises(MismatchError) as misshapen:
        wanted_pieces(manifest, Layout(dict.fromkeys("abcdefgh", Spec((4, 8), "float32")), []))
    assert unheld.value.tensors == misshapen.value.tensors == tuple("abcdefg")


@pytest.mark.parametrize("seed", range(5))
def test_each_remote_box_comes_from_the_least_loaded_of_its_ranks(seed):
    draw = random.Random(seed)
    groups = [sorted(draw.sample(range(12), draw.randint(1, 5))) for _ in range(8)]
    held = {f"w{n}": (draw.randint(1, 8), draw.choice(groups)) for n in range(200)}
    layouts = [
        layout(*(rows(name, 0, count, int(name[1:])) for name, (count, on) in held.items() if rank in on))
        for rank in range(12)
    ]
    manifest = Manifest.of(layouts)
    load = [sum(count for count, on in held.values() if on == [rank]) for rank in range(12)]
    expected = {}
    for name in sorted(manifest.holders, key=lambda name: -held[name][0]):
        count, on = held[name]
        if len(on) > 1 and 0 not in on:
            expected[name] = min((on * 2)[seed % len(on) :], key=load.__getitem__)
            load[expected[name]] += count
    assert (
        expected == {name: rank for (name, _), (rank, _) in choose_remote(manifest, [0], seed).items()} != {}
    )


def test_a_huge_shape_is_refused():
    with fails("w has shape", "limits"):
        Manifest.of([Layout({"w": Spec((1 << 30, 1 << 30), "float32")}, [])])


def test_readers_on_one_host_ask_the_same_remote_replica_whatever_they_need():
    manifest = Manifest.of([layout(*(rows(f"w{n}", 0, 8, n) for n in range(6)))] * 3)

    def asked(reader, pieces, near=()):
        copies = plan(
            manifest, pieces, lambda rank, *_: rank not in near, reader, choose_remote(manifest, near, 1)
        )
        return {copy.tensors[0]: rank for rank, found in copies.items() for copy in found}

    everything = asked(0, [rows(f"w{n}", 0, 8, n) for n in range(6)])
    assert sorted(everything.values()) == [0, 0, 1, 1, 2, 2]
    assert asked(5, [rows("w4", 2, 2, 0)]) == {"w4": everything["w4"]}
    assert set(asked(0, [rows(f"w{n}", 0, 8, n) for n in range(6)], near=[2]).values()) == {2}
