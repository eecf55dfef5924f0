"""Pass a store's versions on to engines. Each is read into this process while the engines go on serving."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Generator
from time import monotonic, sleep

import changeover.store.source  # noqa: F401  (it lets a Sender take a mirror)
from changeover.cli.push.deliver import Deliver
from changeover.cli.push.display import watch
from changeover.errors import ChangeoverError, PeerLostError, TimedOutError, VerificationError
from changeover.store.format import Record
from changeover.store.history import History, follows, poll_seconds
from changeover.store.mirror import Mirror
from changeover.sync.report import Report

Delivering = Callable[[Mirror], contextlib.AbstractContextManager[Deliver]]
_PASSING = (PeerLostError, TimedOutError, VerificationError)
"""Failures of a store that its server's return, or a later version, may put right."""
_RETRY_SECONDS = 5


def push_version(history: History, version: int | None, delivering: Delivering) -> Report:
    record = history.find(version)
    _read(mirror := Mirror(history, history.contents(record)), record)
    with delivering(mirror) as deliver:
        return deliver(record.version)


def follow(history: History, delivering: Delivering) -> Generator[Report, None, None]:
    """It outlasts a store that is down or damaged, and ends if an engine fails."""
    mirror: Mirror | None = None
    tried: Record | None = None
    complaint = ""
    with contextlib.ExitStack() as link:
        while True:
            try:
                record = _next(history, tried)
                contents = history.contents(record)
                if mirror is None or mirror.contents is not contents:
                    link.close()
                    mirror = deliver = None
                    mirror = Mirror(history, contents)
                try:
                    _read(mirror, record)
                except VerificationError:  # reading it again would cost as much, and end the same
                    tried = record
                    raise
            except _PASSING as error:
                if complaint != (complaint := _warning(error)):
                    print(complaint, file=sys.stderr, flush=True)
                sleep(min(_RETRY_SECONDS, history.store.timeout / 10))
                continue
            deliver = deliver or link.enter_context(delivering(mirror))
            tried, complaint = record, ""
            yield deliver(record.version)


def _warning(error: ChangeoverError) -> str:
    return f"warning: {error}. The engines keep their version, and this command goes on following."


def _next(history: History, own: Record | None) -> Record:
    start = monotonic()
    for polls in itertools.count():
        if (newest := history.newest()) is not None and follows(newest, own):
            break
        if newest is None and not polls:
            print(f"Waiting for the first version in {history.store}", file=sys.stderr, flush=True)
        sleep(poll_seconds(monotonic() - start))
    assert newest is not None
    return newest


def _read(mirror: Mirror, record: Record) -> None:
    store = mirror.store
    store.done_bytes = store.total_bytes = 0
    with watch(lambda: (store.done_bytes, store.total_bytes), "Reading", "Read"):
        mirror.update(record)
