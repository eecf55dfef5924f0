"""What one sync did."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Report:
    """Returned by `send` and `receive`.

    A receiver's figures are its own. A sender's are summed over every receiver, and are the same on all
    trainer ranks, apart from `seconds`.
    """

    version: int
    seconds: float
    """The whole call, the wait for the other side included."""
    bytes: int
    """Written by copies, counted in the engine's dtypes."""
    routes: dict[str, int]
    """Those bytes by route: "direct", "staged", and the fallbacks "relay" and "host"."""
    fallback: int
    """Tensors that could not be traced, so were assembled whole for the engine's own loader."""
    planned: bool
    """Whether this sync had to plan, as the first does."""
