"""What each trainer rank and each engine rank of the bench runs. They keep in step through a file."""

import gc
import importlib
import itertools
import os
import platform
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.job import Job, Result
from changeover.cli.bench.methods import TIMEOUT, Method
from changeover.cli.bench.models import Engine, PlainTrainer, ShardedTrainer
from changeover.cli.ranks import Rank
from changeover.memory.devices import identify
from changeover.sync.report import Report

_FLOOR_BYTES = {"cuda": 2 << 30, "cpu": 1 << 30}


class _Bench:
    def __init__(self, rank: Rank, job: Job, name: str) -> None:
        self.device, self._name = rank.device, f"{name}{rank.index}"
        self.engines = [f"engine{n}" for n in range(job.engine_ranks)]
        self._everyone = self.engines + [f"trainer{n}" for n in range(job.trainer_ranks)]
        self._store = dist.FileStore(os.path.join(job.directory, "bench"), -1)
        self._store.set_timeout(timedelta(seconds=2 * TIMEOUT))
        self._meetings = itertools.count()
        module, _, function = job.methods.partition(":")
        methods: list[Method] = getattr(importlib.import_module(module), function)(job, rank.device.type)
        self.methods = [m for m in methods if not job.only or m.name.startswith(tuple(job.only))]

    def settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def meet(self, word: str = "") -> list[str]:
        """A barrier for both sides. Returns what each engine rank said."""
        self.settle()
        number = next(self._meetings)
        self._store.set(f"{number} {self._name}", word)
        self._store.wait([f"{number} {name}" for name in self._everyone])
        return [self._store.get(f"{number} {name}").decode() for name in self.engines]

    def tidy(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else 0

    def floors(self, nbytes: int) -> Iterator[float]:
        """Timings, in ms, of a plain copy on every core, scaled to `nbytes`."""
        size, on_gpu = min(nbytes, _FLOOR_BYTES[self.device.type]), self.device.type == "cuda"
        source = torch.empty(-(-size // 8), dtype=torch.int64, device=self.device).random_()
        target, threads = source.clone(), torch.get_num_threads()
        copies = 8 if on_gpu else 1  # enough in a row that launching them and waiting for them don't count
        while True:
            torch.set_num_threads(len(os.sched_getaffinity(0)))
            self.settle()
            start = time.perf_counter()
            for _ in range(copies):
                target.copy_(source)
            self.settle()
            seconds = (time.perf_counter() - start) / copies
            torch.set_num_threads(threads)
            yield 1000 * seconds * nbytes / size


def train(rank: Rank, job: Job) -> None:
    bench, where = _Bench(rank, job, "trainer"), (Blueprint(job), rank.device)
    model = ShardedTrainer(*where, rank.index, rank.size) if job.sharded else PlainTrainer(*where)
    model.train_to(0)
    bench.tidy()
    held: Counter[str] = Counter()
    for word in bench.meet():
        device, nbytes = word.split()
        held[device] += int(nbytes)
    for number, method in enumerate(bench.methods):
        samples = bench.floors(max(held.values())) if rank.index == 0 else itertools.repeat(0.0)
        # A host's memory bandwidth comes and goes, so its floor is taken beside each sync. A GPU's is
        # steady, and has no room to spare.
        if rank.device.type == "cuda":
            samples = itertools.repeat(statistics.median(itertools.islice(samples, 7)))
        floors = []
        bench.tidy()
        bench.meet()
        free, times = bench.free_bytes(), torch.zeros(job.repeats + 1, dtype=torch.float64)
        with method.sending(model, rank.index, os.path.join(job.directory, str(number))) as send:
            for repeat in range(len(times)):
                floors.append(next(samples))
                bench.meet()
                time.sleep(0.03)  # the file is polled, so give the engine time to see it too
                dist.all_reduce(torch.zeros(1))
                start = time.perf_counter()
                report = send()
                times[repeat] = 1000 * (time.perf_counter() - start)
            bench.meet()
            added = (free - bench.free_bytes()) / 2**20 if rank.device.type == "cuda" else None
            bench.meet()
            model.train_to(number + 1)
            bench.tidy()
            bench.meet()
            send()
        wrong = any(bench.meet())
        dist.all_reduce(times, dist.ReduceOp.MAX)
        first, *later = times.tolist()
        name = method.name
        if isinstance(report, Report) and not name.startswith(tuple(report.routes)):
            name += f" (fell back on {', '.join(report.routes)})"
        if rank.index == 0:
            timings = statistics.median(later), min(later), max(later), first, statistics.median(floors)
            rank.report(Result(name, *timings, added, held.total(), _describe(rank.device), not wrong))


def serve(rank: Rank, job: Job) -> None:
    bench, model = _Bench(rank, job, "engine"), Engine(Blueprint(job), rank.device, rank.index, rank.size)
    model.poison()
    model.first_wrong(0)  # loads torch's own kernels now, so that they don't count as a method's memory
    bench.tidy()
    bench.meet(f"{identify(rank.device)} {sum(stack.nbytes for stack in model.stacks)}")
    for number, method in enumerate(bench.methods):
        bench.meet()
        with method.receiving(model, rank.index, os.path.join(job.directory, str(number))) as receive:
            for _ in range(job.repeats + 1):
                bench.meet()
                receive()
            bench.meet()
            bench.meet()
            model.poison()
            bench.meet()
            receive()
        wrong = model.first_wrong(number + 1)
        bench.tidy()
        bench.meet(wrong or "")


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
