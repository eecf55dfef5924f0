"""A model with LoRA adapters as a source: every name of PEFT's that changeover relies on.

Checked against PEFT 0.22. Nothing here imports PEFT: whoever holds one of its models has done so.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from changeover.errors import ChangeoverError, UnsupportedError
from changeover.formats.lora import Adapters, Term
from changeover.layout.attributes import Slot
from changeover.layout.flat import by_slot
from changeover.layout.inventory import Inventory, unwrap
from changeover.sources.base import Source
from changeover.sources.module import ModuleSource, checkpoint_layout
from changeover.sources.shards import Shards

_REMEDY = "train plain LoRA, or send a mapping of tensors that you merge again before each sync"


class PeftSource(ModuleSource):
    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        if "peft" not in sys.modules or not isinstance(model, nn.Module):
            return None
        peft = sys.modules["peft"]
        theirs = peft.PeftModel, peft.PeftMixedModel, peft.tuners.tuners_utils.BaseTunerLayer
        return cls(model, ignore) if any(isinstance(module, theirs) for module in model.modules()) else None

    def shards(self, inventory: Inventory) -> Shards:
        peeled = Peeled(self.model, inventory)
        adapters = Adapters(peeled.bare, peeled.terms, inventory)
        layout = adapters.layout(partial(checkpoint_layout, peeled.bare))
        return Shards(
            inventory, layout, self.ignore, holds=peeled.holds, plain_is_whole=True, adapters=adapters
        )


class Peeled:
    """A PEFT model as the model inside it, and the adapters that its forward pass adds."""

    def __init__(self, model: nn.Module, inventory: Inventory) -> None:
        self._entries = by_slot(inventory)
        self.terms: dict[str, list[Term]] = {}
        """By the parameter's name in `bare`."""
        self._peft: Any = sys.modules["peft"]
        self._switches: list[Any] = []
        self.bare = self._peel(model, "")
        """A shallow copy of the module tree, on the very same parameters."""
        self._settings = self._settings_now()

    def holds(self) -> bool:
        """Whether no adapter has been switched, merged or rescaled since."""
        return self._settings_now() == self._settings

    def _settings_now(self) -> list[object]:
        return [
            (
                *layer.active_adapters,
                layer.disable_adapters,
                *vars(layer).get("merged_adapters", ()),
                *vars(layer).get("scaling", {}).values(),
            )
            for layer in self._switches
        ]

    def _peel(self, module: nn.Module, prefix: str) -> nn.Module:
        module = unwrap(module)
        while (inner := self._inside(module, prefix)) is not None:
            module = unwrap(inner)
        bare = object.__new__(type(module))
        children = {
            name: None if child is None else self._peel(child, f"{prefix}{name}.")
            for name, child in module._modules.items()
        }
        vars(bare).update(vars(module), _modules=children)
        return bare

    def _inside(self, module: Any, prefix: str) -> Any:
        peft, name = self._peft, prefix[:-1] or "the model"
        tuners, wrappers = peft.tuners.tuners_utils, peft.utils.other
        if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
            for adapter, config in module.peft_config.items():
                if config.peft_type != "LORA":
                    raise _unmergeable(adapter, name, f"is {getattr(config.peft_type, 'value', config)}")
            return module.base_model
        if isinstance(module, tuners.BaseTuner):
            return module.model
        if isinstance(module, tuners.BaseTunerLayer):
            self._switches.append(module)
            self._add_terms(module, prefix)
            return module.base_layer
        if isinstance(module, wrappers.ModulesToSaveWrapper):
            self._switches.append(module)
            active = [] if module.disable_adapters else module.active_adapters
            trained = (module.modules_to_save[one] for one in active if one in module.modules_to_save)
            return next(trained, module.original_module)
        if isinstance(module, wrappers.AuxiliaryTrainingWrapper):
            raise _unmergeable(", ".join(module.active_adapters), name, f"is a {type(module).__name__}")
        return None

    def _add_terms(self, layer: Any, prefix: str) -> None:
        lora, name = self._peft.tuners.lora.layer, prefix[:-1] or "the model"
        kind = next(base for base in type(layer).__mro__ if base.__module__.partition(".")[0] != "torch")
        if kind not in (lora.Linear, lora.Embedding, lora.ParamWrapper):
            what = f"is a {kind.__module__}.{kind.__name__}"
            raise _unmergeable(", ".join(layer.active_adapters), name, what)
        if layer.merged and layer.disable_adapters:
            raise ChangeoverError(
                f"the adapters of {name} are disabled, but still merged into it; call unmerge_adapter()"
            )
        for adapter in () if layer.merged or layer.disable_adapters else layer.active_adapters:
            if adapter not in layer.lora_A and adapter not in layer.lora_embedding_A:
                continue
            if variant := layer.lora_variant.get(adapter):
                what = type(variant).__name__
                raise _unmergeable(adapter, name, "is DoRA (use_dora)" if "Dora" in what else f"is a {what}")
            if layer.lora_bias.get(adapter):
                raise _unmergeable(adapter, name, "has a bias (lora_bias)")
            a: Slot
            b: Slot
            if kind is lora.Embedding:
                a, b = (
                    (held._parameters, adapter) for held in (layer.lora_embedding_A, layer.lora_embedding_B)
                )
                transposed = True
            else:
                a, b = (
                    (unwrap(held[adapter])._parameters, "weight") for held in (layer.lora_A, layer.lora_B)
                )
                transposed = layer.fan_in_fan_out
            if kind is lora.ParamWrapper:  # the parameter itself may have been flattened
                base = self._entries.get(
                    (id(unwrap(layer.get_base_layer())._parameters), layer.parameter_name)
                )
                if base is not None and len(base.shape) == 3:
                    transposed = not getattr(layer, "_did_swap_in_out_features", False)
            parameter = prefix + (layer.parameter_name if kind is lora.ParamWrapper else "weight")
            self.terms.setdefault(parameter, []).append(Term(a, b, float(layer.scaling[adapter]), transposed))


def _unmergeable(adapter: str, where: str, what: str) -> UnsupportedError:
    return UnsupportedError(f"the adapter {adapter!r} of {where} {what}, which can't be merged; {_REMEDY}")
