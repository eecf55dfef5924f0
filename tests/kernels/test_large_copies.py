"""Copies on the host that are large enough to be stored past the cache, at every kind of alignment."""

import numpy as np
import pytest
import torch

from changeover.kernels.program import copier, summing_copier
from changeover.layout.records import View
from changeover.plan.copies import Copy
from tests.support.checksums import reference

CPU = torch.device("cpu")


@pytest.mark.parametrize("source_type", ["bfloat16", "float32"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1_500_003), (5000, 301), (601, 2500)])
@pytest.mark.parametrize("offset", [0, 1, 31])
def test_only_the_planned_bytes_are_written_and_summed(source_type, rows, columns, offset):
    pitch = columns + 7
    source = torch.randn(rows, columns + 2).to(getattr(torch, source_type))
    target = torch.empty(offset + rows * pitch, dtype=torch.bfloat16)
    expected = torch.full_like(target, -3)
    expected[offset:].view(rows, pitch)[:, :columns] = values = source[:, 2:].bfloat16()
    views = View(0, source_type, 2, (columns + 2, 1)), View(0, "bfloat16", offset, (pitch, 1))
    copies = [Copy(("weight",), rows, columns, *views)]
    for program in (copier(CPU, [copies]), summing := summing_copier(CPU, copies)):
        target.fill_(-3)
        program.bind(np.array([source.data_ptr()]), np.array([target.data_ptr()]))
        program.run(0)
        assert target.equal(expected)
    assert summing.checksums().tolist() == [reference(values)]
