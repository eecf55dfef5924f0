"""Quantising along rows, on the host and with Triton, beside torch on the whole tensor."""

import numpy as np
import pytest
import torch

from changeover.formats.base import format_named
from changeover.kernels.program import check_bounds, checksummer, measurer, summing_copier
from changeover.kernels.torch_blocks import TorchBlocks
from changeover.layout.boxes import whole
from changeover.layout.records import Piece, region_of
from changeover.plan.quantising import transformed
from tests.support.checksums import TRITON, reference
from tests.support.formats import quantise_rows
from tests.support.processes import fails
from tests.support.weights import bits

CASES = [
    ("int4-g32-bf16", torch.bfloat16),
    ("int4-g128-fp16", torch.float32),
    ("fp8-channel-bf16", torch.float32),
    ("fp8-channel-fp32", torch.float16),
]
BOXES = [((0, 20, 1), (0, 160, 1)), ((20, 10, 2), (0, 160, 1)), ((21, 10, 2), (0, 160, 1))]
BOXES += [((0, 40, 1), (160, 320, 1)), ((0, 40, 1), (480, 8, 1)), ((0, 40, 1), (488, 24, 1))]


def piece(tensor, buffer):
    return Piece("w", whole(tuple(tensor.shape)), region_of(tensor, buffer).view)


@pytest.mark.parametrize("place", ["host", TRITON], indirect=True)
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_parts_of_rows_get_the_bytes_of_the_whole(place, name, dtype, request):
    format_, generator = format_named(name), torch.Generator().manual_seed(0)
    values = torch.randn(40, 512, generator=generator) * torch.logspace(-6, 3, 40)[:, None]
    values[1], values[30, :128], values[31, :3], values[32] = 0, -0.0, -0.0, torch.arange(512) % 16 - 7.5
    values = values.to(place, dtype)
    expected, scales = quantise_rows(values.cpu(), name).values()
    table, stored = torch.zeros(scales.shape, device=place), torch.zeros_like(expected, device=place)
    sources, targets = np.array([values.data_ptr(), table.data_ptr()]), np.array([stored.data_ptr()])
    words = [(rows, (start // format_.pack, count // format_.pack, 1)) for rows, (start, count, _) in BOXES]

    def copies(pack):
        views = [piece(stored, 0).view_of(box) for box in words]
        found = (
            transformed(piece(values, 0), *x, format_, piece(table, 1), pack=pack)
            for x in zip(BOXES, views, strict=True)
        )
        return [copy for one in found for copy in one]

    def run(program):
        program.bind(sources, targets)
        program.run(0)
        return program

    run(measurer(place, copies(1)))
    table.copy_(format_.scales(table))
    assert table.cpu().equal(scales.float())
    writes = copies(format_.pack)
    parts = [expected[a : a + n * step : step, b : b + m] for (a, n, step), (b, m, _) in words]
    for program in (summing_copier(place, writes), checksummer(place, writes, read_back=False)):
        assert run(program).checksums().tolist() == [reference(part) for part in parts]
        fused = [type(kernel) is not TorchBlocks for kernel in program._kernels]
        assert any(fused) == ("triton" in request.node.name)
    assert bits(stored).equal(bits(expected))
    check_bounds(writes, "source", [values.nbytes, table.nbytes])
    with fails("reaches outside"):
        check_bounds(writes, "source", [values.nbytes - values.element_size(), table.nbytes])
