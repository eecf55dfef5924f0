"""A trainer rank of the Megatron check: the Bridge's default layers, which are TransformerEngine's."""

import os
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import changeover
from changeover.cli.doctor.comparison import compare, require_changed, syncing
from changeover.cli.doctor.sample import save_sample
from changeover.cli.doctor.systems import Exact, Setup
from changeover.cli.ranks import Rank
from changeover.errors import ChangeoverError


def check(rank: Rank, job: Setup) -> None:
    transformers.logging.disable_progress_bar()
    tp = min(rank.size, 2)
    if rank.index == 0:
        save_sample(job.folder, tp)
    dist.all_reduce(torch.zeros(1))
    bridge, chunks, optimizer = _build(job.folder, tp, rank.size)
    loaded = load_file(os.path.join(job.folder, "model.safetensors"))
    with syncing(chunks, loaded, rank, job) as sync:
        compare(sync(), loaded, "its checkpoint")
        for weight in (weight for chunk in chunks for weight in chunk.parameters()):
            weight.main_grad.fill_(1)
        optimizer.step()
        offload = changeover.Offload(chunks, optimizer, timeout=job.timeout)
        offload.sleep()
        offload.wake()
        held = sync()
        exported = bridge.export_hf_weights(chunks, cpu=True, show_progress=False)
        compare(held, dict(exported), "Megatron-Bridge's export")
        require_changed(held, loaded)
    if rank.index == 0:
        fused = any(type(module).__name__.startswith("TE") for module in chunks[0].modules())
        rank.report(Exact(len(loaded), "TransformerEngine's layers" if fused else "Megatron's own layers"))


def _build(folder: str, tp: int, ep: int) -> tuple[Any, list[Any], Any]:
    try:
        from megatron.bridge import AutoBridge
        from megatron.core.distributed import DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    except ImportError as error:
        raise ChangeoverError(f"Megatron can't be imported ({error}). Install Megatron-Bridge.") from None

    bridge = AutoBridge.from_hf_pretrained(folder)
    provider = bridge.to_megatron_provider()
    provider.tensor_model_parallel_size, provider.sequence_parallel = tp, tp > 1
    provider.expert_model_parallel_size, provider.expert_tensor_parallel_size = ep, 1
    provider.gradient_accumulation_fusion = False  # it needs Apex, and no backward pass is run
    provider.finalize()
    provider.initialize_model_parallel(seed=0)
    replication = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    chunks = provider.provide_distributed_model(ddp_config=replication)
    settings = OptimizerConfig(
        lr=0.1, clip_grad=0.0, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    return bridge, chunks, get_megatron_optimizer(settings, chunks)
