"""Hand-overs and rollbacks on a GPU, with SGLang's compiled kernels, CUDA graphs and memory saver.

The hand-overs' servers all start at once, and then keep still.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from packaging.version import Version

import changeover
from tests.lanes import drafts
from tests.lanes.rollbacks import check_deltas, check_rollbacks
from tests.lanes.sglang.engines import PROMPTS, RELEASE, SPECULATION, Server, drafted, outputs, request, saved
from tests.lanes.sweep.driver import Case
from tests.lanes.sweep.fp8 import BlockFP8

pytestmark = [pytest.mark.gpu, pytest.mark.alone, pytest.mark.timeout(900)]

TOKENS = 1 << 18
WIDE = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 512, "initializer_range": 0.05}
CASES = {
    "dense": Case("qwen3", WIDE),
    "moe": Case("qwen3_moe", WIDE | {"moe_intermediate_size": 256}),
    "fp8": BlockFP8("qwen3_moe", options={"fp8_gemm_backend": "triton"}),
}
GRAPHS = (
    {"disable_piecewise_cuda_graph": True, "cuda_graph_max_bs": 2}
    if Version("0.5.14") > RELEASE
    else {"disable_prefill_cuda_graph": True, "cuda_graph_max_bs_decode": 2}
)
COMMON = GRAPHS | {
    "device": "cuda", "tp_size": 1, "max_total_tokens": TOKENS, "max_running_requests": 8,
    "attention_backend": "triton", "sampling_backend": "pytorch", "disable_overlap_schedule": False,
    "mem_fraction_static": 0.95, "log_level": "info",
}  # fmt: skip


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """For each model, one that started on version 0, and what fresh ones gave on versions 0 and 1."""
    with ExitStack() as stack, ThreadPoolExecutor(2 * len(CASES)) as pool:
        found = {}
        for name, case in CASES.items():
            folders = [saved(case.model(version), tmp_path_factory.mktemp(name)) for version in (0, 1)]
            pair = [stack.push(Server(folder, **COMMON | case.options)) for folder in folders]
            found[name] = pair[0], [pool.submit(lambda one=one: outputs(one.__enter__())) for one in pair]
        pool.shutdown()
        yield found


@pytest.mark.parametrize("name", CASES)
def test_three_hand_overs_match_a_fresh_engine(servers, name):
    (server, started), case = servers[name], CASES[name]
    fresh = [one.result() for one in started]
    assert fresh[0] != fresh[1]
    model = case.model(0).to(COMMON["device"])
    optimizer = torch.optim.AdamW(model.parameters())
    with changeover.connect(model, server.url, optimizer=optimizer, timeout=200) as link:
        for version in (1, 0, 1):
            for parameter in model.parameters():
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            model.load_state_dict(case.model(version).state_dict())
            with link.rollout() as report:
                seen = outputs(server)
            times = ", ".join(f"{phase.name} {phase.seconds * 1e3:.0f} ms" for phase in report.phases)
            print(f"\n{name}, update {report.version} by {report.routes}: {times}")
            assert seen == fresh[version]
            assert report.fallback == 0
            assert "asleep" in server.post("/generate", **request(PROMPTS[0])).text


def test_sleep_frees_the_cache(servers):
    model = CASES["dense"].model(0).cuda()
    config = model.config
    cache = TOKENS * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    with changeover.connect(model, servers["dense"][0].url, offload=[]) as link, link.rollout() as report:
        pass
    resident = {phase.name: phase.resident_bytes for phase in report.phases}
    assert resident["wait"] - resident["sleep"] >= cache


def test_an_mtp_layer_drafts_as_well_as_a_fresh_engines(tmp_path):
    folders = [drafts.save("qwen2", tmp_path / str(v), v, **drafts.WIDE) for v in (1, 2, drafts.LAST)]
    versions = [drafts.tensors(folder, COMMON["device"]) for folder in folders]
    steps = {"speculative_num_steps": 2, "speculative_num_draft_tokens": 3}
    with Server(folders[-1], **COMMON | SPECULATION | steps) as server:
        drafts.check_acceptance(server.url, versions, lambda: drafted(server))


def test_rollbacks_and_deltas_are_exact_under_cuda_graphs(tmp_path):
    """The model has FP8 experts, and both FP8 and bf16 linear layers."""
    case = CASES["fp8"]
    with Server(saved(case.model(0), tmp_path), **COMMON | case.options) as server:
        for atomic in (True, "host"):
            server.post("/flush_cache").raise_for_status()  # a cached prefix changes the rounding
            check_rollbacks(server.url, case.model, lambda: outputs(server), atomic, COMMON["device"])
        server.post("/flush_cache").raise_for_status()
        check_deltas(server.url, case.model, lambda: outputs(server), COMMON["device"])
