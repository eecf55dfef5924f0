"""The trainer's stall and the engine's pause, beside one device copy: python -m benchmarks.asynchronous
--help

The trainer sends with wait=False and at once overwrites its weights. The engine, in another process,
prefetches, applies, and at the end rolls back. It fails unless the engine is exact after both.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time

import torch

import changeover
from benchmarks.memory import timed
from benchmarks.peers import copy_ms, receive, synchronize
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.command import job_for
from changeover.cli.bench.models import Engine, PlainTrainer

TIMEOUT = 120
ROWS = {
    "blocking": ("blocking", False),
    "device": ("wait=False, atomic=True", True),
    "host": ('wait=False, atomic="host"', "host"),
}


def serve(job, device, address, atomic, pipe):
    engine = Engine(Blueprint(job), device, 0, 1)
    with changeover.Receiver(engine, address, timeout=TIMEOUT, atomic=atomic) as receiver:
        for _ in range(job.repeats + 1):
            pipe.send(None)
            receiver.prefetch() if atomic else receive(pipe)
            pause = timed(receiver.apply if atomic else receiver.receive)
            pipe.send((pause, engine.first_wrong(receiver.version)))
        pipe.send((timed(receiver.rollback), engine.first_wrong(job.repeats - 1)) if atomic else (0, None))


def measure(job, device, trainer, atomic):
    """Medians, in ms, of the stall and the pause, and the time of one rollback."""
    context, rows = multiprocessing.get_context("spawn"), []
    ours, theirs = context.Pipe()
    with (
        tempfile.TemporaryDirectory() as address,
        changeover.Sender(trainer.model, address, timeout=TIMEOUT) as sender,
    ):
        engine = context.Process(target=serve, args=(job, device, address, atomic, theirs), daemon=True)
        engine.start()
        for version in range(job.repeats + 1):
            trainer.train_to(version)
            receive(ours), synchronize()
            if not atomic:
                ours.send(None)
            start = time.perf_counter()
            pending = sender.send(version, wait=not atomic)
            stall = 1000 * (time.perf_counter() - start)
            if atomic:
                torch._foreach_zero_(list(trainer.model.values()))
                pending.result()
            pause, wrong = receive(ours)
            assert wrong is None, f"version {version} left {wrong} wrong"
            rows.append((stall, pause))
        rollback, wrong = receive(ours)
        assert wrong is None, f"the rollback left {wrong} wrong"
    engine.join(60)
    return *map(statistics.median, zip(*rows[1:], strict=True)), rollback


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="moonlight-16b-a3b")
    parser.add_argument("--layers", type=int, help="five copies must fit: 12 of Moonlight's do in 80 GB")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS))
    args = parser.parse_args()
    device = torch.device("cuda", 0) if args.device == "cuda" else torch.device("cpu")
    job = job_for(args.model, "plain", "local:tp=1", args.layers, args.repeats)
    trainer = PlainTrainer(Blueprint(job), device)
    nbytes = sum(tensor.nbytes for tensor in trainer.model.values())
    floor, where = (
        copy_ms(nbytes, device),
        torch.cuda.get_device_name() if args.device == "cuda" else "the CPU",
    )
    print(
        f"{nbytes / 1e9:.1f} GB in {len(trainer.model):,} tensors on {where}. One copy takes {floor:.1f} ms"
    )
    print(
        f"{'':28}"
        + "".join(f"{head:>12}" for head in ("stall ms", "x copy", "pause ms", "x copy", "rollback"))
    )
    for name, atomic in map(ROWS.get, args.only):
        if args.device == "cuda":
            torch.cuda.empty_cache()
        stall, pause, rollback = measure(job, device, trainer, atomic)
        figures = stall, stall / floor, pause, pause / floor, rollback
        print(f"{name:28}" + "".join(f"{figure:12.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
