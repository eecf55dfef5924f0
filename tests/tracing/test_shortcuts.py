"""Plain slices and copies skip the dispatcher. What only looks like one must not."""

import gc

import pytest
import torch

from tests.support.weights import Loading, assert_same, loaded, syncs

SPEC = {"w": (4, 4)}


@pytest.mark.parametrize(
    ("code", "fallback"),
    [
        ("m.w.data[None, ...][0, :].t().copy_(t.data.transpose(0, 1).unsqueeze(0).select(0, 0))", 0),
        ("m.w.narrow(0, 0, 2).copy_(t[2:]); m.w[2:].copy_(t.narrow(0, 0, 2), non_blocking=True)", 0),
        ("m.w.copy_(t[(3, 1, 2, 0), :])", 1),
        ("m.w.copy_(t[[3, 1, 2, 0]])", 1),
        ("m.w.copy_(t); m.w[True].zero_(); m.w[(0, 1), :].zero_()", 0),
    ],
)
def test_exact(address, code, fallback):
    def engine():
        return Loading(SPEC, lambda m, _, t: exec(code, {"m": m, "t": t, "torch": torch}))

    for weights, (report, _) in syncs(address, SPEC, module := engine()):
        assert_same(module, loaded(engine(), weights))
        assert report.fallback == fallback
    assert gc.isenabled()
