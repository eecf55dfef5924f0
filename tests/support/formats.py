"""The quantised formats, worked out on whole tensors by torch alone."""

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


def quantise_rows(tensor, name):
    """{suffix: tensor} in "fp8-channel-bf16", "int4-g32-fp16" or the like, from docs/formats.md."""
    kind, size, short = name.split("-")
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[short]
    values = tensor.detach().to(dtype)
    groups = values[:, None] if size == "channel" else values.reshape(len(values), -1, int(size[1:]))
    scales = groups.abs().amax(-1, keepdim=True) / values.new_tensor(448 if kind == "fp8" else 7.5)
    scales[scales == 0] = torch.finfo(dtype).eps
    scaled = (groups / scales + 0).flatten(1)
    if kind == "fp8":
        return {"": scaled.clamp(-448, 448).to(FP8), "_scale": scales[..., 0]}
    nibbles = (scaled.clamp(-8, 7).round() + 8).to(torch.uint8)
    return {"_packed": (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).view(torch.int32), "_scale": scales[..., 0]}


def dyadic(shape, generator):
    """An adapter's factor whose products add up exactly, in any order and on any hardware."""
    return torch.randint(-8, 9, shape, generator=generator, device="cpu") / 16
