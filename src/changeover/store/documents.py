"""The model's config.json and generation_config.json, which an exported checkpoint needs."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from changeover.errors import describe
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
    # Importing these takes seconds, and nobody holds a model or a config before they have been imported.
    models = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    configs = getattr(sys.modules.get("transformers.configuration_utils"), "PretrainedConfig", ())
    if isinstance(given, nn.Module):
        given = next((module for module in given.modules() if isinstance(module, models)), None)
    config: Any = getattr(given, "config", given)
    if not isinstance(config, configs):
        return {}
    try:
        settings = json.loads(config.to_json_string())
        generation = getattr(given, "generation_config", None) if isinstance(given, models) else None
        found = {DOCUMENTS[1]: generation.to_json_string()} if generation else {}
    except (TypeError, ValueError) as error:
        logging.getLogger("changeover").warning("The store gets no config.json, since %s", describe(error))
        return {}
    if isinstance(given, models):
        settings["architectures"] = [type(given).__name__.removeprefix("FSDP")]
    return {DOCUMENTS[0]: json.dumps(settings, indent=2)} | found
