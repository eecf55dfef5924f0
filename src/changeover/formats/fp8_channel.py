"""Per-channel FP8, as compressed-tensors stores it: `X` in E4M3, and `X_scale` with a number for each row."""

from collections.abc import Iterator

import torch

from changeover.formats.base import WHOLE, Format
from changeover.formats.compressed import DTYPES, Compressed


class Fp8Channel(Compressed):
    dtype, block, largest, layout = "float8_e4m3fn", (1, WHOLE), 448.0, "float-quantized"
    fused = True

    def __init__(self, short: str) -> None:
        self.name, self.scale_dtype = f"fp8-channel-{short}", DTYPES[short]
        self.weights = {"type": "float", "num_bits": 8, "strategy": "channel"}

    @classmethod
    def variants(cls) -> Iterator[Format]:
        return map(cls, DTYPES)

    def encode(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        # Adding its zero point of 0 turns -0 into 0.
        return self.scaled(values, scales).add_(0.0).clamp_(-self.largest, self.largest)
