"""Encoding and applying a delta, beside a plain copy: python -m benchmarks.delta_kernels --help

Encoding ends with the patches in pinned host memory. Applying starts from ordinary memory, where the network
leaves them, and ends verified. The time that those bytes alone need to cross is shown beside each. verl's
diff leaves its result on the device, takes no checksum of the weights, and has to be followed by a copy to
its base, which is timed with it.
"""

import argparse
import statistics
import time

import numpy as np
import torch

from benchmarks.peers import copy_ms, load, synchronize
from changeover.deltas.bases import Bases
from changeover.deltas.coding import tensor_of
from changeover.deltas.landing import InPlace
from changeover.deltas.page import Targets
from changeover.deltas.sources import Sources, give_bases
from changeover.deltas.steps import interleaved
from changeover.layout.records import region_of
from changeover.memory.devices import Devices, identify
from changeover.plan.copies import copies_of
from changeover.plan.pages import DELTA, paginate, parts_of
from changeover.plan.routes import Lane

SHAPE, TIMEOUT = (8192, 2048), 600


def timed(function, *arguments):
    synchronize()
    start = time.perf_counter()
    result = function(*arguments)
    synchronize()
    return 1000 * (time.perf_counter() - start), result


def train(weights, density):
    """Nine in ten of the changes are of one ulp, as in real steps."""
    for tensor in weights:
        chance, size, sign = torch.rand(3, *tensor.shape, device=tensor.device)
        moves = (0.18 / size.clamp(min=1e-3)).clamp(min=1).short() * (sign - 0.5).sign().short()
        tensor.view(torch.int16).add_(moves * (chance < density))


def measure(device, count, density, repeats, on_host):
    weights = [torch.rand(SHAPE, device=device).add_(1).bfloat16() for _ in range(count)]
    served, copied = ([tensor.clone() for tensor in weights] for _ in range(2))
    sources, targets = (np.array([tensor.data_ptr() for tensor in side]) for side in (weights, served))
    views = [region_of(tensor, number).view for number, tensor in enumerate(weights)]
    copies = [copy for view in views for copy in copies_of("w", SHAPE, view, view)]
    lane, parts = Lane(0, 0, 0, DELTA, identify(device), identify(device), 0), parts_of(copies)
    pages = paginate({lane: copies}, None)
    trainer = [Sources(device, page.parts) for page in pages]
    engine = [Targets(device, [parts[number] for number in page.takers[lane]]) for page in pages]
    devices = Devices([device])
    landing = InPlace(devices, TIMEOUT)
    landing.bind(targets)
    give_bases(
        Bases(on_host), {page: [held] for page, held in zip(trainer, landing.begin(engine), strict=True)}
    )
    diff = load("verl/checkpoint_engine/delta_sync/sparse_gather.py").shard_delta_indices

    def encode():
        return list(interleaved((page.compare(sources) for page in trainer), devices, TIMEOUT))

    def apply(updates):
        landing.begin(engine)
        for page, update in zip(engine, updates, strict=True):
            for patch in update.patches:
                landing.patch(page, patch)
            landing.read_back(page)
        assert all(map(np.array_equal, map(landing.checksums, engine), (update.sums for update in updates)))

    def as_verl():
        for new, old in zip(weights, copied, strict=True):
            diff(new.view(-1), old.view(-1), 0)
            old.copy_(new)

    encode()
    rows = []
    for _ in range(repeats + 1):
        train(weights, density)
        encoding, updates = timed(encode)
        made = [tensor_of(patch) for update in updates for patch in update.patches]
        updates = [update._replace(patches=list(map(bytes, update.patches))) for update in updates]
        patches = [tensor_of(patch) for update in updates for patch in update.patches]
        up, moved = timed(lambda patches=patches: [patch.to(device, copy=True) for patch in patches])
        down, _ = timed(list, map(torch.Tensor.copy_, made, moved))
        del made  # or the next round would pin more
        rows.append((encoding, down, timed(apply, updates)[0], up, timed(as_verl)[0]))
    assert all(a.view(torch.int16).equal(b.view(torch.int16)) for a, b in zip(weights, served, strict=True))
    return [statistics.median(column) for column in zip(*rows[1:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--gib", type=float, help="of the shard, in bfloat16; 8 on a GPU, and 0.5 on the CPU")
    parser.add_argument("--density", type=float, default=0.01)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--base-on-host", action="store_true")
    options = parser.parse_args()
    device, nbytes = torch.device(options.device), 2 * SHAPE[0] * SHAPE[1]
    count = max(int((options.gib or (8 if device.type == "cuda" else 0.5)) * 2**30) // nbytes, 1)
    figures = measure(device, count, options.density, options.repeats, options.base_on_host)
    floor = copy_ms(count * nbytes, device)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"{count * nbytes / 2**30:g} GiB on {where}, {options.density:.1%} changed")
    print(f"{'':44}{'ms':>8}{'copies':>8}")
    names = (
        "encoding, with checksums (target: 2)",
        "  its bytes' way to the host",
        "applying, with verification (target: 1)",
        "  its bytes' way from the host",
        "verl's diff",
        "a plain copy",
    )
    for name, ms in zip(names, [*figures, floor], strict=True):
        print(f"{name:44}{ms:8.1f}{ms / floor:8.2f}")


if __name__ == "__main__":
    main()
