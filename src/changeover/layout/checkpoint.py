"""A safetensors file or folder as a mapping of tensors, mapped from disk and not read into memory."""

import json
from pathlib import Path

import msgspec
import torch

from changeover.errors import ChangeoverError

MAX_INDEX_BYTES = 256 << 20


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
            raise ChangeoverError(
                f"can't read {error.filename}: {error.strerror}; give the path of a complete checkpoint"
            ) from error
        if stamp != self._stamp:
            tensors: dict[str, torch.Tensor] = {}
            for file in files:
                _read(file, tensors)
            if absent := sorted(promised - tensors.keys()):
                raise ChangeoverError(
                    f"the index of {self._path} lists {absent[0]}, which none of its files holds; "
                    "save or download the checkpoint again"
                )
            self._stamp, self._tensors = stamp, tensors
        return self._tensors

    def _files(self) -> tuple[list[Path], set[str]]:
        if not self._path.is_dir():
            return [self._path], set()
        index = self._path / "model.safetensors.index.json"
        if not index.exists():
            files = sorted(f for f in self._path.glob("*.safetensors") if not f.name.startswith("."))
            if not files:
                raise ChangeoverError(f"{self._path} holds no .safetensors file; save the model there first")
            return files, set()
        weight_map = read_index(index)
        return [self._path / name for name in sorted(set(weight_map.values()))], set(weight_map)


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise ChangeoverError(f"{index} is over the limit of {MAX_INDEX_BYTES >> 20} MiB for an index")
    try:
        return msgspec.convert(json.loads(index.read_bytes())["weight_map"], dict[str, str])
    except (ValueError, LookupError, TypeError, msgspec.ValidationError, RecursionError) as error:
        raise ChangeoverError(
            f"{index} is not JSON with a weight_map of tensor names to files ({error!r}); "
            "save or download the checkpoint again"
        ) from error


def _read(file: Path, tensors: dict[str, torch.Tensor]) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, framework="pt") as opened:
            found = {name: opened.get_tensor(name) for name in list(opened.keys())}
    except (SafetensorError, OSError) as error:
        raise ChangeoverError(
            f"{file} is truncated or is not a safetensors file ({error}); save or download it again"
        ) from error
    if repeated := sorted(found.keys() & tensors.keys()):
        raise ChangeoverError(f"{repeated[0]} is in {file} and in another file beside it; remove one of them")
    tensors.update(found)
