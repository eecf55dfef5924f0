"""The checkpoint tensors of a model, worked out from its configuration alone."""

import json
import re
from pathlib import Path

from ...errors import ChangeoverError, describe

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.json"))}
MAX_TENSORS = 1_000_000
Shapes = dict[str, tuple[tuple[int, ...], str]]
"""Each name's shape and dtype."""


def shapes_of(model: str, layers: int | None, trust_remote_code: bool) -> Shapes:
    """`model` is a preset, `COUNTxKIB` for equal tensors, or whatever transformers can find a config for."""
    if equal := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", model.lower()):
        count, kib = map(int, equal.groups())
        if not (0 < count <= MAX_TENSORS and kib):
            raise ChangeoverError(f"--model {model}: give 1 to {MAX_TENSORS} tensors of at least 1 KiB")
        return {f"layers.{n}.weight": ((kib, 512), "bfloat16") for n in range(count)}

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from ...layout.conversion import converted_layout
    from ...layout.inventory import Inventory
    from ...layout.transformers import conversions
    from ...plan.manifest import Manifest

    try:
        if preset := PRESETS.get(model.lower()):
            config = AutoConfig.for_model(**json.loads(preset.read_text()))
        else:
            config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
        if layers is not None:
            config.get_text_config().num_hidden_layers = layers
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, trust_remote_code=trust_remote_code
            )
    except Exception as error:
        raise ChangeoverError(
            f"--model {model}: {describe(error).splitlines()[0]}; give one of {', '.join(PRESETS)}, "
            "COUNTxKIB such as 2000x512, a config.json, or a model's folder or hub name"
        ) from error
    inventory = Inventory(module)
    layout = converted_layout(inventory, next(conversions(module)), lambda: None) or inventory.layout()
    tied = Manifest.of([layout]).aliases
    return {name: (spec.shape, spec.dtype) for name, spec in layout.tensors.items() if name not in tied}
