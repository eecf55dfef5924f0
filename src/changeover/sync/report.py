"""What one sync did."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Phase:
    name: str
    start: float
    """As `time.time` gives it."""
    seconds: float
    resident_bytes: int
    """At its end: in use on this rank's GPU, by all processes; with no GPU, the process's resident set."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """Returned by `send` and `receive`.

    A receiver's figures are its own. A sender's are summed over every receiver, and are the same on all
    trainer ranks, apart from `seconds` and `phases`.
    """

    version: int
    seconds: float
    """The whole call, the wait for the other side included."""
    bytes: int
    """Written by copies, counted in the engine's dtypes."""
    routes: dict[str, int]
    """Those bytes by route: "direct", "staged", "network", "delta", "nixl", "store", "relay" or "host"."""
    fallback: int
    """Tensors that went through the engine's own code, in extra memory: those that could not be traced, and
    those that vLLM keeps in a format with no room for the checkpoint's."""
    planned: bool
    """Whether this sync had to plan, as the first does."""
    skipped_bytes: int = 0
    """Of a PEFT model: what wasn't copied, because the engine was seen to hold it already."""
    nonfinite: tuple[str, ...] = ()
    """With `verify`: the checkpoint tensors that reached the engine with a NaN or an infinity, up to
    1,000."""
    wire_bytes: int = 0
    """The weights and deltas that crossed the network or the store, without the protocol's own bytes."""
    behind: tuple[str, ...] = ()
    """Of a link with `atomic` and `wait=False`: the engines that were too slow to be waited for."""
    phases: list[Phase] = field(default_factory=list, compare=False, repr=False)
    """This rank's, in order. A rollout's report gets the last ones when its block ends."""

    def metrics(self, prefix: str = "changeover/") -> dict[str, float]:
        """Everything as a flat dictionary of numbers, for a logger."""
        found: dict[str, float] = {
            "version": self.version,
            "seconds": self.seconds,
            "bytes": self.bytes,
            "skipped_bytes": self.skipped_bytes,
            "wire_bytes": self.wire_bytes,
            "fallback": self.fallback,
            "nonfinite": len(self.nonfinite),
            "planned": int(self.planned),
        }
        found |= {f"bytes/{route}": nbytes for route, nbytes in self.routes.items()}
        for phase in self.phases:
            found[f"seconds/{phase.name}"] = found.get(f"seconds/{phase.name}", 0) + phase.seconds
            found[f"resident_bytes/{phase.name}"] = phase.resident_bytes
        return {prefix + name: value for name, value in found.items()}
