"""A trainer rank whose address is a store. Every rank writes its own files, and rank 0 then commits them."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from itertools import accumulate, chain
from typing import Any

import msgspec
import numpy as np

from changeover.control import messages as m
from changeover.control.waits import Waits
from changeover.errors import ChangeoverError, MismatchError, VerificationError, some
from changeover.layout.boxes import Box
from changeover.layout.records import Layout
from changeover.memory.devices import Devices
from changeover.plan.manifest import Manifest, check_replicas
from changeover.sources.base import Source
from changeover.sources.shards import Shards
from changeover.sources.twins import Twins
from changeover.store import format as f
from changeover.store import tiles
from changeover.store.history import History
from changeover.store.objects import Store
from changeover.store.team import Team
from changeover.store.writer import Part, Writer, Wrote
from changeover.sync import residence
from changeover.sync.samples import Samples
from changeover.sync.snapshot import Snapshot
from changeover.sync.workspace import Workspace

_log = logging.getLogger("changeover")
Share = list[tuple[str, Box, Box, str]]
Files = list[list[tuple[str, Box]]]


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    base: str | None
    """Where the base of deltas is kept, if there are any."""
    dtypes: list[tuple[str, str]]
    full_every: int
    keep: int
    finite_only: bool


class _Checked(msgspec.Struct):
    changed: bool
    samples: dict[str, int]


class _Order(msgspec.Struct):
    """What one rank is to write."""

    folder: str
    first: int
    full: bool
    known: list[int] | None


class Publisher:
    def __init__(
        self,
        model: Source,
        store: Store,
        team: Team,
        waits: Waits,
        policy: Policy,
        documents: Mapping[str, str],
    ) -> None:
        self._model, self._team, self._waits, self._policy = model, team, waits, policy
        self._history, self._writer, self._documents = History(store), Writer(store, policy.base), documents
        self.settled = self._planned = self._warned = False
        self._shards: Shards | None = None
        self._workspace: Workspace | None = None
        self._devices = Devices(())
        # The rest is the leader's.
        self._id, self._layout = secrets.token_hex(8), b""
        self._tensors: list[f.Tensor] = []
        self._counts: list[tuple[int, int]] = []
        """Each rank's files and tiles."""
        self._full_bytes = 0
        self._last: f.Record | None = None
        self._sums: list[int] = []

    @property
    def captures(self) -> bool:
        return isinstance(self._model, Snapshot)

    def capture(self) -> None:
        if not isinstance(self._model, Snapshot):
            self._model = Snapshot(self._model, self._waits, with_samples=self._team.size > 1)
            self._admit()
            self._shards = None
        self._model.capture()

    def publish(self, version: int | None, begin: Callable[[str], None]) -> m.Finish:
        team = self._team
        with team.call():
            team.decide((version, self._policy), tuple[int | None, Policy], self._agree, None)
            begin("check")
            sources, checked = self._check()
            shards, workspace = self._shards, self._workspace
            assert shards is not None and workspace is not None
            writes = shards.writes()
            with self._devices.current():
                if planned := team.decide(checked, _Checked, self._must_plan, bool):
                    begin("plan")
                    self._plan(shards)
                if shards.factors:
                    begin("measure")
                    workspace.measure()
                begin("copy")
                draft: list[f.Record] = []
                order = team.deal(None, None, lambda _: self._orders(version, draft), _Order)
                wrote = self._writer.write(sources, order.folder, order.first, order.full, order.known)
                workspace.release()
                if shards.writes() != writes:
                    raise VerificationError(
                        "the model was written to while it was being stored; make sure that no other thread "
                        "trains during a sync, then sync again"
                    )
                self._model.confirm()
            begin("commit")
            finish = team.decide(wrote, Wrote, lambda found: self._commit(draft[0], found, planned), m.Finish)
        if self._last is not None and self._last.full:
            self._prune(self._last)
        return finish

    def abandon(self, fault: Any) -> None:
        self._planned = False
        if self._workspace is not None:
            self._workspace.release()

    def close(self) -> None:
        self._writer.close()
        self._team.close()
        self._shards = self._workspace = None
        if self.captures:
            self._model.model.clear()

    def _check(self) -> tuple[np.ndarray, _Checked]:
        """Where the weights can be read, once training has finished with them."""
        self._model.refresh(settled=self.settled)
        own = None if self._shards is None else self._shards.addresses()
        fresh = self._shards is None or own is None
        if self._shards is None or own is None:
            self._shards, self._planned = None, False
            shards = self._model.learn()
            self._devices = Devices({b.device for b in shards.inventory.buffers if b.device.type != "meta"})
            self._workspace, own = Workspace(shards, self._devices, self._waits), shards.inventory.addresses
            self._samples, self._twins, self._shards = Samples(shards), None, shards
        shards, samples = self._shards, {}
        assert self._workspace is not None
        with self._devices.current():
            self._devices.wait(self._waits.timeout, all_streams=not self.settled)
            sources = residence.readable(shards.inventory, own, residence.asleep(own, shards.buffers))
            sources = self._workspace.locate(sources)
            tied_by_value = isinstance(shards.inventory.holder, Mapping)  # a module shows its ties
            if tied_by_value and (fresh or not (self._twins and self._twins.hold(sources))):
                self._twins, self._planned = Twins(shards.layout, sources, shards.devices), False
            if isinstance(self._model, Snapshot):
                samples = self._model.sampled
            elif self._team.size > 1:
                samples = dict(zip(self._samples.names, self._samples.take(sources), strict=True))
        return sources, _Checked(not self._planned, samples)

    def _plan(self, shards: Shards) -> None:
        self._planned, team = False, self._team
        layout = self._twins.layout if self._twins else shards.layout
        share = team.deal(layout.without_absent() if team.seat else layout, Layout, self._share, Share)
        pieces = {(piece.tensor, piece.box): piece for piece in layout.pieces}
        parts = [
            Part(pieces[name, held], tile, dtype)
            for name, held, box, dtype in share
            for tile in tiles.cut(layout.tensors[name].shape, box)
        ]
        self._writer.plan(shards, parts)
        self._admit()
        files = [[(part.source.tensor, part.box) for part in page.parts] for page in self._writer.pages]
        team.decide(files, Files, self._lay_out, None)
        self._planned = True

    def _admit(self) -> None:
        self._model.admit(chain.from_iterable(page.copies for page in self._writer.pages), False)

    def _agree(self, found: list[tuple[int | None, Policy]]) -> None:
        for rank, (version, policy) in enumerate(found):
            if version != found[0][0]:
                text = f"trainer rank 0 sends version={found[0][0]} and rank {rank} version={version}"
            elif policy != found[0][1]:
                text = (
                    f"trainer ranks 0 and {rank} differ in delta=, dtype=, full_every=, keep= or nonfinite="
                )
            else:
                continue
            raise MismatchError(f"{text}; pass the same on every rank", ranks=[f"trainer rank {rank}"])

    def _must_plan(self, found: list[_Checked]) -> bool:
        check_replicas([one.samples for one in found])
        return any(one.changed for one in found)

    def _share(self, layouts: list[Layout]) -> list[Share]:
        manifest = Manifest.of(layouts)
        self._tensors = tiles.stored_tensors(manifest, dict(self._policy.dtypes))
        dtypes = {tensor.name: tensor.dtype for tensor in self._tensors}
        return [[(*one, dtypes[one[0]]) for one in own] for own in tiles.shares(manifest, len(layouts))]

    def _lay_out(self, found: list[Files]) -> None:
        numbers, files = {t.name: n for n, t in enumerate(self._tensors)}, list(chain.from_iterable(found))
        listed = [f.Tile(numbers[name], box) for file in files for name, box in file]
        contents = f.Contents(self._tensors, listed, list(map(len, files)), dict(self._documents))
        self._layout, self._full_bytes = f.encode_contents(contents), int(contents.sizes.sum())
        self._counts = [(len(own), sum(map(len, own))) for own in found]

    def _orders(self, version: int | None, draft: list[f.Record]) -> list[_Order]:
        """It leaves the version's record, as far as that is known yet, in `draft`."""
        history, last, layout = self._history, self._last, f.Blob.of(self._layout)
        sequence = max(history.sequences(), default=0) + 1
        newest = next(history.readable(), None)
        if last and newest and newest.sequence >= last.sequence and newest.publisher != self._id:
            raise history.rival()
        follows = (
            self._policy.base
            and last
            and (newest, layout, sequence) == (last, last.layout, last.sequence + 1)
        )
        parent, id_ = last if follows else None, secrets.token_hex(8)
        based = parent if parent and sequence - parent.base < self._policy.full_every else None
        latest = max(filter(None, (last, newest)), key=lambda one: one.sequence, default=None)
        record = f.Record(
            sequence=sequence,
            id=id_,
            version=(latest.version if latest else 0) + 1 if version is None else version,
            publisher=self._id,
            time=0,
            base=based.base if based else sequence,
            base_id=based.base_id if based else id_,
            parent=parent.id if parent else None,
            layout=layout,
            index=layout,
            full_bytes=self._full_bytes,
            delta_bytes=0,
        )
        draft.append(record)
        files, starts = ([0, *accumulate(column)] for column in zip(*self._counts, strict=True))
        return [
            _Order(
                record.folder,
                files[n],
                record.full,
                self._sums[starts[n] : starts[n + 1]] if parent else None,
            )
            for n in range(len(self._counts))
        ]

    def _commit(self, draft: f.Record, found: list[Wrote], planned: bool) -> m.Finish:
        nonfinite = list(dict.fromkeys(name for one in found for name in one.nonfinite))
        if nonfinite and self._policy.finite_only:
            raise VerificationError(
                f"{some(nonfinite)} has NaN or infinite values, from training that diverged or from a cast "
                "that overflowed; go back to weights that are finite in the stored dtype, and send those",
                tensors=nonfinite,
            )
        sums = [value for one in found for value in one.sums]
        lengths = np.array([value for one in found for value in one.lengths], dtype=np.int64)
        headers = np.array([value for one in found for value in one.headers], dtype=np.int64)
        index = f.Index(np.array(sums, dtype=np.uint64), lengths, headers).encode()
        record = msgspec.structs.replace(
            draft, time=time.time(), index=f.Blob.of(index), delta_bytes=int(lengths.sum())
        )
        self._history.store.write(
            [(f.index_path(record), index), *[(f.layout_path(record), self._layout)] * record.full]
        )
        self._history.commit(record)
        self._last, self._sums = record, sums
        self._advise(record)
        wire = record.delta_bytes + record.full * record.full_bytes
        written = m.Written({"store": record.full_bytes}, 0, 0, tuple(nonfinite[: m.MAX_NAMED]), wire)
        return m.Finish(record.version, planned, written)

    def _advise(self, record: f.Record) -> None:
        dense = record.parent is not None and 2 * record.delta_bytes > record.full_bytes
        masters = any(tensor.dtype == "float32" and len(tensor.shape) > 1 for tensor in self._tensors)
        if dense and masters and not self._policy.dtypes and not self._warned:
            self._warned = True
            _log.warning(
                "The delta of version %d saves little, since nearly all float32 weights change at each step. "
                "If the engines serve bfloat16, give Sender(dtype=torch.bfloat16).",
                record.version,
            )

    def _prune(self, record: f.Record) -> None:
        try:
            self._history.prune(record, self._policy.keep)
        except ChangeoverError as error:
            _log.warning("Version %d is published, but older ones weren't pruned: %s", record.version, error)
