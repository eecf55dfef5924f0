"""Read a model's configuration, for whatever builds a transformers model."""

import json
import os
from pathlib import Path
from typing import Any

import transformers

from changeover.arguments import whole_number
from changeover.errors import ChangeoverError, describe

MAX_CONFIG_BYTES = 64 << 20
_RANGES = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), (1, 1000)),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), (0, 4096)),
    **dict.fromkeys(
        ("hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads"), (1, 1 << 24)
    ),
}
"""transformers takes any number, and would spend hours on a billion layers."""


def read_config(model: str, trust_remote_code: bool) -> Any:
    """`model` is a configuration's file, its folder, or a name on the Hugging Face Hub."""
    if os.path.lexists(model):
        _check_file(Path(model, "config.json") if os.path.isdir(model) else Path(model))
    elif model.startswith(("/", ".", "~")) or model.lower().endswith(".json"):
        raise ChangeoverError(f"The file or folder {model} does not exist. Check the path.")
    try:
        return transformers.AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise unloadable(model, error) from error


def auto_class(config: Any) -> Any:
    """A vision-language model is built whole, as other engines build it, with all of its checkpoint."""
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    whole = multimodal and not config.is_encoder_decoder
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def context_length(config: Any) -> int | None:
    length = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def unloadable(model: str, error: Exception) -> ChangeoverError:
    return ChangeoverError(
        f"Can't load the model {model!r}. It must be a causal language or vision-language model, in a "
        f"folder or on the Hugging Face Hub. transformers {transformers.__version__} says: "
        f"{' '.join(describe(error).split()):.500}"
    )


def _check_file(file: Path) -> None:
    """It is read as transformers and the engines read it, whose errors don't say what is wrong."""
    if not os.path.lexists(file):
        raise ChangeoverError(
            f"{file.parent} holds no config.json. Give a folder written by save_pretrained."
        )
    try:
        if file.stat().st_size > MAX_CONFIG_BYTES:
            raise ChangeoverError(f"{file} is too large for a configuration. Give the model's folder.")
        fields = json.loads(file.read_text(encoding="utf-8"))
    except OSError as error:
        raise ChangeoverError(f"Can't read {file}: {error.strerror}. Copy or download it again.") from None
    except (ValueError, RecursionError) as error:
        raise ChangeoverError(
            f"{file} isn't JSON that transformers can read ({error}). Save all of it as UTF-8, without a "
            "byte-order mark."
        ) from None
    if not isinstance(fields, dict):
        raise ChangeoverError(f"{file} isn't a JSON object. Give a config.json written by save_pretrained.")
    text = fields.get("text_config")
    for name, value in (fields | text if isinstance(text, dict) else fields).items():
        if name in _RANGES and type(value) is int:
            whole_number(f"{name} in {file}", value, *_RANGES[name])
