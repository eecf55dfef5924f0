"""Hand-overs on a GPU, with SGLang's own memory saver. All servers start at once, and then keep still."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

import changeover
from tests.lanes.sglang.engines import PROMPTS, Server, outputs, request, saved
from tests.lanes.sweep.architectures import build

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

LAYERS, KV_HEADS, HEAD, TOKENS = 4, 2, 128, 1 << 18
SETTINGS = {
    "vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": LAYERS,
    "num_attention_heads": 8, "num_key_value_heads": KV_HEADS, "head_dim": HEAD,
}  # fmt: skip
KV_BYTES = TOKENS * LAYERS * 2 * KV_HEADS * HEAD * 2
COMMON = {
    "device": "cuda", "tp_size": 1, "max_total_tokens": TOKENS, "max_running_requests": 8,
    "sampling_backend": "pytorch", "disable_prefill_cuda_graph": True, "log_level": "info",
}  # fmt: skip
KINDS = {
    "eager": {"disable_decode_cuda_graph": True},
    "graphs": {
        "attention_backend": "triton",
        "disable_overlap_schedule": False,
        "cuda_graph_max_bs_decode": 2,
    },
}


def llama(version):
    return build("llama", SETTINGS, version)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """For each kind, one that started on version 0 and one on version 1, each with what it gave then."""
    folders = [saved(llama(version), tmp_path_factory.mktemp("model")) for version in (0, 1)]
    with ExitStack() as stack:
        pairs = {kind: [Server(f, **COMMON | options) for f in folders] for kind, options in KINDS.items()}
        for pair in pairs.values():
            for server in pair:
                stack.push(server)
        with ThreadPoolExecutor(2 * len(KINDS)) as pool:
            started = {
                kind: [pool.submit(first_outputs, one) for one in pair] for kind, pair in pairs.items()
            }
        yield {kind: (pairs[kind][0], started[kind]) for kind in KINDS}


def first_outputs(server):
    return outputs(server.__enter__())


@pytest.mark.parametrize("kind", KINDS)
def test_three_hand_overs_free_the_memory_and_match_a_fresh_engine(servers, kind):
    server, started = servers[kind]
    fresh = [one.result() for one in started]
    assert fresh[0] != fresh[1]
    model = llama(0).cuda()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters())
    with changeover.connect(model, server.url, optimizer=optimizer) as link:
        for version in (1, 0, 1):
            tokens = torch.tensor(PROMPTS[:1], device=model.device)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            model.load_state_dict(llama(version).state_dict())
            with link.rollout() as report:
                seen = outputs(server)
            resident = {phase.name: phase.resident_bytes for phase in report.phases}
            freed = resident["wait"] - resident["sleep"]
            print(f"\n{kind}, update {report.version}: sleep freed {freed >> 20} MiB", end="; ")
            print(f"weights {weights >> 20} MiB by {report.routes}, KV cache {KV_BYTES >> 20} MiB")
            print(", ".join(f"{phase.name} {phase.seconds * 1e3:.0f} ms" for phase in report.phases))
            assert seen == fresh[version]
            assert report.fallback == 0
            assert freed >= weights + KV_BYTES
            assert "asleep" in server.post("/generate", **request(PROMPTS[0])).text
