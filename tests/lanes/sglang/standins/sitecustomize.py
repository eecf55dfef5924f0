"""Lets SGLang import and run without its compiled kernels. Python loads this in each of its processes."""

import ctypes
import gc
import importlib.abc
import importlib.machinery
import os
import sys
import types

ABSENT = set(os.environ.get("STANDINS_ABSENT", "sgl_kernel,torchvision").split(","))
NEED_TORCHVISION = {"sglang.srt.multimodal.token_space_mm_process.serving_processor"}


class _Missing(type):
    """Can be imported, subclassed and named in annotations, but computes nothing."""

    def __getattr__(cls, name):
        return _missing(cls.__name__, name)

    def __call__(cls, *arguments, **options):
        raise NotImplementedError(f"{cls.__name__} isn't installed in this environment")


def _missing(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Missing(f"{owner}.{name}", (), {})


def _importer():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def _absorbed_mla(module):
    """SGLang's plain-torch attention has no entry for MLA, and the default one gives wrong tokens with it."""
    module.AttentionBackendRegistry.register("torch_native", lambda *_: module.AttnForwardMethod.MLA)


def _probe(module):
    """An RPC named "probe" then runs a function of probes.py in every scheduler."""
    stock = module.Scheduler.handle_rpc_request

    def handle_rpc_request(scheduler, recv_req):
        if recv_req.method != "probe":
            return stock(scheduler, recv_req)
        import probes

        probes.run(scheduler, **recv_req.parameters)
        module.torch.distributed.barrier(scheduler.tp_cpu_group)
        return module.RpcReqOutput(success=True, message="")

    module.Scheduler.handle_rpc_request = handle_rpc_request


def _move_kv(module):
    """A kernel that an engine with a draft model warms up."""

    def move(layers, strides, targets, sources):
        for layer, stride in zip(layers.tolist(), strides.tolist(), strict=True):
            rows = [ctypes.string_at(layer + source * stride, stride) for source in sources.tolist()]
            for target, row in zip(targets.tolist(), rows, strict=True):
                ctypes.memmove(layer + target * stride, row, stride)

    module.copy_all_layer_kv_cache_cpu = move


def _no_dual_gemm(module):
    """On a GPU, its MLPs would import a CUTLASS kernel just to ask whether it fits."""
    module.is_cuda = lambda: False


def _no_jit(module):
    """On a GPU, this is the one kernel of a dense model that would need nvcc. It has a plain-torch form."""
    module.can_use_store_cache = lambda *_: False


def _idle_batches(module):
    """With data-parallel attention, a rank that has no request pads its batch with sequences this long."""
    module.TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1


def _compare_in_place(module):
    """Its weight checker takes each chunk to the GPU to compare it."""
    if not module.torch.cuda.is_available():
        module.torch.Tensor.cuda = lambda tensor: tensor


def _fp8_as_on_a_gpu(module):
    """On a CPU it would pack FP8 weights for AMX, with a kernel. On a Hopper GPU it leaves them as loaded."""
    module._is_cpu = False

    def apply(self, layer, x, bias=None):
        rows, columns = self.quant_config.weight_block_size
        scales = layer.weight_scale_inv.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        weight = layer.weight.float() * scales[: layer.weight.shape[0], : layer.weight.shape[1]]
        return module.torch.nn.functional.linear(x, weight.to(x.dtype), bias)

    module.Fp8LinearMethod.apply = apply


def _namespaces_as_hosts(module):
    """It takes ranks that share /dev/shm to share loopback too, and those in two network namespaces don't."""

    def in_the_same_node_as(pg, source_rank=0):
        found = [None] * pg.size()
        module.torch.distributed.all_gather_object(found, os.stat("/proc/self/ns/net").st_ino, pg)
        return [namespace == found[source_rank] for namespace in found]

    if os.environ.get("GLOO_SOCKET_IFNAME", "lo") != "lo":
        module.in_the_same_node_as = in_the_same_node_as


def _no_image_processors(module):
    """Older transformers registers none without torchvision."""
    if "torchvision" in ABSENT:
        module.register_image_processor = lambda *_: None


def _no_pinning(module):
    """Older releases pin the indices of the prompt's log-probabilities, which a retracted request needs."""
    torch = module.torch
    if not torch.cuda.is_available():
        module.torch = types.ModuleType("torch")
        module.torch.__getattr__ = lambda name: getattr(torch, name)
        module.torch.tensor, module.torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def _lora_without_pinning(module):
    """Its LoRA layers, and their plain-torch back end, pin their offsets and indices."""
    if not module.torch.cuda.is_available():
        module.torch.Tensor.pin_memory = lambda tensor: tensor
    _no_pinning(module)


def _drafting(function):
    return lambda module: getattr(importlib.import_module("drafting"), function)(module)


PATCHES = {
    "sglang.srt.lora.layers": _lora_without_pinning,
    "sglang.srt.lora.backend.torch_backend": _lora_without_pinning,
    "sglang.srt.models.deepseek_nextn": _drafting("install_sharing"),
    "sglang.srt.mem_cache.allocation": _drafting("install_allocation"),
    "sglang.kernels.ops.speculative.spec_tree": _drafting("install_trees"),
    "sglang.kernels.ops.speculative.eagle": _drafting("install_bonus"),
    "sglang.kernels.ops.speculative.cache_locs": _drafting("install_slots"),
    "sglang.srt.speculative.draft_utils": _drafting("install_attention"),
    "sglang.srt.layers.logits_processor": _no_pinning,
    "sglang.srt.configs.utils": _no_image_processors,
    "sglang.srt.distributed.parallel_state": _namespaces_as_hosts,
    "sglang.srt.layers.quantization.fp8": _fp8_as_on_a_gpu,
    "sglang.srt.utils.weight_checker_comparator": _compare_in_place,
    "sglang.srt.layers.attention.torch_native_backend": _idle_batches,
    "sglang.kernels.ops.kvcache.kvcache": _no_jit,
    "sglang.srt.layers.dual_gemm": _no_dual_gemm,
    "sglang.kernels.ops.kvcache.cache_move": _move_kv,
    "sglang.srt.models.deepseek_common.attention_backend_handler": _absorbed_mla,
    "sglang.srt.managers.scheduler": _probe,
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        package = name.partition(".")[0]
        # Only SGLang is deceived: transformers would go on to use a package that it found.
        if name in NEED_TORCHVISION and "torchvision" in ABSENT:
            return importlib.machinery.ModuleSpec(name, self)
        if package in ABSENT and (package in sys.modules or _importer().startswith("sglang")):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name not in PATCHES:
            return None
        if (spec := importlib.machinery.PathFinder.find_spec(name, path)) is None:
            return None  # this release has no such module
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), PATCHES[name](module))
        return spec

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel.utils":
            module.is_arch_support_pdl = lambda: False
        module.__getattr__ = lambda name: _missing(module.__name__, name)


sys.meta_path.insert(0, _Finder())
gc.set_threshold(100_000)  # collections are otherwise a fifth of the time that importing takes
