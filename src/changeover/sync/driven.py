"""What a link needs of an engine."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable


@runtime_checkable
class Engine(Protocol):
    """A handle, in a trainer rank's process, to all ranks of an engine. Users never call these.

    Each returns when every rank, and its device, has finished; has a deadline; raises ChangeoverError; is
    harmless to repeat; and may be called from any one thread at a time. A hand-over calls `_sleep`,
    `_wake_weights`, `_restore`, `_receiving`, `_wake_cache` and, on leaving, `_sleep`, with a barrier across
    all trainer ranks after each. A plain sync calls `_wake_weights`, `_restore` and `_receiving`, so the
    first two must be quick when there is nothing to do.
    """

    def _attach(self, address: str, replica: str, timeout: float, token: str | None = None) -> int:
        """Make a Receiver on each of the engine's ranks, and return how many there are."""

    def _gpus(self) -> list[str]:
        """The UUID of each rank's GPU. Empty on the CPU."""

    def _share(self, ranks_on: Mapping[str, int]) -> None:
        """Hand-overs will follow, with this many engine ranks on each GPU. Raise if it can't sleep."""

    def _sleep(self) -> None:
        """Drain, then give up the weights and the KV cache, keeping whatever no sync rewrites."""

    def _wake_weights(self) -> None:
        """Give the weights memory. Raises if the engine has died. After a failure, `_sleep` rolls back."""

    def _restore(self) -> None:
        """Bring back what `_sleep` kept."""

    def _receiving(self) -> AbstractContextManager[None]:
        """Every rank receives during the block. Leaving it waits for them, and raises if one failed."""

    def _wake_cache(self) -> None:
        """Give the KV cache memory, clear stale caches, and admit requests."""

    def _detach(self) -> None:
        """Close the Receivers. The engine stays in its state."""
