"""Rollbacks of engines that derive tensors from their weights, at TP2. live/test_async.py has a dense one."""

from functools import partial

import pytest

import changeover
from tests.lanes.rollbacks import check_deltas, check_rollbacks
from tests.lanes.sglang.engines import in_process, outputs, probe, saved, tiny
from tests.lanes.sweep.fp8 import BlockFP8
from tests.support.processes import fails

pytestmark = pytest.mark.long


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_rollback_is_exact(model_type, tmp_path):
    model_of = partial(tiny, model_type)
    with in_process(saved(model_of(0), tmp_path)) as engine:
        for atomic in (True, "host"):
            check_rollbacks(engine, model_of, lambda: (outputs(engine), probe(engine, "everything")), atomic)
        assert (
            check_deltas(engine, model_of, lambda: (outputs(engine), probe(engine, "everything")))[1] < 0.03
        )


@pytest.mark.parametrize("case", [BlockFP8("qwen3_moe"), BlockFP8("deepseek_v3", {"moe_layer_freq": 1})])
def test_rollback_of_fp8_is_exact(case, tmp_path):
    """Its experts have no kernel on a CPU, so it is judged by its bytes."""
    with in_process(saved(case.model(0), tmp_path)) as engine:
        check_rollbacks(engine, case.model, lambda: probe(engine, "everything"))
        assert check_deltas(engine, case.model, lambda: probe(engine, "everything"))[1] < 0.05


def test_every_rank_goes_back_if_one_fails_to_apply(tmp_path):
    model = tiny("qwen3", 0)
    with in_process(saved(model, tmp_path)) as engine, changeover.connect(model, engine, atomic=True) as link:
        fresh = outputs(engine)
        link.sync()
        model.load_state_dict(tiny("qwen3", 1).state_dict())
        probe(engine, "fail_once", rank=1)
        with fails("no room to repack"):
            link.sync()
        assert outputs(engine) == fresh
        link.sync()
        assert outputs(engine) != fresh
        link.rollback()
        assert outputs(engine) == fresh
