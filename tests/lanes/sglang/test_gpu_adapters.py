"""LoRA adapters on a GPU, with SGLang's compiled kernels, CUDA graphs and memory saver."""

from functools import partial

from tests.lanes import adapters
from tests.lanes.sglang import test_gpu
from tests.lanes.sglang.engines import Server, saved, tiny
from tests.lanes.sglang.test_adapters import ask

pytestmark = test_gpu.pytestmark
SLOTS = {"enable_lora": True, "max_lora_rank": 8, "max_loras_per_batch": 2, "lora_target_modules": "all"}


def test_two_adapters_over_three_versions_across_sleep(tmp_path):
    base = tiny("qwen3", 0, head_dim=64)
    with Server(saved(base, tmp_path), **test_gpu.COMMON | SLOTS) as server:
        base.to(test_gpu.COMMON["device"])
        adapters.two_adapters_over_three_versions(base, server.url, partial(ask, server), ranks=1)
