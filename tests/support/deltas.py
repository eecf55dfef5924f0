"""A patch's bytes, from their description in docs/deltas.md; and weights that change as in training."""

import struct

import torch

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def read_patch(data):
    """(positions, moves), in plain integers."""
    count, smalls, larges, low, unit = struct.unpack_from("<IIIHH", data)
    rest = data[16:]

    def take(nbytes):
        nonlocal rest
        taken, rest = rest[:nbytes], rest[nbytes:]
        return taken

    large = [int.from_bytes(take(unit), "little", signed=True) for _ in range(larges)]
    small = [int.from_bytes(take(1), "little", signed=True) for _ in range(smalls)]
    symbols, done = [0] * count, 0
    while done < low + 2:
        width = next(width for width in (8, 4, 2, 1) if done + width <= low + 2)
        plane = take((count * width + 7) // 8)
        for n in range(count):
            symbols[n] += plane[n * width // 8] // 2 ** (n * width % 8) % 2**width * 2**done
        done += width
    marks = [bit for bit in range(8 * len(rest)) if rest[bit // 8] // 2 ** (bit % 8) % 2]
    positions = [(mark - n) * 2**low + symbols[n] // 4 for n, mark in enumerate(marks)]
    moves = [
        [1, -1][kind] if kind < 2 else [small, large][kind - 2].pop(0) for kind in (s % 4 for s in symbols)
    ]
    return positions, moves


def nudge(tensor, density, seed):
    """Change that share of its elements in place, most by one ulp. They stay finite. Returns how many."""
    generator = torch.Generator().manual_seed(seed)
    chance, size, sign = (torch.rand(tensor.shape, generator=generator, device="cpu") for _ in range(3))
    chosen = (chance < density).to(tensor.device)
    values = tensor.detach()
    if values.dtype == torch.bool:
        values ^= chosen
        return int(chosen.sum())
    integers = values.view(INTEGERS[values.element_size()])
    moves = (0.18 / size.clamp(min=1e-3)).clamp(min=1).long() * torch.where(sign < 0.5, 1, -1)
    moved = integers + moves.to(values.device, integers.dtype)
    chosen &= moved.view(values.dtype).double().abs() < 1e4 if values.is_floating_point() else chosen
    integers.copy_(torch.where(chosen, moved, integers))
    return int(chosen.sum())
