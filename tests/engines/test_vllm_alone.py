"""The parts of the vLLM integration that need no vLLM. The rest is in tests/lanes/vllm."""

import os
import sys
from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from changeover.cli.grpo import engines
from changeover.engines.vllm import plugin
from changeover.engines.vllm.pool import outside
from tests.support.processes import fails

SEGMENT = st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=4)


@given(st.lists(st.tuples(st.integers(0, 2), SEGMENT), max_size=4))
def test_sleep_keeps_every_byte_of_the_pool_that_no_sync_rewrites(segments):
    allocations, holes, kept, at = [], [(-9, -5), (999, 1000)], [], 0  # two parameters lie elsewhere
    for gap, blocks in segments:
        at = start = at + gap
        for size, rewritten in blocks:
            if rewritten:
                holes += [(at, at + size)] * 2  # as tied ones are
            else:
                kept += range(at, at + size)
            at += size
        allocations.append((start, at))
    parts = outside(allocations[::-1], holes)
    assert [byte for part in parts for byte in range(*part)] == kept
    assert all(any(a <= start and end <= b for a, b in allocations) for start, end in parts)


def test_the_plugin_never_keeps_an_engine_from_starting(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", None)
    plugin.register()
    assert "can't hook into this vLLM" in caplog.text


def test_grpo_says_that_vllm_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with fails("vLLM can't be imported", "--engine local"):
        engines.start(SimpleNamespace(engine="vllm", temperature=1.0), torch.device("cpu"), torch.float32)


def test_grpo_refuses_a_temperature_that_vllm_would_change():
    with fails("vLLM takes 0.01 to 2"):
        engines.start(SimpleNamespace(engine="vllm", temperature=0.001), torch.device("cpu"), torch.float32)
