"""Syncs from files, or from a store's mirror, into engines."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from changeover.control.reservation import reserve
from changeover.engines.base.client import EngineClient
from changeover.engines.base.replicas import Replicas
from changeover.errors import ChangeoverError
from changeover.sync.report import Report
from changeover.sync.sender import Sender

RING_BYTES = 256 << 20
"""For each engine rank. A ring is pinned for this one sync, so a larger one costs more than it saves."""
Gauge = Callable[[], tuple[int, int]]
Deliver = Callable[[int | None], Report]


def sender_of(
    model: Any, address: str, ranks: int, timeout: float, verify: bool, ignore: Sequence[str], **options: Any
) -> Sender:
    return Sender(model, address, ranks, timeout, verify, ignore, staging_bytes=ranks * RING_BYTES, **options)


@contextlib.contextmanager
def delivering(
    model: Any,
    engine: EngineClient | Replicas,
    *,
    address: str | None,
    timeout: float,
    verify: bool,
    ignore: Sequence[str],
    watch: Callable[[Gauge], contextlib.AbstractContextManager[None]],
    delta: bool = False,
) -> Iterator[Deliver]:
    """A function that syncs what the model holds then, as a version or as the engines' next.

    `watch` surrounds each sync, and may ask from any thread how many of its bytes have gone.
    """
    with contextlib.ExitStack() as stack:
        place, token, release = reserve(address, None)
        stack.callback(release)
        count = engine.attach(place, "engine", timeout, token)
        stack.callback(_detach, engine)
        ranks = engine.as_attached()
        if any(rank.state == "asleep" for rank in ranks):
            raise ChangeoverError(
                "An engine is asleep, and waking it might take memory from a trainer. Wake its weights first."
            )
        sender = sender_of(model, place, count, timeout, verify, ignore, token=token, delta=delta)
        stack.enter_context(sender)

        def deliver(version: int | None) -> Report:
            engine.restore()
            report: Report | None = None

            def gauge() -> tuple[int, int]:
                status = sender.status()
                return (report.bytes, report.bytes) if report else (status.done_bytes, status.total_bytes)

            with watch(gauge), engine.receiving():
                report = sender.send(max(rank.version for rank in ranks) + 1 if version is None else version)
            return report

        yield deliver


def _detach(engine: EngineClient | Replicas) -> None:
    with contextlib.suppress(ChangeoverError):  # an engine that has died has nothing to close
        engine.detach()
