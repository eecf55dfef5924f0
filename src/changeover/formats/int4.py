"""INT4 for W4A16, as compressed-tensors stores it.

`X_packed` has eight values in each int32, the first in its lowest bits, and each with 8 added. `X_scale` has
a number for each group of a row. `X_shape` is the matrix's shape, which never changes.
"""

from collections.abc import Iterator
from itertools import product, starmap

import torch

from changeover.formats.base import Format
from changeover.formats.compressed import DTYPES, Compressed
from changeover.layout.records import Spec

_GROUPS = (32, 64, 128)


class Int4(Compressed):
    dtype, pack, stored_suffix, constants = "int32", 8, "_packed", ("*weight_shape",)
    largest, layout = 7.5, "pack-quantized"
    fused = True

    def __init__(self, group: int, short: str) -> None:
        self.name, self.block, self.scale_dtype = f"int4-g{group}-{short}", (1, group), DTYPES[short]
        self.weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group}

    @classmethod
    def variants(cls) -> Iterator[Format]:
        return starmap(cls, product(_GROUPS, DTYPES))

    def applies_to(self, spec: Spec) -> bool:
        return super().applies_to(spec) and not spec.shape[-1] % self.block[1]

    def encode(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """A NaN has no integer. It shows in its group's scale."""
        return self.scaled(values, scales).nan_to_num_().clamp_(-8, 7).round_().add_(8)
