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
from tests.lanes.vllm.release import MLA
from tests.support.processes import Side, fails, run
from tests.support.weights import overwrite


def sharded(kind, version):
    model, mesh = models.model(kind, version), init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def steps(kind, model, versions):
    for step, version in enumerate(versions, 1):
        overwrite(model.state_dict(), sharded(kind, version).state_dict())
        yield step


@pytest.mark.parametrize("kind", ["dense", pytest.param("mla", marks=MLA)])
def test_llm_answers_as_a_fresh_one_does(kind, checkpoint, fresh, tmp_path):
    folder, versions = checkpoint(kind, 0), (1, 2, 1)

    def train(rank):
        with engines.llm(folder) if rank == 0 else nullcontext() as llm:
            dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
            model, answers = sharded(kind, 0), []
            addresses = llm and engines.probe(llm, "probe_addresses")
            with changeover.connect(model, llm, optimizer=torch.optim.AdamW(model.parameters())) as link:
                for step in steps(kind, model, versions):
                    with link.rollout() as report:
                        assert (report.version, report.fallback) == (step, 0)
                        if llm:
                            answers.append(engines.answers(llm))
                            assert engines.version(llm) == step
                            assert engines.probe(llm, "probe_addresses") == addresses
                    if llm:
                        assert not any(engines.probe(llm, "probe_mapped"))
                        with fails("asleep"):
                            engines.answers(llm)
                assert not report.planned
            return answers

    first, second, third = run(Side(train, 2, grouped=False))[0][0]
    assert first == third == fresh(kind, 1) != second
    assert_made_by(kind, 1, first)
    assert_made_by(kind, 2, second)


@pytest.mark.short
def test_server_answers_as_a_fresh_engine_does(server, expected):
    versions, url = (2, 1, 2), server.url

    async def loop(rank):
        model, answers = sharded("moe", 0), []
        async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as client:
            ask = lambda prompt: client.post("/v1/completions", json=engines.request(prompt))  # noqa: E731
            with changeover.connect(model, url if rank == 0 else None, offload=[]) as link:
                for step in steps("moe", model, versions):
                    async with link.rollout() as report:
                        assert (report.version, report.fallback) == (step, 0)
                        if rank == 0:
                            answers.append([engines.answer_in(await ask(one)) for one in models.PROMPTS])
                    assert (await ask([5])).is_server_error
                    dist.barrier()
        return answers

    addresses = engines.probe(server, "probe_addresses")
    assert run(Side(lambda rank: asyncio.run(loop(rank)), 2))[0][0] == [expected[one] for one in versions]
    assert engines.version(server) == 3 and engines.probe(server, "probe_addresses") == addresses
    assert "asleep" in engines.refusal(server) and not any(engines.probe(server, "probe_mapped"))
    assert_made_by("moe", 1, expected[1])


def assert_made_by(kind, version, answers):
    """By transformers. Otherwise these tests could pass on stand-in kernels that ignore their weights."""
    for prompt, answer in zip(models.PROMPTS, answers, strict=True):
        near, far = (models.gap(kind, one, prompt, *answer) for one in (version, 3 - version))
        assert near < models.ROUNDING < far
