"""REINFORCE under FSDP1 or DeepSpeed's ZeRO-3, with a hand-over at each step. It rewards digits.

torchrun --nproc-per-node 2 examples/flat_trainers.py {fsdp1,deepspeed} [MODEL]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import AutoModelForCausalLM

import changeover

kind, name = [*sys.argv[1:], "HuggingFaceTB/SmolLM2-135M-Instruct"][:2]
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

if kind == "deepspeed":
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 1e7},
    }
    adam = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=adam, config=config)
    backward, step = model.backward, model.step
else:
    layers = ModuleWrapPolicy(map(type, model.model.layers))
    model = FullyShardedDataParallel(model, auto_wrap_policy=layers, device_id=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    backward, step = torch.Tensor.backward, optimizer.step

with (
    changeover.LocalEngine(
        name, device=str(device), dtype=torch.float32
    ) as engine,  # a replica for each rank
    changeover.connect(model, engine, optimizer=optimizer) as link,
):
    for number in range(3):
        with link.rollout():
            (one,) = engine.generate(["the answer is"], max_new_tokens=8, seed=10 * number + dist.get_rank())

        logits = model(torch.tensor([one.prompt + one.tokens], device=device)).logits[0]
        logprobs = logits[len(one.prompt) - 1 : -1].log_softmax(-1)[range(len(one.tokens)), one.tokens]
        backward((0.5 - sum(map(str.isdigit, one.text))) * logprobs.mean())
        step()
        model.zero_grad()
        gap = (logprobs.detach().cpu() - torch.tensor(one.logprobs)).abs().max()
        print(f"version {engine.version}: gap {gap:.1e}\n", end="", flush=True)
dist.destroy_process_group()
