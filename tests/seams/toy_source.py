"""A source for a trainer that lays all its weights end to end, and keeps one range of that on each rank.

The trainer has `table`, the names and shapes in order; `flat`, this rank's range; and `start`, its offset.
"""

from math import prod

from changeover.layout.boxes import locate
from changeover.layout.records import Layout, Piece, Spec, View
from changeover.sources.base import Source


class FlatSource(Source):
    accepts = "a flat trainer"

    @classmethod
    def open(cls, model, hf_config, ignore):
        return cls(model, ignore) if type(model).__name__ == "FlatTrainer" else None

    def layout(self, inventory):
        (flat,) = inventory.entries
        view, (length,) = flat.local.view, flat.shape
        layout, at = Layout({}, []), -self.model.start  # where the tensor begins, from this rank's start
        for name, shape in self.model.table.items():
            layout.tensors[name] = Spec(shape, view.dtype)
            first, end = max(at, 0), min(at + prod(shape), length)
            if first < end:
                for box, offset, strides in locate(shape, (end - first,), first - at, (1,), first, (1,)):
                    place = View(view.buffer, view.dtype, view.offset + offset, strides)
                    layout.pieces.append(Piece(name, box, place))
            at += prod(shape)
        return layout
