"""With this folder on PYTHONPATH, vLLM's CUDA wheel runs on a CPU, in every process that it starts."""

import os
import sys
from importlib.machinery import PathFinder

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    TQDM_DISABLE="1",
    TORCHDYNAMO_DISABLE="1",  # even an eager engine would compile parts of its sampler
    # Without these vLLM reports usage, and finds its own address by opening a socket to a public one.
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

_COMPRESSED = "vllm.model_executor.layers.quantization.compressed_tensors"
_EXPERTS = f"{_COMPRESSED}.compressed_tensors_moe.compressed_tensors_moe"
_AFTER_IMPORT = {
    "vllm": ("cpu_platform", "prepare_torch"),
    "vllm.platforms": ("cpu_platform", "choose_cpu"),
    "vllm._custom_ops": ("cpu_kernels", "install"),
    "vllm._cpu_ops": ("cpu_kernels", "install"),
    "vllm.model_executor.layers.quantization.fp8": ("cpu_fp8", "install"),
    f"{_COMPRESSED}.compressed_tensors": ("cpu_compressed", "install"),
    f"{_EXPERTS}_wna16": ("cpu_compressed", "install_int4_experts"),
    f"{_EXPERTS}_wna16_marlin": ("cpu_compressed", "install_int4_experts"),
    f"{_EXPERTS}_w8a8_fp8": ("cpu_compressed", "install_fp8_experts"),
    "vllm.utils.system_utils": ("cpu_platform", "fork_when_safe"),
    "vllm.distributed.device_communicators.shm_broadcast": ("cpu_platform", "wait_without_spinning"),
    "vllm.distributed.device_communicators.cpu_communicator": ("cpu_collectives", "install"),
    "vllm.model_executor.models.registry": ("cpu_platform", "inspect_in_process"),
    "vllm.model_executor.custom_op": ("cpu_platform", "prefer_native"),
    "vllm.v1.worker.cpu_model_runner": ("cpu_platform", "adjust_warm_up"),
    "vllm.v1.worker.cpu.standalone_model_runner": ("cpu_runner", "install"),
    "vllm.utils.cpu_triton_utils": ("cpu_drafts", "install"),
    "vllm.v1.sample.rejection_sampler": ("cpu_drafts", "verify_at_random"),
    "vllm.platforms.cpu": ("cpu_platform", "describe_cpu"),
    "vllm.lora.ops.torch_ops.lora_ops": ("cpu_lora", "install"),
    "vllm.v1.worker.cpu_worker": ("cpu_sleep", "install"),
}


class _Patcher:
    """Processes that never import vLLM pay nothing."""

    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in _AFTER_IMPORT else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            file, function = _AFTER_IMPORT[name]
            getattr(__import__(file), function)(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _Patcher)
