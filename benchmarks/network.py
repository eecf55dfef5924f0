"""4 FSDP2 ranks into two TP2 replicas, across network namespaces: python -m benchmarks.network --help

The floor is gloo's plain send and receive of as many bytes, between the same ranks. The peer is our
re-implementation of what RL frameworks do: gather each tensor, and broadcast buckets from rank 0.
--nixl adds that route, over TCP, and needs the extra of that name. CPU time is that of all ranks together.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import changeover
from benchmarks.peers import buckets
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.job import Job
from changeover.cli.bench.models import Engine, ShardedTrainer
from tests.support.hosts import Cluster
from tests.support.processes import Side, run

TRAINERS, READERS, TP, BUCKET_BYTES = 4, 4, 2, 64 << 20
CONFIG = {
    "model_type": "qwen2", "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16,
    "num_key_value_heads": 4, "vocab_size": 32000, "tie_word_embeddings": True,
}  # fmt: skip
CPU = torch.device("cpu")
FLOOR, PEER = "plain gloo send and receive", "gather and broadcast"
OURS = {"changeover": {"verify": False}, "changeover, verified": {}}
NIXL = {name.replace("changeover", "changeover by NIXL"): OURS[name] | {"route": "nixl"} for name in OURS}


def group(folder, name, rank, size):
    return dist.ProcessGroupGloo(dist.FileStore(f"{folder}/{name}", size), rank, size, timedelta(seconds=600))


def measure(job, folder, hosts, trainer_hosts, ours):
    address, options = f"tcp://{hosts[0].ip}:%d", {"timeout": 600, "token": os.urandom(16).hex()}
    kept = sum(stack.nbytes for stack in Engine(Blueprint(job), torch.device("meta"), 0, TP).stacks)

    def timed(everyone, steps, before, after):
        """The methods take turns, so that a slow moment of the machine falls on all of them."""
        found = {name: [] for name in steps}
        for repeat in range(job.repeats + 1):
            for name, step in steps.items():
                before(name, repeat)
                everyone.barrier().wait()
                counted = [host.traffic()[0] for host in hosts[trainer_hosts:] if everyone.rank() == 0]
                everyone.barrier().wait()
                start, used = time.perf_counter(), time.process_time()
                step()
                everyone.barrier().wait()
                seconds, used = time.perf_counter() - start, time.process_time() - used
                arrived = [host.traffic()[0] for host in hosts[trainer_hosts:] if everyone.rank() == 0]
                found[name].append((seconds, sum(arrived) - sum(counted), used))
                after(name, repeat)
        return found

    def train(rank):
        everyone = group(folder, "everyone", rank, TRAINERS + READERS)
        casting = group(folder, "broadcast", 0, 1 + READERS) if rank == 0 else None
        trainer = ShardedTrainer(Blueprint(job), CPU, rank, TRAINERS)
        share = torch.ones(kept // TRAINERS, dtype=torch.uint8)

        def send():
            for work in [everyone.send([share], TRAINERS + n, 0) for n in range(READERS)]:
                work.wait()

        def gather_and_broadcast():
            sending = None  # the next bucket is gathered meanwhile
            for batch in buckets(trainer.gathered(), BUCKET_BYTES):
                if rank == 0:
                    flat = torch.cat([tensor.flatten() for _, tensor in batch])
                    sending = (sending and sending.wait(), casting.broadcast(flat, 0))[1]
            sending and sending.wait()

        steps = {FLOOR: send, PEER: gather_and_broadcast}
        for port, (name, own) in enumerate(ours.items(), 7700):
            steps[name] = changeover.Sender(trainer.model, address % port, READERS, **own, **options).send
        return timed(everyone, steps, lambda name, n: name == FLOOR and trainer.train_to(n), lambda *_: None)

    def serve(number):
        everyone = group(folder, "everyone", TRAINERS + number, TRAINERS + READERS)
        casting = group(folder, "broadcast", 1 + number, 1 + READERS)
        engine = Engine(blueprint := Blueprint(job), CPU, number % TP, TP)
        shares = torch.ones(TRAINERS, kept // TRAINERS, dtype=torch.uint8)
        batches = list(buckets(blueprint.checkpoint(), BUCKET_BYTES))
        bucket = torch.ones(max(sum(t.numel() for _, t in batch) for batch in batches), dtype=torch.bfloat16)

        def receive():
            for work in [everyone.recv([share], rank, 0) for rank, share in enumerate(shares)]:
                work.wait()

        def load_broadcasts():
            for batch in batches:
                sizes = [tensor.numel() for _, tensor in batch]
                casting.broadcast(flat := bucket[: sum(sizes)], 0).wait()
                parts = zip(batch, flat.split(sizes), strict=True)
                engine.load_weights((name, part.view(like.shape)) for (name, like), part in parts)

        def check(name, repeat):
            wrong = engine.first_wrong(repeat) if name != FLOOR and repeat == job.repeats else None
            assert wrong is None, f"{name} left {wrong} wrong"

        steps = {FLOOR: receive, PEER: load_broadcasts}
        for port, name in enumerate(ours, 7700):
            steps[name] = changeover.Receiver(engine, address % port, replica=number // TP, **options).receive
        return timed(everyone, steps, lambda *_: engine.poison(), check)

    trainers, readers = on_hosts(train, serve, hosts, trainer_hosts)
    return trainers + readers, READERS * kept


def on_hosts(train, serve, hosts, trainer_hosts):
    return run(
        Side(train, TRAINERS, hosts=[hosts[rank * trainer_hosts // TRAINERS] for rank in range(TRAINERS)]),
        Side(serve, READERS, False, hosts=[hosts[trainer_hosts + n // TP] for n in range(READERS)]),
        timeout=1800,
    )


@contextmanager
def prepared(description, *parents):
    """The job and the hosts that the command line asks for."""
    parser = argparse.ArgumentParser(description=description, parents=parents)
    parser.add_argument("--rate", default="2gbit", help="of each host's link, as tc takes it; or none")
    parser.add_argument("--trainer-hosts", type=int, choices=[1, 2, 4], default=2)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    rate = None if args.rate == "none" else args.rate
    with tempfile.TemporaryDirectory() as folder, Cluster(args.trainer_hosts + 2, rate) as cluster:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": args.layers}))
        job = Job(folder, None, False, True, TRAINERS, READERS, args.repeats)
        yield job, folder, cluster.hosts, args.trainer_hosts, rate


def main():
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--nixl", action="store_true")
    ours = OURS | NIXL if own.parse_known_args()[0].nixl else OURS
    with prepared(__doc__, own) as (job, folder, hosts, trainer_hosts, rate):
        ranks, planned = measure(job, folder, hosts, trainer_hosts, ours)
    seconds = {name: statistics.median(s for s, _, _ in runs[1:]) for name, runs in ranks[0].items()}
    print(f"{planned / 1e6:.0f} MB into the engines, exactly; {len(hosts)} hosts; links: {rate}")
    print(f"{'':30}{'ms':>8}{'of the floor':>14}{'to the peer':>13}{'bytes counted':>15}{'CPU ms':>9}")
    for name, runs in ranks[0].items():
        speed, lead = seconds[FLOOR] / seconds[name], seconds[PEER] / seconds[name]
        used = statistics.median(sum(rank[name][n][2] for rank in ranks) for n in range(1, len(runs)))
        print(
            f"{name:30}{1000 * seconds[name]:8.0f}{speed:14.0%}{lead:12.2f}x"
            f"{runs[-1][1] / planned:14.3f}x{1000 * used:9.0f}"
        )
    print("Targets: 80% of the floor, 1.5x the peer, and at most 1.05x the bytes")


if __name__ == "__main__":
    main()
