"""Requests that are running when a sync or a sleep begins."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import changeover
from tests.lanes.sglang.engines import (
    PROMPTS,
    essence,
    outputs,
    request,
    tiny,
)
from tests.lanes.sglang.live.shared import MODELS, InFlight, by
from tests.support.processes import fails

STUCK = 3500


@pytest.fixture
def linked(live):
    """Makes a link whose first sync, of version 0 as number 1, is done. Its next sends version 1."""
    with ExitStack() as stack:

        def make(**options):
            model = tiny("qwen3", 0)
            link = stack.enter_context(changeover.connect(model, live.url, **options))
            link.sync()
            model.load_state_dict(MODELS[1].state_dict())
            return link

        yield make


@pytest.mark.short
def test_drain_finishes_requests_on_the_old_weights_and_holds_new_ones(live, linked):
    link, requests = linked(), InFlight(live, 200, 200)
    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(link.sync)
        while not requests.futures[0].done():
            late = live.server.generate(**request(PROMPTS[0]))
            if late["meta_info"]["weight_version"] == "2":
                break
        syncing.result()
    assert requests.ends() == [("length", by(1))] * 7
    assert essence(late) == live.fresh[1][0]


def test_drain_gives_up_on_a_stuck_request_by_the_deadline(live, linked):
    link, requests = linked(timeout=4), InFlight(live, 20, STUCK)
    with fails("still running after 4 s", "abort"):
        link.sync()
    assert requests.ends(6) == [("length", by(1))] * 6
    assert live.server.generate(**request(PROMPTS[0]))["meta_info"]["weight_version"] == "1"
    assert not requests.futures[6].done()
    live.server.post("/abort_request", abort_all=True)
    link.sync()
    assert outputs(live.server) == live.fresh[1]


@pytest.mark.short
def test_abort(live, linked):
    link, requests = linked(in_flight="abort"), InFlight(live, 600, STUCK)
    link.sync()
    assert requests.ends() == [("abort", by(1))] * 7
    assert outputs(live.server) == live.fresh[1]


@pytest.mark.parametrize("keep_cache", [False, True])
def test_keep_goes_on_under_the_new_weights(live, linked, keep_cache):
    link, requests = linked(in_flight="keep", keep_cache=keep_cache), InFlight(live, 100, STUCK)
    link.sync()
    assert requests.ends(6) == [("length", by(1, 2))] * 6
    live.server.post("/abort_request", abort_all=True)
    assert requests.ends()[6] == ("abort", by(1, 2))


@pytest.mark.short
def test_kept_requests_outlast_a_sleep(live):
    with changeover.connect(tiny("qwen3", 1), live.url, offload=[], in_flight="keep") as link:
        with link.rollout():
            requests = InFlight(live, 100, 100)
        assert live.server.post("/continue_generation").status_code == 200  # a mistake: it is asleep
        with link.rollout():
            assert requests.ends() == [("length", by(1, 2))] * 7


def test_a_server_that_its_user_has_paused_stays_paused(live, linked):
    link, requests = linked(), InFlight(live, 100, 100)
    live.server.post("/pause_generation", mode="in_place")
    link.sync()
    link.sync()
    live.server.post("/continue_generation")
    assert requests.ends() == [("length", by(1, 3))] * 7
