"""What a sync does to requests in flight, and to what they have cached."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import changeover
from tests.lanes.vllm import engines, models
from tests.lanes.vllm.models import ENDLESS, PROMPTS, ROUNDING
from tests.support.processes import fails

pytestmark = pytest.mark.short
PREFIX = [4 + number % 200 for number in range(256)]
FIRST, LAST = slice(1), slice(-5, None)


@contextmanager
def running(server, *lengths):
    streams = [engines.Stream(server, [10 + at, 30, 31], length) for at, length in enumerate(lengths)]
    try:
        yield streams
    finally:
        for stream in streams:
            stream.end(hang_up=True)


def made_by(version, stream, part):
    count = len(stream.tokens)
    tokens, logprobs = stream.tokens[:count], stream.logprobs[:count]
    gaps = {one: models.gap("moe", one, stream.prompt, tokens, logprobs, part) for one in (1, 2)}
    return min(gaps, key=gaps.get) == version and gaps[version] < 3 * ROUNDING


def ask_with_prefix(server):
    response = server.post("/v1/completions", json=engines.request([*PREFIX, 9]))
    details = response.json()["usage"]["prompt_tokens_details"]
    return details["cached_tokens"] if details else 0, engines.answer_in(response)


@pytest.mark.parametrize("keep_cache", [False, True])
def test_a_cached_prefix_is_reused_only_if_asked(server, trainer, keep_cache):
    assert [ask_with_prefix(server)[0] for _ in range(2)] == [0, 256]
    with changeover.connect(trainer, server.url, keep_cache=keep_cache) as link:
        link.sync()
    cached, answer = ask_with_prefix(server)
    assert cached == (256 if keep_cache else 0)
    assert (models.gap("moe", 2, [*PREFIX, 9], *answer) < ROUNDING) == (not keep_cache)


def test_a_cache_that_slept_is_never_reused(server, trainer):
    with changeover.connect(trainer, server.url, offload=[], keep_cache=True) as link:
        for _ in range(2):
            with link.rollout():
                assert [ask_with_prefix(server)[0] for _ in range(2)] == [0, 256]


def test_drain_gives_up_on_a_stuck_request_and_the_engine_carries_on(server, trainer, expected):
    with running(server, ENDLESS, *[40] * 6) as (stuck, *others):
        with changeover.connect(trainer, server.url, timeout=2) as link, fails("still running after 2 s"):
            link.sync()
        assert [stream.end() for stream in others] == ["length"] * 6
        stuck.wait_for(len(stuck.tokens) + 8)
        assert made_by(1, stuck, LAST)
    assert engines.answers(server) == expected[1]


def test_drain_lets_requests_end_on_the_old_weights_and_holds_new_ones(server, trainer, expected):
    with changeover.connect(trainer, server.url) as link, ThreadPoolExecutor() as pool:
        with running(server, ENDLESS, *[60] * 6) as (stuck, *others):
            synced = pool.submit(link.sync)
            engines.until(lambda: engines.status(server)["holding"])
            late = pool.submit(engines.answers, server, PROMPTS[:1])
            assert [stream.end() for stream in others] == ["length"] * 6
            stuck.wait_for(len(stuck.tokens) + 40)
            assert all(made_by(1, stream, LAST) for stream in (stuck, *others))
            assert not synced.done() and not late.done()
        assert synced.result(120).version == 1
        assert late.result(120) == expected[2][:1]


def test_abort_ends_every_request(server, trainer, expected):
    with running(server, *[ENDLESS] * 7) as streams:
        with changeover.connect(trainer, server.url, in_flight="abort") as link:
            link.sync()
        assert [stream.end() for stream in streams] == ["abort"] * 7
    assert engines.answers(server) == expected[2]


@pytest.mark.parametrize("offload", [None, []], ids=["awake", "through a sleep"])
def test_keep_continues_requests_on_the_new_weights(server, trainer, offload):
    link = changeover.connect(trainer, server.url, in_flight="keep", offload=offload)
    with link, running(server, *[ENDLESS] * 7) as streams, link.rollout():
        for stream, count in [(stream, len(stream.tokens)) for stream in streams]:
            stream.wait_for(count + 20)
            assert made_by(1, stream, FIRST) and made_by(2, stream, LAST)
            assert stream.end(hang_up=True) is None


def test_a_pause_of_the_users_outlasts_a_sync(server, trainer, expected):
    server.post("/pause", params={"mode": "keep"}).raise_for_status()
    with changeover.connect(trainer, server.url) as link:
        link.sync()
    assert server.get("/is_paused").json()["is_paused"]
    server.post("/resume").raise_for_status()
    assert engines.answers(server) == expected[2]
