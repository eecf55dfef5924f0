"""A format in one file: int8, with a scale for every 2 x 16 values."""

import torch

from changeover.formats.base import Format


class Int8Tiles(Format):
    name, dtype, suffix, block = "toy-int8", "int8", "_step", (2, 16)

    def scales(self, maxima):
        return (maxima / torch.full_like(maxima, 127)).clamp_(min=2**-20)

    def encode(self, values, scales):
        return (values / scales).round_()
