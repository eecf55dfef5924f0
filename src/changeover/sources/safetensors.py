"""A safetensors file or folder as a mapping of tensors, mapped from disk and not read into memory."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from changeover.errors import ChangeoverError, describe, some
from changeover.layout.inventory import Holder
from changeover.sources.base import Source
from changeover.sources.saved import checkpoints_below, refuse_adapter, refuse_kind

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
MAX_INDEX_BYTES = 256 << 20
_POINTER = b"version https://git-lfs"
_AGAIN = "save or download the checkpoint again"


class SafetensorsSource(Source):
    accepts = "the path of a safetensors file or folder"

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        if not isinstance(model, str | os.PathLike):
            return None
        source = cls(Checkpoint(Path(model).absolute()), ignore)
        source.tensors()  # a bad path is refused at once
        return source

    def tensors(self) -> Holder:
        return self.model.tensors()


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: list[tuple[Path, int, int, int]] = []
        self._tensors: dict[str, torch.Tensor] = {}

    def tensors(self) -> dict[str, torch.Tensor]:
        """What is on disk now: the same dict as before, unless a file has changed."""
        try:
            files, promised = self._files()
            stamp = [(f, (s := f.stat()).st_ino, s.st_size, s.st_mtime_ns) for f in files]
        except OSError as error:
            file = error.filename or self._path
            link = f", a link to {os.readlink(file)}" if os.path.islink(file) else ""
            raise ChangeoverError(
                f"can't read {file}{link}: {error.strerror}; give the path of a complete checkpoint"
            ) from error
        if stamp != self._stamp:
            tensors: dict[str, torch.Tensor] = {}
            for file in files:
                _read(file, tensors)
            if absent := sorted(promised - tensors.keys()):
                raise ChangeoverError(
                    f"the index of {self._path} lists {absent[0]}, which none of its files holds; {_AGAIN}",
                    tensors=absent,
                )
            self._stamp, self._tensors = stamp, tensors
        return self._tensors

    def _files(self) -> tuple[list[Path], set[str]]:
        """The files to read, and the tensors that their index promises."""
        path = self._path
        if not path.is_dir():
            if path.name.endswith(".safetensors.index.json"):
                return _indexed(path)
            if path.name == "adapter_model.safetensors":
                refuse_kind(path.parent, [path.name])
            return [path], set()
        refuse_adapter(path)
        if not os.path.lexists(path / INDEX):
            return _unindexed(path), set()
        files, promised = _indexed(path / INDEX)
        # Engines take the index, and transformers the single file.
        if path / SINGLE not in files and os.path.lexists(path / SINGLE):
            raise ChangeoverError(
                f"{path} holds two checkpoints, {SINGLE} and the files of {INDEX}; give the path of "
                "whichever of those two is current"
            )
        return files, promised


def _indexed(index: Path) -> tuple[list[Path], set[str]]:
    weight_map = read_index(index)
    return sorted({index.parent / name for name in weight_map.values()}), set(weight_map)


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise ChangeoverError(f"{index} is over the limit of {MAX_INDEX_BYTES >> 20} MiB for an index")
    try:
        weight_map = msgspec.convert(json.loads(index.read_bytes())["weight_map"], dict[str, str])
    except (ValueError, LookupError, TypeError, msgspec.ValidationError, RecursionError) as error:
        _refuse_pointer(index)
        raise ChangeoverError(
            f"{index} is not JSON with a weight_map of tensor names to files ({describe(error)}); {_AGAIN}"
        ) from error
    if not weight_map:
        raise ChangeoverError(f"{index} lists no tensor; {_AGAIN}")
    for name in set(weight_map.values()):
        path = Path(name)
        if not (name.isprintable() and path.parts) or path.is_absolute() or ".." in path.parts:
            raise ChangeoverError(
                f"{index} lists {name!r:.200}, which is no file in its folder; put the file there, or a "
                "link to it, and list that"
            )
    return weight_map


def _unindexed(folder: Path) -> list[Path]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found = [name for name in names if name.endswith(".safetensors")]
    if found and "adapter_model.safetensors" not in found:
        # Mistral's releases hold the same weights again, under the names of its own code.
        return [folder / name for name in [n for n in found if not n.startswith("consolidated")] or found]
    refuse_kind(folder, names)
    if below := checkpoints_below(folder):
        raise ChangeoverError(
            f"{folder} holds no weights itself, but there are some in {some(below, 10)}; give the path of "
            "the folder that you mean"
        )
    raise ChangeoverError(f"{folder} holds no .safetensors file; save the model there first")


def _refuse_pointer(file: Path) -> None:
    with suppress(OSError), file.open("rb") as opened:
        if opened.read(len(_POINTER)) == _POINTER:
            raise ChangeoverError(f"{file} is only a Git LFS pointer; run `git lfs pull` in its folder")


def _read(file: Path, tensors: dict[str, torch.Tensor]) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, framework="pt") as opened:
            found = {name: opened.get_tensor(name) for name in list(opened.keys())}
            metadata = opened.metadata() or {}
    except (SafetensorError, OSError) as error:
        _refuse_pointer(file)
        refuse_kind(file.parent, [file.name])
        raise ChangeoverError(
            f"{file} is truncated or is not a safetensors file ({error}); save or download it again"
        ) from error
    # Each rank's file has the offsets of its shards, and a whole tensor's are zero.
    if re.search(r'"saved_offsets": *\[[0, ]*[1-9]', metadata.get("DCP_SHARDING_INFO", "")):
        raise ChangeoverError(
            f"{file} holds one rank's shards, as torch.distributed.checkpoint saves them; keep all the "
            "files, load them into the model with its HuggingFaceStorageReader, and call save_pretrained "
            "with a new folder, or save with HuggingFaceStorageWriter(enable_consolidation=True)"
        )
    if repeated := sorted(found.keys() & tensors.keys()):
        raise ChangeoverError(
            f"{repeated[0]} is in {file} and in another file beside it; if they are the shards of several "
            "ranks, merge them with the trainer's own tool, and if they are different checkpoints, give each "
            "a folder of its own",
            tensors=repeated,
        )
    tensors.update(found)
