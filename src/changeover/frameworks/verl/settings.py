"""What a job's configuration means to changeover, and what in it can't work."""

import logging
from importlib import import_module, util
from typing import Annotated, Any, Literal

import msgspec

from changeover.engines.supported import ENGINES
from changeover.errors import ChangeoverError, UnsupportedError
from changeover.frameworks.verl import private
from changeover.frameworks.verl.releases import ADAPTERS, HOOKS, MEGATRON, ROLLOUTS
from changeover.memory.room import Room

_OPTIONS = "actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.changeover"
SPELLINGS = {
    name: f"+{_OPTIONS}.{name}={{}}" for name in ("timeout", "ignore", "frozen", "route", "atomic", "delta")
} | {"staging_bytes": "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes"}
"""How a job sets what `connect` takes."""


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Under `_OPTIONS`. All but the last are those of `connect`."""

    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e7)] = 300
    verify: bool = True
    nonfinite: Literal["warn", "refuse"] = "warn"
    leave_free: float | None = None
    atomic: bool | Literal["host"] = False
    delta: bool | Literal["host"] = False
    ignore: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    route: Literal["direct", "staged", "network", "nixl"] | None = None
    offload: Literal["changeover", "verl"] = "changeover"


class Settings(msgspec.Struct, frozen=True):
    options: Options
    engine: str
    sleeps: bool
    """Whether colocated engines give up their memory for training."""
    staging_bytes: int
    adapter: str | None
    """The name under which the engines serve the actor's LoRA adapter, unless that is merged."""


def announce(config: Any) -> None:
    """In the launcher, which is the one process that warns of a newer verl."""
    read(config)
    if warning := HOOKS.warning(HOOKS.installed):
        logging.getLogger("changeover").warning("%s", warning)


def read(config: Any) -> Settings:
    HOOKS.require()
    rollout = config.actor_rollout_ref.rollout
    options = _options(rollout.checkpoint_engine.engine_kwargs.get(private.BACKEND))
    if options.leave_free is not None:
        Room(options.leave_free)
    if problems := _problems(config, options):
        raise UnsupportedError("changeover can't run this job:" + "".join(f"\n- {one}" for one in problems))
    bucket = rollout.checkpoint_engine.update_weights_bucket_megabytes
    adapter = private.ADAPTER if _serves_adapter(config.actor_rollout_ref.model) else None
    return Settings(options, rollout.name, bool(rollout.free_cache_engine), bucket << 20, adapter)


def _serves_adapter(model: Any) -> bool:
    return max(model.lora_rank, model.lora.get("rank", 0)) > 0 and not model.lora.get("merge")


def _options(given: Any) -> Options:
    omega = import_module("omegaconf").OmegaConf
    plain = omega.to_container(given, resolve=True) if omega.is_config(given) else given
    try:
        return msgspec.convert({} if plain is None else plain, Options)
    except msgspec.ValidationError as error:
        raise ChangeoverError(
            f"{_OPTIONS}: {error}. It takes {', '.join(Options.__struct_fields__)}."
        ) from None


def _problems(config: Any, options: Options) -> list[str]:
    actor, model, rollout = (config.actor_rollout_ref[part] for part in ("actor", "model", "rollout"))
    megatron = actor.megatron if actor.strategy == "megatron" else {}
    bucket = rollout.checkpoint_engine.update_weights_bucket_megabytes
    has_lora = model.lora_rank > 0 or model.lora.get("rank", 0) > 0 or model.lora_adapter_path is not None
    adapter = _serves_adapter(model)
    bridges_lora = megatron and model.lora.get("rank", 0) > 0
    trains_quantised = (megatron or actor.get("fsdp_config", {})).get("qat", {}).get("enable")
    mtp = rollout.get("mtp") or {}
    # transformers' own models have no MTP layers.
    drafts_unsent = (
        mtp.get("enable") and mtp.get("enable_rollout") and not (megatron or model.trust_remote_code)
    )
    found = [
        (
            not config.trainer.use_v1,
            "It doesn't plug into verl's deprecated trainer. Set trainer.use_v1=True.",
        ),
        (
            actor.strategy not in ("fsdp", "fsdp2", "megatron"),
            f"The actor's strategy is {actor.strategy}. Set actor_rollout_ref.actor.strategy to fsdp or "
            "fsdp2, or model_engine=megatron.",
        ),
        (
            megatron.get("vanilla_mbridge") or megatron.get("use_megatron_fsdp"),
            "A Megatron actor needs Megatron-Bridge and the distributed optimizer. Turn off vanilla_mbridge "
            "and use_megatron_fsdp in actor_rollout_ref.actor.megatron.",
        ),
        (
            rollout.name not in ENGINES,
            f"The rollout is {rollout.name}. Set actor_rollout_ref.rollout.name to sglang or vllm.",
        ),
        (
            rollout.disaggregation.enabled,
            "Prefill and decode must share an engine. Turn off actor_rollout_ref.rollout.disaggregation.",
        ),
        (
            rollout.name == "vllm" and rollout.data_parallel_size > 1,
            "vLLM's data parallelism can't be driven. Set actor_rollout_ref.rollout.data_parallel_size=1, "
            "and verl starts more replicas.",
        ),
        (
            megatron and adapter and not bridges_lora,
            "lora_rank is FSDP's, so the engines would wait for an adapter that a Megatron actor doesn't "
            "have. Set actor_rollout_ref.model.lora.rank instead.",
        ),
        (
            bridges_lora and model.lora.get("type", "lora") != "lora",
            "Of Megatron-Bridge's adapters, only plain LoRA is synced. Set "
            "actor_rollout_ref.model.lora.type=lora, or use another backend.",
        ),
        (
            has_lora and not (megatron or adapter or model.lora.get("merge")),
            "verl gives the engines no slot for the adapter at lora_adapter_path. Set "
            "actor_rollout_ref.model.lora_rank to its rank, or actor_rollout_ref.model.lora.merge=True.",
        ),
        (
            adapter and "dummy" in rollout.load_format,
            "Only the LoRA adapter is synced, so the engines have to load its base. Set "
            "actor_rollout_ref.rollout.load_format=auto, or actor_rollout_ref.model.lora.merge=True.",
        ),
        (
            adapter and (options.atomic or options.frozen or rollout.quantization),
            "LoRA as an adapter goes with none of atomic, frozen and a quantised rollout. Leave those out, "
            "or set actor_rollout_ref.model.lora.merge=True.",
        ),
        (adapter and HOOKS.misfit(ADAPTERS), HOOKS.misfit(ADAPTERS) or ""),
        (
            rollout.quantization not in (None, "fp8"),
            "Of verl's quantised rollouts, only fp8 is synced. Use that, or another backend.",
        ),
        (trains_quantised, "QAT's export isn't reproduced. Turn it off, or use another backend."),
        (
            options.frozen and "dummy" in rollout.load_format,
            "Frozen tensors would keep the random values that the engine starts with. Set "
            "actor_rollout_ref.rollout.load_format=auto.",
        ),
        (
            drafts_unsent and "dummy" in rollout.load_format,
            "With mtp.enable_rollout, an FSDP actor has no MTP layers to send, so the engine would draft "
            "from random values. Set actor_rollout_ref.rollout.load_format=auto, or model_engine=megatron.",
        ),
        (
            not isinstance(bucket, int) or not 1 <= bucket <= 1 << 20,
            f"update_weights_bucket_megabytes is {bucket!r}. Give a whole number from 1 to {1 << 20}.",
        ),
    ]
    return [text for wrong, text in found if wrong] + _lacking(rollout.name, bool(megatron))


def _lacking(engine: str, megatron: bool) -> list[str]:
    reasons = [HOOKS.misfit(MEGATRON)] if megatron else []
    if engine in ENGINES:
        reasons.append(HOOKS.misfit(ROLLOUTS[engine]))
        # The engine would say so too, but only after every model has loaded. This host needn't have it.
        if util.find_spec(engine) is not None:
            reasons.append(ENGINES[engine].misfit())
    return list(filter(None, reasons))
