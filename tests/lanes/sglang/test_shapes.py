"""Engines of other shapes: expert parallelism, two kinds of data parallelism, and dummy weights."""

import probes
import pytest

import changeover
from tests.lanes.sglang.engines import PROMPTS, Server, essence, in_process, probe, request, saved, tiny
from tests.support.processes import fails


def test_experts_follow_their_slots_at_ep2(tmp_path):
    model = tiny("qwen3_moe", 0)
    placements = [[[0, 1, 2, 3], [0, 1, 2, 3]], [[3, 0, 1, 2], [2, 3, 1, 0]], [[1, 3, 0, 2], [2, 3, 1, 0]]]
    with (
        in_process(saved(model, tmp_path), ep_size=2) as engine,
        changeover.connect(model, engine, offload=[]) as link,
    ):
        for version, slots in enumerate(placements, 1):
            model.load_state_dict(tiny("qwen3_moe", version).state_dict())
            with link.rollout() as report:
                if version > 1:
                    assert report.planned
                down = [layer.mlp.experts.down_proj for layer in tiny("qwen3_moe", version).model.layers]
                assert probe(engine, "experts") == [
                    [
                        [probes.digest(down[layer][e]) for e in slots[layer][2 * rank :][:2]]
                        for layer in (0, 1)
                    ]
                    for rank in (0, 1)
                ]
                if version < 3:
                    probe(engine, "rebalance", slots=placements[version])


def test_every_data_parallel_copy_is_updated(tmp_path):
    model = tiny("qwen3", 0)

    def by_copy():
        return [essence(engine.generate(**request(PROMPTS[0], routed_dp_rank=copy))) for copy in (0, 1)]

    with in_process(saved(model, tmp_path), tp_size=1, dp_size=2) as engine:
        fresh = by_copy()[0]
        with changeover.connect(model, engine, offload=[]) as link:
            for version in (1, 2, 0):
                model.load_state_dict(tiny("qwen3", version).state_dict())
                with link.rollout():
                    first, second = by_copy()
                assert first == second and (first == fresh) == (version == 0)

            async def in_its_loop():
                with fails("event loop"):
                    link.sync()
                async with link.rollout():
                    return essence(await engine.async_generate(**request(PROMPTS[0], routed_dp_rank=1)))

            assert engine.loop.run_until_complete(in_its_loop()) == fresh


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = saved(tiny("qwen3_moe", 0), tmp_path_factory.mktemp("model"))
    with Server(folder, attn_dp_size=2, api_key="for-users", admin_api_key="for-admins") as server:
        yield server


@pytest.mark.parametrize("key", ["", "for-users"])
def test_a_server_with_two_keys_wants_the_admins(locked, monkeypatch, key):
    monkeypatch.setenv("CHANGEOVER_API_KEY", key)
    with fails("status 401", "admin key"):
        changeover.connect({}, locked.url)


def test_data_parallel_attention(locked, monkeypatch):
    def by_group():
        return [essence(locked.generate(**request(PROMPTS[0], routed_dp_rank=group))) for group in (0, 1)]

    monkeypatch.setenv("CHANGEOVER_API_KEY", "for-admins")
    model, fresh = tiny("qwen3_moe", 0), by_group()
    with changeover.connect(model, locked.url, offload=[]) as link:
        for version in (1, 2, 0):
            model.load_state_dict(tiny("qwen3_moe", version).state_dict())
            with link.rollout():
                first, second = by_group()
            assert first == second and ([first, second] == fresh) == (version == 0)


def test_dummy_weights_cannot_be_frozen_until_they_have_been_sent(tmp_path):
    model, norm = tiny("qwen3", 1), {"frozen": "model.norm.weight", "ignore": "model.norm.weight"}
    with Server(saved(model, tmp_path), tp_size=1, load_format="dummy") as server:
        with fails("model.norm.weight", "dummy weights"):
            changeover.connect(model, server.url, **norm)
        for options in ({}, norm):
            with changeover.connect(model, server.url, **options) as link:
                assert link.sync().version == 1
