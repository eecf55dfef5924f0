"""Hand-overs and rollbacks on a GPU, with vLLM's kernels, CUDA graphs and sleep allocator, and no stand-ins.

Run it where vLLM and changeover are installed, without environment.sh:

    python -m pytest -s tests/lanes/vllm/test_gpu.py

The hand-overs' fifteen servers start at once and take about 2 GiB of the card each. Their logs are in
pytest's temporary folder. With CHANGEOVER_DRY_RUN=1, in the CPU lane's environment, the same steps run on the
lane's stand-ins.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

import httpx
import pytest
import torch

import changeover
from tests.lanes import drafts
from tests.lanes.rollbacks import check_deltas, check_rollbacks
from tests.lanes.sweep.compressed import Compressed
from tests.lanes.sweep.driver import Case
from tests.lanes.sweep.fp8 import BlockFP8
from tests.lanes.vllm.completions import answer_in, is_up, request, until
from tests.lanes.vllm.models import PROMPTS, text_processor
from tests.support.ports import free_port

DRY = os.environ.get("CHANGEOVER_DRY_RUN") == "1"
pytestmark = [pytest.mark.timeout(900), *([] if DRY else [pytest.mark.gpu, pytest.mark.alone])]

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
EXPERTS = SIZES | {"num_experts": 8, "moe_intermediate_size": 256}
# vLLM 0.24 gives the first its V2 model runner, and the others V1.
MODELS = {
    "dense": Case("qwen3", SIZES | {"tie_word_embeddings": True}),
    "moe": Case("qwen3_moe", EXPERTS),
    "fp8": BlockFP8("qwen3_moe", EXPERTS),
    "channel": Compressed("qwen3_moe", EXPERTS, name="fp8-channel-bf16"),
    "int4": Compressed("qwen3_moe", EXPERTS),
}
VERSIONS = (1, 2, 1)
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2]}
FLAGS = [
    "--host=127.0.0.1", "--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=256",
    f"--kv-cache-memory-bytes={64 << 20}", "--gpu-memory-utilization=0.02", "--generation-config=vllm",
    "--enforce-eager" if DRY else f"--compilation-config={json.dumps(GRAPHS)}",
]  # fmt: skip
SYNCED = ["--enable-sleep-mode", "--load-format=dummy"]
"""As verl starts it, so that nothing it serves can have come from a file. compressed-tensors needs a file."""
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_LOGGING_LEVEL": "INFO",
    "OMP_NUM_THREADS": "1",
    # These would compile kernels at start-up.
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    "TORCHDYNAMO_DISABLE": "1",
    # These keep its traffic on this host.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
START_SECONDS = 600 if DRY else 240


class Server:
    def __init__(self, folder, log, *flags):
        port, self.log, self._deadline = free_port(), log, time.monotonic() + START_SECONDS
        self.url = f"http://127.0.0.1:{port}"
        limits = httpx.Limits(max_keepalive_connections=0)
        self.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False, limits=limits)
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, f"--port={port}"]
        with open(log, "w") as output:
            self._process = subprocess.Popen(
                [*command, *FLAGS, *flags],
                env=ENVIRONMENT | dict(os.environ),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait(self):
        ended = lambda: self._process.poll() is not None  # noqa: E731
        until(lambda: ended() or is_up(self.client), self._deadline - time.monotonic())
        assert not ended(), f"the server has ended; see {self.log}"

    def ask(self, prompt):
        return self.client.post("/v1/completions", json=request(prompt))

    def answers(self):
        """One prompt at a time, so that batching can't change the rounding."""
        self.wait()
        return [answer_in(self.ask(prompt)) for prompt in PROMPTS]

    def drafted(self):
        """The tokens for each prompt, and how many of them were accepted from the draft."""
        before = self._accepted()
        answers = [self.client.post("/v1/completions", json=request(one, drafts.TOKENS)) for one in PROMPTS]
        return [answer_in(answer)[0] for answer in answers], self._accepted() - before

    def _accepted(self):
        lines = self.client.get("/metrics").raise_for_status().text.splitlines()
        counter = "vllm:spec_decode_num_accepted_tokens_total"
        return sum(float(line.split()[-1]) for line in lines if line.startswith(counter))

    def close(self):
        self.client.close()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait(60)


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    """For each selected model, the server to sync as 0, and those that started on versions 1 and 2."""
    users = [one for one in request.session.items if one.module is request.module]
    chosen = [one.callspec.params["kind"] for one in users if "servers" in one.fixturenames]
    root, started = tmp_path_factory.mktemp("vllm"), {kind: {} for kind in chosen}
    with ExitStack() as stack:
        for kind in chosen:
            for version in (0, 1, 2):
                folder = root / f"{kind}-{version}"
                MODELS[kind].model(version).save_pretrained(folder)
                text_processor("text").save_pretrained(folder)
                flags = [] if version else SYNCED[: 1 if isinstance(MODELS[kind], Compressed) else 2]
                started[kind][version] = Server(folder, folder.with_suffix(".log"), *flags)
                stack.callback(started[kind][version].close)
        yield started


@pytest.mark.parametrize("kind", MODELS)
def test_three_hand_overs_match_fresh_servers(servers, kind):
    try:
        hand_over(MODELS[kind], servers[kind])
    except BaseException:
        for server in servers[kind].values():
            print(f"\n--- {server.log}", *server.log.read_text().splitlines()[-40:], sep="\n")
        raise


def hand_over(case, servers):
    model = case.model(0).to("cpu" if DRY else "cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    server, fresh = servers[0], {version: servers[version].answers() for version in (1, 2)}
    assert fresh[1] != fresh[2]
    server.wait()
    seen = []
    with changeover.connect(model, server.url, optimizer=optimizer, timeout=120) as link:
        for version in VERSIONS:
            sum(parameter.float().square().mean() for parameter in model.parameters()).backward()
            optimizer.step()
            model.load_state_dict(case.model(version).state_dict())
            with link.rollout() as report:
                seen.append(server.answers())
            phases = ", ".join(f"{phase.name} {phase.seconds * 1e3:.0f} ms" for phase in report.phases)
            print(
                f"\n{server.log.stem}, update {report.version}: equal {seen[-1] == fresh[version]}", end=", "
            )
            print(f"fallback {report.fallback}, planned {report.planned}, {report.routes}\n{phases}")
            assert server.client.get("/is_sleeping").json()["is_sleeping"]
            assert server.ask(PROMPTS[0]).is_server_error
    assert seen == [fresh[version] for version in VERSIONS]
    assert report.fallback == 0 and not report.planned
    assert DRY or "Graph capturing finished" in server.log.read_text()


def test_an_mtp_layer_drafts_as_well_as_a_fresh_engines(tmp_path):
    """A dry run needs a release before 0.36, which has no drafts on a CPU."""
    folders = [drafts.save("qwen2", tmp_path / str(v), v, **drafts.WIDE) for v in (1, 2, drafts.LAST)]
    text_processor("text").save_pretrained(folders[-1])
    versions = [drafts.tensors(folder, "cpu" if DRY else "cuda") for folder in folders]
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
    flags = "--enable-sleep-mode", f"--speculative-config={speculation}"
    with closing(Server(folders[-1], tmp_path / "server.log", *flags)) as server:
        try:
            server.wait()
            drafts.check_acceptance(server.url, versions, server.drafted)
        except BaseException:
            print(*server.log.read_text().splitlines()[-60:], sep="\n")
            raise
    assert DRY or "Graph capturing finished" in server.log.read_text()


def test_fp8_rollbacks_and_deltas_are_exact_under_cuda_graphs(tmp_path):
    """The model has FP8 experts, and both FP8 and bf16 linear layers."""
    case, folder = MODELS["fp8"], tmp_path / "model"
    case.model(0).save_pretrained(folder)
    text_processor("text").save_pretrained(folder)
    with closing(Server(folder, tmp_path / "server.log")) as server:
        try:
            server.wait()
            for atomic in (True, "host"):
                # A cached prefix changes the rounding.
                server.client.post("/reset_prefix_cache").raise_for_status()
                check_rollbacks(server.url, case.model, server.answers, atomic, "cpu" if DRY else "cuda")
            server.client.post("/reset_prefix_cache").raise_for_status()
            check_deltas(server.url, case.model, server.answers, "cpu" if DRY else "cuda")
        except BaseException:
            print(*server.log.read_text().splitlines()[-60:], sep="\n")
            raise
    assert DRY or "Graph capturing finished" in server.log.read_text()
