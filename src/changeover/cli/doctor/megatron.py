"""A trainer rank of the Megatron check: the Bridge's default layers, which are TransformerEngine's."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn

import changeover
from changeover.background import Background
from changeover.cli.doctor.sample import save_sample
from changeover.cli.doctor.systems import Exact, Setup
from changeover.cli.ranks import Rank
from changeover.errors import ChangeoverError, VerificationError, some


def check(rank: Rank, job: Setup) -> None:
    transformers.logging.disable_progress_bar()
    tp, address = min(rank.size, 2), os.path.join(job.folder, "sync")
    if rank.index == 0:
        save_sample(job.folder, tp)
    dist.all_reduce(torch.zeros(1))
    bridge, chunks, optimizer = _build(job.folder, tp, rank.size)
    loaded = load_file(os.path.join(job.folder, "model.safetensors"))
    with contextlib.ExitStack() as stack:
        sender = stack.enter_context(changeover.Sender(chunks, address, timeout=job.timeout))
        engine = _blank(loaded)
        if rank.index == 0:
            receiver = stack.enter_context(changeover.Receiver(engine, address, timeout=job.timeout))

        def sync() -> dict[str, torch.Tensor]:
            received = Background(receiver.receive) if rank.index == 0 else None
            sender.send()
            return engine.state_dict() if received and received.result(job.timeout) else {}

        _compare(sync(), loaded, "its checkpoint")
        for weight in (weight for chunk in chunks for weight in chunk.parameters()):
            weight.main_grad.fill_(1)
        optimizer.step()
        offload = changeover.Offload(chunks, optimizer, timeout=job.timeout)
        offload.sleep()
        offload.wake()
        held = sync()
        exported = bridge.export_hf_weights(chunks, cpu=True, show_progress=False)
        _compare(held, dict(exported), "Megatron-Bridge's export")
        if same := [name for name, tensor in held.items() if tensor.equal(loaded[name])]:
            raise VerificationError(
                f"an optimizer step left {some(same)} unchanged in the engine", tensors=same
            )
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


def _blank(weights: Mapping[str, torch.Tensor]) -> nn.Module:
    """A module on the host whose state dict has these names."""
    root = nn.Module()
    for name, tensor in weights.items():
        *path, leaf = name.split(".")
        module: Any = root
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        module.register_buffer(leaf, torch.zeros_like(tensor))
    return root


def _compare(held: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], what: str) -> None:
    if wrong := [name for name, tensor in held.items() if not tensor.equal(expected[name])]:
        raise VerificationError(f"what Megatron sent for {some(wrong)} differs from {what}", tensors=wrong)
