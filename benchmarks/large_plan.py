"""One engine rank's first contact with DeepSeek-V3 on 256 GPUs: python -m benchmarks.large_plan [--sglang]

It unpacks the catalogue of the trainer's shards, traces a loader, and plans its copies. By default the loader
is the one that `changeover plan` describes, at full size on meta tensors. With --sglang, run in that lane's
environment, it is SGLang's own, and the trace is checked too. The model then has every tensor, but narrow,
and TP is 1.
"""

import json
import os
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path

from changeover.cli.bench.job import PRESETS
from changeover.cli.layouts import parse_layout
from changeover.cli.plan import engines, trainers
from changeover.cli.plan.model import Model
from changeover.plan.catalogue import Holder, pack, unpack
from changeover.plan.manifest import Manifest
from changeover.plan.planner import wanted_pieces
from changeover.plan.reads import Reader, plan_reads
from changeover.sync.destination import Destination
from changeover.transports.base import routes

GPUS, PER_HOST = 256, 8
NARROW = {
    "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "vocab_size": 256,
    "num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32,
    "architectures": ["DeepseekV3ForCausalLM"], "dtype": "bfloat16", "max_position_embeddings": 128,
    "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64},
}  # fmt: skip


def described():
    model = Model("deepseek-v3", None, False)
    engine = engines.Described(model, parse_layout("sglang:tp=16", engines.KINDS, "", GPUS), GPUS)
    return model, lambda manifest: wanted_pieces(manifest, engine.layout(0))


def sglang():
    from tests.lanes.sglang import sweep

    with socket.create_server(("127.0.0.1", 0)) as sock:
        sweep.RANKS, port = 1, sock.getsockname()[1]
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0"  # the lane's setting is for two ranks
    sweep.start(0, port)
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads(PRESETS["deepseek-v3"].read_text()) | NARROW | sweep.DEEPSEEK
        Path(folder, "config.json").write_text(json.dumps(config))
        model, host = Model(folder, None, False), sweep.load(folder, {"load_format": "dummy"})
    return (
        model,
        lambda manifest: Destination(host.module, host.load_weights, manifest, ()).pieces,
    )


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    model, pieces_for = sglang() if "--sglang" in sys.argv else described()
    trainer = parse_layout("megatron:pp=16,ep=16,first=4,last=1", trainers.KINDS, "", GPUS)
    layouts, gpus = [rank.layout for rank in trainers.ranks_of(model, trainer, GPUS)], map(str, range(GPUS))
    buffers = [1 + max(piece.view.buffer for piece in layout.pieces) for layout in layouts]
    holders = [Holder.of([(gpu, True)] * count, {}, None) for gpu, count in zip(gpus, buffers, strict=True)]
    message = pack(Manifest.of(layouts), holders, [{}] * GPUS)
    del layouts
    before, start = peak_gib(), time.process_time()
    pieces = pieces_for((catalogue := unpack(message)).manifest)
    near, devices = {n: str(n) for n in range(PER_HOST)}, ["0"] * (1 + max(p.view.buffer for p in pieces))
    reader = Reader(0, 0, devices, near, {(gpu, "0") for gpu in near.values()})
    copies, _ = plan_reads(catalogue, reader, routes().values(), pieces)
    seconds, count = time.process_time() - start, sum(map(len, copies.values()))
    print(f"A catalogue of {len(message) / 1e6:.2f} MB; {count:,} copies in {len(copies)} lanes")
    print(f"{seconds:.1f} s of a core (target 8)")
    print(f"The process peaks at {peak_gib():.2f} GiB, from {before:.2f} (target 2)")


if __name__ == "__main__":
    main()
