"""Comparing a page with its base, and scattering into its targets: with NumPy, and with Triton."""

import random

import numpy as np
import pytest
import torch

from changeover.deltas import differ as differ_module
from changeover.deltas import gpu, page
from changeover.deltas.bases import allocate
from changeover.deltas.steps import finished
from changeover.layout.records import View
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from tests.support.checksums import ON_GPU, reference
from tests.support.deltas import INTEGERS, nudge

PAIRS = [
    ("bfloat16", "bfloat16"),
    ("float32", "float16"),
    ("uint8", "uint8"),
    *(
        pytest.param(*pair, marks=pytest.mark.long)
        for pair in [("float32",) * 2, ("int64",) * 2, ("float64", "float32")]
    ),
]
if ON_GPU:  # Triton's interpreter rounds to bfloat16 by cutting bits off
    PAIRS.append(("float32", "bfloat16"))


def matrices(dtype, device):
    """Several tiles, a slice of columns, a transpose, ragged rows, a misaligned row, a scalar, one tile."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 20_000), (70, 160), (24, 40), (9, 13), (1, 801), (1, 1), (8, 64)]
    a, b, c, d, e, f, g = (
        (torch.rand(shape, generator=generator) * 100).to(device, getattr(torch, dtype)) for shape in shapes
    )
    return [a, b[:, 16:144], c.T, d, e[:, 1:], f, g]


def view_of(matrix, buffer):
    return View(buffer, str(matrix.dtype).removeprefix("torch."), matrix.storage_offset(), matrix.stride())


def addresses(found):
    return np.array([matrix.untyped_storage().data_ptr() for matrix in found])


def integers(found):
    return torch.cat([matrix.cpu().flatten() for matrix in found]).view(INTEGERS[found[0].element_size()])


def compare(place, differ, sources, bases, fresh):
    """What the differ finds, and what it emits."""
    emitted, at = [], np.array([base.address for base in bases])

    def emit(changes):
        yield
        emitted.append(changes)

    steps = differ.run(addresses(sources), at, np.full(len(bases), fresh), emit)
    return finished(steps, lambda: Devices([place]).wait(20)), emitted


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_change_is_found_and_scattered(place, source, target, monkeypatch):
    for module in (differ_module, gpu):
        monkeypatch.setattr(module, "MAX_CHANGES", 2500)
    sources, targets, rng = matrices(source, place), matrices(target, place), random.Random(0)
    pairs = enumerate(zip(sources, targets, strict=True))
    copies = [Copy(("t",), *a.shape, view_of(a, n), view_of(b, n)) for n, (a, b) in pairs]
    on_host = ON_GPU and target == "bfloat16"
    bases, devices = allocate(place, [copy.nbytes for copy in copies], on_host), Devices([place])
    differ, engine, batches = page.differ(place, copies), page.Targets(place, copies), 0
    for step in range(4):
        before = [matrix.clone() for matrix in targets]
        for matrix in sources:
            nudge(matrix.view(matrix.dtype), rng.choice([0, 0.01, 1]) if step < 3 else 0.1, step)
            if source != target and step:
                matrix.mul_(1 + (torch.rand(matrix.shape, device=place) < 0.1) / 8)
        expected = [matrix.to(getattr(torch, target)) for matrix in sources]
        found, emitted = compare(place, differ, sources, bases, fresh=step == 0)

        shares = [(a != b).double().mean().item() for a, b in zip(expected, before, strict=True)]
        assert found.whole.tolist() == [step == 0 or share > 0.25 for share in shares]
        assert found.patched.tolist() == [step > 0 and 0 < share <= 0.25 for share in shares]
        assert found.sums.tolist() == [reference(matrix) for matrix in expected]
        assert torch.cat([base.values.cpu() for base in bases]).equal(integers(expected).view(torch.uint8))
        for positions, moves in emitted:
            assert len(positions) <= 2500 and moves.all() and (positions.diff() > 0).all()
            old = engine.read(addresses(targets), positions)
            assert old.cpu().equal(integers(before)[positions.cpu()])
            engine.write(addresses(targets), positions, old - moves)
            engine.add(addresses(targets), positions, 2 * moves)
        for number in np.flatnonzero(found.whole):
            engine.write_whole(addresses(targets), number, bases[number].values)
        assert integers(targets).equal(integers(expected))
        assert engine.read_back(addresses(targets), devices, 20).tolist() == found.sums.tolist()
        batches = max(batches, len(emitted))
    assert batches == 2


def test_a_differ_that_first_ran_in_inference_mode_follows_a_source_that_moves(place):
    old, new = (torch.arange(64, dtype=torch.int16, device=place) for _ in range(2))
    new[5] += 3
    differ = page.differ(place, [Copy(("t",), 1, 64, *[view_of(old[None], 0)] * 2)])
    bases = allocate(place, [old.nbytes], False)
    with torch.inference_mode():
        compare(place, differ, [old], bases, fresh=True)
    _, emitted = compare(place, differ, [new], bases, fresh=False)
    assert [(positions.tolist(), moves.tolist()) for positions, moves in emitted] == [([5], [3])]
