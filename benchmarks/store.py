"""Publishing to a store and reading from it, beside plain writes and reads: python -m benchmarks.store --help

One trainer rank and one engine rank take turns in one process. Each step moves a share of the weights by one
ulp, at random. The floor writes and reads the same number of bytes, in files of the same size, one at a time.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict

import fsspec
import torch
import transformers

import changeover
from changeover.store.writer import FILE_BYTES


def step(model, density):
    changed = 0
    for parameter in model.parameters():
        bits = parameter.data.view(torch.int16).view(-1)
        places = torch.randint(len(bits), (int(density * len(bits)),), device=bits.device).unique()
        bits[places] ^= 1
        changed += len(places)
    return changed


def floor(url, data, nbytes, clock, name):
    files, root = fsspec.core.url_to_fs(url)
    sizes = {f"{root}-floor-{at}": min(FILE_BYTES, nbytes - at) for at in range(0, nbytes, FILE_BYTES)}
    pieces = {path: data[:size] for path, size in sizes.items()}

    def write():
        for path, piece in pieces.items():
            files.pipe_file(path, piece)
            if url.startswith("file://"):
                with open(path, "rb") as file:
                    os.fsync(file.fileno())

    clock(f"{name}: plain write", write)
    clock(f"{name}: plain read", lambda: sum(len(files.cat_file(path)) for path in sizes))
    files.rm(list(sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--store", help="An address that nothing else uses. By default, a temporary folder.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--density", type=float, default=0.01)
    parser.add_argument("--repeats", type=int, default=5)
    args, seconds, data = parser.parse_args(), defaultdict(list), os.urandom(FILE_BYTES)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(
        args.device
    )
    engine = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16).to(args.device)

    def clock(name, work):
        start = time.perf_counter()
        result = work()
        seconds[name].append(time.perf_counter() - start)
        return result

    with tempfile.TemporaryDirectory() as folder:
        url = args.store or f"file://{folder}/run"
        for name, delta in (("Full", False), ("Delta", True)):
            with (
                changeover.Sender(model, url, delta=delta) as sender,
                changeover.Receiver(engine, url) as receiver,
            ):
                sender.send(), receiver.receive()
                for _ in range(args.repeats):
                    changed = step(model, args.density)
                    sent = clock(f"{name}: send", sender.send)
                    clock(f"{name}: receive", receiver.receive)
                    assert all(map(torch.equal, model.parameters(), engine.parameters()))
                    floor(url, data, sent.wire_bytes, clock, name)
            each = f", {sent.wire_bytes / changed:.2f} bytes a changed weight" * delta
            print(f"{name}: {sent.wire_bytes / 1e6:.2f} MB{each}")
    print(f"{'':24}{'median ms':>10}{'least':>10}")
    for name, found in seconds.items():
        print(f"{name:24}{1e3 * statistics.median(found):10.0f}{1e3 * min(found):10.0f}")


if __name__ == "__main__":
    main()
