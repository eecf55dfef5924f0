"""Where each step's completions come from: in turns with training, or ahead of it. All ranks make the
calls."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import changeover
from changeover.background import Background
from changeover.cli.grpo.job import Job
from changeover.engines.local import Completion
from changeover.errors import TimedOutError
from changeover.sync.link import Link
from changeover.sync.report import Phase
from changeover.sync.timeline import Timeline

Generate = Callable[[int], list[Completion]]
"""A step's completions. Only rank 0 has any."""


class Batch(NamedTuple):
    completions: list[Completion]
    version: int
    """The oldest that generated any of their tokens."""
    report: changeover.Report
    """Of the last sync that has ended."""
    sync_seconds: float
    """For which that held the trainer up."""
    generate_seconds: float
    phases: list[Phase]
    beside: dict[str, list[Phase]]
    """What other threads have done meanwhile."""


class InTurns:
    def __init__(self, link: Link, job: Job, generate: Generate) -> None:
        self._link, self._job, self._generate = link, job, generate

    def take(self, step: int) -> Batch:
        with self._link.rollout(timeout=self._job.timeout, version=step) as report:
            completions = self._generate(step)
        (seconds,) = (phase.seconds for phase in report.phases if phase.name == "rollout")
        return Batch(completions, step, report, report.seconds, seconds, report.phases, {})


class Ahead:
    """A thread generates step k's completions as soon as the engines serve version k - staleness, which is
    the weights that the trainer had at the start of that step. Syncs run in the background too."""

    def __init__(self, link: Link, job: Job, generate: Generate) -> None:
        self._link, self._job, self._generate = link, job, generate
        self._report = link.sync(version=1)
        self._pending: Future[changeover.Report] | None = None
        self._syncs: queue.SimpleQueue[Future[changeover.Report]] = queue.SimpleQueue()
        self._batches: queue.SimpleQueue[tuple[list[Completion], list[Phase]] | None] = queue.SimpleQueue()
        self._sampler = Background(self._sample)
        self._sampler.add_done_callback(lambda _: self._batches.put(None))

    def take(self, step: int) -> Batch:
        timeline, start, beside = Timeline(), time.perf_counter(), {}
        if step > 1:
            timeline.begin("capture")
            if self._pending is not None:
                self._report = self._pending.result()
                beside["sync"] = self._report.phases
            self._pending = self._link.sync(version=step, wait=False)
            self._syncs.put(self._pending)
        held = time.perf_counter() - start
        timeline.begin("wait")
        if (taken := self._batches.get()) is None:  # the sampler's own waits all have deadlines
            raise self._sampler.exception() or AssertionError
        timeline.end()
        completions, beside["sampler"] = taken
        oldest = min((min(one.versions, default=one.version) for one in completions), default=step)
        if step - oldest > self._job.staleness:
            raise TimedOutError(f"An engine was still on version {oldest} at step {step}. Raise --timeout.")
        return Batch(completions, oldest, self._report, held, taken[1][0].seconds, timeline.phases, beside)

    def _sample(self) -> None:
        for step in range(1, self._job.steps + 1):
            if step - self._job.staleness > 1:
                self._syncs.get(timeout=3 * self._job.timeout).result()
            timeline = Timeline()
            timeline.begin("generate")
            completions = self._generate(step)
            timeline.end()
            self._batches.put((completions, timeline.phases))
