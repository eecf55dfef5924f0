"""Write one version as a checkpoint that transformers loads, a file at a time."""

import json
import os
import shutil
import tempfile
from collections import Counter
from math import prod
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from changeover.errors import ChangeoverError
from changeover.kernels.views import tensor_at
from changeover.layout.boxes import counts, whole
from changeover.layout.records import dtype_named, itemsize
from changeover.plan.pages import runs
from changeover.sources.safetensors import INDEX, SINGLE
from changeover.store import format as f
from changeover.store.history import History
from changeover.store.mirror import Mirror

SHARD_BYTES = 2 << 30
CONFIG = f.DOCUMENTS[0]


def export(history: History, record: f.Record, folder: Path) -> None:
    """The folder must be new or empty, and appears whole or not at all."""
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise ChangeoverError(f"{folder} exists and is not an empty folder; give a new one")
        folder = folder.resolve()
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".changeover-", dir=folder.parent))
        try:
            (scratch / "checkpoint").mkdir()
            _write(history, record, scratch / "checkpoint")
            (scratch / "checkpoint").rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise ChangeoverError(
            f"can't write {folder} ({error}); check its permissions and free space"
        ) from error


def _write(history: History, record: f.Record, folder: Path) -> None:
    contents = history.contents(record)
    config = _config(contents, f.Place(history.store, f.layout_path(record)))
    tied = bool(config and config.get("tie_word_embeddings"))
    tensors = {
        t.name: t for t in contents.tensors if not (tied and t.alias_of and t.name == "lm_head.weight")
    }
    sizes = {name: prod(tensor.shape) * itemsize(tensor.dtype) for name, tensor in tensors.items()}
    history.store.total_bytes = sum(sizes.values())
    shards, files = list(runs(sizes, SHARD_BYTES)), dict[str, str]()
    for number, names in enumerate(shards, 1):
        file = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(_read(history, record, [tensors[name] for name in names]), folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    documents = dict(contents.documents)
    if len(shards) > 1:
        documents[INDEX] = json.dumps({"metadata": {"total_size": sum(sizes.values())}, "weight_map": files})
    if config is not None:
        documents[CONFIG] = json.dumps(config, indent=2) + "\n"
    for name, text in documents.items():
        (folder / name).write_text(text)


def _config(contents: f.Contents, place: f.Place) -> dict[str, object] | None:
    """With the dtype that most of the weights have been rounded to, if any have."""
    if CONFIG not in contents.documents:
        return None
    try:
        config = dict(json.loads(contents.documents[CONFIG]))
    except (ValueError, TypeError, RecursionError):
        raise place.damaged(f"its {CONFIG} is not a JSON object") from None
    elements: Counter[str] = Counter()
    for tensor in contents.tensors:
        elements[tensor.dtype] += prod(tensor.shape)
    if any(tensor.dtype != tensor.trained for tensor in contents.tensors):
        config.pop("torch_dtype", None)
        config["dtype"] = elements.most_common(1)[0][0]
    return config


def _read(history: History, record: f.Record, tensors: list[f.Tensor]) -> dict[str, torch.Tensor]:
    firsts = {tensor.alias_of or tensor.name: tensor for tensor in tensors}
    wanted = {name: [whole(tensor.shape)] for name, tensor in firsts.items() if 0 not in tensor.shape}
    mirror = Mirror(history, history.contents(record), wanted)
    mirror.update(record)
    found = {
        name: torch.empty(t.shape, dtype=dtype_named(t.dtype), device="cpu") for name, t in firsts.items()
    }
    at = np.array([mirror.values.data_ptr()])
    for tile in mirror.pieces:
        place = tuple(slice(start, start + (count - 1) * step + 1, step) for start, count, step in tile.box)
        found[tile.tensor][place].copy_(tensor_at(at, tile.view, counts(tile.box), mirror.device))
    return {t.name: found[t.alias_of].clone() if t.alias_of else found[t.name] for t in tensors}
