"""A whole hand-over and back, beside its floor and verl's way: python -m benchmarks.handover --help

A real loop: a transformers model with float32 weights and AdamW trains between rollouts of a LocalEngine, in
bfloat16, whose KV cache takes most of the card. It fails unless every step is exact.

The stall is the time to enter and leave a rollout, and whatever the training step after it takes beyond the
time of one that follows another.
"""

import argparse
import copy
import json
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers

import changeover
from benchmarks import picture, verl_handover
from benchmarks.memory import timed
from benchmarks.peers import synchronize
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.command import job_for
from changeover.sync.timeline import resident_bytes

PROMPTS = [list(range(100, 132)), list(range(500, 532))]
CACHE_SHARE = 0.75
ACTIVATIONS = 1 << 30
"""What the engine takes beside its weights and its cache."""


def save_zeros(blueprint, folder):
    """A checkpoint that takes no disk, for the engine to start from."""
    header, end = {}, 0
    for name, tensor in blueprint.checkpoint():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
    text += b" " * (-len(text) % 8)
    with open(Path(folder) / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    blueprint.module.config.save_pretrained(folder)
    return end


def pinned_rates(device):
    """Bytes in a millisecond: to a pinned buffer, from it, and within the device."""
    size = 2 << 30 if device.type == "cuda" else 1 << 28
    ours, other = (torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(2))
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")

    def rate(target, source):
        copies = [
            timed(lambda: [target.copy_(source, non_blocking=True) for _ in range(4)]) for _ in range(3)
        ]
        return 4 * size / min(copies)

    return rate(host, ours), rate(ours, host), rate(other, ours)


def learn(model, optimizer):
    """Log-probabilities, and then an update in micro-batches."""
    on_gpu = model.device.type == "cuda"
    batches = torch.randint(1000, (6, 8, 192) if on_gpu else (2, 2, 16), device=model.device)
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
        for ids in batches:
            model(ids, use_cache=False).logits.logsumexp(-1)
    for ids in batches:
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def state(model, optimizer):
    return [*model.parameters(), *(t for entry in optimizer.state.values() for t in entry.values())]


def digest(tensors):
    return [tensor.detach().view(torch.int32).sum().item() for tensor in tensors]


@torch.no_grad()
def first_logprobs(model):
    """What an engine that had loaded these weights afresh would give for the first new token."""
    with torch.device(model.device):
        fresh = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(model.config), dtype=torch.bfloat16
        )
    fresh.load_state_dict(model.state_dict())
    logits = fresh.eval()(torch.tensor(PROMPTS, device=model.device), logits_to_keep=1).logits[:, -1]
    return logits.float().log_softmax(-1).cpu()


def ours(model, optimizer, engine, steps, leave_free, drawing):
    """For each step, the milliseconds to enter, to leave and to train, and the report. Then the peak
    memory."""
    rows, samples, stop = [], [], threading.Event()
    watcher = threading.Thread(target=watch, args=(samples, stop))
    with changeover.connect(model, engine, optimizer=optimizer, leave_free=leave_free) as link:
        learn(model, optimizer)
        for step in range(steps + 2):  # the first plans, and the last is watched
            expected, before = first_logprobs(model), digest(state(model, optimizer))
            if step > steps:
                watcher.start()
            start = time.perf_counter()
            with link.rollout() as report:
                entered = time.perf_counter()
                completions = engine.generate(PROMPTS, max_new_tokens=4, seed=step)
                leaving = time.perf_counter()
            left = time.perf_counter()
            assert step <= steps or digest(state(model, optimizer)) == before, "the trainer has changed"
            learn(model, optimizer)
            synchronize()
            times = (entered - start, left - leaving, time.perf_counter() - left)
            rows.append((*(1000 * seconds for seconds in times), report))
            gap = max(
                abs(row[c.tokens[0]] - c.logprobs[0]) for row, c in zip(expected, completions, strict=True)
            )
            phases = "  ".join(f"{phase.name} {1000 * phase.seconds:.0f}" for phase in report.phases)
            print(f"step {step}: gap {gap:.1e}; {phases}  train {rows[-1][2]:.0f}", flush=True)
            assert gap < 1e-5 and set(report.routes) == {"direct"}
        stop.set()
        watcher.join()
    if drawing:
        end = report.phases[-1].start + report.phases[-1].seconds
        picture.draw([sample for sample in samples if sample[0] <= end], report.phases, drawing)
    return rows[:-1], max(nbytes for _, nbytes in samples)


def watch(samples, stop):
    while not stop.wait(0.004):
        samples.append((time.time(), resident_bytes()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen2.5-3b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--picture", help="draw the card's memory over one hand-over, as SVG")
    parser.add_argument("--alone", action="store_true", help="leave verl out")
    args = parser.parse_args()
    device = torch.device("cuda", 0) if args.device == "cuda" else torch.device("cpu")
    job = job_for(args.model, "plain", "local:tp=1", args.layers, args.steps)
    blueprint, (down, up, within) = Blueprint(job), pinned_rates(device)
    with device:
        config = copy.deepcopy(blueprint.module.config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    total = torch.cuda.mem_get_info()[1] if device.type == "cuda" else 1 << 28
    cache, results = int(CACHE_SHARE * total), {}
    with tempfile.TemporaryDirectory() as folder:
        weights = save_zeros(blueprint, folder)
        room = weights + cache + ACTIVATIONS if device.type == "cuda" else 1
        options = {"device": device.type, "dtype": "bfloat16", "kv_cache_bytes": cache}
        with changeover.LocalEngine(folder, **options) as engine:
            engine.sleep()
            for name, leave_free in {"changeover, leave_free": room, "changeover": None}.items():
                drawing = None if leave_free else args.picture
                results[name] = ours(model, optimizer, engine, args.steps, leave_free, drawing)
    alone = statistics.median(timed(lambda: learn(model, optimizer)) for _ in range(3))

    nbytes = sum(tensor.nbytes for tensor in state(model, optimizer))
    floor = nbytes / down + nbytes / up + weights / within
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(
        f"\n{where}, {total / 1e9:.1f} GB. Trainer {nbytes / 1e9:.1f}, weights {weights / 1e9:.1f}, ", end=""
    )
    print(f"KV {cache / 1e9:.1f}, leave_free {room / 1e9:.1f}. A training step takes {alone:.0f} ms")
    print(f"Pinned copies: {down / 1e6:.1f} GB/s down, {up / 1e6:.1f} up. Floor {floor:.0f} ms\n")

    def show(name, rows, peak=None):
        first, *rest = [
            (enter, leave, train - alone, enter + leave + train - alone) for enter, leave, train, *_ in rows
        ]
        *parts, stall = map(statistics.median, zip(*rest, strict=True))
        figures = "".join(f"{figure:10.0f}" for figure in (*parts, stall))
        memory = f"{peak / 1e9:10.1f}" if peak else ""
        print(f"{name:38}{figures}{stall / floor:10.2f}{first[-1] / 1000:10.1f}{memory}", flush=True)

    heads = ("in ms", "out ms", "later ms", "stall ms", "x floor", "first s", "peak GB")
    print(" " * 38 + "".join(f"{head:>10}" for head in heads))
    for name, result in results.items():
        show(name, *result)
    if not args.alone:
        with verl_handover.hand_overs(job, model, optimizer, cache) as (enter, leave):
            steps = (enter, leave, lambda: learn(model, optimizer))
            rows = [tuple(map(timed, steps)) for _ in range(args.steps + 1)]
        show("verl's code with torch_memory_saver", rows)


if __name__ == "__main__":
    main()
