"""Load one rank's part of a transformers model, and its tokenizer."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer, __version__

from changeover.engines.local.config import auto_class, read_config, unloadable
from changeover.engines.local.group import backend_for
from changeover.engines.local.messages import Load
from changeover.errors import ChangeoverError, MismatchError, UnsupportedError, describe, some
from changeover.sources.safetensors import Checkpoint
from changeover.tracing.transformers_tp import sharding_options


def load_config(model: str, trust_remote_code: bool) -> Any:
    if os.path.isfile(model):
        raise ChangeoverError(f"{model} is a file. Give the model's folder, as written by save_pretrained.")
    return read_config(model, trust_remote_code)


def load_tokenizer(model: str, trust_remote_code: bool) -> Any:
    """Raises a ChangeoverError if there is none that works."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    except Exception as error:
        cause = " ".join(describe(error).split())
        raise ChangeoverError(f"{model} has no tokenizer that loads ({cause})") from error
    # For a folder without tokenizer files, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ChangeoverError(f"{model} has no tokenizer files")
    return tokenizer


def load_weights(model: str, trust_remote_code: bool, **options: Any) -> Any:
    auto = auto_class(load_config(model, trust_remote_code))
    try:
        result: Any = auto.from_pretrained(
            model, trust_remote_code=trust_remote_code, output_loading_info=True, **options
        )
    except Exception as error:
        if any(Path(model).glob("*.safetensors*")):
            Checkpoint(Path(model)).tensors()  # its errors name the damaged file, and transformers' don't
        raise unloadable(model, error) from error
    loaded, outcome = result
    if missing := sorted(outcome["missing_keys"]):  # transformers has given them random values
        raise MismatchError(
            f"{model} has no weights for {some(missing)}. Save the whole model, with its own config.json.",
            tensors=missing,
        )
    return loaded


def load_shard(request: Load, devices: Sequence[torch.device], rank: int) -> Any:
    config = load_config(request.model, request.trust_remote_code)
    options: dict[str, Any] = {"device_map": devices[rank]}
    if len(devices) > 1:
        can_gather = devices[rank].type == "cpu" or backend_for(devices) != "gloo"
        plan = tensor_parallel_plan(config, len(devices), can_gather, request.trust_remote_code)
        # A model's own plan covers layers that this checkpoint may lack, such as dense ones in an MoE.
        warnings.filterwarnings("ignore", message="Layer pattern .* does not match")
        # transformers takes this variable for the index of the rank's device.
        os.environ["LOCAL_RANK"] = str(devices[rank].index or 0)
        options = sharding_options(plan, init_device_mesh(devices[rank].type, (len(devices),)))
    model = load_weights(request.model, request.trust_remote_code, dtype=request.dtype, **options)
    return model.eval().requires_grad_(False)


def tensor_parallel_plan(config: Any, size: int, can_gather: bool, trust_remote_code: bool) -> dict[str, str]:
    """The model's own plan, checked against `size`.

    DTensor's all-gather is not available for CUDA tensors over gloo, and transformers won't gather a
    vocabulary that `size` doesn't divide. In those cases the layers that would gather their output are kept
    whole, with the embedding that may be tied to one of them. So is a head whose tied embedding the plan
    leaves whole: it would gather a copy of the logits from every rank.
    """
    with torch.device("meta"):
        skeleton = auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
    plan: dict[str, str] = dict(skeleton.tp_plan or {})
    text = config.get_text_config(decoder=True)
    if not text.base_model_tp_plan:
        raise UnsupportedError(
            f"transformers {__version__} has no tensor-parallel plan for {config.model_type}. Use tp=1."
        )
    if any("attn" in name and style == "colwise" for name, style in plan.items()):
        for field in ("num_attention_heads", "num_key_value_heads"):
            heads = getattr(text, field, None)
            if isinstance(heads, int) and heads % size:
                raise ChangeoverError(f"tp={size} does not divide {field}={heads}. Choose a tp that does.")
    tied = skeleton.get_output_embeddings().weight is skeleton.get_input_embeddings().weight
    if can_gather and text.vocab_size % size == 0 and (not tied or "embedding_rowwise" in plan.values()):
        return plan
    whole = ("colwise_gather_output", "colwise_rep", "embedding_rowwise")
    # Leaving a rule out isn't enough where transformers merges this plan with the model's own.
    return {
        name: "replicated_with_grad_allreduce" if style in whole else style for name, style in plan.items()
    }
