"""One sync from files into engines."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from changeover.engines.base.client import EngineClient
from changeover.engines.base.replicas import Replicas
from changeover.errors import ChangeoverError
from changeover.sync.report import Report
from changeover.sync.sender import Sender

RING_BYTES = 256 << 20
"""For each engine rank. A ring is pinned for this one sync, so a larger one costs more than it saves."""
Gauge = Callable[[], tuple[int, int]]


def sender_of(
    path: Path, address: str, ranks: int, timeout: float, verify: bool, ignore: Sequence[str]
) -> Sender:
    return Sender(path, address, ranks, timeout, verify, ignore, staging_bytes=ranks * RING_BYTES)


def deliver(
    path: Path,
    engine: EngineClient | Replicas,
    *,
    version: int | None,
    timeout: float,
    verify: bool,
    ignore: Sequence[str],
    watch: Callable[[Gauge], contextlib.AbstractContextManager[None]],
) -> Report:
    """`watch` surrounds the sync, and may ask from any thread how many of its bytes have gone."""
    with (
        tempfile.TemporaryDirectory(prefix="changeover-") as address,
        _attached(engine, address, timeout) as count,
    ):
        ranks = engine.as_attached()
        if any(rank.state == "asleep" for rank in ranks):
            raise ChangeoverError(
                "An engine is asleep, and waking it might take memory from a trainer. Wake its weights first."
            )
        if version is None:
            version = max(rank.version for rank in ranks) + 1
        with sender_of(path, address, count, timeout, verify, ignore) as sender:
            engine.restore()
            report: Report | None = None

            def gauge() -> tuple[int, int]:
                status = sender.status()
                return (report.bytes, report.bytes) if report else (status.done_bytes, status.total_bytes)

            with watch(gauge), engine.receiving():
                report = sender.send(version)
            return report


@contextlib.contextmanager
def _attached(engine: EngineClient | Replicas, address: str, timeout: float) -> Iterator[int]:
    count = engine.attach(address, "engine", timeout)
    try:
        yield count
    finally:
        with contextlib.suppress(ChangeoverError):  # an engine that has died has nothing to close
            engine.detach()
