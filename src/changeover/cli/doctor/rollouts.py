"""A trainer rank of the engine check: FSDP2 hands changed weights to a real engine, and scores its output."""

import contextlib
from typing import Any

import msgspec
import torch
import torch.distributed as dist
import transformers

import changeover
from changeover.cli.doctor.sample import save_sample
from changeover.cli.doctor.systems import Gaps, Setup
from changeover.cli.grpo import engines
from changeover.cli.grpo.job import Job
from changeover.cli.grpo.policy import Policy, Sample, compute_dtype
from changeover.cli.ranks import Rank
from changeover.layout.inventory import local_of

_HAND_OVERS, _TOKENS = 3, 16
_PROMPTS = [[2 + (7 * row + 13 * column) % 200 for column in range(8)] for row in range(8)]
_CHANGE = 0.15
"""Each weight moves by about this share of itself at each step, which is far more than rounding."""


def check(rank: Rank, job: Setup) -> None:
    transformers.logging.disable_progress_bar()
    if rank.index == 0 and job.model is None:
        save_sample(job.folder, job.tp)
    dist.all_reduce(torch.zeros(1))
    # Every advantage is zero, so an update measures the gap and fills the optimizer, and moves no weight.
    grpo = Job(
        model=job.model or job.folder, trust_remote_code=job.trust_remote_code, engine=job.engine, tp=job.tp,
        timeout=job.timeout, max_new_tokens=_TOKENS, temperature=1.0, micro_batch=len(_PROMPTS), lr=1e-6,
        seed=0, steps=_HAND_OVERS, prompts=len(_PROMPTS), group_size=1, examples=[], reward=None, save=None,
    )  # fmt: skip
    with contextlib.ExitStack() as stack:
        generator = None
        if rank.index == 0:
            generator = engines.serving(grpo, rank.device, compute_dtype(rank.device))
            stack.callback(generator.close)
        engine: Any = generator and generator.engine
        samples = _shared(_generate(generator))
        if generator is not None:
            generator.make_room()
        policy = Policy(grpo, rank.device)
        fresh = policy.update(samples).logprob_gap
        link = changeover.connect(policy.model, engine, optimizer=policy.optimizer, timeout=job.timeout)
        stack.enter_context(link)
        torch.manual_seed(rank.index)
        for _ in range(_HAND_OVERS):
            for weight in policy.model.parameters():
                shard = local_of(weight).detach()
                shard.mul_(torch.empty_like(shard).normal_(1, _CHANGE))
            stale = policy.update(samples).logprob_gap
            with link.rollout(timeout=job.timeout) as report:
                samples = _generate(generator)
            samples = _shared(samples)
            gap = policy.update(samples).logprob_gap
            if rank.index == 0:
                rank.report(Gaps(gap, fresh, stale, list(report.routes), report.fallback))


def _generate(generator: engines.Generator | None) -> list[Sample]:
    if generator is None:
        return []
    completions = generator.generate(_PROMPTS, max_new_tokens=_TOKENS, temperature=1.0, seed=0)
    return [Sample(one.prompt, one.tokens, one.logprobs, 0.0) for one in completions]


def _shared(samples: list[Sample]) -> list[Sample]:
    """Rank 0's, on every rank."""
    payload = bytearray(msgspec.json.encode(samples).ljust(1 << 16))
    dist.broadcast(torch.frombuffer(payload, dtype=torch.uint8), src=0)
    return msgspec.json.decode(payload, type=list[Sample])
