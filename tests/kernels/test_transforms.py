"""Copies that quantise or merge: the Triton kernel and the host's path, against torch on whole tensors.

Without a GPU the kernel runs in Triton's interpreter, on the same tables.
"""

from itertools import pairwise

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from changeover.formats.base import format_named
from changeover.kernels.program import check_bounds, checksummer, copier, measurer, summing_copier
from changeover.layout.boxes import whole
from changeover.layout.records import Delta, Piece, View, region_of
from changeover.plan.quantising import transformed
from tests.support.checksums import TRITON, reference
from tests.support.formats import FP8, dyadic, quantise
from tests.support.processes import fails
from tests.support.weights import bits

FP8_BLOCK = format_named("fp8-block")
EVERYWHERE = pytest.mark.parametrize("place", [TRITON, "host"], indirect=True)
# The shape of a tensor, and a box of it.
PARTS = {
    "aligned": ((200, 288), ((70, 100, 1), (112, 160, 1))),
    "ragged": ((130, 150), ((1, 129, 1), (3, 140, 1))),
    "stepped": ((140, 260), ((5, 45, 3), (1, 2, 257))),
    "stacked": ((3, 20, 144), ((0, 2, 2), (0, 20, 1), (0, 144, 1))),
}


def addresses(tensors):
    return np.array([tensor.untyped_storage().data_ptr() for tensor in tensors], dtype=np.int64)


def run(place, mode, copies, sources, targets):
    program = {
        "store": lambda: copier(place, [copies]),
        "measure": lambda: measurer(place, copies),
        "sum": lambda: checksummer(place, copies, read_back=False),
        "both": lambda: summing_copier(place, copies),
    }[mode]()
    program.bind(addresses(sources), addresses(targets))
    program.run(0)
    return program.checksums().tolist()


def read_back(place, copies, targets):
    summer = checksummer(place, copies, read_back=True)
    summer.bind(addresses(targets), addresses(targets))
    summer.run(0)
    return summer.checksums().tolist()


def piece(tensor, buffer, delta=None):
    return Piece("w", whole(tensor.shape), region_of(tensor, buffer).view, delta)


def cut(tensor, box):
    return tensor[tuple(slice(a, a + (n - 1) * s + 1, s) for a, n, s in box)]


def adapted(shape, dtype, device, rank, draw=dyadic):
    """A piece with an adapter, its buffers, and its merged values."""
    generator = torch.Generator().manual_seed(rank)
    base = torch.randn(shape, generator=generator).to(dtype)
    b, a = draw((*shape[:-1], rank), generator), draw((*shape[:-2], rank, shape[-1]), generator)
    merged = (base + 0.75 * (b @ a)).to(dtype) if rank else base
    factors = dtype if draw is dyadic and len(shape) == 2 else torch.float32  # either holds those exactly
    base, b, a = base.to(device), b.to(device, factors), a.to(device, factors)
    left, right = b.unsqueeze(-2).expand(*shape, rank), a.mT.unsqueeze(-3).expand(*shape, rank)
    delta = Delta(region_of(left, 1).view, region_of(right, 2).view, rank, 0.75) if rank else None
    return piece(base, 0, delta), [base, b, a], merged


@EVERYWHERE
@pytest.mark.parametrize(("dtype", "rank"), [(torch.bfloat16, 0), (torch.float32, 0), (torch.bfloat16, 20)])
@pytest.mark.parametrize("part", PARTS)
def test_a_part_is_quantised_by_the_scales_of_the_whole(place, dtype, rank, part):
    (shape, box), device = PARTS[part], place
    source, sources, merged = adapted(shape, dtype, device, rank)
    values, scales = quantise(merged)
    table, target = torch.zeros_like(scales, device=device), torch.zeros(shape, dtype=FP8, device=device)
    sources.append(table)
    view = region_of(cut(target, box), 0).view
    even, odd = (((first, shape[0] // 2 + (shape[0] % 2 > first), 2), *source.box[1:]) for first in (0, 1))
    halves = [
        copy for half in (even, odd) for copy in transformed(source, half, view, FP8_BLOCK, piece(table, 3))
    ]
    run(place, "measure", halves, sources, [])
    assert table.copy_(FP8_BLOCK.scales(table)).cpu().equal(scales)

    copies = list(transformed(source, box, view, FP8_BLOCK, piece(table, 3)))
    ends = [(copy, copy.rows * copy.columns) for copy in copies]
    parts = [p for c, n in ends for a, b in ((0, n // 3), (n // 3, n)) for p in c.between(a, b)]
    run(place, "store", parts, sources, [target])
    expected = torch.zeros(shape, dtype=FP8)
    cut(expected, box).copy_(cut(values, box))
    assert bits(target).equal(bits(expected))
    sums = run(place, "sum", copies, sources, [])
    assert sums == read_back(place, copies, [target])
    assert sums == [reference(matrix) for matrix in cut(values, box).view(-1, box[-2][1], box[-1][1])]
    target.view(torch.uint8).zero_()
    assert run(place, "both", copies, sources, [target]) == sums and bits(target).equal(bits(expected))


def awkward(dtype):
    """Blocks that hold every 16-bit value under several maxima, and some that are zero, tiny or huge."""
    every = torch.arange(1 << 15, dtype=torch.int16).view(
        torch.float16 if dtype == torch.float16 else torch.bfloat16
    )
    every = every[every.isfinite()].float()
    blocks = [torch.zeros(128 * 128), -torch.zeros(128 * 128)]
    for end in (1, 2, 130, 700, 15_000, 16_352, 16_353, 16_383, 17_391, len(every) - 1):
        below = every[max(end + 1 - 8192, 0) : end + 1]
        blocks.append(torch.nn.functional.pad(torch.cat([below, -below]), (0, 128 * 128 - 2 * len(below))))
    return torch.cat([block.view(128, 128) for block in blocks], dim=1).to(dtype)


@EVERYWHERE
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("form", ["awkward", "ragged", "transposed"])
def test_whole_blocks_find_their_scales(place, dtype, form):
    device = place
    weight = {
        "awkward": awkward(dtype),
        "ragged": torch.randn(129, 131),
        "transposed": torch.randn(144, 130).T,
    }
    weight = weight[form].to(device, dtype)
    values, scales = quantise(weight)
    targets = [torch.zeros_like(values, device=device), torch.zeros_like(scales, device=device)]
    source, view = piece(weight, 0), region_of(targets[0], 0).view
    copies = list(transformed(source, source.box, view, FP8_BLOCK, piece(targets[1], 1), finds_scales=True))
    run(place, "store", copies, [weight], targets)
    assert targets[1].cpu().equal(scales) and bits(targets[0]).equal(bits(values))
    assert scales.gt(0).all() and values.float().isfinite().all()
    sums = run(place, "sum", copies, [weight], [])
    assert sums == read_back(place, copies, targets)
    targets[1][-1, -1] *= 2
    assert sums != read_back(place, copies, targets)
    targets[0].view(torch.uint8).zero_()
    assert run(place, "both", copies, [weight], targets) == sums == read_back(place, copies, targets)


@EVERYWHERE
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_weight_that_is_not_finite_shows_in_its_block_alone(place, value):
    weight = torch.randn(16, 256, device=place)
    weight[3, 5] = value
    targets = [torch.zeros_like(weight, dtype=FP8), weight.new_zeros(1, 2)]
    source, view = piece(weight, 0), region_of(targets[0], 0).view
    copies = list(transformed(source, source.box, view, FP8_BLOCK, piece(targets[1], 1), finds_scales=True))
    run(place, "store", copies, [weight], targets)
    for found, expected in zip(targets, quantise(weight), strict=True):
        torch.testing.assert_close(found.float().cpu(), expected.float(), rtol=0, atol=0, equal_nan=True)
    assert run(place, "sum", copies, [weight], []) == read_back(place, copies, targets)


@EVERYWHERE
@pytest.mark.parametrize("types", [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16)])
@pytest.mark.parametrize("part", PARTS)
def test_an_adapter_is_merged(place, types, part):
    (shape, box), device = PARTS[part], place
    source, sources, merged = adapted(shape, types[0], device, rank=5)
    target, expected = torch.zeros(shape, dtype=types[1], device=device), torch.zeros(shape, dtype=types[1])
    copies = list(transformed(source, box, region_of(cut(target, box), 0).view))
    run(place, "store", copies, sources, [target])
    cut(expected, box).copy_(cut(merged, box))
    assert target.cpu().equal(expected)
    assert run(place, "both", copies, sources, [target.zero_()]) == read_back(place, copies, [target])
    assert target.cpu().equal(expected)
    assert run(place, "sum", copies, sources, []) == read_back(place, copies, [target])


@EVERYWHERE
def test_a_merge_is_as_precise_as_float32_and_the_same_however_it_is_cut(place, monkeypatch):
    # The interpreter multiplies with NumPy's BLAS, whose rounding on some CPUs depends on an element's place.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b.astype(float)).astype(dtype))
    device, shape = place, (140, 528)
    source, sources, _ = adapted(shape, torch.float32, device, 40, lambda s, g: torch.randn(s, generator=g))
    targets = [torch.zeros(shape, device=device) for _ in range(2)]
    (first,), (second,) = (transformed(source, source.box, piece(targets[n], n).view) for n in range(2))
    edges = [0, 1, 531, 128 * 528 - 7, 140 * 528]
    parts = [part for ends in pairwise(edges) for part in second.between(*ends)]
    run(place, "store", [first, *parts], sources, targets)
    assert targets[0].equal(targets[1])
    base, b, a = (tensor.double() for tensor in sources)
    assert (targets[0] - (base + 0.75 * b @ a)).abs().max() < 2e-5


def test_a_transform_that_leaves_its_buffers_is_refused():
    source, sources, _ = adapted((130, 16), torch.float32, "cpu", rank=2)
    table, view = piece(torch.zeros(2, 1), 3), View(0, "float8_e4m3fn", 0, (16, 1))
    (copy,) = transformed(source, source.box, view, FP8_BLOCK, table)
    sizes = [*(tensor.nbytes for tensor in sources), 8]
    check_bounds([copy], "source", sizes)
    for short in range(1, 4):
        with fails("w reaches outside"):
            check_bounds([copy], "source", [size - (number == short) for number, size in enumerate(sizes)])
    for change in ({"start": (-1, 0)}, {"start": (127, 0)}, {"steps": (0, 1)}, {"scales": None}):
        with fails("w reaches outside"):
            check_bounds([replace(copy, transform=replace(copy.transform, **change))], "source", sizes)
