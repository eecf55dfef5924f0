"""A model with LoRA adapters as a source: every name of PEFT's that changeover relies on.

Checked against PEFT 0.22. Nothing here imports PEFT: whoever holds one of its models has done so.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from changeover.errors import ChangeoverError, UnsupportedError, some
from changeover.formats.lora import Adapters, Term
from changeover.layout.attributes import Slot
from changeover.layout.flat import by_slot, is_trained
from changeover.layout.inventory import Inventory, matches, unwrap
from changeover.sources.adapter import adapter_layout
from changeover.sources.base import Source
from changeover.sources.module import ModuleSource, checkpoint_layout
from changeover.sources.shards import Shards

_REMEDY = "train plain LoRA, or send a mapping of tensors that you merge again before each sync"
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_OWN_PARAMETERS = frozenset(
    {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector", "modules_to_save"}
)
"""Under these names PEFT keeps what belongs to one adapter, and not to the base."""


class PeftSource(ModuleSource):
    @classmethod
    def open(cls, model: Any, hf_config: Any, ignore: Sequence[str]) -> Source | None:
        if "peft" not in sys.modules or not isinstance(model, nn.Module):
            return None
        peft = sys.modules["peft"]
        theirs = peft.PeftModel, peft.PeftMixedModel, peft.tuners.tuners_utils.BaseTunerLayer
        return cls(model, ignore) if any(isinstance(module, theirs) for module in model.modules()) else None

    def shards(self, inventory: Inventory) -> Shards:
        if self.adapter is not None:
            alone = Alone(self.model, inventory, self.adapter, self.ignore)
            layout = adapter_layout(alone.layers, inventory)
            return Shards(inventory, layout, self.ignore, holds=alone.holds, plain_is_whole=True)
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
                    raise self._refusal(adapter, name, f"is {getattr(config.peft_type, 'value', config)}")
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
            raise self._refusal(", ".join(module.active_adapters), name, f"is a {type(module).__name__}")
        return None

    def _add_terms(self, layer: Any, prefix: str) -> None:
        lora, name = self._peft.tuners.lora.layer, prefix[:-1] or "the model"
        kind = next(base for base in type(layer).__mro__ if base.__module__.partition(".")[0] != "torch")
        if kind not in (lora.Linear, lora.Embedding, lora.ParamWrapper):
            what = f"is a {kind.__module__}.{kind.__name__}"
            raise self._refusal(", ".join(layer.active_adapters), name, what)
        for adapter in self._wanted(layer, name):
            if adapter not in layer.lora_A and adapter not in layer.lora_embedding_A:
                continue
            if variant := layer.lora_variant.get(adapter):
                what = type(variant).__name__
                raise self._refusal(adapter, name, "is DoRA (use_dora)" if "Dora" in what else f"is a {what}")
            if layer.lora_bias.get(adapter):
                raise self._refusal(adapter, name, "has a bias (lora_bias)")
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

    def _wanted(self, layer: Any, name: str) -> Sequence[str]:
        if layer.merged and layer.disable_adapters:
            raise ChangeoverError(
                f"the adapters of {name} are disabled, but still merged into it; call unmerge_adapter()"
            )
        return () if layer.merged or layer.disable_adapters else layer.active_adapters

    def _refusal(self, adapter: str, where: str, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"the adapter {adapter!r} of {where} {what}, which can't be merged; {_REMEDY}"
        )


class Alone(Peeled):
    """One adapter, active or not, which must be all that sets the model apart from its base."""

    def __init__(self, model: nn.Module, inventory: Inventory, wanted: str, ignore: Sequence[str]) -> None:
        configs = {n: one for m in model.modules() for n, one in vars(m).get("peft_config", {}).items()}
        if wanted not in configs and len(configs) != 1:
            raise ChangeoverError(
                f"the model has no adapter called {wanted!r}, but has {some(list(map(repr, configs)))}; give "
                "one of those as adapter="
            )
        self._name = name = wanted if wanted in configs else next(iter(configs))
        start = getattr(configs[name], "init_lora_weights", True)
        if isinstance(start, str) and start.lower().startswith(_CHANGE_THE_BASE):
            raise self._refusal(name, "the model", f"has changed its base (init_lora_weights={start!r})")
        if getattr(configs[name], "layer_replication", None):
            raise self._refusal(name, "the model", "repeats layers (layer_replication)")
        super().__init__(model, inventory)
        self.layers = {weight.removesuffix(".weight"): terms[0] for weight, terms in self.terms.items()}
        trained = [one.name for one in inventory.entries if is_trained(one) and not matches(one.name, ignore)]
        if others := [one for one in trained if _OWN_PARAMETERS.isdisjoint(one.split("."))]:
            raise self._refusal(name, "the model", f"is trained together with {some(others)}")

    def _settings_now(self) -> list[object]:
        return [(*layer.merged_adapters, layer.scaling.get(self._name)) for layer in self._switches]

    def _inside(self, module: Any, prefix: str) -> Any:
        if isinstance(module, self._peft.utils.other.ModulesToSaveWrapper):
            if self._name in module.modules_to_save:
                raise self._refusal(self._name, prefix[:-1], "replaces the layer (modules_to_save)")
            return module.original_module
        return super()._inside(module, prefix)

    def _wanted(self, layer: Any, name: str) -> Sequence[str]:
        if others := [one for one in layer.merged_adapters if one != self._name]:
            raise ChangeoverError(
                f"the adapter {others[0]!r} is merged into {name}, and an engine's base lacks it; call "
                "unmerge_adapter()"
            )
        adapts = self._name in layer.lora_A or self._name in layer.lora_embedding_A
        if adapts and isinstance(layer, self._peft.tuners.lora.layer.Embedding):
            raise self._refusal(self._name, name, "is on an embedding")
        if adapts and isinstance(layer, self._peft.tuners.lora.layer.ParamWrapper):
            raise self._refusal(self._name, name, "is on a bare parameter (target_parameters)")
        return [self._name]

    def _refusal(self, adapter: str, where: str, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"the adapter {adapter!r} of {where} {what}, which an engine's slot can't hold; train plain LoRA "
            "on linear layers only, or leave out adapter= to send the whole model"
        )
