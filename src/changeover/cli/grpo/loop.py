"""The GRPO loop, as each trainer rank runs it. Rank 0 also holds the engine and scores what it writes."""

import contextlib
import statistics
from typing import Any

import msgspec
import torch
import torch.distributed as dist
import transformers

import changeover
from changeover.cli.grpo import engines
from changeover.cli.grpo.job import Example, Job, Spans, Status, Step
from changeover.cli.grpo.policy import Policy, Sample, advantages, compute_dtype
from changeover.cli.grpo.rewards import load_reward, score
from changeover.cli.ranks import Rank
from changeover.engines.local import Completion, LocalEngine
from changeover.engines.local.config import context_length
from changeover.engines.local.loading import load_config, load_tokenizer
from changeover.errors import ChangeoverError, describe
from changeover.sync.report import Phase
from changeover.sync.timeline import Timeline


class Task:
    """The prompts and their rewards. Everything that can be wrong with them is found before a model loads."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reward = load_reward(job.reward)
        self._context = context_length(load_config(job.model, job.trust_remote_code))
        try:
            self.tokenizer = load_tokenizer(job.model, job.trust_remote_code)
        except ChangeoverError as error:
            raise ChangeoverError(f"{error}. Save one beside the model.") from error
        self._shown: set[tuple[str, ...]] = set()
        self._prompts = [self._encode(example) for example in job.examples]

    def _encode(self, example: Example) -> list[int]:
        prompt: Any = msgspec.to_builtins(example.prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.tokenizer.chat_template:
            self._require_shown(tuple(message["role"] for message in messages), example.where)
            text = self._render(messages, example.where)
            tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        else:
            tokens = self.tokenizer.encode("\n".join(message["content"] for message in messages))
        if self._context is not None and len(tokens) + self._job.max_new_tokens > self._context:
            raise ChangeoverError(
                f"{example.where}: {len(tokens)} prompt tokens and {self._job.max_new_tokens} new ones pass "
                f"the model's limit of {self._context}. Shorten the prompt or lower --max-new-tokens."
            )
        return tokens

    def _render(self, messages: list[dict[str, str]], where: str) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:
            raise ChangeoverError(
                f"{where}: the model's chat template refuses these messages ({describe(error)})."
            ) from error

    def _require_shown(self, roles: tuple[str, ...], where: str) -> None:
        """Templates skip roles that they don't know. They also edit contents, so marks stand in."""
        if roles in self._shown:
            return
        marked = [{"role": role, "content": f"(message {n})"} for n, role in enumerate(roles, start=1)]
        text = self._render(marked, where)
        for number, message in enumerate(marked, start=1):
            if message["content"] not in text:
                raise ChangeoverError(
                    f"{where}: the model's chat template leaves out message {number}, whose role is "
                    f"{message['role']!r:.40}. Give it a role that the template knows, such as 'user'."
                )
        self._shown.add(roles)

    def _indices(self, step: int) -> list[int]:
        chosen = range((step - 1) * self._job.prompts, step * self._job.prompts)
        return [index % len(self._prompts) for index in chosen for _ in range(self._job.group_size)]

    def prompts(self, step: int) -> list[list[int]]:
        return [self._prompts[index] for index in self._indices(step)]

    def rewards(self, step: int, completions: list[Completion]) -> list[float]:
        pairs = zip(completions, self._indices(step), strict=True)
        texts = ((self.tokenizer.decode(one.tokens, skip_special_tokens=True), index) for one, index in pairs)
        return [score(self._reward, text, self._job.examples[index]) for text, index in texts]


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
            policy.model, engine, optimizer=optimizer, timeout=job.timeout, address=address
        )
        stack.enter_context(link)

        for step in range(1, job.steps + 1):
            completions: list[Completion] = []
            announce(f"Step {step} of {job.steps}: syncing")
            with link.rollout(timeout=job.timeout) as report:
                announce(f"Step {step} of {job.steps}: generating")
                if task and generator:
                    completions = generator.generate(
                        task.prompts(step),
                        max_new_tokens=job.max_new_tokens,
                        temperature=job.temperature,
                        seed=job.seed << 32 | step,
                    )
            timeline = Timeline()
            timeline.begin("score")
            rewards = task.rewards(step, completions) if task else []
            samples = _share(completions, rewards, job.group_size)
            announce(f"Step {step} of {job.steps}: training")
            timeline.begin("train")
            update = policy.update(samples)
            timeline.end()
            phases = report.phases + timeline.phases
            if job.trace:
                rank.report(Spans(f"trainer rank {rank.index}", step, phases))
                for index, done in _engine_phases(engine).items():
                    rank.report(Spans(f"engine rank {index}", step, done))
            if task:
                seconds = {phase.name: phase.seconds for phase in phases}
                result = Step(
                    step=step,
                    version=report.version,
                    reward=statistics.fmean(rewards),
                    logprob_gap=update.logprob_gap,
                    grad_norm=update.grad_norm,
                    tokens=sum(len(one.tokens) for one in completions),
                    sync_seconds=report.seconds,
                    handover_seconds=sum(
                        p.seconds for p in report.phases if p.name not in ("sync", "rollout")
                    ),
                    generate_seconds=seconds["rollout"],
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
