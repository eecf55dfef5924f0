"""`external_launcher`, under which each trainer rank holds one rank of an engine."""

import os
from functools import partial
from pkgutil import resolve_name

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import changeover
from tests.lanes.vllm import models
from tests.lanes.vllm.release import has
from tests.support.ports import free_port
from tests.support.processes import Side, fails, run

OLD_RUNNER = "vllm.v1.worker.cpu_model_runner:CPUModelRunner"


def launched(folder, rank, port, **options):
    from tests.lanes.vllm import engines

    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": dist.get_world_size(), "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    options |= {"distributed_executor_backend": "external_launcher", "seed": 0}
    if "enable_expert_parallel" in options and has(OLD_RUNNER):  # it may try them, and a CPU can't run them
        resolve_name(OLD_RUNNER).warming_up_model = lambda self: None
    return engines.vllm.LLM(folder, use_tqdm_on_load=False, **engines.OPTIONS | options)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (4, {}),
        (2, {"tensor_parallel_size": 1, "data_parallel_size": 2}),
        (4, {"data_parallel_size": 2}),
        (4, {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["tp2", "two engines at tp2", "dp2", "dp2 tp2", "dp2 tp2 ep4"],
)
def test_hand_overs_match_an_engine_that_started_on_those_weights(checkpoint, size, options):
    folder, port = checkpoint("moe", 1), free_port()

    def rank_main(rank):
        from tests.lanes.vllm import engines

        llm, seen = launched(folder, rank, port, **options), []
        prompts = [] if "enable_expert_parallel" in options else models.PROMPTS
        fresh = engines.answers(llm, prompts), engines.probe(llm, "probe_digests")
        for version in (2, 1):
            model = fully_shard(models.model("moe", version))
            with changeover.connect(model, llm, offload=[], timeout=120) as link, link.rollout():
                seen.append((engines.answers(llm, prompts), engines.probe(llm, "probe_digests")))
        assert seen[1] == fresh and seen[0] != fresh
        for prompt, answer in zip(prompts, seen[0][0], strict=True):
            assert models.gap("moe", 2, prompt, *answer) < models.ROUNDING

    run(Side(rank_main, size))


def test_an_engines_ranks_commit_or_fail_together(checkpoint):
    folder, port = checkpoint("dense", 1), free_port()

    def rank_main(rank):
        from tests.lanes.vllm import engines

        llm, model = launched(folder, rank, port), models.model("dense", 1)
        fresh = engines.answers(llm)
        with fails("has 1 of 2"), changeover.connect(model, None if rank else llm, timeout=5) as link:
            link.sync()
        assert engines.answers(llm) == fresh
        with changeover.connect(model, llm, timeout=120) as link:
            engines.probe(llm, "probe_fault", "copy")
            with fails("a copy went wrong"):
                link.sync()
            with fails("broken"):
                engines.answers(llm)
            link.sync()
        assert engines.answers(llm) == fresh

    run(Side(rank_main, 2))


def test_a_rank_that_fails_to_load_an_adapter_serves_nothing(checkpoint):
    folder, port = checkpoint("dense", 0), free_port()

    def rank_main(rank):
        from tests.lanes import adapters
        from tests.lanes.vllm import engines
        from tests.lanes.vllm.test_adapters import BASE, SLOTS, ask_llm

        llm, model = launched(folder, rank, port, **SLOTS), adapters.adapted(BASE)
        adapters.train(model, "math", 1)
        with changeover.connect(model, llm, adapter="math", timeout=120) as link:
            link.sync()
            adapters.serves(model, "math", partial(ask_llm, llm))
            engines.probe(llm, "probe_adapter_fault", "load")
            with fails("a load went wrong"):
                link.sync()
        return engines.status(llm)["refusal"]

    assert "broken" in run(Side(rank_main, 2))[0][1]
