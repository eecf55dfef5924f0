"""Other ways to sync, on the same layouts. As in verl and slime, each trainer rank gathers whole tensors
and hands them to the engine rank with its own number, whose loader takes its slice.

verl's and SGLang's code is loaded by path from `.peers/`, which `benchmarks/install-peers` fills.
"""

import asyncio
import importlib.util
import multiprocessing
import statistics
import sys
import time
import types
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener
from pathlib import Path

import torch
import torch.multiprocessing  # teaches connections to pass tensors by handle

from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.methods import TIMEOUT, ours

PEERS = Path(__file__).parents[1] / ".peers"


def load(path):
    if not (PEERS / path).exists():
        raise FileNotFoundError(f"{PEERS / path} is missing; run benchmarks/install-peers")
    spec = importlib.util.spec_from_file_location(Path(path).stem, PEERS / path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def copy_ms(nbytes, device):
    """The floor: a plain copy, scaled to `nbytes`."""
    size = min(nbytes, 1 << (31 if device.type == "cuda" else 28))
    source = torch.empty(size // 8, dtype=torch.int64, device=device).random_()
    target, times = source.clone(), []
    for _ in range(7):
        synchronize()
        start = time.perf_counter()
        for _ in range(8):
            target.copy_(source)
        synchronize()
        times.append((time.perf_counter() - start) / 8)
    return 1000 * statistics.median(times) * nbytes / source.nbytes


def buckets(tensors, nbytes):
    """Lists of (name, tensor), each of at most `nbytes` or of one tensor."""
    batch, size = [], 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > nbytes:
            yield batch
            batch, size = [], 0
        batch.append((name, tensor))
        size += tensor.nbytes
    yield batch


@dataclass
class Verl:
    """verl's own BucketedWeightSender and BucketedWeightReceiver."""

    megabytes: int
    device_type: str

    @property
    def name(self):
        return f"verl buckets, {self.megabytes} MB"

    def module(self):
        """The file imports five helpers from the rest of verl, which would pull in Ray and an engine."""

        async def ensure_async_iterator(items):
            if hasattr(items, "__aiter__"):
                async for item in items:
                    yield item
            else:
                for item in items:
                    yield item

        gpu = self.device_type == "cuda"
        host = types.SimpleNamespace(synchronize=lambda: None, empty_cache=lambda: None)
        sys.modules["verl.utils.device"] = types.SimpleNamespace(
            get_device_id=lambda: torch.cuda.current_device() if gpu else 0,
            get_device_name=lambda: self.device_type,
            get_torch_device=lambda: torch.cuda if gpu else host,
            is_support_ipc=lambda: gpu,
        )
        sys.modules["verl.workers.rollout.utils"] = types.SimpleNamespace(
            ensure_async_iterator=ensure_async_iterator
        )
        return load("verl/workers/rollout/vllm_rollout/bucketed_weight_transfer.py")

    @contextmanager
    def sending(self, trainer, rank, address):
        sender, weights = self.module().BucketedWeightSender, trainer.gathered
        handle, shm = f"ipc://{address}-{rank}", self.device_type == "cpu"
        yield lambda: asyncio.run(sender(handle, self.megabytes, shm).async_send_weights(weights()))

    @contextmanager
    def receiving(self, engine, rank, address):
        receiver, device = self.module().BucketedWeightReceiver, engine.stacks[0].device
        handle, shm = f"ipc://{address}-{rank}", self.device_type == "cpu"
        yield lambda: receiver(handle, device, shm).receive_weights(lambda w, _: engine.load_weights(w))


class Piped:
    """Batches of tensors go by handle over a local connection, each acknowledged. This loop is our
    re-implementation of what RL frameworks do over Ray or HTTP, and costs less than either."""

    batch_bytes = 512 << 20

    def pack(self, batch):
        return batch

    def unpack(self, packed):
        return packed

    @contextmanager
    def sending(self, trainer, rank, address):
        multiprocessing.current_process().authkey = str(Path(address).parent).encode()

        def ship(batch):
            packed = self.pack(batch)
            synchronize()
            connection.send(packed)
            receive(connection)

        def send():
            for batch in buckets(trainer.gathered(), self.batch_bytes):
                ship(batch)
            connection.send(None)

        with Listener(f"{address}-{rank}") as listener, listener.accept() as connection:
            yield send

    @contextmanager
    def receiving(self, engine, rank, address):
        multiprocessing.current_process().authkey = str(Path(address).parent).encode()

        def take():
            while (packed := receive(connection)) is not None:
                engine.load_weights(self.unpack(packed))
                synchronize()
                del packed
                connection.send(True)

        with connect(f"{address}-{rank}") as connection:
            yield take


def connect(path):
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            return Client(path)
        except (FileNotFoundError, ConnectionRefusedError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def receive(connection):
    if not connection.poll(TIMEOUT):
        raise TimeoutError("the other side of the benchmark is silent")
    return connection.recv()


class Handles(Piped):
    name = "one IPC handle per tensor"


class Flattened(Piped):
    """SGLang's own FlattenedTensorBucket."""

    name = "SGLang flattened bucket, 512 MB"

    def __init__(self):
        self.bucket = load("sglang/srt/weight_sync/tensor_bucket.py").FlattenedTensorBucket

    def pack(self, batch):
        bucket = self.bucket(named_tensors=batch)
        return bucket.get_flattened_tensor(), bucket.get_metadata()

    def unpack(self, packed):
        return self.bucket(flattened_tensor=packed[0], metadata=packed[1]).reconstruct_tensors()


def everything(job, device_type):
    if job.trainer_ranks != job.engine_ranks:
        raise ValueError("the peers pair each trainer rank with one engine rank; give both sides as many")
    sizes = (256, 512, 1024, 2048) if device_type == "cuda" else (16, 64, 256)
    if device_type == "cpu":  # verl's shared-memory mode needs the largest tensor to fit in a bucket
        largest = max(tensor.nbytes for _, tensor in Blueprint(job).checkpoint()) >> 20
        sizes = sorted({max(size, largest + 1) for size in sizes})
    return [*ours(job, device_type), *(Verl(size, device_type) for size in sizes), Flattened(), Handles()]
