"""LoRA adapters under vLLM's kernels, CUDA graphs and sleep allocator. Run it as `test_gpu.py` is run."""

from contextlib import closing
from functools import partial

from tests.lanes import adapters
from tests.lanes.sweep.architectures import ARCHITECTURES, build
from tests.lanes.vllm import test_gpu
from tests.lanes.vllm.completions import ask_server
from tests.lanes.vllm.models import text_processor

pytestmark = test_gpu.pytestmark
FLAGS = [
    "--enable-sleep-mode", "--enable-lora", "--max-lora-rank=8", "--max-loras=1", "--max-model-len=512",
    "--max-num-batched-tokens=512", "--enable-prompt-tokens-details",
]  # fmt: skip


def test_two_adapters_over_three_versions_across_sleep(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    base = build("qwen3", ARCHITECTURES["qwen3"] | {"head_dim": 64, "max_position_embeddings": 512}, 0)
    for part in (base, text_processor("dense")):
        part.save_pretrained(tmp_path)
    with closing(test_gpu.Server(str(tmp_path), tmp_path / "log", *FLAGS)) as server:
        server.wait()
        base.to("cpu" if test_gpu.DRY else "cuda")
        adapters.two_adapters_over_three_versions(
            base, server.url, partial(ask_server, server.client), ranks=1
        )
