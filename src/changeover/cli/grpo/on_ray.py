"""`--ray`: the same loop, with each trainer rank and each engine replica in an actor."""

import contextlib
import queue
import socket
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import msgspec
import ray
import torch
import torch.distributed as dist

from changeover.cli.grpo import engines
from changeover.cli.grpo.job import Job, Spans, Status, Step
from changeover.cli.ranks import Rank
from changeover.control.address import join
from changeover.engines.local import Completion
from changeover.errors import ChangeoverError, TimedOutError
from changeover.frameworks.ray.actors import Actor, Died
from changeover.frameworks.ray.engine import Hosted, RayEngine
from changeover.frameworks.ray.placement import Placement, cluster, placed

Event = Status | Step | Spans
_POLL_SECONDS = 0.5
_CLOSING_SECONDS = 10


@contextlib.contextmanager
def launched(address: str, job: Job, ranks: int, device: str | None) -> Iterator[Iterator[Event]]:
    """The ranks' events. Leaving the block ends every actor."""
    with cluster(address), placed(ranks, job.tp, job.separate, device, min(job.timeout, 300)) as placement:
        try:
            yield _events(placement, job)
        finally:  # an engine that is killed leaves its temporary folder
            closing = [actor.start("close") for actor in placement.engines]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)


def _events(placement: Placement, job: Job) -> Iterator[Event]:
    trainers, first = placement.trainers, placement.trainers[0]
    places = (f"{actor.name.lower()} on {actor.ip}" for actor in trainers + placement.engines)
    yield Status("Starting " + ", ".join(places))
    made = [actor.handle.make.remote(f"{__name__}:TrainerProcess") for actor in trainers]
    for actor, future in zip(trainers, made, strict=True):
        actor.result(future, job.timeout)
    port = first.result(first.start("listen", first.ip), job.timeout)
    runs = {actor.start("run", rank, placement, port, job): actor for rank, actor in enumerate(trainers)}
    reports = {actor.start("take"): actor for actor in trainers}
    heard = time.monotonic()
    while reports:
        for future in ray.wait([*runs, *reports], timeout=_POLL_SECONDS)[0]:
            if future in runs:
                _finish(runs.pop(future), future, runs)
                continue
            actor = reports.pop(future)
            if (event := actor.result(future, job.timeout)) is not None:
                heard, reports[actor.start("take")] = time.monotonic(), actor
                yield event
        if time.monotonic() - heard > job.timeout:
            raise TimedOutError(
                f"The trainer made no progress for {job.timeout:g} s. If it is just slow, raise --timeout."
            )


def _finish(actor: Actor, future: Any, others: dict[Any, Actor]) -> None:
    """A rank that dies breaks its peers' collectives, and their complaints can come first."""
    try:
        actor.result(future, 1)
    except ChangeoverError:
        for other in ray.wait(list(others), num_returns=len(others), timeout=1)[0] if others else ():
            try:
                others[other].result(other, 1)
            except Died:
                raise
            except ChangeoverError:
                pass
        raise


class TrainerProcess:
    """`run` and `take` are called on two threads."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[msgspec.Struct | None] = queue.SimpleQueue()
        self._listener: int | None = None

    def listen(self, ip: str) -> int:
        """On rank 0. Torch's store would otherwise listen on every interface."""
        sock = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
        port, self._listener = sock.getsockname()[1], sock.detach()
        return int(port)

    def take(self) -> msgspec.Struct | None:
        """The next event, or None at the end. The driver keeps the deadline."""
        return self._events.get()

    def run(self, rank: int, placement: Placement, port: int, job: Job) -> None:
        from changeover.cli.grpo.loop import train

        size, ip, timeout = len(placement.trainers), placement.trainers[0].ip, timedelta(seconds=job.timeout)
        on_gpu = placement.device == "cuda"
        device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")  # each rank's own is its first
        if on_gpu:
            torch.cuda.set_device(device)
        store = dist.TCPStore(ip, port, size, rank == 0, timeout, master_listen_fd=self._listener)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        train(
            Rank(rank, size, device, self._events.put),
            job,
            lambda job, device, dtype: Fleet(placement.engines, job, device, dtype),
            join(ip, 0),
        )
        self._events.put(None)


class EngineProcess(Hosted):
    def __init__(self, job: Job, device: str, dtype: torch.dtype) -> None:
        self._generator = engines.start(job, torch.device(device), dtype)
        self.close = self._generator.close
        super().__init__(self._generator.engine)

    def generate(self, prompts: Sequence[Sequence[int]], options: dict[str, Any]) -> list[Completion]:
        return self._generator.generate(prompts, **options)


class Fleet:
    """All replicas as one Generator. They take the prompts in turn."""

    def __init__(self, actors: list[Actor], job: Job, device: torch.device, dtype: torch.dtype) -> None:
        self._actors, self._timeout = actors, job.timeout
        # SGLang draws from its job's seed alone.
        jobs = (msgspec.structs.replace(job, seed=(job.seed + n) % 2**32) for n in range(len(actors)))
        kind = f"{__name__}:EngineProcess"
        self._all(
            [a.handle.make.remote(kind, own, device.type, dtype) for a, own in zip(actors, jobs, strict=True)]
        )
        self.engine = [RayEngine(actor, job.timeout) for actor in actors]

    def generate(
        self, prompts: Sequence[Sequence[int]], *, max_new_tokens: int, temperature: float, seed: int
    ) -> list[Completion]:
        count, options = (
            min(len(self._actors), len(prompts)),
            {"max_new_tokens": max_new_tokens, "temperature": temperature},
        )
        shares = self._all(
            [
                actor.start("generate", prompts[n::count], options | {"seed": seed ^ n << 20})
                for n, actor in enumerate(self._actors[:count])
            ]
        )
        return [shares[n % count][n // count] for n in range(len(prompts))]

    def close(self) -> None:
        """The driver closes the engines, however the trainer ends."""

    def _all(self, futures: list[Any]) -> list[Any]:
        return [
            actor.result(future, self._timeout) for actor, future in zip(self._actors, futures, strict=False)
        ]
