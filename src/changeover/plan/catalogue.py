"""The trainer's manifest as it travels to every engine rank: shards by rule, and compressed.

Sharding is regular. Along one axis of a device mesh, the rank, the start of the shard and its place in memory
each go up in equal steps. So a tensor on 1,024 ranks takes a rule or two, and not 1,024 records. Shards that
follow no rule take one each.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from operator import add, sub
from typing import Annotated, NamedTuple

import msgspec

from changeover.errors import ChangeoverError
from changeover.layout.boxes import Box
from changeover.layout.records import Delta, Piece, Record, Spec, View
from changeover.plan.manifest import MAX_PIECES, Manifest, check_count
from changeover.progress import progress

_MAX_BYTES = 1 << 30
Numbers = tuple[int, ...]
Axes = tuple[tuple[Annotated[int, msgspec.Meta(ge=2, le=MAX_PIECES)], Numbers], ...]


class Holder(Record, frozen=True):
    """Where one trainer rank's buffers lie."""

    devices: list[str]
    buffers: bytes
    """For each, twice the index of its device, plus 1 if it can be mapped where it lies."""
    tables: dict[str, int]
    """By device, the buffer of its scales."""
    route: str | None
    """The one that the user asked for."""

    @classmethod
    def of(cls, places: Sequence[tuple[str, bool]], tables: dict[str, int], route: str | None) -> "Holder":
        devices = sorted({device for device, _ in places})
        return cls(devices, bytes(2 * devices.index(name) + shared for name, shared in places), tables, route)

    def place(self, buffer: int) -> tuple[str, bool]:
        index, shareable = divmod(self.buffers[buffer], 2)
        return self.devices[index], bool(shareable)


class _Rule(Record, frozen=True):
    """Pieces that differ from the first only in their `_numbers`. Each axis is a count and a step."""

    rank: int
    box: Box
    view: View
    delta: Delta | None
    axes: Axes


class _Packed(Record, frozen=True):
    tensors: dict[str, Spec]
    rules: dict[str, list[_Rule]]
    aliases: dict[str, str]
    holders: list[Holder]
    digests: dict[str, bytes]


class Catalogue(NamedTuple):
    manifest: Manifest
    holders: list[Holder]
    digests: dict[str, bytes]
    """Of the tensors that all their holders offer as steady."""


def pack(manifest: Manifest, holders: list[Holder], digests: Sequence[Mapping[str, bytes]]) -> bytes:
    """`holders` and `digests` are by rank."""
    rules, steady = {}, {}
    for name, boxes in manifest.holders.items():
        progress()
        pieces = [pair for replicas in boxes.values() for pair in replicas]
        rules[name] = _rules(pieces)
        if all(name in digests[rank] for rank, _ in pieces):
            parts = (digests[rank][name] for rank in sorted({rank for rank, _ in pieces}))
            steady[name] = hashlib.blake2b(b"".join(parts), digest_size=16).digest()
    return zlib.compress(
        msgspec.msgpack.encode(_Packed(manifest.tensors, rules, manifest.aliases, holders, steady))
    )


def unpack(data: bytes) -> Catalogue:
    """It comes from another process, so it is checked as a layout is."""
    if len(text := zlib.decompressobj().decompress(data, _MAX_BYTES)) == _MAX_BYTES:
        raise ChangeoverError("the trainer's layouts take over 1 GiB; no model this large can be synced")
    packed = msgspec.msgpack.decode(text, type=_Packed)
    sizes = (prod(count for count, _ in rule.axes) for rules in packed.rules.values() for rule in rules)
    check_count("shards", sum(sizes), MAX_PIECES)
    holders: dict[str, dict[Box, list[tuple[int, Piece]]]] = {}
    for name, rules in packed.rules.items():
        progress()
        boxes = holders[name] = {}
        pieces = [pair for rule in rules for pair in _pieces(name, rule)]
        for pair in sorted(pieces, key=lambda pair: pair[0]) if len(pieces) > 1 else pieces:
            boxes.setdefault(pair[1].box, []).append(pair)
    adapted = frozenset(name for name, rules in packed.rules.items() if any(rule.delta for rule in rules))
    manifest = Manifest(packed.tensors, holders, packed.aliases, adapted)
    manifest.check()
    return Catalogue(manifest, packed.holders, packed.digests)


def _numbers(rank: int, piece: "Piece | _Rule") -> Numbers:
    view, delta = piece.view, piece.delta
    factors = (delta.left.offset, delta.right.offset) if delta else ()
    return (rank, view.buffer, view.offset, *factors, *[run[0] for run in piece.box])


def _rules(pieces: list[tuple[int, Piece]]) -> list[_Rule]:
    alike: dict[object, list[tuple[Numbers, Axes, Piece]]] = defaultdict(list)
    for rank, piece in pieces:
        view, delta = piece.view, piece.delta
        factors = delta and (
            delta.rank,
            delta.scale,
            *((v.buffer, v.dtype, v.strides) for v in (delta.left, delta.right)),
        )
        alike[view.dtype, view.strides, factors, *[run[1:] for run in piece.box]].append(
            (_numbers(rank, piece), (), piece)
        )
    rules = []
    for items in alike.values():
        items.sort(key=lambda item: item[0])
        while len(items) > 1 and len(fewer := list(_runs(items))) < len(items):
            items = fewer
        rules += [_Rule(numbers[0], p.box, p.view, p.delta, axes) for numbers, axes, p in items]
    return rules


def _runs(items: list[tuple[Numbers, Axes, Piece]]) -> Iterator[tuple[Numbers, Axes, Piece]]:
    """Join neighbours that have the same axes and lie equal steps apart, which gives them a further axis."""
    start = 0
    while start < len(items):
        (first, axes, piece), end, step = items[start], start + 1, None
        while end < len(items) and items[end][1] == axes:
            difference = tuple(map(sub, items[end][0], items[end - 1][0]))
            if difference != (step := step or difference):
                break
            end += 1
        yield first, (*axes, (end - start, step)) if step else axes, piece
        start = end


def _pieces(name: str, rule: _Rule) -> Iterator[tuple[int, Piece]]:
    box, view, delta = rule.box, rule.view, rule.delta
    if not rule.axes:
        yield rule.rank, Piece(name, box, view, delta)
        return
    points = [_numbers(rule.rank, rule)]
    for count, step in rule.axes:
        layer = list(points)
        for _ in range(count - 1):
            layer = [tuple(map(add, point, step)) for point in layer]
            points += layer
    for rank, buffer, offset, *starts in points:
        if delta is not None:
            left, right = (
                View(v.buffer, v.dtype, starts.pop(0), v.strides) for v in (delta.left, delta.right)
            )
            delta = Delta(left, right, delta.rank, delta.scale)
        if (buffer, offset) != (view.buffer, view.offset):
            view = View(buffer, view.dtype, offset, view.strides)
        at = tuple(
            [run if run[0] == start else (start, *run[1:]) for start, run in zip(starts, box, strict=True)]
        )
        yield rank, Piece(name, at, view, delta)
