"""The model's config.json and generation_config.json, which an exported checkpoint needs."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from changeover.store.format import DOCUMENTS

MAX_DOCUMENT_BYTES = 4 << 20


def documents_of(model: Any, hf_config: Any) -> dict[str, str]:
    """Those that the model, or its folder, has. A mapping of tensors has none."""
    given = model if hf_config is None else getattr(hf_config, "hf_pretrained", hf_config)
    if isinstance(given, str | os.PathLike):
        folder = Path(given).parent if Path(given).is_file() else Path(given)
        files = (folder / name for name in DOCUMENTS if (folder / name).is_file())
        return {
            f.name: f.read_text(errors="replace") for f in files if f.stat().st_size <= MAX_DOCUMENT_BYTES
        }
    if "transformers" not in sys.modules:
        return {}
    from transformers import PretrainedConfig, PreTrainedModel

    if isinstance(given, nn.Module):
        given = next((module for module in given.modules() if isinstance(module, PreTrainedModel)), None)
    if not isinstance(config := getattr(given, "config", given), PretrainedConfig):
        return {}
    settings = json.loads(config.to_json_string())
    if isinstance(given, PreTrainedModel):
        settings["architectures"] = [type(given).__name__.removeprefix("FSDP")]
    found = {DOCUMENTS[0]: json.dumps(settings, indent=2)}
    if isinstance(given, PreTrainedModel) and (generation := getattr(given, "generation_config", None)):
        found[DOCUMENTS[1]] = generation.to_json_string()
    return found
