"""vLLM's own sleep levels and wake tags, beside a link's."""

import itertools

import pytest

import changeover
from tests.lanes.vllm import engines
from tests.lanes.vllm.models import PROMPTS
from tests.lanes.vllm.release import has
from tests.support.processes import fails

SLEEPS_HALF_AWAKE = has("vllm.v1.executor.abstract:Executor.discard")


def post(server, route, **params):
    server.post(route, params=params).raise_for_status()


def mapped(server):
    first, second = engines.probe(server, "probe_mapped")
    assert first == second
    return set(first)


def test_every_order_of_three_calls_serves_the_right_weights_or_refuses(server, trainer, expected):
    calls = ("level 1", "level 2", "weights", "kv_cache", "sync")
    walk = [calls[0]] * 2
    seen = set()
    while step := next((call for call in calls[::-1] if (*walk[-2:], call) not in seen), None):
        seen.add((*walk[-2:], step))
        walk.append(step)
    assert seen == set(itertools.product(calls, repeat=3))

    awake, version = {"weights", "kv_cache"}, 1
    with changeover.connect(trainer, server.url) as link:
        for at, call in enumerate(walk):
            if call == "sync":
                link.sync()
                awake, version = awake | {"weights"}, 2
            elif call.startswith("level"):
                post(server, "/sleep", level=call[-1])
                if "weights" in awake and (
                    len(awake) == 2 or SLEEPS_HALF_AWAKE
                ):  # otherwise vLLM takes itself to be asleep already
                    awake, version = set(), version if call == "level 1" else None
            else:
                post(server, "/wake_up", tags=call)
                awake.add(call)
            assert mapped(server) == awake, walk[: at + 1]
            if len(awake) == 2 and version:
                assert engines.answers(server, PROMPTS[:1]) == expected[version][:1], walk[: at + 1]
            else:
                reason = "asleep" if "weights" not in awake or version else "dropped in sleep"
                assert reason in engines.refusal(server), walk[: at + 1]


@pytest.mark.needs("vllm:LLM.release_kv_cache_memory")
def test_the_cache_can_be_released_alone(server, trainer, expected):
    post(server, "/pause")
    post(server, "/release_kv_cache_memory")
    assert mapped(server) == {"weights"}
    with changeover.connect(trainer, server.url) as link, link.rollout():
        assert engines.answers(server) == expected[2]


def test_an_unknown_tag_wakes_nothing(server, expected):
    post(server, "/sleep")
    post(server, "/wake_up", tags="wieghts")
    assert not mapped(server) and "asleep" in engines.refusal(server)
    post(server, "/wake_up")
    assert engines.answers(server) == expected[1]


def test_what_no_sync_rewrites_outlasts_sleep_even_if_the_model_does_not_hold_it(server, trainer):
    planted = engines.probe(server, "probe_hide", True)
    with changeover.connect(trainer, server.url, offload=[]) as link, link.rollout():
        assert engines.probe(server, "probe_hide", False) == planted == [[0, 1, 2, 3]] * 2


def test_frozen_experts_outlast_sleep_and_are_not_packed_twice(server, trainer):
    before = engines.probe(server, "probe_digests")
    with changeover.connect(
        trainer, server.url, offload=[], frozen="*.experts.*", ignore="*.experts.*"
    ) as link:
        for _ in range(2):
            with link.rollout():
                for old, new in zip(before, engines.probe(server, "probe_digests"), strict=True):
                    same = {name for name in old if old[name] == new[name]}
                    assert {name for name in old if name.endswith(("w13_weight", "w2_weight"))} < same
                    assert not any("qkv_proj" in name for name in same)


def test_weights_that_an_earlier_sleep_dropped_cannot_be_frozen(server, trainer, expected):
    headless = {"frozen": "lm_head.*", "ignore": "lm_head.*"}
    for level in (2, 1):  # the second keeps only what the first has left
        post(server, "/sleep", level=level)
        with fails("lm_head.weight", "dropped in a sleep"):
            changeover.connect(trainer, server.url, **headless)
        post(server, "/wake_up")
    with changeover.connect(trainer, server.url) as link:
        link.sync()
    post(server, "/sleep", level=1)
    with changeover.connect(trainer, server.url, **headless) as link, link.rollout():
        assert engines.answers(server) == expected[2]


@pytest.mark.short
@pytest.mark.parametrize("fault", ["full", "slow"])
def test_a_rank_that_cannot_wake_at_once(server, trainer, expected, fault):
    with changeover.connect(trainer, server.url, offload=[]) as link:
        engines.probe(server, "probe_fault", fault)
        if fault == "full":
            with fails("rank 1", "out of memory"), link.rollout():
                pass
            assert not mapped(server) and "asleep" in engines.refusal(server)
        with link.rollout():
            assert engines.answers(server) == expected[2]
