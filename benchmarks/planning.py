"""How the first sync's time and memory grow with the number of tensors: python -m benchmarks.planning

The tensors are tiny, so the first sync is all planning: both layouts, the loader's trace and its check, the
proofs, the copies, and the messages. Memory is the peak of what Python allocates, taken in a run of its own.

With --check: what it costs each side, before every sync, to see that its tensors are still the planned ones.
With --gpus: how the time of `changeover plan` grows with the number of GPUs.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn

import changeover
from changeover.cli.plan.command import plan
from changeover.layout.inventory import Inventory
from changeover.layout.watch import Watch

EXPERTS = 100
MOONLIGHT = 5317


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


def nested(make):
    """As many tensors as Moonlight has, each in a Linear of its own, three to an expert."""
    linears = [nn.Linear(2, 2, bias=False) for _ in range(MOONLIGHT)]
    for linear in linears:
        linear.weight = nn.Parameter(make())
    experts = [nn.Sequential(*linears[n : n + 3]) for n in range(0, MOONLIGHT, 3)]
    return nn.ModuleList(nn.ModuleList(experts[n : n + 64]) for n in range(0, len(experts), 64))


def check():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh, plain = init_device_mesh("cpu", (2,)), nested(lambda: torch.ones(2, 2))
    sharded = nested(lambda: DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)]))
    for name, inventory in {
        "a mapping": Inventory(plain.state_dict()),
        "nested modules": Inventory(plain),
        "nested modules of DTensors": Inventory(sharded),
        "nested modules with a loader": Inventory(plain, attributes=True),
    }.items():
        watch, times = Watch(inventory, range(len(inventory.buffers))), []
        for _ in range(101):
            start = time.process_time()
            assert watch.addresses() is not None
            times.append(time.process_time() - start)
        print(f"{MOONLIGHT} tensors in {name:30}{1e3 * statistics.median(times):6.2f} ms")


def planned(trainer, gpus):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        start = time.process_time()
        plan("qwen3-30b-a3b", trainer, "sglang:tp=4", gpus, layers=4)
        return time.process_time() - start


def scaling():
    planned("fsdp", 4)  # so that imports don't flatter the ratio
    for trainer in ("megatron:tp=2,pp=2,ep=8,etp=1", "fsdp"):
        few, many = planned(trainer, 400), planned(trainer, 4000)
        print(f"{trainer:32}400 GPUs {few:5.1f} s, 4000 {many:5.1f} s: {many / few:4.1f}x (target 10)")


def growth():
    print(f"{'tensors':>8}{'seconds':>9}{'x':>6}{'MiB':>8}{'x':>6}")
    before = None
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for tensors in (2_000, 20_000):
            seconds = statistics.median(fresh.submit(warmed_up, tensors, False).result() for _ in range(5))
            mib = fresh.submit(warmed_up, tensors, True).result()
            before = before or (seconds, mib)
            print(f"{tensors:8}{seconds:9.2f}{seconds / before[0]:6.1f}{mib:8.1f}{mib / before[1]:6.1f}")


if __name__ == "__main__":
    {"--check": check, "--gpus": scaling}[sys.argv[1]]() if sys.argv[1:] else growth()
