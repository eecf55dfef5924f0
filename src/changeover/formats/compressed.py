"""What compressed-tensors' formats have in common: their configuration, and their arithmetic.

That library computes in the model's own dtype, and rounds to it after every step. So each of its formats has
a variant for each dtype, and a float32 trainer gives the bytes that its 16-bit checkpoint would.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from changeover.formats.base import Format
from changeover.layout.records import Spec, dtype_named

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def described(config: Mapping[str, Any]) -> str:
    """Any checkpoint's `quantization_config`, in a few words."""
    words = [config.get("quant_method"), config.get("format")]
    for group in (config.get("config_groups") or {}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {"dynamic": True}
        words += [
            f"{weights.get('type')}{weights.get('num_bits')} by {weights.get('strategy')}",
            weights.get("group_size") and f"groups of {weights['group_size']}",
            not weights.get("symmetric", True) and "asymmetric",
            weights.get("actorder") and f"actorder {weights['actorder']}",
            inputs.get("dynamic") is not True and "static activations",
        ]
    words += [key for key in ("transform_config", "sparsity_config") if config.get(key)]
    return ", ".join(dict.fromkeys(map(str, filter(None, words))))[:300]


class Compressed(Format):
    suffix = "_scale"
    largest: float
    """What a block's largest size is scaled to."""
    layout: str
    weights: dict[str, object]
    """The `format` and the `weights` of the configurations that ask for it."""

    def suits(self, config: Mapping[str, Any], dtype: str) -> bool:
        groups = (config.get("config_groups") or {}).values()
        # After a transform, such as a rotation, the engine expects other values than the trainer's.
        plain = not (config.get("transform_config") or config.get("sparsity_config"))
        return (
            config.get("quant_method") == "compressed-tensors"
            and (dtype, plain, bool(groups)) == (self.scale_dtype, True, True)
            and all(self._suits(group, config.get("format")) for group in groups)
        )

    def applies_to(self, spec: Spec) -> bool:
        return super().applies_to(spec) and len(spec.shape) == 2

    def scales(self, maxima: torch.Tensor) -> torch.Tensor:
        scales = self._rounded(self._rounded(maxima) / torch.full_like(maxima, self.largest))
        return scales.masked_fill_(scales == 0, torch.finfo(dtype_named(self.scale_dtype)).eps)

    def scaled(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return self._rounded(self._rounded(values) / scales)

    def _rounded(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(dtype_named(self.scale_dtype)).float()

    def _suits(self, group: Mapping[str, Any], layout: object) -> bool:
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {"dynamic": True}
        return (
            (group.get("format") or layout) == self.layout
            and all(weights.get(key) == value for key, value in self.weights.items())
            and weights.get("symmetric", True) is True
            and weights.get("actorder") in (None, False, "weight", "static")  # the others reorder the groups
            and not (weights.get("dynamic") or weights.get("scale_dtype") or group.get("output_activations"))
            and inputs.get("dynamic") is True  # or its scales would need calibrating again
        )

    @classmethod
    def variants(cls) -> Iterator[Format]:
        yield from ()
