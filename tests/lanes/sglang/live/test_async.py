"""Atomic syncs, rollbacks and the versions in answers, on a dense model at TP2 with the overlapping loop."""

from functools import partial

import pytest

from tests.lanes.rollbacks import check_deltas, check_rollbacks
from tests.lanes.sglang.engines import essence, outputs, request, tiny
from tests.lanes.versions import MODES, Answer, check_versions

dense = partial(tiny, "qwen3")


@pytest.mark.short
@pytest.mark.parametrize("form", ["engine", "server"])
def test_rollback_is_exact(live, form):
    engine = getattr(live, form)
    assert outputs(engine) == live.fresh[0]
    check_rollbacks(getattr(engine, "url", engine), dense, lambda: outputs(engine))


@pytest.mark.short
def test_deltas_are_exact_and_small(live):
    assert outputs(live.server) == live.fresh[0]
    assert max(check_deltas(live.url, dense, lambda: outputs(live.server))) < 0.03


@pytest.mark.parametrize(
    "mode",
    [pytest.param(mode, marks=pytest.mark.short if "cache" in mode else pytest.mark.long) for mode in MODES],
)
def test_each_token_is_of_the_version_that_it_reports(live, mode):
    def ask(prompt, tokens):
        output = live.server.generate(**request(prompt, tokens))
        info = output["meta_info"]
        pairs = essence(output) if info.get("output_token_logprobs") else []
        assert "changeover" not in str(info["finish_reason"])
        tokens, logprobs = [token for token, _ in pairs], [logprob for _, logprob in pairs]
        return Answer(tokens, logprobs, info["weight_versions"], info["finish_reason"]["type"])

    check_versions(live.url, dense, ask, MODES[mode])
