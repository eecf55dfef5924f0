"""Syncs and hand-overs that succeed, and ones that fail. The last test ends the server."""

import asyncio
import shutil
import subprocess
import sys

import pytest
import torch

import changeover
from changeover.engines.dispatch import adapt
from tests.lanes.sglang.engines import (
    PROMPTS,
    RELEASE,
    Server,
    essence,
    outputs,
    probe,
    request,
    saved,
    tiny,
)
from tests.lanes.sglang.live.shared import MODELS, PREFIX, stock_update, sync
from tests.support.processes import fails


@pytest.mark.short
def test_replicas_of_both_kinds(live):
    model = tiny("qwen3", 0)
    with changeover.connect(model, [live.engine, live.url + "/v1"], offload=[]) as link:
        for number, version in enumerate((1, 0, 1), 1):
            model.load_state_dict(MODELS[version].state_dict())
            with link.rollout():
                assert outputs(live.engine) == outputs(live.server) == live.fresh[version]
                assert live.engine.generate(**request(PROMPTS[0]))["meta_info"]["weight_version"] == str(
                    number
                )


def test_an_engine_is_driven_from_inside_its_own_event_loop(live):
    async def called(function, *arguments, **options):
        if RELEASE.major:  # it then answers only through that loop
            return await asyncio.to_thread(function, *arguments, **options)
        return function(*arguments, **options)

    async def main():
        with await called(changeover.connect, MODELS[1], live.engine, offload=[]) as link:
            await called(link.sync)
            async with link.rollout():
                return [essence(await live.engine.async_generate(**request(prompt))) for prompt in PROMPTS]

    assert live.engine.loop.run_until_complete(main()) == live.fresh[1]


def test_a_tensor_in_a_plain_attribute_is_kept_through_sleep(live):
    before = probe(live.engine, "attribute", plant=True)
    with changeover.connect(MODELS[1], live.engine, offload=[]) as link, link.rollout():
        assert probe(live.engine, "attribute") == before == [4999 * 2500] * 2
    sync(1, live.engine)
    live.engine.release_memory_occupation()
    live.engine.resume_memory_occupation()
    assert probe(live.engine, "attribute") == before


def test_a_tensor_in_the_memory_of_cuda_graphs_is_not_written_while_it_sleeps(live):
    before = probe(live.engine, "captured", plant=True)
    with changeover.connect(MODELS[1], live.engine, offload=[]) as link, link.rollout():
        assert probe(live.engine, "captured", plant=False) == before


def test_experts_that_are_packed_only_once_are_refused(live):
    probe(live.engine, "pack_for_mega_moe", packed=True)
    with fails("model.layers.0.mlp", "Mega-MoE"):
        sync(1, live.engine)
    probe(live.engine, "pack_for_mega_moe", packed=False)
    assert outputs(live.engine) == live.fresh[0]


@pytest.mark.short
def test_a_router_that_keeps_its_weights_in_float32_is_renewed(tmp_path):
    folders = [saved(tiny("glm4_moe", version), tmp_path / str(version)) for version in (0, 1)]
    one_rank = {"environment": {"SGLANG_CPU_OMP_THREADS_BIND": "0"}, "tp_size": 1}
    with Server(folders[0], **one_rank) as server, Server(folders[1], **one_rank) as fresh:
        assert outputs(server) != outputs(fresh)
        with changeover.connect(tiny("glm4_moe", 1), server.url) as link:
            link.sync()
        assert outputs(server) == outputs(fresh)


@pytest.mark.parametrize("keep_cache", [False, True])
@pytest.mark.short
def test_a_stale_prefix_is_reused_only_if_asked(live, keep_cache):
    live.server.generate(**request(PREFIX))
    assert live.server.generate(**request(PREFIX))["meta_info"]["cached_tokens"] == 255
    sync(1, live.url, keep_cache=keep_cache)
    output = live.server.generate(**request(PREFIX))
    assert output["meta_info"]["cached_tokens"] == (255 if keep_cache else 0)
    assert (essence(output) == live.after_prefix[1]) != keep_cache


def test_admission_reopens_if_the_trainer_never_sends(live, tmp_path):
    engine = adapt(live.url)
    engine.attach(str(tmp_path), "gone", 1)
    with fails("no Sender appeared"), engine.receiving():
        pass
    assert outputs(live.server) == live.fresh[0]


@pytest.mark.parametrize("fault", ["missing", "shape", "unknown"])
def test_a_mismatched_trainer_leaves_the_old_version_serving(live, fault):
    weights, name = MODELS[1].state_dict(), "model.layers.1.mlp.down_proj.weight"
    if fault == "missing":
        del weights[name]
    elif fault == "shape":
        weights[name] = weights[name][:-1]
    else:
        weights[name := "model.layers.1.mlp.extra.weight"] = torch.zeros(3)
    with changeover.connect(weights, live.url) as link, fails(name):
        link.sync()
    assert outputs(live.server) == live.fresh[0]


@pytest.mark.short
def test_a_half_written_engine_refuses_requests_until_a_sync_succeeds(live):
    probe(live.engine, "fail_once", rank=1)
    with changeover.connect(MODELS[1], live.engine) as link:
        with fails("rank 1", "no room to repack"):
            link.sync()
        # One tensor through SGLang's own session mends nothing.
        assert stock_update(live.engine, {"model.norm.weight": MODELS[1].model.norm.weight.data})[0]
        with pytest.raises(Exception, match="broken"):
            outputs(live.engine)
        with pytest.raises(Exception, match="broken"):
            live.engine.generate(input_ids=PROMPTS)
        link.sync()
    assert outputs(live.engine) == live.fresh[1]


def test_push_takes_a_whole_checkpoint_and_refuses_a_truncated_one(live, tmp_path):
    def push(folder):
        command = [sys.executable, "-m", "changeover", "push", folder, "--to", live.url, "--version", "70"]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    file = shutil.copytree(live.folders[1], tmp_path / "cut") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert "truncated" in push(file.parent).stderr
    assert outputs(live.server) == live.fresh[0]
    assert push(live.folders[1]).returncode == 0
    assert outputs(live.server) == live.fresh[1]
    assert live.server.generate(**request(PROMPTS[0]))["meta_info"]["weight_version"] == "70"


def test_an_adapter_needs_slots(live):
    with pytest.raises(changeover.UnsupportedError, match="--enable-lora"):
        changeover.connect(MODELS[0], live.url, adapter="math")


def test_a_dead_replica_is_named_and_the_other_keeps_serving(live):
    """Last, because it ends the server."""
    with changeover.connect(MODELS[1], [live.engine, live.url]) as link:
        live.server.__exit__()
        with fails(live.url, "can't be reached"):
            link.sync()
    assert outputs(live.engine) == live.fresh[0]
