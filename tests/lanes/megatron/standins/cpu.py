"""Import this first, and Megatron-Core trains on a CPU over gloo, with no TransformerEngine.

Nothing here touches how it shards, numbers or converts weights.
"""

import contextlib
import logging
import os
import sys
import warnings
from importlib import import_module
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from tests.lanes.megatron.standins.absent import import_bridge


class OnHost(TorchFunctionMode):
    """For the places where Megatron names the device outright."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        if str((kwargs or {}).get("device")).startswith("cuda"):
            kwargs = kwargs | {"device": "cpu"}
        return function(*args, **(kwargs or {}))


class _Stream:
    def __init__(self, *arguments, **options):
        pass

    def __getattr__(self, name):
        return lambda *arguments, **options: self


def _without_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.Tensor.record_stream = lambda *arguments: None
    torch.cuda.get_rng_state = lambda *arguments: torch.get_rng_state()
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = _Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()

    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *arguments, **options: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *arguments, **options: torch.set_rng_state(state)


def _uneven_collectives():
    """Expert tensor parallelism gathers and scatters parts of different lengths, which gloo can't."""
    gather, exchange = dist.all_gather, dist.all_to_all_single

    def all_gather(outputs, own, group=None, **options):
        if all(output.shape == own.shape for output in outputs):
            return gather(outputs, own, group=group, **options)
        for source, output in enumerate(outputs):
            dist.broadcast(
                output.copy_(own) if source == group.rank() else output, group=group, group_src=source
            )
        return None

    def reduce_scatter(output, parts, group=None, **options):
        for target, part in enumerate(parts):
            dist.all_reduce(total := part.clone(), group=group)
            if target == group.rank():
                output.copy_(total)

    def all_to_all_single(output, given, output_split_sizes=None, input_split_sizes=None, **options):
        sizes = (None if s is None else list(map(int, s)) for s in (output_split_sizes, input_split_sizes))
        return exchange(output, given, *sizes, **options)

    dist.all_gather, dist.reduce_scatter, dist.all_to_all_single = (
        all_gather,
        reduce_scatter,
        all_to_all_single,
    )


def _mtp_without_transformer_engine():
    specs = megatron.core.models.gpt.gpt_layer_specs
    stock = specs.get_gpt_mtp_block_spec
    specs.get_gpt_mtp_block_spec = lambda config, spec, use_transformer_engine, **options: stock(
        config, spec, False, **options
    )


def _layers_without_transformer_engine():
    from megatron.core.transformer import dot_product_attention, mla_qk_norm_config, torch_norm

    def norm(cls, config, hidden_size, eps=1e-5, **options):  # the stock one refuses sequence parallelism
        module = torch.nn.RMSNorm(hidden_size, eps, dtype=config.params_dtype)
        module.weight.sequence_parallel = config.sequence_parallel
        return module

    attention = dot_product_attention.DotProductAttention
    build = attention.__init__

    def latent(self, *arguments, k_channels=None, v_channels=None, **options):
        build(self, *arguments, **options)
        if v_channels is not None:
            self.hidden_size_per_partition = self.num_attention_heads_per_partition * v_channels

    torch_norm.WrappedTorchNorm.__new__, attention.__init__ = staticmethod(norm), latent
    mla_qk_norm_config.QKNormConfigResolver._mla_fused_linear_or_default = lambda self, spec, name: spec


os.environ["TORCHDYNAMO_DISABLE"] = "1"
warnings.filterwarnings("ignore")
logging.disable(logging.INFO)
sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = MagicMock()  # it needs Triton
import megatron.core.models.gpt.gpt_layer_specs  # noqa: E402
import megatron.core.optimizer  # noqa: E402

import_bridge()
import_module("megatron.bridge.peft.utils").HAVE_TE = False  # it has found the empty shell
if not torch.cuda.is_available():
    _without_cuda()
_uneven_collectives()
_mtp_without_transformer_engine()
_layers_without_transformer_engine()
