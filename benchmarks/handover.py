"""A whole hand-over and back, beside its floor and verl's way: python -m benchmarks.handover --help

A real loop: a transformers model with float32 weights and AdamW trains between rollouts of a LocalEngine, in
bfloat16, whose KV cache takes most of the card. It fails unless every step is exact.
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
from changeover.cli.bench.blueprint import Blueprint
from changeover.cli.bench.command import job_for
from changeover.sync.timeline import resident_bytes

PROMPTS = [list(range(100, 132)), list(range(500, 532))]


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
    ids = torch.randint(1000, (2, 64), device=model.device)
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
        loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()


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


def ours(model, optimizer, folder, steps, drawing):
    rows = []
    with (
        changeover.LocalEngine(folder, device=model.device.type, dtype="bfloat16") as engine,
        changeover.connect(model, engine, optimizer=optimizer) as link,
    ):
        for step in range(steps + 2):  # the first pins memory and plans, and the last is watched
            learn(model, optimizer)
            expected, before = first_logprobs(model), digest(state(model, optimizer))
            samples, stop = [], threading.Event()
            watcher = threading.Thread(target=watch, args=(samples, stop))
            if step > steps:
                watcher.start()
            start = time.perf_counter()
            with link.rollout() as report:
                entered = time.perf_counter()
                completions = engine.generate(PROMPTS, max_new_tokens=16, seed=step)
                leaving = time.perf_counter()
            rows.append((1000 * (entered - start), 1000 * (time.perf_counter() - leaving), report))
            stop.set()
            gap = max(
                abs(row[c.tokens[0]] - c.logprobs[0]) for row, c in zip(expected, completions, strict=True)
            )
            intact = digest(state(model, optimizer)) == before
            times = "  ".join(f"{phase.name} {1000 * phase.seconds:.0f}" for phase in report.phases)
            print(
                f"step {step}: gap {gap:.1e}, trainer {'intact' if intact else 'CHANGED'}; {times}",
                flush=True,
            )
            assert intact and gap < 1e-5 and set(report.routes) == {"direct"}
        watcher.join()
    if drawing:
        picture.draw(samples, report.phases, drawing)
    return rows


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
    with tempfile.TemporaryDirectory() as folder:
        weights = save_zeros(blueprint, folder)
        first, *rows, _ = ours(model, optimizer, folder, args.steps, args.picture)

    nbytes, metrics = sum(tensor.nbytes for tensor in state(model, optimizer)), rows[-1][2].metrics("")
    cache = metrics["resident_bytes/wake_cache"] - metrics["resident_bytes/offload_weights"]
    floor = nbytes / down + nbytes / up + weights / within
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    card = f" on a card of {torch.cuda.mem_get_info()[1] / 1e9:.1f}" if device.type == "cuda" else ""
    print(
        f"\n{where}. Trainer {nbytes / 1e9:.1f} + weights {weights / 1e9:.1f} + KV {cache / 1e9:.1f} GB{card}"
    )
    print(f"Pinned copies: {down / 1e6:.1f} GB/s down, {up / 1e6:.1f} up. Floor {floor:.0f} ms")
    print(f"The first hand-over takes {(first[0] + first[1]) / 1000:.1f} s")

    offload = changeover.Offload(model, optimizer)
    _, *times = [(timed(offload.sleep), timed(offload.wake)) for _ in range(4)]
    out, back = map(statistics.median, zip(*times, strict=True))
    print(f"Offload {out:.0f} ms, {nbytes / down / out:.1%} of the pinned rate; ", end="")
    print(f"reload {back:.0f} ms, {nbytes / up / back:.1%}\n")
    del offload

    def show(name, rows):
        enter, leave, both = map(
            statistics.median, zip(*((r[0], r[1], r[0] + r[1]) for r in rows), strict=True)
        )
        print(f"{name:38}{enter:10.0f}{leave:10.0f}{both:10.0f}{both / floor:10.2f}", flush=True)

    print(f"{'':38}{'in ms':>10}{'out ms':>10}{'both ms':>10}{'x floor':>10}")
    show("changeover, verified", rows)
    if not args.alone:
        with verl_handover.hand_overs(job, model, optimizer, max(int(cache), 1)) as (enter, leave):
            rows = []
            for _ in range(args.steps + 1):
                learn(model, optimizer)
                rows.append((timed(lambda: (optimizer.zero_grad(), enter())), timed(leave)))
        show("verl's code with torch_memory_saver", rows[1:])


if __name__ == "__main__":
    main()
