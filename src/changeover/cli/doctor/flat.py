"""A trainer rank of the checks of FSDP1 and of DeepSpeed's ZeRO-3, whose private names changeover reads."""

import os
from collections.abc import Callable
from importlib import import_module, util
from typing import Any, NamedTuple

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

_ADAM: dict[str, Any] = {"lr": 0.1, "weight_decay": 1.0}
"""The decay also changes the experts that no token has chosen."""


class _Trainer(NamedTuple):
    title: str
    model: Any
    optimizer: Any
    step: Callable[[torch.Tensor], object]
    gather: Callable[[], dict[str, torch.Tensor]]


def check(rank: Rank, job: Setup) -> None:
    transformers.logging.disable_progress_bar()
    if rank.index == 0:
        save_sample(job.folder, 1)
    dist.all_reduce(torch.zeros(1))
    loaded = load_file(os.path.join(job.folder, "model.safetensors"))
    model, whole = (transformers.AutoModelForCausalLM.from_pretrained(job.folder) for _ in range(2))
    trainer = {"fsdp1": _fsdp1, "deepspeed": _deepspeed}[job.trainer](model, rank)
    with syncing(trainer.model, loaded, rank, job) as sync:
        compare(sync(), loaded, "its checkpoint")
        ids = torch.arange(32, device=rank.device)[None] + rank.index
        trainer.step(trainer.model(ids, labels=ids).loss)
        offload = changeover.Offload(trainer.model, trainer.optimizer, timeout=job.timeout)
        offload.sleep()
        offload.wake()
        held = sync()
    whole.load_state_dict(trainer.gather())
    whole.save_pretrained(folder := os.path.join(job.folder, "gathered"))
    if rank.index == 0:
        compare(held, load_file(os.path.join(folder, "model.safetensors")), "what it gathers itself")
        require_changed(held, loaded)
        rank.report(Exact(len(loaded), trainer.title))


def _fsdp1(model: Any, rank: Rank) -> _Trainer:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    layers = ModuleWrapPolicy(map(type, model.model.layers))
    sharded = FullyShardedDataParallel(model, auto_wrap_policy=layers, device_id=rank.device)
    optimizer = torch.optim.AdamW(sharded.parameters(), **_ADAM)

    def step(loss: torch.Tensor) -> None:
        loss.backward()
        optimizer.step()

    return _Trainer("FSDP1", sharded, optimizer, step, sharded.state_dict)


def _deepspeed(model: Any, rank: Rank) -> _Trainer:
    if util.find_spec("deepspeed") is None:
        raise ChangeoverError("DeepSpeed isn't in this environment. Install it.")
    os.environ.update(RANK=str(rank.index), WORLD_SIZE=str(rank.size), LOCAL_RANK=str(rank.device.index or 0))
    deepspeed = import_module("deepspeed")
    if rank.device.type == "cpu":
        vars(deepspeed.ops)["__compatible_ops__"] = {}  # or it would compile collectives of its own
    zero = {"stage": 3, "reduce_bucket_size": 1 << 20}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    adam = torch.optim.AdamW(model.parameters(), **_ADAM)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=adam, config=config)

    def gather() -> dict[str, torch.Tensor]:
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    return _Trainer("ZeRO-3", engine, optimizer, lambda loss: (engine.backward(loss), engine.step()), gather)
