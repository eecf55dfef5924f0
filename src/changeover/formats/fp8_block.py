"""Block FP8, as checkpoints hold it: `X` in E4M3, and `X_scale_inv` with a float32 for each block of it."""

from collections.abc import Mapping
from typing import Any

import torch

from changeover.formats.base import Format

_LARGEST = 448.0


class Fp8Block(Format):
    name, dtype, suffix, block = "fp8-block", "float8_e4m3fn", "_scale_inv", (128, 128)
    fused = True

    def suits(self, config: Mapping[str, Any], dtype: str) -> bool:
        return (
            config.get("quant_method") == "fp8" and tuple(config.get("weight_block_size") or ()) == self.block
        )

    def scales(self, maxima: torch.Tensor) -> torch.Tensor:
        # By a tensor, because a GPU would multiply by a number's reciprocal, which rounds differently.
        scales = maxima / torch.full_like(maxima, _LARGEST)
        return scales.masked_fill_(scales == 0, 1)

    def encode(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return (values / scales).clamp_(-_LARGEST, _LARGEST)
