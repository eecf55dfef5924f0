"""A Megatron model as a source: every name of Megatron-Bridge's that changeover relies on.

Checked against Megatron-Core 0.19.2 and Megatron-Bridge 0.6.2. Nothing here imports either until it is given
one of their objects.
"""

import copy
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from changeover.errors import ChangeoverError, MismatchError, UnsupportedError, describe, some
from changeover.layout.inventory import is_dtensor, matches
from changeover.memory.megatron import chunks_of, finish_gathers, is_trained, replicators
from changeover.sources.base import Source
from changeover.sources.export import Alone, Export, Exported, ExportSource
from changeover.sources.module import ModuleSource

_CHECKED = "Megatron-Core 0.19.2 and Megatron-Bridge 0.6.2"
_EMBEDDING, _OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
_QUANTISED = "TransformerEngine then holds its weights only in quantised form"
_GROUPED = "TransformerEngine then hides the experts in one tensor of its own kind"
_INTERLEAVED = "its gate and up rows alternate, and Megatron-Bridge's export takes them for two halves"
_UNREADABLE = {
    "fp8_param": _QUANTISED,
    "fp4_param": _QUANTISED,
    "moe_single_grouped_weight": _GROUPED,
    "moe_single_grouped_bias": _GROUPED,
    "moe_mlp_glu_interleave_size": _INTERLEAVED,
    "moe_shared_expert_glu_interleave_size": _INTERLEAVED,
}
_log = logging.getLogger("changeover")


class MegatronSource(ExportSource):
    accepts = "a Megatron model's chunks"
    takes_hf_config = True

    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        if (chunks := chunks_of(model)) is None:
            return None
        if (exported := _exported(chunks, hf_config, ignore)) is not None:
            return cls(exported, ignore)
        return ModuleSource(model if isinstance(model, nn.Module) else chunks[0], ignore)


def _exported(chunks: list[nn.Module], hf_config: Any, ignore: Sequence[str]) -> Exported | None:
    """None for a whole model that doesn't say what it is: it goes under its own names, as any module does."""
    from megatron.core.utils import unwrap_model

    bare = unwrap_model(chunks)
    config = bare[0].config
    hf_config = hf_config or getattr(config, "hf_model_id", None)
    if hf_config is None:
        advice = (
            "give Sender(hf_config=...) the folder, hub name or config of the Hugging Face model that it is"
        )
        sizes = (
            getattr(config, f"{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline", "expert")
        )
        if max(len(chunks), *sizes) > 1:
            raise ChangeoverError(f"this Megatron model doesn't say which architecture it has; {advice}")
        _log.warning("Sending a Megatron model under its own names. For a checkpoint's, %s.", advice)
        return None
    if not any(replicators(chunks)) and any(is_trained(p) for chunk in bare for p in chunk.parameters()):
        raise ChangeoverError(
            "this Megatron model has been taken out of its DistributedDataParallel, without which weights "
            "that are still being gathered would be sent stale; give the wrapped chunks"
        )
    if any(is_dtensor(parameter) for chunk in bare for parameter in chunk.parameters()):
        raise UnsupportedError("a Megatron model under FSDP isn't supported; use its distributed optimizer")
    for setting, why in _UNREADABLE.items():
        if getattr(config, setting, None):
            raise UnsupportedError(f"a Megatron model with {setting} can't be sent: {why}; turn that off")
    automatic = _auto_bridge(hf_config, getattr(config, "hf_model_revision", None))
    return Exported(bare, partial(_prepare, automatic, bare, ignore), partial(finish_gathers, chunks))


def _auto_bridge(given: Any, revision: str | None) -> Any:
    try:
        from megatron.bridge import AutoBridge
    except ImportError as error:
        raise ChangeoverError(f"a Megatron model needs Megatron-Bridge ({error}); install it") from error
    from transformers import AutoConfig, PretrainedConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if isinstance(given, AutoBridge):
        return given
    try:
        if isinstance(given, str | os.PathLike):
            path = os.path.expanduser(given)
            given = AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=False)
        if not isinstance(given, PretrainedConfig):
            raise TypeError(f"it is a {type(given).__name__}")
        config = copy.deepcopy(given)
        config.architectures = config.architectures or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
        return AutoBridge.from_hf_config(config)
    except Exception as error:
        raise ChangeoverError(
            f"Megatron-Bridge can't use this hf_config ({' '.join(describe(error).split())[:400]}); give the "
            "model's folder or hub name, or its config or AutoBridge if it needs trust_remote_code"
        ) from error


def _prepare(automatic: Any, chunks: list[Any], ignore: Sequence[str]) -> Export:
    try:
        bridge, source = automatic._model_bridge, automatic.hf_pretrained
        tasks = _tasks(bridge, source, chunks, ignore)
        vocabulary, registry = bridge.hf_config.get_text_config().vocab_size, bridge.mapping_registry()
    except (AttributeError, ImportError, TypeError) as error:
        raise UnsupportedError(
            f"Megatron-Bridge can't describe this model ({describe(error)}); changeover has been checked "
            f"with {_CHECKED}"
        ) from error
    padded = set()
    for task in tasks.values():
        if task.global_param_name.endswith((_EMBEDDING, _OUTPUT)):
            head = registry.megatron_to_hf_lookup(task.global_param_name.replace(_EMBEDDING, _OUTPUT))
            padded |= {str(task.mapping.hf_param), str(head and head.hf_param)}

    def export(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        chosen = [dataclasses.replace(t, param_weight=tensors[n]) for n, t in tasks.items() if n in tensors]
        for name, tensor in bridge.stream_weights_megatron_to_hf(
            chunks,
            source,
            cpu=False,
            show_progress=False,
            conversion_tasks=chosen,
            merge_adapter_weights=False,
        ):
            yield name, tensor[:vocabulary] if name in padded else tensor

    return export


def _tasks(bridge: Any, source: Any, chunks: list[Any], ignore: Sequence[str]) -> dict[str, Any]:
    """The Bridge's conversion of each of this rank's tensors, made so that it talks to no other rank."""
    from megatron.bridge.models.conversion.model_bridge import _megatron_local_name_to_global
    from megatron.bridge.models.conversion.utils import persistent_buffers
    from megatron.core.utils import get_pg_rank, get_pg_size

    names = {
        f"{stage}.{name}": _megatron_local_name_to_global(chunks, chunks[0].config, name, stage)
        for stage, chunk in enumerate(chunks)
        for name, _ in chain(chunk.named_parameters(), persistent_buffers(chunk))
        # A later stage that has MTP layers has a copy of the embedding, which Megatron keeps equal.
        if not name.endswith(_EMBEDDING) or getattr(chunk, "pre_process", True)
    }
    language = getattr(chunks[0], "language_model", None) or chunks[0]
    tied = bool(getattr(language, "share_embeddings_and_output_weights", False))
    # The last stage has a copy of a tied embedding.
    names = {ours: name for ours, name in names.items() if not (tied and name.endswith(_OUTPUT))}
    names = {ours: name for ours, name in names.items() if not matches(name, ignore)}
    bridge._cached_param_names = list(dict.fromkeys(names.values()))  # or it would ask the other stages
    bridge._share_embeddings_and_output_weights = lambda config: tied
    tasks = {}
    for task in bridge.build_conversion_tasks(source, chunks):
        if task is not None and task.megatron_module is not None:
            mapping = task.mapping
            groups = {"tp": mapping._tp_group, "ep": mapping.ep_group, "expt_tp": mapping._etp_group}
            alone = {kind: Alone(get_pg_rank(group), get_pg_size(group)) for kind, group in groups.items()}
            mapping.set_process_groups_from_pg_collection(SimpleNamespace(pp=Alone(0, 1), **alone))
            tasks[f"{task.vp_stage}.{task.param_name}"] = dataclasses.replace(task, param_weight=None)
    converted = {task.global_param_name for task in tasks.values()}
    if strays := [name for name in names.values() if name not in converted]:
        raise MismatchError(
            f"{type(bridge).__name__} has no checkpoint name for {some(strays)}; check "
            "Sender(hf_config=...), or list what has no effect on the logits, by these names, in "
            "Sender(ignore=...)",
            tensors=strays,
        )
    return tasks
