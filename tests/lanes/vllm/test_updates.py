"""From an FSDP2 trainer into live engines, with a hand-over at each version."""

import asyncio
from contextlib import nullcontext

import httpx
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import changeover
from tests.lanes.vllm import engines, models
from tests.support.processes import Side, fails, run
from tests.support.weights import VERSIONS, overwrite

KINDS = {"dense": {}, "moe": {}, "mla": {}, "smol": {"tensor_parallel_size": 1}}


def sharded(kind, version):
    model, mesh = models.model(kind, version), init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def versions(kind, model):
    for version in VERSIONS:
        overwrite(model.state_dict(), sharded(kind, version).state_dict())
        yield version


def expected(fresh, kind):
    found = [fresh(kind, version, **KINDS[kind]) for version in VERSIONS]
    assert found[0] != found[1] != found[2] != found[0]
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_llm_answers_as_a_fresh_one_does(kind, checkpoint, fresh, tmp_path):
    folder = checkpoint(kind, 0)

    def train(rank):
        with engines.llm(folder, **KINDS[kind]) if rank == 0 else nullcontext() as llm:
            dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
            model, answers = sharded(kind, 0), []
            addresses = llm and engines.probe(llm, "probe_addresses")
            with changeover.connect(model, llm, optimizer=torch.optim.AdamW(model.parameters())) as link:
                for version in versions(kind, model):
                    with link.rollout() as report:
                        assert (report.version, report.fallback) == (version, 0)
                        if llm:
                            answers.append(engines.answers(llm))
                            assert llm.get_weight_version() == str(version)
                            assert engines.probe(llm, "probe_addresses") == addresses
                    if llm:
                        assert not any(engines.probe(llm, "probe_mapped"))
                        with fails("asleep"):
                            engines.answers(llm)
                assert not report.planned
            return answers

    assert run(Side(train, 2, grouped=False))[0][0] == expected(fresh, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_server_answers_as_a_fresh_engine_does(kind, checkpoint, fresh):
    async def loop(rank, url):
        model, answers = sharded(kind, 0), []
        async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as client:
            ask = lambda prompt: client.post("/v1/completions", json=engines.request(prompt))  # noqa: E731
            with changeover.connect(model, url if rank == 0 else None, offload=[]) as link:
                for version in versions(kind, model):
                    async with link.rollout():
                        if rank == 0:
                            answers.append([engines.answer_in(await ask(one)) for one in models.PROMPTS])
                            assert (await client.get("/weight_info")).json()["weight_version"] == str(version)
                    refused = await ask([5])
                    assert refused.status_code == 503 and "asleep" in refused.text, refused.text
                    dist.barrier()
        return answers

    with engines.server(checkpoint(kind, 0), **KINDS[kind]) as server:
        url = server.url
        answers = run(Side(lambda rank: asyncio.run(loop(rank, url)), 2))[0][0]
    assert answers == expected(fresh, kind)


@pytest.mark.parametrize("kind", ["dense", "moe", "mla"])
def test_the_stand_in_kernels_agree_with_transformers(kind, fresh):
    """Otherwise the tests above could pass on an engine that ignores its weights."""
    for prompt, answer in zip(models.PROMPTS, fresh(kind, 1), strict=True):
        assert models.gap(kind, 1, prompt, *answer) < models.ROUNDING < models.gap(kind, 2, prompt, *answer)
