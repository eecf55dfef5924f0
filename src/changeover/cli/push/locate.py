"""From what the user calls a checkpoint to files on this host."""

import os
from pathlib import Path

from changeover.errors import ChangeoverError, describe
from changeover.sources.safetensors import INDEX, SINGLE, read_index
from changeover.sources.saved import ADAPTER_CONFIG, refuse_adapter


def locate(checkpoint: str, revision: str | None) -> Path:
    """A file or folder, or else a model on the Hugging Face Hub, of which only the weights are fetched."""
    path = Path(os.path.expanduser(checkpoint))
    if checkpoint and os.path.lexists(path):
        if revision is not None:
            raise ChangeoverError(f"--revision is for a model on the hub, and {path} is on this host.")
        return path
    # A mistyped path shouldn't be looked up on the hub.
    owner, slash, name = checkpoint.partition("/")
    is_name = owner and owner[0] not in ".~" and "/" not in name and not checkpoint.endswith(".safetensors")
    if not is_name or (slash and os.path.isdir(owner)):
        raise ChangeoverError(f"The checkpoint {checkpoint!r} does not exist. Check the path.")
    try:
        return _download(checkpoint, revision)
    except ChangeoverError:
        raise
    except Exception as error:
        raise ChangeoverError(
            f"{checkpoint} is not on this host, and can't be fetched from the Hugging Face Hub "
            f"({describe(error).strip().splitlines()[0]}). Check the name, and HF_TOKEN if it is private."
        ) from None


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    # A repository may hold the same weights again under other names, for other programs.
    folder = Path(snapshot_download(name, revision=revision, allow_patterns=[INDEX, SINGLE, ADAPTER_CONFIG]))
    if (folder / INDEX).exists():
        for shard in sorted(set(read_index(folder / INDEX).values())):
            # The folder is named for its commit, so a branch that moves meanwhile can't mix two.
            hf_hub_download(name, shard, revision=folder.name)
        return folder
    refuse_adapter(folder)
    if not (folder / SINGLE).exists():
        raise ChangeoverError(f"{name} has no {SINGLE} and no {INDEX}. Convert it to safetensors first.")
    return folder / SINGLE
