"""What else people save in place of a whole model in safetensors, and how each can be made into one."""

import os
import re
from itertools import islice
from pathlib import Path

from changeover.errors import ChangeoverError, some

ADAPTER_CONFIG = "adapter_config.json"
MAX_FOLDERS = 2000
"""How many are looked into for the checkpoints below a folder."""
_SAVE = "with save_pretrained into a new folder"
_ADAPTER = (
    "a PEFT adapter, which is no model without its base; load both with peft, call merge_and_unload(), and "
    f"save the result {_SAVE}"
)
_KINDS = {
    r"adapter_model\.(safetensors|bin)": _ADAPTER,
    r"(?!optim|extra_state).*rank_\d+.*\.pt": (
        "a checkpoint in one part for each trainer rank; keep them all, and convert them to safetensors with "
        "the trainer's own tool, such as verl.model_merger or DeepSpeed's zero_to_fp32.py"
    ),
    r".*\.distcp": (
        "a checkpoint of torch.distributed.checkpoint; keep all its files, load them into the model, and "
        f"convert that {_SAVE}"
    ),
    r".*\.gguf": "weights in the GGUF format; give the safetensors checkpoint that it was made from",
    r"(?!training_args|optim|extra_state|scheduler|scaler|rng_state|data\.).*\.(bin|pt|pth|ckpt)": (
        f"weights in torch's pickle format; load the model, and convert it to safetensors {_SAVE}"
    ),
}


def refuse_kind(folder: Path, names: list[str]) -> None:
    """Refuse these files of a folder, if their names say that they are weights of another kind."""
    for pattern, kind in _KINDS.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            raise ChangeoverError(f"{folder} holds {some(found, 3)}: {kind}")


def refuse_adapter(folder: Path) -> None:
    """transformers adds an adapter to the weights beside it, and nothing says whether they have it yet."""
    if os.path.lexists(folder / ADAPTER_CONFIG):
        raise ChangeoverError(
            f"{folder} holds {_ADAPTER}. If a merged model is in the folder already, give the path of its "
            "file or index"
        )


def checkpoints_below(folder: Path) -> list[str]:
    weights, found = re.compile("|".join([r".*\.safetensors", *_KINDS])), []
    for inner, folders, names in islice(os.walk(folder), MAX_FOLDERS):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if any(weights.fullmatch(name) for name in names if not name.startswith(".")):
            found.append(os.path.relpath(inner, folder))
            folders.clear()
    return found
