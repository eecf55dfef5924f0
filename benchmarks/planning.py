"""How the first sync's time and memory grow with the number of tensors: python -m benchmarks.planning

The tensors are tiny, so the first sync is all planning: both layouts, the loader's trace and its check, the
proofs, the copies, and the messages. Memory is the peak of what Python allocates, taken in a run of its own.
"""

import statistics
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
from torch import nn

import changeover

EXPERTS = 100


class Engine(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.stacks = nn.ParameterList(torch.empty(EXPERTS, 8, 8) for _ in range(layers))

    def load_weights(self, weights):
        for name, tensor in weights:
            _, layer, _, expert = name.split(".")
            self.stacks[int(layer)].data[int(expert)].copy_(tensor.t())


def first_sync(tensors, traced):
    weights = {f"layers.{n // EXPERTS}.experts.{n % EXPERTS}": torch.randn(8, 8) for n in range(tensors)}
    with tempfile.TemporaryDirectory() as address, ThreadPoolExecutor(1) as pool:
        receiver = changeover.Receiver(Engine(tensors // EXPERTS), address)
        with changeover.Sender(weights, address) as sender, receiver:
            if traced:
                tracemalloc.start()
            start, received = time.perf_counter(), pool.submit(receiver.receive)
            sender.send()
            received.result()
            return tracemalloc.get_traced_memory()[1] / 2**20 if traced else time.perf_counter() - start


def warmed_up(tensors, traced):
    first_sync(EXPERTS, traced=False)  # so that imports don't flatter the ratio
    return first_sync(tensors, traced)


def main():
    print(f"{'tensors':>8}{'seconds':>9}{'x':>6}{'MiB':>8}{'x':>6}")
    before = None
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for tensors in (2_000, 20_000):
            seconds = statistics.median(fresh.submit(warmed_up, tensors, False).result() for _ in range(5))
            mib = fresh.submit(warmed_up, tensors, True).result()
            before = before or (seconds, mib)
            print(f"{tensors:8}{seconds:9.2f}{seconds / before[0]:6.1f}{mib:8.1f}{mib / before[1]:6.1f}")


if __name__ == "__main__":
    main()
