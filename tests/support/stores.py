"""A store read as docs/store-format.md describes it, and a training run to put into one."""

import functools
import hashlib
import json
import math
import struct
import zlib

import fsspec
import safetensors.torch
import torch

from tests.support.checksums import reference
from tests.support.deltas import INTEGERS, nudge, read_patch
from tests.support.weights import Tensors, checkpoint, poison

BF16 = torch.bfloat16
SPEC = {
    "embed": ((250, 96), BF16),
    "layers.0.up": ((160, 128), BF16),
    "layers.0.down": ((128, 160), BF16),
    "layers.0.norm": (128,),
    "steps": ((3,), torch.int64),
}


def at_step(step, spec=SPEC, device="cpu", run=0):
    """The weights after so many steps, each of which changes one in a hundred."""
    return {
        name: tensor.to(device, copy=True) for name, tensor in _after(step, tuple(spec.items()), run).items()
    }


@functools.cache
def _after(step, spec, run):
    if not step:
        return checkpoint(dict(spec), run)
    weights = at_step(step - 1, dict(spec), run=run)
    for number, tensor in enumerate(weights.values()):
        nudge(tensor, 0.01, 1000 * (step - 1) + number)
    return weights


def engine_for(spec=SPEC, device="cpu"):
    return poison(Tensors(checkpoint(spec, -1, device)))


class Objects:
    def __init__(self, url):
        options = {"auto_mkdir": True} if url.startswith("file") else {"use_listings_cache": False}
        self.files, self.root = fsspec.core.url_to_fs(url, **options)

    def names(self, part=""):
        return sorted(
            name[len(self.root) + 1 :]
            for name in self.files.find(self.root)
            if part in name[len(self.root) :]
        )

    def __getitem__(self, name):
        return self.files.cat_file(f"{self.root}/{name}")

    def __setitem__(self, name, data):
        self.files.pipe_file(f"{self.root}/{name}", bytes(data))

    def __delitem__(self, name):
        self.files.rm_file(f"{self.root}/{name}")

    def manifests(self):
        found = []
        for name in self.names("versions/changeover-"):
            if name.endswith(".json"):
                envelope, text = (
                    json.loads(data := self[name]),
                    data.partition(b'"manifest":')[2].rstrip()[:-1],
                )
                assert (envelope["format"], envelope["sha256"]) == (1, hashlib.sha256(text).hexdigest())
                found.append(envelope["manifest"])
        return found

    def checked(self, name, blob):
        data = self[name]
        assert {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} == blob
        return data

    def versions(self):
        """(number, weights) of each, from its delta if it can be and from its full files if it has them."""
        tiles, before = None, None
        for manifest in self.manifests():
            folder = f"data/{manifest['sequence']:012}-{manifest['id']}"
            base = f"data/{manifest['base']:012}-{manifest['base_id']}"
            layout = json.loads(zlib.decompress(self.checked(f"{base}/layout.json.z", manifest["layout"])))
            count, files = len(layout["tiles"]), len(layout["files"])
            index = struct.unpack(
                f"<{count}Q{count}I{files}I", self.checked(f"{folder}/index.bin", manifest["index"])
            )
            owners = [file for file, tiles_ in enumerate(layout["files"]) for _ in range(tiles_)]
            ways = []
            if before is not None and manifest["parent"] == before:
                ways.append(self._patched(folder, tiles, owners, index[count : 2 * count]))
            if manifest["base"] == manifest["sequence"]:
                ways.append(self._full(folder, layout, owners, index[2 * count :]))
            assert ways
            for tiles in ways:
                assert [reference(tile.reshape(1, -1)) for tile in tiles] == list(index[:count])
            before = manifest["id"]
            yield manifest["version"], _assembled(layout, tiles)

    def _full(self, folder, layout, owners, headers):
        data = [self[f"{folder}/full-{file:05}.safetensors"] for file in range(len(headers))]
        assert [8 + int.from_bytes(one[:8], "little") for one in data] == list(headers)
        files, tiles = list(map(safetensors.torch.load, data)), []
        for (tensor, box), file in zip(layout["tiles"], owners, strict=True):
            runs = (f"{s.start}:{s.stop}" + f":{s.step}" * (s.step > 1) for s in _slices(box))
            tiles.append(files[file][f"{layout['tensors'][tensor]['name']}[{', '.join(runs)}]"])
        return tiles

    def _patched(self, folder, tiles, owners, lengths):
        rest = {
            f: self[f"{folder}/delta-{f:05}.bin"]
            for f in {f for f, n in zip(owners, lengths, strict=True) if n}
        }
        tiles = [tile.clone() for tile in tiles]
        for tile, file, length in zip(tiles, owners, lengths, strict=True):
            if length:
                entry, rest[file] = rest[file][:length], rest[file][length:]
                integers = tile.view(-1).view(INTEGERS[tile.element_size()])
                if length == tile.nbytes:
                    integers.copy_(torch.frombuffer(bytearray(entry), dtype=integers.dtype))
                else:
                    positions, moves = read_patch(entry)
                    integers[positions] += torch.tensor(moves, dtype=integers.dtype)
        assert not any(rest.values())
        return tiles


def _slices(box):
    return tuple(slice(start, start + (count - 1) * step + 1, step) for start, count, step in box)


def _assembled(layout, tiles):
    tensors = layout["tensors"]
    found = {t["name"]: torch.zeros(t["shape"], dtype=getattr(torch, t["dtype"])) for t in tensors}
    for (tensor, box), values in zip(layout["tiles"], tiles, strict=True):
        found[tensors[tensor]["name"]][_slices(box)] = values
    own = [t for t in tensors if t["alias_of"] is None]
    assert sum(tile.numel() for tile in tiles) == sum(math.prod(t["shape"]) for t in own)
    return {t["name"]: found[t["alias_of"] or t["name"]] for t in tensors}
