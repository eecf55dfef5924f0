"""The rounds of `benchmarks.faults --atomic`: faults on the trainer's side of an atomic link, or in transit.

Two trainer ranks each hold one TP2 engine. Over a network, each of the four has a namespace of its own.
The engines are never restarted, and end the run if they would ever refuse a request or serve a wrong byte.
"""

import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import changeover
from benchmarks.tripwire import Tripwire
from benchmarks.watched_engine import Remote, serve, weights_of
from changeover.control.frames import FrameSocket
from changeover.deltas import sources
from changeover.transports.communicator import Communicator
from tests.support.hosts import Cluster
from tests.support.processes import context
from tests.support.weights import overwrite, poison

TIMEOUT, PATIENCE, PORT = 1, 90, 7800
ANYWHERE = ("kill", "stop", "flip in the snapshot", "flip in a message")
FAULTS = {
    "network": ("kill", "stop", "cut", "cut", "flip on the wire", *ANYWHERE),
    "delta": ("kill", "cut", "cut", "flip in a patch", "flip in a patch", *ANYWHERE),
}


class Flipper:
    """Flips one random bit of the snapshot at once, or of the next thing of a kind that is sent."""

    def __init__(self, rng):
        self._rng, self.due, self.done = rng, None, False
        write, start, encode = FrameSocket.write, Communicator.start, sources.encode

        def damaged_write(sock, data, *rest):
            if self._take("flip in a message"):
                self.flip(data := bytearray(data))
            write(sock, bytes(data), *rest)

        def damaged_start(group, transfers):
            if self._take("flip on the wire"):
                self.flip(rng.choice(transfers).tensor)
            return start(group, transfers)

        def damaged_encode(changes):
            data = bytearray((yield from encode(changes)))
            if self._take("flip in a patch"):
                self.flip(data)
            return bytes(data)

        FrameSocket.write, Communicator.start, sources.encode = damaged_write, damaged_start, damaged_encode

    def flip(self, memory):
        memory[self._rng.randrange(len(memory))] ^= 1 << self._rng.randrange(8)
        self.done = True

    def _take(self, kind):
        if due := self.due == kind:
            self.due = None
        return due


def train(pipe, rank, hosts, route, rendezvous, seed):
    hosts[rank].enter()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    store, limit = dist.FileStore(rendezvous, 2), timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
    mesh, flipper = init_device_mesh("cpu", (2,)), Flipper(random.Random(seed))

    def shards(version):
        wholes = weights_of(version, route == "delta")
        own = {name: whole.chunk(2)[rank].clone() for name, whole in wholes.items()}
        return {name: DTensor.from_local(shard, mesh, [Shard(0)]) for name, shard in own.items()}

    def trip(fault):
        if fault == "flip in the snapshot":
            if link._steps.sender._has_snapshot:
                flipper.flip(next(iter(link._steps.sender._rank._model.model.values())).data)
        elif fault.startswith("flip"):
            flipper.due = fault
        else:
            pipe.send("here")
            pipe.poll(PATIENCE) and pipe.recv()

    wire, weights = Tripwire(trip), shards(0)
    engine = Remote(f"engine {rank}", (hosts[2 + rank].ip, PORT + rank), wire.point)
    options = {"timeout": TIMEOUT, "staging_bytes": 16384} | (
        {"delta": True} if route == "delta" else {"route": route}
    )
    link = changeover.connect(weights, engine, atomic=True, address=f"tcp://{hosts[0].ip}:0", **options)
    pipe.send(None)
    while pipe.poll(10 * PATIENCE):
        version, blocking, wire.armed = pipe.recv()
        wire.passed, flipper.done, behind = 0, False, None
        overwrite(weights, shards(version))
        try:
            report = link.sync(version, wait=blocking)
            poison(weights)
            behind, error = (report if blocking else report.result(PATIENCE)).behind, None
        except changeover.ChangeoverError as caught:
            error = repr(caught)
        wire.armed = flipper.due = None
        pipe.send((error, behind, wire.passed, flipper.done))


def heard(pipe, who):
    assert pipe.poll(PATIENCE), f"{who} hangs"
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        raise AssertionError(f"{who} has failed; its traceback is above") from None


def spawn(target, *arguments):
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs, *arguments))
    process.start()
    theirs.close()
    return process, ours


def end(workers):
    while workers:
        process, _ = workers.pop()
        process.kill()
        process.join(PATIENCE)


class Job:
    def __init__(self, folder, cluster, route, rng):
        self._folder, self._route, self._rng, self._cable = folder, route, rng, cluster.cable()
        self._hosts = cluster.hosts if route in FAULTS else 4 * cluster.hosts[:1]
        self.trainers, self.version, self.serving, self.points = [], 0, [0, 0], [0, 0]
        self.engines = [spawn(serve, self._hosts[2 + n], PORT + n, route == "delta") for n in range(2)]
        for n, (_, pipe) in enumerate(self.engines):
            heard(pipe, f"engine {n}")

    def restart(self):
        end(self.trainers)
        shared = self._hosts, self._route, f"{self._folder}/{time.monotonic_ns()}", self._rng.random()
        self.trainers += [spawn(train, rank, *shared) for rank in range(2)]
        for rank, (_, pipe) in enumerate(self.trainers):
            heard(pipe, f"trainer rank {rank}")

    def sync(self, victim=None, trap=None):
        """Whether it succeeded, and whether the fault came about."""
        self.version += 1
        blocking, answers, struck = self._rng.random() < 0.3, {}, False
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self.trainers)}
        for pipe, rank in waiting.items():
            pipe.send((self.version, blocking, trap if rank == victim else None))
        while waiting:
            ready = wait(waiting, PATIENCE)
            assert ready, f"trainer rank {[*waiting.values()]} hangs after {trap} on rank {victim}"
            if (answer := heard(ready[0], f"trainer rank {waiting[ready[0]]}")) != "here":
                answers[waiting.pop(ready[0])] = answer
                continue
            struck = True
            self._strike(victim, trap[1])
            if trap[1] == "kill":
                del waiting[ready[0]]
        self._look(answers)
        if len(answers) < 2:
            self.restart()
        if whole := len(answers) == 2 and all(one[:2] == (None, ()) for one in answers.values()):
            self.points = [answers[rank][2] for rank in range(2)] if trap is None else self.points
        return whole, struck or any(one[3] for one in answers.values())

    def heal(self):
        """How many syncs it takes. A link whose ranks have lost each other has to be made anew."""
        for tries in range(1, 7):
            if self.sync()[0]:
                return tries
            if tries % 2 == 0:
                self.restart()
        raise AssertionError("no sync succeeded again")

    def _strike(self, victim, fault):
        """Most stops and cuts last longer than the timeout, and then what was held up goes on."""
        (process, pipe), host = self.trainers[victim], self._rng.randrange(4)
        seconds = self._rng.uniform(0, 2 * TIMEOUT) if self._rng.random() < 0.85 else 6 * TIMEOUT
        if fault == "kill":
            return process.kill()
        self._cable(host, False) if fault == "cut" else os.kill(process.pid, signal.SIGSTOP)
        pipe.send(None)
        time.sleep(seconds)
        return self._cable(host, True) if fault == "cut" else os.kill(process.pid, signal.SIGCONT)

    def _look(self, answers):
        """No engine goes back, and those that a sync has vouched for have its version."""
        for n, (_, pipe) in enumerate(self.engines):
            pipe.send(None)
            before, self.serving[n] = self.serving[n], heard(pipe, f"engine {n}")
            assert before <= self.serving[n] <= self.version, f"engine {n}: {before}, then {self.serving[n]}"
            for error, behind, *_ in answers.values():
                vouched = error is None and f"engine {n}" not in behind
                assert not vouched or self.serving[n] == self.version, f"engine {n} lacks {self.version}"


def endure(faults, route, seed):
    """Bring about each of these faults, and count what happened."""
    rng, counts = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as folder, Cluster(4) as cluster:
        job = Job(folder, cluster, route, rng)
        try:
            job.restart()
            job.heal()
            planning = job.points
            job.heal()
            for fault in faults:
                struck = False
                while not struck:
                    if fresh := rng.random() < 0.2:  # a new link traces and plans, so faults fall there too
                        job.restart()
                    victim = rng.randrange(2)
                    point = rng.randint(1, (planning if fresh else job.points)[victim])
                    _, struck = job.sync(victim, (point, fault))
                new = job.serving.count(job.version)
                counts.update(["faults", fault, f"{new} of 2 engines took the version"])
                counts[f"healed at try {job.heal()}"] += 1
                job.heal()  # this one doesn't plan, and so has as many points as the next
        finally:
            end(job.trainers), end(job.engines)
    return counts


def draw(rounds, route, seed):
    return random.Random(seed).choices(FAULTS.get(route, ANYWHERE), k=rounds)
