"""The layout of a module whose checkpoint tensors are a function of its state dict."""

from collections.abc import Callable, Mapping

import torch

from changeover.layout.boxes import Box, TooScattered, locate
from changeover.layout.inventory import Inventory
from changeover.layout.records import Layout, Piece, Spec, View, dtype_name, dtype_named
from changeover.progress import progress
from changeover.tracing.contents import Content, Origin
from changeover.tracing.symbolic import META, Symbolic, Symbols

Convert = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]


def converted_layout(inventory: Inventory, convert: Convert) -> Layout | None:
    """Run `convert` on whole, storage-less tensors that have values only where this rank's shards are.

    None if it does more than rearrange values.
    """
    symbols, state = Symbols(), {}
    for entry in inventory.entries:
        if entry.saved:
            buffer, dtype = entry.local.view.buffer, dtype_named(entry.local.view.dtype)
            spans: list[tuple[Box, Content]] = [
                (box, Origin(buffer, dtype, offset, strides)) for box, offset, strides in entry.boxes
            ]
            state[entry.name] = symbols.tensor(entry.shape, dtype, torch.device("cpu"), spans)
    with torch.no_grad():
        converted = convert(dict(state))

    layout = Layout({}, [])
    for name, tensor in converted.items():
        progress()
        if not isinstance(tensor, Symbolic):
            return None
        shape, kind = tuple(tensor.shape), dtype_name(tensor.dtype)
        layout.tensors[name] = Spec(shape, kind)
        for size, offset, strides, origin in symbols.moves(
            tensor, torch.empty(shape, dtype=tensor.dtype, device=META)
        ):
            if not isinstance(origin, Origin) or origin.dtype != tensor.dtype or origin.rounded:
                return None
            assert isinstance(origin.root, int)
            try:
                found = locate(shape, size, offset, strides, origin.offset, origin.strides)
            except TooScattered:
                return None
            layout.pieces.extend(
                Piece(name, box, View(origin.root, kind, at, steps)) for box, at, steps in found
            )
    return None if symbols.untraceable else layout
