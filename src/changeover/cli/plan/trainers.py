"""The layout and the memory of each rank of a trainer that is only described."""

from collections.abc import Iterable
from typing import NamedTuple

from changeover.cli.layouts import Parallelism
from changeover.cli.plan.model import Model, Tensor, rows, share
from changeover.errors import ChangeoverError
from changeover.layout.boxes import Box, counts, dense_strides, volume
from changeover.layout.records import Layout, Piece, View
from changeover.plan.manifest import MAX_PIECES

KINDS = {"megatron": ["tp", "pp", "vp", "cp", "ep", "etp", "first", "last"], "fsdp": ["dp"]}


class Rank(NamedTuple):
    layout: Layout
    weights: int
    gradients: int
    optimizer: int
    """These three are bytes, with Adam."""


def ranks_of(model: Model, given: Parallelism, gpus: int) -> list[Rank]:
    if given.kind == "fsdp":
        size = given.sizes["dp"] if "dp" in given.typed else gpus
        _divides(f"dp={size}", size, gpus, "GPUs")
        lengths = [tensor.spec.shape[0] for tensor in model.tensors if tensor.expert is None]
        shards = sum(-(-length // -(-length // size)) for length in lengths if length)
        _require_few((shards + len(model.tensors) - len(lengths)) * (gpus // size))
        return [_fsdp(model, rank, size) for rank in range(size)] * (gpus // size)
    return _Megatron(model, given, gpus).ranks()


def _divides(what: str, size: int, whole: int, of: str) -> None:
    if whole % size:
        raise ChangeoverError(f"--trainer: {what} doesn't divide the {whole} {of}.")


def _require_few(shards: int) -> None:
    if shards > MAX_PIECES:
        raise ChangeoverError(
            f"--trainer: its ranks hold {shards:,} shards, and the limit is {MAX_PIECES:,}. Use fewer "
            "--gpus, or a layout with fewer replicas."
        )


def _layout(held: Iterable[tuple[Tensor, list[Box]]], dtype: str | None = None) -> Layout:
    layout = Layout({}, [])
    for tensor, boxes in held:
        layout.tensors[tensor.name] = tensor.spec
        for box in boxes:
            view = View(len(layout.pieces), dtype or tensor.spec.dtype, 0, dense_strides(counts(box)))
            layout.pieces.append(Piece(tensor.name, box, view))
    return layout


def _fsdp(model: Model, rank: int, size: int) -> Rank:
    """Float32 weights. transformers stacks a layer's experts, so those are dealt out whole."""

    def held(tensor: Tensor) -> list[Box]:
        length = tensor.spec.shape[0]
        if tensor.expert is not None:
            return rows(tensor, 0, length) if tensor.expert // -(-model.experts // size) == rank else []
        return rows(tensor, rank * -(-length // size), (rank + 1) * -(-length // size))

    layout = _layout(((tensor, boxes) for tensor in model.tensors if (boxes := held(tensor))), "float32")
    elements = sum(volume(piece.box) for piece in layout.pieces)
    return Rank(layout, 4 * elements, 4 * elements, 8 * elements)


class _Megatron:
    """Its default order of ranks, TransformerEngine's layers, bfloat16, and the distributed optimizer."""

    def __init__(self, model: Model, given: Parallelism, gpus: int) -> None:
        self._model, sizes = model, given.sizes
        self._tp, self._pp, self._ep = sizes["tp"], sizes["pp"], sizes["ep"]
        self._etp = sizes["etp"] if "etp" in given.typed else self._tp
        _divides(f"tp x cp x pp = {(size := self._tp * sizes['cp'] * self._pp)}", size, gpus, "GPUs")
        _divides(f"tp={self._tp}", self._tp, model.heads, "attention heads")
        model.require_whole_heads("--trainer", self._tp)
        if model.experts:
            _divides(f"etp x ep x pp = {(size := self._etp * self._ep * self._pp)}", size, gpus, "GPUs")
            _divides(f"ep={self._ep}", self._ep, model.experts, "experts")
        elif self._ep > 1:
            raise ChangeoverError("--trainer: ep is for a model with experts, and this one has none.")
        self._width = gpus // self._pp
        self._stages = _stages(model.layers, given)
        _require_few(sum(self._width // (1 if t.expert is None else self._ep) for t in model.tensors))

    def ranks(self) -> list[Rank]:
        stages: list[list[Tensor]] = [[] for _ in range(self._pp)]
        for tensor in self._model.tensors:
            first = tensor.role in ("vocabulary", "tower") and "lm_head" not in tensor.name
            ends = 0 if first else self._pp - 1
            stages[ends if tensor.layer is None else self._stages[tensor.layer]].append(tensor)
        return [
            self._rank(stages, stage, within) for stage in range(self._pp) for within in range(self._width)
        ]

    def _rank(self, stages: list[list[Tensor]], stage: int, within: int) -> Rank:
        each = self._model.experts // self._ep
        dense = [(t, self._dense(t, within % self._tp)) for t in stages[stage] if t.expert is None]
        experts = [
            (tensor, share(tensor, within % self._etp, self._etp, 1, "--trainer: etp"))
            for tensor in stages[stage]
            if tensor.expert is not None and tensor.expert // each == within // self._etp % self._ep
        ]
        # The last stage has a copy of a tied embedding, which isn't sent.
        copied = self._model.tied and 0 < stage == self._pp - 1
        copies = [
            (t, self._dense(t, within % self._tp)) for t in stages[0] if copied and t.role == "vocabulary"
        ]
        plain, routed = (
            sum(volume(b) for _, boxes in held for b in boxes) for held in (dense + copies, experts)
        )
        stepped = (plain * self._tp + routed * self._etp * self._ep) // self._width
        return Rank(_layout(dense + experts), 2 * (plain + routed), 4 * (plain + routed), 12 * stepped)

    def _dense(self, tensor: Tensor, rank: int) -> list[Box]:
        attention = self._model.attention[tensor.layer or 0]
        if tensor.role not in ("q", "k", "v") or attention.latent or attention.kv_heads >= self._tp:
            return share(tensor, rank, self._tp, 128 * self._tp, "--trainer: tp")
        # Each KV head's queries, key and value lie together, and several ranks share them out in that order.
        sharers, projections = self._tp // attention.kv_heads, self._model.projections[tensor.layer]
        q, k, v = (projections.get(role, 0) // attention.kv_heads for role in ("q", "k", "v"))
        group, turn = divmod(rank, sharers)
        step = -(-(q + k + v) // sharers)
        before, length = {"q": (0, q), "k": (q, k), "v": (q + k, v)}[tensor.role]
        start, stop = max(turn * step - before, 0), min((turn + 1) * step - before, length)
        return rows(tensor, group * length + start, group * length + stop)


def _stages(layers: int, given: Parallelism) -> list[int]:
    """The stage of each layer."""
    pp, vp = given.sizes["pp"], given.sizes["vp"]
    if pp == 1 and (vp > 1 or given.typed & {"first", "last"}):
        raise ChangeoverError("--trainer: vp, first and last need pp above 1.")
    ends = {stage: given.sizes[end] for stage, end in ((0, "first"), (pp - 1, "last")) if end in given.typed}
    left, others = layers - sum(ends.values()), pp - len(ends)
    if left < others or (left % others if others else left):
        raise ChangeoverError(
            f"--trainer: of the {layers} layers, {left} are left for {others} equal stages. Choose first= "
            "and last=, the layers of the outer stages, so that they divide."
        )
    held = [ends.get(stage) or left // others for stage in range(pp)]
    for count in held:
        _divides(f"vp={vp}", vp, count, "layers of a stage")
    return [stage for _ in range(vp) for stage in range(pp) for _ in range(held[stage] // vp)]
