"""The stand-ins of Megatron's lane, fitted to verl's Megatron engine. Only training processes load this."""

import functools
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from verl_on_cpu import after_import, tells_device_from_host

sys.path.append(str(Path(sys.prefix) / "megatron"))
# Importing the Bridge ends by forgetting the packages that it was given shells for, and verl has a real one.
_datasets = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "datasets"}
from tests.lanes.megatron.standins.cpu import OnHost  # noqa: E402
from tests.lanes.megatron.trainers import UNFUSED, local_layers  # noqa: E402

sys.modules.update(_datasets)


def _without_the_training_loop():
    """verl takes one class from the Bridge's configuration, which would import all its data loaders."""
    from megatron.core.distributed import DistributedDataParallelConfig as Stock

    class DistributedDataParallelConfig(Stock):
        finalize = Stock.__post_init__

    shell = SimpleNamespace(DistributedDataParallelConfig=DistributedDataParallelConfig)
    sys.modules["megatron.bridge.training.config"] = shell


def _mimo_with_plain_norms():
    """The Bridge knows the norms of MiMo's MTP layer only by their names under TransformerEngine."""
    from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
    from megatron.bridge.models.conversion.param_mapping import AutoMapping
    from megatron.bridge.models.mimo.mimo_bridge import MimoBridge

    names = {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"}
    stock, more = (
        MimoBridge.mapping_registry,
        [
            AutoMapping(f"mtp.layers.*.mtp_model_layer.{ours}.weight", f"model.mtp_layers.*.{theirs}.weight")
            for ours, theirs in names.items()
        ],
    )
    MimoBridge.mapping_registry = lambda self: MegatronMappingRegistry(*stock(self).mappings, *more)


class _NothingPinned(OnHost):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return super().__torch_function__(function, types, args, kwargs)


def _on_host(method):
    @functools.wraps(method)
    def run(*arguments, **options):
        with _NothingPinned():
            return method(*arguments, **options)

    return run


@after_import("verl.workers.engine.megatron.transformer_impl")
def _engine(module):
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.core import tensor_parallel
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    _without_the_training_loop()
    _mimo_with_plain_norms()
    finalize, attend = GPTModelProvider.finalize, DotProductAttention.forward

    def without_transformer_engine(provider):
        vars(provider).update(dict.fromkeys(UNFUSED.split(), False), parallel_output=True)
        provider.transformer_layer_spec, provider.use_cpu_initialization = local_layers, True
        finalize(provider)

    def causal(self, query, key, value, attention_mask, *arguments, **options):
        """verl's mask is in TransformerEngine's form, and hides only padding at the end."""
        future = torch.ones(1, 1, len(query), len(query), dtype=torch.bool).triu(1)
        return attend(self, query, key, value, future, *arguments, **options)

    GPTModelProvider.finalize, DotProductAttention.forward = without_transformer_engine, causal
    module.set_random_seed = tensor_parallel.model_parallel_cuda_manual_seed
    # It frees a reference's tensors after `.to("cpu")`, which here makes no copy.
    sys.modules["verl.utils.megatron_utils"]._can_safely_resize_storage = lambda tensor: False
    engine = module.MegatronEngine
    tells_device_from_host(module, engine)
    for name in ("__init__", "initialize", "to", "forward_backward_batch", "optimizer_step"):
        setattr(engine, name, _on_host(getattr(engine, name)))
