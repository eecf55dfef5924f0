"""Lets verl train on a CPU. verl imports this in each process, as one of VERL_USE_EXTERNAL_MODULES.

Nothing here touches how verl syncs, or when it asks for a move.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import sys

import psutil
import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform

DEVICE = "cpu:0"
"""What the "GPU" is called where verl must tell it from the host, which it calls "cpu"."""


def _nothing(*arguments, **options):
    return 0


class _DeviceModule:
    __isabstractmethod__ = False
    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    def mem_get_info(self, *arguments):
        return 1 << 30, 1 << 30

    def get_device_name(self, *arguments):
        return "CPU"

    def __getattr__(self, name):
        return getattr(torch.cpu, name, _nothing)


@PlatformRegistry.register(platform="cpu")
class _Platform(PlatformCUDA):
    device_name = vendor_name = "cpu"
    device_module = _DeviceModule()
    set_device = synchronize = empty_cache = set_allocator_settings = manual_seed = manual_seed_all = _nothing
    is_platform_available = is_ipc_supported = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, message):
        return contextlib.nullcontext()


def after_import(name):
    def register(patch):
        class Finder:
            def find_spec(self, wanted, path, target=None):
                if wanted != name:
                    return None
                sys.meta_path.remove(self)
                spec = importlib.util.find_spec(name)
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (execute(module), patch(module))
                return spec

        sys.meta_path.insert(0, Finder())

    return register


@after_import("verl.workers.engine.base")
def _contexts_name_the_device(module):
    module.get_device_name = lambda: DEVICE


def tells_device_from_host(module, engine):
    stock, name = engine.to, module.get_device_name

    def to(self, device, *arguments, **options):
        module.get_device_name = lambda: DEVICE
        try:
            stock(self, device, *arguments, **options)
        finally:
            module.get_device_name = name

    engine.to = to


@after_import("verl.workers.engine.fsdp.transformer_impl")
def _fsdp(module):
    tells_device_from_host(module, module.FSDPEngine)
    # FSDP1 takes a model on the CPU for one that hasn't been moved to its GPU yet.
    torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states = _nothing


@after_import("verl.utils.fsdp_utils")
def _fsdp1_loads_to_a_numbered_device(module):
    load = module.load_fsdp_model_to_gpu

    def numbered(model):
        name = module.get_device_id
        module.get_device_id = _nothing if module.fsdp_version(model) == 1 else name
        try:
            load(model)
        finally:
            module.get_device_id = name

    module.load_fsdp_model_to_gpu = numbered
    handle = torch.distributed.fsdp._flat_param.FlatParamHandle
    move = handle.flat_param_to  # to "cpu:0" it would copy a parameter that is there already
    handle.flat_param_to = lambda self, device, **options: move(self, device.type, **options)


@after_import("verl.utils.model")
def _critic_without_flash_attention(module):
    from transformers import AutoModelForTokenClassification as Critic

    load = Critic.from_pretrained
    Critic.from_pretrained = lambda **options: load(**options | {"attn_implementation": "sdpa"})


@after_import("changeover.frameworks.verl.offload")
def _room_in_every_other_rollout(module):
    turns = itertools.cycle([False, True])
    module.has_room = lambda engine_bytes: next(turns)


def _over_gloo(start, backend=None, **options):
    start("gloo", **options)  # verl asks for "cpu:gloo,cpu:gloo"


torch.distributed.init_process_group = functools.partial(_over_gloo, torch.distributed.init_process_group)
torch.Tensor.pin_memory = lambda tensor: tensor
set_platform(_Platform())
# Or SGLang would look for its own address by opening a socket to a public one.
os.environ["SGLANG_HOST_IP"] = psutil.net_if_addrs()[os.environ["GLOO_SOCKET_IFNAME"]][0].address
if os.environ.get("STANDINS_MEGATRON") and "RANK" in os.environ:
    import megatron_in_verl  # noqa: F401
