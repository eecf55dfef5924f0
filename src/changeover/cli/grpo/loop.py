"""The GRPO loop, as each trainer rank runs it. Rank 0 also holds the engine and scores what it writes."""

import contextlib
import statistics

import msgspec
import torch
import torch.distributed as dist
import transformers

import changeover
from changeover.cli.grpo import engines
from changeover.cli.grpo.job import Job, Spans, Status, Step
from changeover.cli.grpo.policy import Policy, Sample, advantages, compute_dtype
from changeover.cli.grpo.rollouts import Ahead, InTurns
from changeover.cli.grpo.task import Task
from changeover.cli.ranks import Rank
from changeover.engines.local import Completion, LocalEngine
from changeover.errors import ChangeoverError, describe
from changeover.sync.report import Phase
from changeover.sync.timeline import Timeline


def train(rank: Rank, job: Job, start: engines.Start = engines.start, address: str | None = None) -> None:
    """`start` runs on rank 0. Ranks on several hosts need an `address` for their link."""

    def announce(text: str) -> None:
        if rank.index == 0:
            rank.report(Status(text))

    transformers.logging.disable_progress_bar()
    with contextlib.ExitStack() as stack:
        task = generator = None
        if rank.index == 0:
            announce("Reading the tokenizer and the prompts")
            task = Task(job)
        # Without this wait, other ranks would meet a bad --model first, and explain it less well.
        dist.all_reduce(torch.zeros(1))
        if rank.index == 0:
            announce("Loading the engine")
            generator = start(job, rank.device, compute_dtype(rank.device))
            stack.callback(generator.close)
        # An engine sizes itself from the memory that is free as it starts, and SGLang stops if its GPUs
        # differ in that. So no rank loads the trainer meanwhile.
        dist.all_reduce(torch.zeros(1))
        engine = generator and generator.engine
        announce("Loading the trainer")
        policy = Policy(job, rank.device)
        # Adapters leave little to offload, and an engine that stays awake keeps the tensors that have none.
        optimizer = None if job.lora or job.separate else policy.optimizer
        link = changeover.connect(
            policy.model,
            engine,
            optimizer=optimizer,
            timeout=job.timeout,
            address=address,
            atomic=job.staleness > 0,
        )
        stack.enter_context(link)

        def generate(step: int) -> list[Completion]:
            if not (task and generator):
                return []
            announce(f"Step {step} of {job.steps}: generating")
            return generator.generate(
                task.prompts(step),
                max_new_tokens=job.max_new_tokens,
                temperature=job.temperature,
                seed=job.seed << 32 | step,
            )

        rollouts = (Ahead if job.staleness else InTurns)(link, job, generate)
        for step in range(1, job.steps + 1):
            announce(f"Step {step} of {job.steps}: syncing")
            batch = rollouts.take(step)
            completions, report = batch.completions, batch.report
            timeline = Timeline()
            timeline.begin("score")
            rewards = task.rewards(step, completions) if task else []
            samples = _share(completions, rewards, job.group_size)
            announce(f"Step {step} of {job.steps}: training")
            timeline.begin("train")
            update = policy.update(samples)
            timeline.end()
            phases = batch.phases + timeline.phases
            if job.trace:
                rank.report(Spans(f"trainer rank {rank.index}", step, phases))
                for name, done in batch.beside.items() if rank.index == 0 else ():
                    rank.report(Spans(name, step, done))
                for index, done in _engine_phases(engine).items():
                    rank.report(Spans(f"engine rank {index}", step, done))
            if task:
                seconds = {phase.name: phase.seconds for phase in phases}
                result = Step(
                    step=step,
                    version=batch.version,
                    reward=statistics.fmean(rewards),
                    logprob_gap=update.logprob_gap,
                    grad_norm=update.grad_norm,
                    tokens=sum(len(one.tokens) for one in completions),
                    sync_seconds=batch.sync_seconds,
                    handover_seconds=sum(
                        p.seconds
                        for p in batch.phases
                        if not job.staleness and p.name not in ("sync", "rollout")
                    ),
                    generate_seconds=batch.generate_seconds,
                    reward_seconds=seconds["score"],
                    train_seconds=seconds["train"],
                    sync_bytes=report.bytes,
                    skipped_bytes=report.skipped_bytes,
                    sync_gb_per_second=report.bytes / report.seconds / 1e9,
                    routes=report.routes,
                    device=rank.device.type,
                    metrics=report.metrics(),
                )
                rank.report(result)

    if job.save is not None:
        announce("Saving")
        try:
            policy.save(job.save)
            if task:
                task.tokenizer.save_pretrained(job.save)
        except Exception as error:
            raise ChangeoverError(
                f"Can't save to {job.save}: {describe(error)}. Check its free space."
            ) from error


def _engine_phases(engine: object) -> dict[int, list[Phase]]:
    """Since the last call, by rank. Other engines' ranks report none."""
    found: dict[int, list[Phase]] = {}
    while isinstance(engine, LocalEngine) and engine._phases:
        index, phase = engine._phases.popleft()
        found.setdefault(index, []).append(phase)
    return found


def _share(completions: list[Completion], rewards: list[float], group_size: int) -> list[Sample]:
    """Rank 0's scored completions, on every rank."""
    payload = bytearray()
    if dist.get_rank() == 0:
        pairs = zip(completions, advantages(rewards, group_size), strict=True)
        samples = [Sample(one.prompt, one.tokens, one.logprobs, advantage) for one, advantage in pairs]
        payload += msgspec.msgpack.encode(samples)
    size = torch.tensor([len(payload)])
    dist.broadcast(size, src=0)
    payload = payload or bytearray(int(size))
    dist.broadcast(torch.frombuffer(payload, dtype=torch.uint8), src=0)
    return msgspec.msgpack.decode(payload, type=list[Sample])
