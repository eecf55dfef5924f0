"""Deltas of real GRPO steps over a slow link, beside other encoders: python -m benchmarks.deltas --help

The trainer has float32 weights and AdamW, as in `changeover grpo`, and samples from an engine on its host.
Two more engines, in bfloat16, are on another host: one gets deltas, and the other every byte. Hosts are
network namespaces. Our bytes are all that the far host's interface counts, in both directions. The other
encoders' bytes are their payload alone.
"""

import argparse
import hashlib
import os
import statistics
import time

import torch
import torch.distributed as dist
import zstandard
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

import changeover
from benchmarks.peers import load
from changeover.cli.grpo.command import DEFAULT_MODEL
from changeover.cli.grpo.data import schedule, sums
from changeover.cli.grpo.job import Job
from changeover.cli.grpo.policy import Policy, Sample, advantages
from changeover.cli.grpo.task import Task
from tests.support.hosts import INTERFACE, Cluster
from tests.support.processes import Side, barrier, run

PROMPTS, GROUP, TOKENS = 4, 8, 10
DENSE_STEPS = 2


def grpo(model, options):
    """Yields the policy before training, and after each step."""
    shape = {"prompts": PROMPTS, "group_size": GROUP, "max_new_tokens": TOKENS, "micro_batch": 16}
    usual = {"trust_remote_code": False, "reward": None, "temperature": 1.0, "seed": 0, "tp": 1, "save": None}
    examples = schedule(sums(), options.steps * PROMPTS, 0)
    job = Job(
        model=model, examples=examples, steps=options.steps, lr=options.lr, timeout=600, **shape, **usual
    )
    task, policy = Task(job), Policy(job, torch.device("cpu"))
    with (
        changeover.LocalEngine(model, device="cpu", dtype=torch.float32) as engine,
        changeover.connect(policy.model, engine, timeout=600) as link,
    ):
        yield policy.model
        for step in range(1, options.steps + 1):
            link.sync()
            found = engine.generate(task.prompts(step), max_new_tokens=TOKENS, temperature=1.0, seed=step)
            pairs = zip(found, advantages(task.rewards(step, found), GROUP), strict=True)
            policy.update([Sample(one.prompt, one.tokens, one.logprobs, gain) for one, gain in pairs])
            yield policy.model


def others(old, new):
    """The changed weights, and each other encoder's bytes and seconds."""
    diff = load("verl/checkpoint_engine/delta_sync/sparse_gather.py").shard_delta_indices
    flush = load("verl/checkpoint_engine/delta_sync/encode.py").DeltaFlush
    compressor, pairs = zstandard.ZstdCompressor(level=3), list(zip(old, new, strict=True))
    start, verl = time.perf_counter(), 0
    for before, after in pairs:
        positions, values = diff(after, before, 0)
        verl += flush("indices", [], positions.int().view(torch.uint8), values, 0).wire_bytes
    middle = time.perf_counter()
    xor = sum(len(compressor.compress((a.view(torch.int16) ^ b.view(torch.int16)).numpy())) for a, b in pairs)
    end = time.perf_counter()
    changed = sum(int((a.view(torch.int16) != b.view(torch.int16)).sum()) for a, b in pairs)
    return changed, verl, middle - start, xor, end - middle


def fingerprint(tensors):
    return [hashlib.sha256(tensor.view(torch.int16).numpy()).digest() for tensor in tensors]


def measure(model, options, hosts):
    address, meet = f"tcp://{hosts[0].ip}:%d", barrier(2)
    common = {"timeout": 600, "token": os.urandom(16).hex()}

    def served(module):
        return [getattr(p, "_local_tensor", p).detach().bfloat16().flatten() for p in module.parameters()]

    def train(rank):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        rows, dense, old = [], [], None
        for step, policy in enumerate(grpo(model, options)):
            if not step:
                sparse = changeover.Sender(policy, address % 7700, delta=True, **common)
                plain = changeover.Sender(policy, address % 7701, **common)
            meet(step)
            counted = sum(hosts[1].traffic())
            report = sparse.send()
            counted, new = sum(hosts[1].traffic()) - counted, served(policy)
            if step:
                rows.append((report.seconds, counted, report.wire_bytes, *others(old, new)))
            if step <= DENSE_STEPS:
                meet(f"dense {step}")
                dense.append(plain.send().seconds)
            old = new
        return rows, dense[1:], sum(map(len, old)), fingerprint(old)

    def serve(rank):
        modules = [AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16) for _ in range(2)]
        sparse, plain = (
            changeover.Receiver(m, address % (7700 + n), **common) for n, m in enumerate(modules)
        )
        for step in range(options.steps + 1):
            meet(step)
            sparse.receive()
            if step <= DENSE_STEPS:
                meet(f"dense {step}")
                plain.receive()
        return fingerprint(served(modules[0]))

    ((*found, sent),), (received,) = run(Side(train, hosts=hosts), Side(serve, hosts=hosts[1:]), timeout=3600)
    assert sent == received, "the engine's weights aren't the trainer's"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--rate", default="200mbit", help="of the link, in each direction")
    options = parser.parse_args()
    wanted = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    local = os.path.isdir(options.model)
    model = options.model if local else snapshot_download(options.model, allow_patterns=wanted)
    with Cluster(2) as cluster:
        for host in cluster.hosts:  # with a small burst, or a whole delta would pass at once
            host.run(
                *f"tc qdisc add dev {INTERFACE} root tbf rate {options.rate} burst 32kb latency 50ms".split()
            )
        rows, dense, weights = measure(model, options, cluster.hosts)

    print(f"{weights / 1e6:.0f} million weights, lr {options.lr:g}, over {options.rate}")
    print(f"{'':14}{'bytes for each changed weight':^48}{'ms':^36}")
    names = "interfaces", "our payload", "verl", "XOR, zstd 3", "our sync", "verl encodes", "XOR encodes"
    print(f"{'step':5}{'changed':>9}" + "".join(f"{name:>13}" for name in names))
    for step, (seconds, counted, payload, changed, verl, verl_seconds, xor, xor_seconds) in enumerate(
        rows, 1
    ):
        sizes = "".join(f"{size / max(changed, 1):13.2f}" for size in (counted, payload, verl, xor))
        times = "".join(f"{1000 * one:13.0f}" for one in (seconds, verl_seconds, xor_seconds))
        print(f"{step:<5}{changed / weights:9.2%}{sizes}{times}")
    _, counted, payload, changed, verl, _, xor, _ = map(sum, zip(*rows, strict=True))
    print(f"{'all':14}" + "".join(f"{size / changed:13.2f}" for size in (counted, payload, verl, xor)))
    sparse, whole = statistics.median(row[0] for row in rows), statistics.median(dense)
    print(f"Bytes for each changed weight: {counted / changed:.2f}. Target: at most 2")
    print(f"Verified: {sparse:.3f} s, and {whole:.2f} s dense: {whole / sparse:.0f}x. Target: at least 20x")


if __name__ == "__main__":
    main()
