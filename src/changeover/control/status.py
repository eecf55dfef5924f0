"""What a rank is doing now, for other threads and for the log."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Status:
    """Returned by `status()`, which any thread may call at any time."""

    phase: str = "idle"
    seconds: float = 0
    """Since the phase began."""
    done_bytes: int = 0
    total_bytes: int = 0
    """What this rank has to move in this sync. A trainer rank doesn't count what is read in place."""
    waiting_for: tuple[str, ...] = ()
    """The ranks that it is waiting for, as errors name them. Empty while it works."""
