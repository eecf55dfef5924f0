"""Files into a module, beside checkpoint-engine and the PCIe floor: python -m benchmarks.push --help

The files are in the page cache. Each of our pushes starts from nothing, as the command does: it opens the
files, traces the loader, plans and pins. checkpoint-engine needs a GPU, and keeps its process group.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import types
from pathlib import Path

import torch
import zmq
from safetensors.torch import save_file

import changeover
from benchmarks.handover import pinned_rates
from benchmarks.peers import PEERS, receive, synchronize
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.command import job_for
from changeover.cli.bench.models import Engine
from changeover.cli.push.deliver import sender_of

SHARD_BYTES, TIMEOUT = 2 << 30, 120


def checkpoint_engine():
    """Its own modules, without the web server that its __init__ imports."""
    from loguru import logger

    package = sys.modules["checkpoint_engine"] = types.ModuleType("checkpoint_engine")
    package.__path__ = [str(PEERS / "checkpoint_engine")]
    from checkpoint_engine import device_utils

    device_utils.get_ip = lambda: "127.0.0.1"  # or it opens a socket to a public address
    from checkpoint_engine import ps, worker

    logger.remove()
    return ps, worker


def write(blueprint, device, folder):
    shard, total = {}, 0
    for name, tensor in blueprint.version(1, device):
        shard[name], total = tensor.cpu().contiguous(), total + tensor.nbytes
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            save_file(shard, folder / f"{total:016}.safetensors")
            shard = {}
    if shard:
        save_file(shard, folder / f"{total:016}.safetensors")
    return total


def serve(job, device, pipe):
    engine, (_, worker) = Engine(Blueprint(job), device, 0, 1), checkpoint_engine()
    while True:
        engine.poison()
        synchronize()
        pipe.send(None)
        syncs, address = pipe.recv()
        if syncs:
            with changeover.Receiver(engine, address, timeout=TIMEOUT) as receiver:
                for _ in range(syncs):
                    receiver.receive()
        else:
            worker.update_weights_from_ipc(zmq.Context.instance(), address, 0, run=engine.load_weights)
        synchronize()
        pipe.send(None)
        pipe.send(engine.first_wrong(1))


class Clock:
    def __init__(self, pipe):
        self._pipe = pipe

    def measure(self, name, work, repeats, afterwards=str):
        """`work` returns the times of its parts, and has the engine answer once."""
        rows = []
        for _ in range(repeats + 1):
            receive(self._pipe)
            start = time.perf_counter()
            parts = work()
            receive(self._pipe)
            rows.append({"all": time.perf_counter() - start} | parts)
            afterwards()
            assert (wrong := receive(self._pipe)) is None, f"{name} left {wrong} wrong"
        medians = {part: 1000 * statistics.median(row[part] for row in rows[1:]) for part in rows[-1]}
        detail = ", ".join(f"{part} {ms:.0f}" for part, ms in medians.items() if part != "all")
        print(f"{name:24}{medians['all']:8.0f}{1000 * rows[0]['all']:10.0f}   {detail}", flush=True)


def ours(pipe, folder, verify, syncs=1):
    """The parts of the last sync."""
    with (
        tempfile.TemporaryDirectory() as address,
        sender_of(folder, address, 1, TIMEOUT, verify, ()) as sender,
    ):
        pipe.send((syncs, address))
        return {phase.name: phase.seconds for phase in [sender.send() for _ in range(syncs)][-1].phases}


def theirs(pipe, folder, server):
    start = time.perf_counter()
    server.register_checkpoint("files", files=list(map(str, sorted(folder.glob("*.safetensors")))))
    server.gather_metas("files")
    registered = time.perf_counter()
    server.update("files", lambda sockets: pipe.send((0, sockets[0][1])))
    return {"registration": registered - start, "update": time.perf_counter() - registered}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen2.5-3b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    device = torch.device("cuda", 0) if args.device == "cuda" else torch.device("cpu")
    job, context = job_for(args.model, "plain", "local:tp=1", None, 1), multiprocessing.get_context("spawn")
    pipe, other = context.Pipe()
    engine, clock = context.Process(target=serve, args=(job, device, other), daemon=True), Clock(pipe)
    engine.start()
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        nbytes, (_, up, _) = write(Blueprint(job), device, folder), pinned_rates(device)
        where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
        print(f"{nbytes / 1e9:.1f} GB into {where}, with {torch.get_num_threads()} threads on the host")
        print(f"{'':24}{'ms':>8}{'first':>10}\n{'A pinned copy':24}{nbytes / up:8.0f}", flush=True)
        clock.measure("changeover", lambda: ours(pipe, folder, False), args.repeats)
        clock.measure("changeover, verified", lambda: ours(pipe, folder, True), args.repeats)
        clock.measure("  with a second sync", lambda: ours(pipe, folder, True, 2), args.repeats)
        ps, _ = checkpoint_engine()
        if device.type == "cuda":
            os.environ.update(RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
            torch.distributed.TCPStore = lambda *_, **__: torch.distributed.HashStore()  # it would listen
            server = ps.ParameterServer(auto_pg=False, master_addr="127.0.0.1", master_port=1)
            server.init_process_group()
            server.store_based_barrier = lambda: None  # there is one rank
            clock.measure(
                "checkpoint-engine",
                lambda: theirs(pipe, folder, server),
                args.repeats,
                lambda: server.unregister_checkpoint("files"),
            )
            torch.distributed.destroy_process_group()
    engine.kill()


if __name__ == "__main__":
    main()
