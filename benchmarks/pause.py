"""An engine's pause in an atomic sync and in a blocking one: python -m benchmarks.pause --help

The trainer, the engines and the links are those of benchmarks.network. A pause lasts until the slower rank of
the replica has finished. The replicas apply in turn, since on real hosts they wouldn't share their cores.
"""

import os
import statistics
import time

import torch

import changeover
from benchmarks.network import CPU, READERS, TP, TRAINERS, group, on_hosts, prepared
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.models import Engine, ShardedTrainer

BLOCKING, PREFETCH, APPLY = "pause of a blocking sync", "prefetch, while serving", "pause with atomic=True"
COPY = "torch's copy of as many bytes"


def measure(job, folder, hosts, trainer_hosts):
    """For each replica, the seconds of each repeat: by the clock, and of its first rank's CPU."""
    address, options = f"tcp://{hosts[0].ip}:%d", {"timeout": 600, "token": os.urandom(16).hex()}

    def train(rank):
        everyone = group(folder, "everyone", rank, TRAINERS + READERS)
        trainer = ShardedTrainer(Blueprint(job), CPU, rank, TRAINERS)
        senders = [changeover.Sender(trainer.model, address % n, READERS, **options) for n in (7700, 7701)]
        for version in range(job.repeats + 1):
            trainer.train_to(version)
            for sender in senders:
                everyone.barrier().wait()
                sender.send(version)
            everyone.barrier().wait()

    def serve(number):
        replica, rank = divmod(number, TP)
        everyone = group(folder, "everyone", TRAINERS + number, TRAINERS + READERS)
        engines, own = group(folder, "engines", number, READERS), group(folder, replica, rank, TP)
        engine, found = Engine(Blueprint(job), CPU, rank, TP), {}
        plain, atomic = (
            changeover.Receiver(engine, address % port, replica=replica, atomic=port == 7701, **options)
            for port in (7700, 7701)
        )
        spare = [torch.ones_like(stack) for stack in engine.stacks]

        def timed(name, step):
            own.barrier().wait()
            start, worked = time.perf_counter(), time.process_time()
            step()
            own.barrier().wait()
            found.setdefault(name, []).append((time.perf_counter() - start, time.process_time() - worked))

        def in_turn(name, step):
            for turn in range(READERS // TP):
                engines.barrier().wait()
                if turn == replica:
                    timed(name, step)
            engines.barrier().wait()

        for version in range(job.repeats + 1):
            for name, step in ((BLOCKING, plain.receive), (PREFETCH, atomic.prefetch)):
                everyone.barrier().wait()
                timed(name, step)
            in_turn(COPY, lambda: torch._foreach_copy_([stack.data for stack in engine.stacks], spare))
            in_turn(APPLY, atomic.apply)
            if version == job.repeats:
                assert (wrong := engine.first_wrong(version)) is None, f"apply() left {wrong} wrong"
            everyone.barrier().wait()
        return found, sum(stack.nbytes for stack in engine.stacks)

    return on_hosts(train, serve, hosts, trainer_hosts)[1][::TP]


def main():
    with prepared(__doc__) as (job, folder, hosts, trainer_hosts, rate):
        replicas = measure(job, folder, hosts, trainer_hosts)
    runs = {name: [s for found, _ in replicas for s in found[name][1:]] for name in replicas[0][0]}
    print(f"{TP * replicas[0][1] / 1e6:.0f} MB into each of {len(replicas)} TP{TP} replicas; links: {rate}")
    print(f"{'':32}{'median ms':>10}{'least':>10}{'most':>10}{'CPU ms':>10}")
    medians = {}
    for name, found in runs.items():
        clock, cpu = zip(*found, strict=True)
        medians[name] = statistics.median(clock)
        figures = medians[name], min(clock), max(clock), statistics.median(cpu)
        print(f"{name:32}" + "".join(f"{1000 * figure:10.1f}" for figure in figures))
    ratio = medians[BLOCKING] / medians[APPLY]
    print(f"The atomic pause is 1/{ratio:.1f} of the blocking one. Target: under 1/20")


if __name__ == "__main__":
    main()
