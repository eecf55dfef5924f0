"""Sleep and wake, beside torch_memory_saver: python -m benchmarks.memory. It needs a GPU with 80 GB.

With --device cpu, only the sync from an arena runs.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import tempfile
import time

import torch

import changeover
from benchmarks.peers import synchronize
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.command import job_for
from changeover.cli.bench.models import Engine, PlainTrainer
from tests.support.memory import in_use

CACHE_BYTES, CACHE_LAYERS, REPEATS = 34 << 30, 27, 11
GPU = torch.device("cuda", 0)


def blueprint(model):
    return Blueprint(job_for(model, "plain", "local:tp=1", None, 1))


def timed(call):
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return 1000 * (time.perf_counter() - start)


def free():
    return torch.cuda.mem_get_info()[0]


def memory_saver():
    from torch_memory_saver import torch_memory_saver

    torch_memory_saver.hook_mode = "torch"
    return torch_memory_saver


def engine_memory(model, region):
    """Weights as transformers fuses them, and a cache tensor for each layer."""
    shapes = [(weight.shape, weight.dtype) for weight in blueprint(model).module.parameters()]
    with region("weights"):
        weights = [torch.empty(shape, dtype=dtype, device=GPU) for shape, dtype in shapes]
    with region("kv_cache"):
        size = CACHE_BYTES // CACHE_LAYERS
        cache = [torch.empty(size, dtype=torch.uint8, device=GPU) for _ in range(CACHE_LAYERS)]
    return weights, cache


def sleep_and_wake(model):
    saver, regional, adopting = memory_saver(), changeover.Arena(), changeover.Arena()
    methods = {
        "Arena, adopted": (adopting.sleep, adopting.wake),
        "Arena, made in a region": (regional.sleep, regional.wake),
        "torch_memory_saver": (saver.pause, saver.resume),
    }
    held = [engine_memory(model, lambda tag: contextlib.nullcontext())]
    for tag, tensors in zip(("weights", "kv_cache"), held[0], strict=True):
        adopting.adopt(tensors, tag, keep=False)
    adopting.sleep()
    held.append(engine_memory(model, lambda tag: regional.region(tag, keep=False)))
    regional.sleep()
    held.append(engine_memory(model, saver.region))
    saver.pause()
    nbytes = sum(tensor.nbytes for tensors in held[0] for tensor in tensors)

    results = {name: [] for name in methods}
    for _ in range(REPEATS):  # in turns, so that the driver's drift is the same for all
        for (name, (sleep, wake)), (weights, cache) in zip(methods.items(), held, strict=True):
            time.sleep(0.25)  # the driver wipes freed memory in the background, and a wake may wait for that
            before = free()
            woke = timed(wake)
            taken = before - free()
            assert weights[0].fill_(1).all() and cache[-1].fill_(1).all()
            torch.cuda.empty_cache()
            awake = free()
            slept = timed(sleep)
            results[name].append((slept, woke, slept + woke, taken / nbytes, (free() - awake) / taken))
    print(
        f"{nbytes / 1e9:.1f} GB of weights and KV cache, contents dropped, on {torch.cuda.get_device_name()}"
    )
    print(f"{'':26}{'sleep ms':>10}{'wake ms':>10}{'both ms':>10}{'takes':>9}{'returns':>9}")
    for name, rows in results.items():
        slept, woke, both, taken, returned = map(statistics.median, zip(*rows, strict=True))
        print(f"{name:26}{slept:10.1f}{woke:10.1f}{both:10.1f}{taken:9.1%}{returned:9.1%}", flush=True)
    return held  # torch_memory_saver's tensors can't be freed while they are paused


def serve(address, pipe, model, device):
    engine = Engine(blueprint(model), device, 0, 1)
    with changeover.Receiver(engine, address, timeout=300) as receiver:
        for _ in range(2 * REPEATS + 1):
            pipe.send(None)
            receiver.receive()
            if pipe.recv():
                pipe.send(engine.first_wrong(1))


def after_a_direct_sync(model, device):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()

    def hear():
        if not ours.poll(300):
            raise TimeoutError("the engine is silent")
        return ours.recv()

    with tempfile.TemporaryDirectory() as address:
        engine = context.Process(target=serve, args=(address, theirs, model, device), daemon=True)
        engine.start()
        trainer, arena = PlainTrainer(blueprint(model), device), changeover.Arena(device)
        adopted = timed(lambda: arena.adopt(trainer.model, keep=False))
        times, returned = [], []
        with changeover.Sender(trainer.model, address, timeout=300, verify=False) as sender:
            for repeat in range(2 * REPEATS + 1):
                last = repeat == 2 * REPEATS
                # Fresh memory is all zeros, in which the embedding and the head would count as tied.
                if not repeat or repeat > REPEATS:
                    trainer.train_to(int(last))
                synchronize()
                hear()
                time.sleep(0.03)
                report = sender.send()
                times.append(1000 * report.seconds)
                assert set(report.routes) == {"direct"} and report.planned == (not repeat)
                if repeat >= REPEATS and not last:
                    size, awake = arena.resident_bytes(), in_use(device.type)
                    arena.sleep()
                    returned.append((awake - in_use(device.type)) / size)
                    arena.wake()
                ours.send(last)
            wrong = hear()
        engine.join(60)
    print(f"\n{len(trainer.model):,} tensors in an arena, adopted in {adopted:.0f} ms, into another process")
    print(f"direct sync, staying awake:   {statistics.median(times[1 : REPEATS + 1]):.1f} ms")
    print(f"direct sync, after each wake: {statistics.median(times[REPEATS + 1 :]):.1f} ms")
    print(f"sleep then returns at least {min(returned):.1%}; exact: {'NO' if wrong else 'yes'}", flush=True)
    assert not wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="moonlight-16b-a3b")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    args = parser.parse_args()
    after_a_direct_sync(args.model, GPU if args.device == "cuda" else torch.device("cpu"))
    if args.device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        kept = sleep_and_wake(args.model)
        os._exit(0)
