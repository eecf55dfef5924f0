"""One engine rank's first contact with DeepSeek-V3 on 256 GPUs: python -m benchmarks.large_plan

It decodes all trainer ranks' layouts, traces a loader on meta tensors, and plans its copies. The
trainer and the loader are those that `changeover plan` describes.
"""

import resource
import time

import msgspec

from changeover.cli.layouts import parse_layout
from changeover.cli.plan import engines, trainers
from changeover.cli.plan.model import Model
from changeover.layout.records import Layout
from changeover.plan.manifest import Manifest
from changeover.plan.planner import plan, wanted_pieces

GPUS = 256


def main():
    model = Model("deepseek-v3", None, False)
    trainer = parse_layout("megatron:pp=16,ep=16,first=4,last=1", trainers.KINDS, "", GPUS)
    engine = engines.Described(model, parse_layout("sglang:tp=16", engines.KINDS, "", GPUS), GPUS)
    message = msgspec.msgpack.encode([rank.layout for rank in trainers.ranks_of(model, trainer, GPUS)])
    start = time.perf_counter()
    manifest = Manifest.of(msgspec.msgpack.decode(message, type=list[Layout]))
    copies = plan(
        manifest, wanted_pieces(manifest, engine.layout(0)), lambda rank, *_: (rank > 0) + (rank > 7)
    )
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    count = sum(map(len, copies.values()))
    print(f"{len(message) / 1e6:.1f} MB of layouts; {count:,} copies from {len(copies)} ranks")
    print(f"{seconds:.1f} s (target 30), and the process peaks at {peak:.2f} GiB (target 2)")


if __name__ == "__main__":
    main()
