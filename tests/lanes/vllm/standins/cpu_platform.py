"""Make every machine look like the same plain CPU, and start engines quickly."""

import gc
import multiprocessing
import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch


def prepare_torch(_):
    # vLLM picks kernels by these, and only the portable ones have stand-ins.
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    # Models' files import these, which need torchvision, for their images and videos.
    for module, name in {
        "pixtral.image_processing_pixtral": "_num_image_tokens",
        "qwen2_vl.image_processing_qwen2_vl": "smart_resize",
        "qwen3_vl.video_processing_qwen3_vl": "smart_resize",
        "gemma4.image_processing_gemma4": "get_aspect_ratio_preserving_size",
    }.items():
        sys.modules[f"transformers.models.{module}"] = SimpleNamespace(**{name: None})


def choose_cpu(platforms):
    """Older releases go by the wheel's name."""
    platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}


def describe_cpu(cpu):
    platform = cpu.CpuPlatform
    platform.is_sleep_mode_available = lambda self: True  # see cpu_sleep.py
    if not hasattr(platform, "uses_standalone_cpu_model_runner"):
        return
    # On x86 these releases insist on a build of Triton for CPUs. Their runner for other CPUs needs none.
    platform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
    check = platform.check_and_update_config

    def check_and_update_config(cls, config):
        with patch("vllm.triton_utils.HAS_TRITON", True):
            check(config)

    platform.check_and_update_config = classmethod(check_and_update_config)


def fork_when_safe(system_utils):
    """On a CPU vLLM always spawns, and each of an engine's processes then imports it all again."""
    os.register_at_fork(after_in_child=gc.freeze)  # or every sleep and wake would walk all that was imported
    system_utils.get_mp_context = lambda: multiprocessing.get_context(
        "spawn" if torch.distributed.is_initialized() else "fork"
    )


def wait_without_spinning(shm_broadcast):
    """An idle worker spins for a second, on a core that the others need."""
    shm_broadcast.SpinCondition.__init__.__defaults__ = (0.002,)
    # vLLM can lose a wake-up that closely follows another, which that second of spinning hides. Before 0.27
    # the worker would then wait for ever.
    wait = shm_broadcast.SpinCondition.wait
    shm_broadcast.SpinCondition.wait = lambda self, timeout_ms=None: wait(self, min(timeout_ms or 100, 100))


def inspect_in_process(registry):
    registry._run_in_subprocess = lambda function: function()


def adjust_warm_up(cpu_model_runner):
    """A later stage gets its input's memory in a warm-up, which an eager engine on a CPU may skip."""
    runner = cpu_model_runner.CPUModelRunner
    runner._dummy_sampler_run = lambda self, hidden: (
        hidden
    )  # the kernels that accept drafts have no stand-ins
    load = runner.load_model

    def load_model(self, *args, **kwargs):
        load(self, *args, **kwargs)
        if self.parallel_config.pipeline_parallel_size > 1:
            make = self.model.make_empty_intermediate_tensors
            self.intermediate_tensors = make(self.max_num_tokens, self.dtype, self.device)

    runner.load_model = load_model


def prefer_native(custom_op):
    """vLLM has its own plain-torch form of each of these layers."""
    custom_op.CustomOp.enabled = classmethod(lambda cls: False)
