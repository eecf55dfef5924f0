"""A store's versions: find them, add one, and prune the old."""

from collections.abc import Iterator
from contextlib import suppress

from changeover.errors import ChangeoverError, MismatchError, VerificationError
from changeover.store import format as f
from changeover.store.objects import Missing, Store


class History:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._contents: tuple[f.Blob, f.Contents] | None = None

    def sequences(self) -> list[int]:
        """Oldest first."""
        names = filter(None, map(f.RECORD_NAME.fullmatch, self.store.names(f.RECORDS)))
        return sorted(int(name[1]) for name in names if not name[2])

    def record(self, sequence: int) -> f.Record:
        data = self.store.read(path := f.record_path(sequence), f.MAX_RECORD_BYTES + 1)
        return f.decode_record(data, sequence, f.Place(self.store, path))

    def newest(self) -> f.Record | None:
        sequences = self.sequences()
        while sequences:
            try:
                return self.record(sequences[-1])
            except Missing:  # pruned since the listing, so there is a newer one
                if (now := self.sequences())[-1:] == sequences[-1:]:
                    raise
                sequences = now
        return None

    def readable(self) -> Iterator[f.Record]:
        """Newest first, without those that are damaged."""
        for sequence in reversed(self.sequences()):
            with suppress(VerificationError):
                yield self.record(sequence)

    def find(self, version: int | None) -> f.Record:
        """The last that was published under this number; with None, the newest."""
        named = (record for record in self.readable() if record.version == version)
        found = self.newest() if version is None else next(named, None)
        if found is None:
            raise ChangeoverError(
                f"{self.store} has no version{'' if version is None else f' {version}'}; check the address, "
                "and see what it has with `changeover versions`"
            )
        return found

    def parent(self, record: f.Record) -> f.Record:
        parent = self.record(record.sequence - 1)
        if (parent.id, parent.layout) != (record.parent, record.layout):
            raise f.Place(self.store, f.record_path(parent.sequence)).damaged(
                f"it isn't what the delta of version {record.version} was made from"
            )
        return parent

    def contents(self, record: f.Record) -> f.Contents:
        """The same object for as long as the layout stays the same."""
        if self._contents is None or self._contents[0] != record.layout:
            data = self.store.read(path := f.layout_path(record), record.layout.bytes + 1)
            self._contents = record.layout, f.decode_contents(data, record.layout, f.Place(self.store, path))
        return self._contents[1]

    def index(self, record: f.Record) -> f.Index:
        contents = self.contents(record)
        data = self.store.read(path := f.index_path(record), f.index_bytes(contents) + 1)
        return f.decode_index(data, record, contents, f.Place(self.store, path))

    def commit(self, record: f.Record) -> None:
        overtaken = self.sequences()[-1:] >= [record.sequence]  # pruning may have freed its name again
        if overtaken or not self.store.create(f.record_path(record.sequence), f.encode_record(record)):
            raise self.rival()

    def rival(self) -> MismatchError:
        return MismatchError(
            f"another Sender has published to {self.store}, so this version hasn't been; give each job an "
            "address of its own, or to take this one over, stop the other job and make a new Sender"
        )

    def prune(self, newest: f.Record, keep: int) -> None:
        """Delete what is older than the last `keep` full versions, and was named by us. That includes what
        a publisher left when it died."""
        sequences, oldest = self.sequences(), newest.sequence + 1
        for sequence in reversed(sequences) if len(sequences) > keep else ():
            if keep and sequence < oldest:
                with suppress(VerificationError):
                    oldest, keep = self.record(sequence).base, keep - 1
        if keep:
            return
        for folder, pattern in ((f.RECORDS, f.RECORD_NAME), (f.DATA, f.DATA_NAME)):
            names = filter(None, map(pattern.fullmatch, sorted(self.store.names(folder), reverse=True)))
            old = [f"{folder}/{name[0]}" for name in names if int(name[1]) < oldest]
            # Records go first, and one by one from the newest, so that none outlasts what it needs.
            for paths in ([path] for path in old) if folder == f.RECORDS else [old]:
                self.store.delete(paths)


def follows(record: f.Record, own: f.Record | None) -> bool:
    """By the order of publication. The clock speaks only for a store that has been emptied and begun anew."""
    return own is None or (record.id != own.id and (record.sequence > own.sequence or record.time > own.time))


def poll_seconds(waited: float) -> float:
    return min(max(waited / 10, 0.02), 1)
