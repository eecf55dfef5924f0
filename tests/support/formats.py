"""Block FP8, worked out on whole tensors, on the CPU, by torch alone."""

import torch
from torch import nn

FP8 = torch.float8_e4m3fn


def quantise(tensor):
    """(values, scales) of the last two dimensions."""
    wide = tensor.detach().float().cpu()
    rows, columns = wide.shape[-2:]
    padded = nn.functional.pad(wide, (0, -columns % 128, 0, -rows % 128))
    blocks = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    scales[scales == 0] = 1
    values = (blocks / scales).clamp(-448, 448).to(FP8).view(padded.shape)
    return values[..., :rows, :columns].contiguous(), scales.squeeze((-3, -1))


def quantised_checkpoint(weights, chosen):
    """`chosen(name)` says which tensors are quantised."""
    found = {}
    for name, tensor in weights.items():
        if chosen(name):
            found[name], found[name + "_scale_inv"] = (part.to(tensor.device) for part in quantise(tensor))
        else:
            found[name] = tensor
    return found


def dyadic(shape, generator):
    """An adapter's factor whose products add up exactly, in any order and on any hardware."""
    return torch.randint(-8, 9, shape, generator=generator, device="cpu") / 16
