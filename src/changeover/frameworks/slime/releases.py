"""The names of slime's that `private` relies on. slime has no releases, so a commit stands for one."""

from importlib import util
from pathlib import Path

from changeover.engines.base.source import Source

REMEDY = "Check out slime's commit 624b824, or install a newer changeover."
ACTOR = "slime.backends.megatron_utils.actor"
COMMON = "slime.backends.megatron_utils.update_weight.common"
CONVERT = "slime.backends.megatron_utils.megatron_to_hf"
UPDATERS = "UpdateWeightFromTensor", "UpdateWeightFromDistributed"
_HOOKS = [
    *(f"{ACTOR}:{name}" for name in UPDATERS),
    f"{ACTOR}:MegatronTrainRayActor.weight_updater",
    f"{COMMON}:all_gather_param(name,param)",
    f"{COMMON}:named_params_and_buffers(args,model)",
    f"{CONVERT}:convert_to_hf(args,model_name,name,param)",
]


def location() -> Path | None:
    """Of the slime that this process would import."""
    spec = util.find_spec("slime")
    return (
        Path(next(iter(spec.submodule_search_locations)))
        if spec and spec.submodule_search_locations
        else None
    )


def misfit() -> str | None:
    """Why that slime can't be used. Only its source is read."""
    if (package := location()) is None:
        return "slime isn't installed."
    source = Source(package.parent)
    missing = ", ".join(hook.replace(":", ".") for hook in _HOOKS if not source.defines(hook))
    return f"The slime in {package} has no {missing}, which changeover needs." if missing else None
