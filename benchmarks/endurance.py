"""Many hand-overs of a small model that really trains: python -m benchmarks.endurance --help

At every step the engine must serve the trainer's current weights, which must end as those of a twin that is
never handed over. Memory and descriptors are read from the
kernel and the driver, after the first tenth of the steps and after the last.
"""

import argparse
import copy
import gc
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import torch

import changeover
from tests.engines.tiny_checkpoints import VOCABULARY, gap, random_model, save_checkpoint


def holdings(pid):
    status, maps = (Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "maps"))
    return {
        "resident MiB": round(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024, 1),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": len(os.listdir(f"/proc/{pid}/task")),
        "shared files mapped": len(re.findall(r"memfd:changeover|/dev/shm|\(deleted\)", maps)),
    }


def endure(steps, device, folder, leave_free=None):
    """What each process holds early on, and at the end."""
    start = time.monotonic()
    save_checkpoint("dense", Path(folder))
    model, reference, samples = random_model("dense").to(device), random_model("dense"), []
    twin = copy.deepcopy(model)  # it is never handed over
    optimizer, twins = (torch.optim.AdamW(one.parameters(), lr=0.003) for one in (model, twin))
    with (
        changeover.LocalEngine(folder, device=device, kv_cache_bytes=1 << 24) as engine,
        changeover.connect(model, engine, optimizer=optimizer, leave_free=leave_free) as link,
    ):
        for step in range(1, steps + 1):
            ids = torch.randint(VOCABULARY, (2, 12), device=device)
            for one, its in ((model, optimizer), (twin, twins)):
                one(ids, labels=ids).loss.backward()
                its.step()
                its.zero_grad()
            with link.rollout() as report:
                completions = engine.generate([[3, 4, 5], [9]], max_new_tokens=2)
            stale = gap(reference, completions).max()
            reference.load_state_dict(twin.state_dict())
            fresh = gap(reference, completions).max()
            assert report.version == step and fresh < 1e-4 and fresh < stale, f"step {step}: {fresh}, {stale}"
            if step % 50 == 1:
                print(f"step {step} at {time.monotonic() - start:.0f} s", file=sys.stderr)
            if step in (max(steps // 10, 3), steps):
                gc.collect()
                held = {"trainer": os.getpid(), "engine": engine._workers.pids[0]}
                samples.append(
                    {f"{who}, {k}": n for who, pid in held.items() for k, n in holdings(pid).items()}
                )
                if device == "cuda":
                    free, total = torch.cuda.mem_get_info()
                    samples[-1]["the card, MiB"] = (total - free) >> 20
    assert all(map(torch.equal, model.parameters(), twin.parameters())), "the hand-overs changed the training"
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--leave-free", type=float, help="as in connect")
    args, start = parser.parse_args(), time.monotonic()
    torch.set_num_threads(1)  # the model is too small for more
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    with tempfile.TemporaryDirectory() as folder:
        early, late = endure(args.steps, args.device, folder, args.leave_free)
    print(f"{args.steps} hand-overs in {time.monotonic() - start:.0f} s, each serving the current weights")
    for name, before in early.items():
        print(f"{name:32}{before:10}{late[name]:10}")


if __name__ == "__main__":
    main()
