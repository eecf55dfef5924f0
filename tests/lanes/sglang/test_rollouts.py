"""Hand-overs from FSDP2 give the tokens and log-probabilities of an engine freshly started on those weights.

Starting an engine is slow, so each of three starts on one version, and is the reference for that version.
The stand-in for the memory saver ruins the weights and the KV cache in every sleep.
"""

import asyncio
from contextlib import ExitStack, nullcontext

import httpx
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import changeover
from tests.lanes.sglang.engines import PROMPTS, Server, essence, in_process, outputs, request, saved, tiny
from tests.support.processes import Side, fails, run


def sharded(folder):
    model, mesh = AutoModelForCausalLM.from_pretrained(folder), init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "deepseek_v3"])
def test_three_hand_overs_as_engine_and_as_async_client(kind, tmp_path):
    folders = [saved(tiny(kind, version), tmp_path / str(version)) for version in range(3)]
    options = {"max_total_tokens": 1024}

    def train(rank):
        with nullcontext() if rank else in_process(folders[0], **options) as engine:
            dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
            return hand_over(rank, engine)

    def hand_over(rank, engine):
        model = sharded(folders[0])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def become(version):
            tokens = torch.tensor(PROMPTS[:1])
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            model.load_state_dict(sharded(folders[version]).state_dict())

        def with_engine():
            seen = {}
            with changeover.connect(model, engine, optimizer=optimizer, timeout=120) as link:
                for version in (1, 2, 0):
                    become(version)
                    with link.rollout() as report:
                        assert report.fallback == 0
                        seen[version] = engine and outputs(engine)
                    if engine:
                        with pytest.raises(Exception, match="asleep"):
                            outputs(engine)
            return seen

        async def with_server():
            seen = {}
            link = changeover.connect(model, None if rank else url, optimizer=optimizer, timeout=120)
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=120) as client:
                for number, version in enumerate((2, 0, 1), 1):
                    become(version)
                    async with link.rollout():
                        if rank == 0:
                            replies = [
                                (await client.post("/generate", json=request(p))).json() for p in PROMPTS
                            ]
                            seen[version] = list(map(essence, replies))
                            assert {reply["meta_info"]["weight_version"] for reply in replies} == {
                                str(number)
                            }
                    assert (await client.post("/generate", json=request(PROMPTS[0]))).status_code == 503
                    assert (await client.get("/model_info")).json()["weight_version"] == str(number)
            link.close()
            return seen

        return engine and outputs(engine), with_engine(), asyncio.run(with_server())

    fresh = {}
    with ExitStack() as stack:
        server = stack.push(Server(folders[1], **options))
        with Server(folders[2], {"SGLANG_PLUGINS": "none"}, **options) as stock:
            with fails("hasn't loaded changeover's plugin"):
                changeover.connect({}, stock.url)
            fresh[2] = outputs(stock)
        url, fresh[1] = server.url, outputs(server.__enter__())
        fresh[0], from_engine, from_server = run(Side(train, 2, grouped=False), timeout=800)[0][0]

    assert fresh[0] != fresh[1] != fresh[2] != fresh[0]
    assert from_engine == fresh
    assert from_server == fresh
