"""The trainer's side of GRPO: a model sharded with FSDP2, its update, and saving it."""

import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from changeover.cli.grpo.job import Job
from changeover.engines.local.loading import load_weights
from changeover.errors import ChangeoverError

_MAX_GRAD_NORM = 1.0
_MAX_IMPORTANCE = 2.0


class Sample(msgspec.Struct):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    """The engine's."""
    advantage: float


class Update(NamedTuple):
    logprob_gap: float
    grad_norm: float


def compute_dtype(device: torch.device) -> torch.dtype:
    """Many CPUs emulate bfloat16, at a small fraction of their float32 speed."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def advantages(rewards: list[float], group_size: int) -> list[float]:
    """Each reward, standardised among the completions of the same prompt."""
    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, group_size)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten().tolist()


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)


def _with_adapters(model: Any, job: Job) -> Any:
    if job.lora is None:
        return model
    import peft  # it takes a second

    torch.manual_seed(job.seed)
    config = peft.LoraConfig(r=job.lora, lora_alpha=2 * job.lora, target_modules="all-linear")
    return peft.get_peft_model(model, config).eval()


class Policy:
    """Float32 weights and AdamW, sharded over all ranks. Every method is collective.

    Sums and gathers use plain CPU tensors: DTensor's collectives don't all work for CUDA tensors over gloo.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self._device = device
        # In evaluation mode, because dropout would make this a different policy from the one that sampled.
        self.model: Any = load_weights(job.model, job.trust_remote_code, dtype="auto").eval()
        self._trims_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        self.model = _with_adapters(self.model, job)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(param_dtype=compute_dtype(device), reduce_dtype=torch.float32)
        # Widened a layer at a time, so that no rank holds the whole model in float32. Over gloo, gathering
        # the weights a second time for the backward pass would cost more than the pass itself.
        for module in [*_layers(self.model), self.model]:
            reshard = module is not self.model and dist.get_backend() != "gloo"
            fully_shard(module.float(), mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=job.lr, weight_decay=0.0, fused=True)

    def update(self, samples: list[Sample]) -> Update:
        """One optimizer step on `samples`, which are the same on every rank.

        With one step for each rollout, PPO's ratio is 1 and its clipping has nothing to do. What is left is
        the engine's rounding, which a truncated importance weight corrects.
        """
        ranks, size = dist.get_world_size(), self._job.micro_batch
        tokens = sum(len(sample.tokens) for sample in samples)
        mine = samples[dist.get_rank() :: ranks]
        gap = 0.0
        for start in range(0, math.ceil(len(samples) / ranks), size):
            # A rank that has run out must still take part in FSDP's collectives.
            real = mine[start : start + size]
            batch = real or [msgspec.structs.replace(samples[0], advantage=0.0)]
            logprobs = self._logprobs(batch)
            sampled = logprobs.new_tensor([value for sample in batch for value in sample.logprobs])
            advantage = logprobs.new_tensor([sample.advantage for sample in batch for _ in sample.tokens])
            difference = logprobs.detach() - sampled
            importance = difference.exp().clamp(max=_MAX_IMPORTANCE)
            # FSDP averages gradients over ranks; this makes it the mean over all tokens.
            (-(importance * advantage * logprobs).sum() * ranks / tokens).backward()
            gap += difference.abs().sum().item() if real else 0.0
        grads = [weight.grad.to_local() for weight in self.model.parameters() if weight.grad is not None]
        totals = torch.tensor([gap, nn.utils.get_total_norm(grads).item() ** 2], dtype=torch.float64)
        dist.all_reduce(totals)
        norm = totals[1].sqrt().item()
        if not math.isfinite(norm):
            raise ChangeoverError("The gradient is not finite, so training has diverged. Lower --lr.")
        if norm > _MAX_GRAD_NORM:
            for grad in grads:
                grad.mul_(_MAX_GRAD_NORM / norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # Or the step's time would be charged to the next sync.
        return Update(logprob_gap=totals[0].item() / tokens, grad_norm=norm)

    def _logprobs(self, batch: list[Sample]) -> torch.Tensor:
        """Of every sampled token, one sample after another."""
        # Padding goes on the right, where causal attention hides it without a mask.
        rows = [torch.tensor(sample.prompt + sample.tokens[:-1]) for sample in batch]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
        first = min(len(sample.prompt) for sample in batch) - 1 if self._trims_logits else 0
        trim = {"logits_to_keep": ids.shape[1] - first} if self._trims_logits else {}
        logits = self.model(input_ids=ids, use_cache=False, **trim).logits
        places = [
            (row, len(sample.prompt) - 1 - first + offset, token)
            for row, sample in enumerate(batch)
            for offset, token in enumerate(sample.tokens)
        ]
        row, column, token = torch.tensor(places, device=self._device).unbind(1)
        scaled = logits[row, column].float() / self._job.temperature
        return -nn.functional.cross_entropy(scaled, token, reduction="none")

    def save(self, folder: str) -> None:
        """Write a checkpoint from rank 0, in float32 because bfloat16 would round small updates away."""
        first = dist.get_rank() == 0
        whole = load_weights(self._job.model, self._job.trust_remote_code, dtype="float32") if first else None
        whole = whole and _with_adapters(whole, self._job)
        for name, weight in self.model.named_parameters():
            shard = weight.detach().to_local().cpu()
            padded = shard.new_zeros(math.ceil(len(weight) / dist.get_world_size()), *shard.shape[1:])
            padded[: len(shard)] = shard
            parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
            dist.gather(padded, parts if first else None, dst=0)
            if whole is not None:
                whole.get_parameter(name).data = torch.cat(parts)[: len(weight)].clone()
        if whole is not None:
            (whole.merge_and_unload() if self._job.lora else whole).save_pretrained(folder)
