"""Run a test's functions as the ranks of a trainer and an engine, each in a real process."""

import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

import changeover

context = multiprocessing.get_context("forkserver")
PRELOADED = [
    "tests.support.processes",
    "changeover.sync.sender",
    "changeover.sync.receiver",
    "changeover.kernels.table",
    "peft",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "tests.support.warm",
]
context.set_forkserver_preload(PRELOADED)


def preload(module):
    """Before the first `run`: import this once, and not on every rank."""
    context.set_forkserver_preload([*PRELOADED, module])


@dataclass
class Side:
    """`function(rank)` on `size` ranks. Several ranks share a process group, unless `grouped` is off."""

    function: object
    size: int = 1
    grouped: bool = True
    dying: int | None = None
    """A rank that gives no result."""
    hosts: object = None
    """For each rank, a host of `tests.support.hosts`."""


def _main(pickled, rank, rendezvous, pipe):
    try:
        side = cloudpickle.loads(pickled)
        os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"})
        if side.hosts:
            side.hosts[rank].enter()
        torch.set_num_threads(1)
        if side.grouped and side.size > 1:
            backend = "cpu:gloo,cuda:gloo" if torch.cuda.is_available() else "gloo"
            store = dist.FileStore(rendezvous, side.size)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=side.size, timeout=timedelta(seconds=120)
            )
        outcome = True, side.function(rank)
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(cloudpickle.dumps(outcome))
    pipe.poll(600)  # stay, as a real rank would, until the test is over
    os._exit(0)


def run(*sides, timeout=240):
    """Each side's list of results. The first exception on any rank fails the test."""
    results = [[None] * side.size for side in sides]
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory() as directory:
        try:
            for index, side in enumerate(sides):
                for rank in range(side.size):
                    ours, theirs = context.Pipe()
                    arguments = cloudpickle.dumps(side), rank, f"{directory}/{index}", theirs
                    processes.append(context.Process(target=_main, args=arguments))
                    processes[-1].start()
                    theirs.close()
                    pipes[ours] = index, rank
            waiting = {pipe for pipe, (index, rank) in pipes.items() if rank != sides[index].dying}
            deadline = time.monotonic() + timeout
            while waiting:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"no result from (side, rank) {[pipes[pipe] for pipe in waiting]}"
                for pipe in ready:
                    waiting.remove(pipe)
                    index, rank = pipes[pipe]
                    try:
                        ok, results[index][rank] = cloudpickle.loads(pipe.recv_bytes())
                    except (EOFError, ConnectionError):
                        ok, results[index][rank] = False, "died"
                    assert ok, f"side {index}, rank {rank}:\n{results[index][rank]}"
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join(30)
    return results


def barrier(parties):
    """One that the functions of different sides can share. Each `wait` has a new name."""
    directory = tempfile.TemporaryDirectory()
    _kept.append(directory)
    path = directory.name

    def meet(name):
        open(f"{path}/{name} {os.getpid()}", "w").close()
        deadline = time.monotonic() + 120
        while sum(file.rpartition(" ")[0] == str(name) for file in os.listdir(path)) < parties:
            assert time.monotonic() < deadline, f"nobody came to {name}"
            time.sleep(0.002)

    return meet


_kept = []


@contextmanager
def fails(*parts):
    """The block raises a ChangeoverError whose message has all these parts."""
    try:
        yield
    except changeover.ChangeoverError as error:
        assert all(part in str(error) for part in parts), f"{parts} are not all in: {error}"
    else:
        raise AssertionError(f"no error; expected one with {parts}")
