"""What a link needs of an engine."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

MAX_TIMEOUT = 1e7
GRACE_SECONDS = 20.0
SERVES = (True, None, False)
"""Several engines serve as the last of these that any of them does."""


def answer_seconds(timeout: float) -> float:
    """How long an engine has to answer. It keeps deadlines of `timeout` itself, and knows more about a
    failure, so it gets a little longer to say so."""
    return timeout + min(max(timeout, 3), GRACE_SECONDS)


class EngineInterface(Protocol):
    """A handle, in a trainer rank's process, to all ranks of an engine. Users never call these.

    Each returns when every rank, and its device, has finished; has a deadline; raises ChangeoverError; is
    harmless to repeat; and may be called from any one thread at a time. A hand-over calls `sleep`,
    `wake_weights`, `restore`, `receiving`, `wake_cache` and, on leaving, `sleep`, with a barrier across
    all trainer ranks after each. A plain sync calls `wake_weights`, `restore` and `receiving`, so the
    first two must be quick when there is nothing to do.
    """

    @property
    def serves(self) -> bool | None:
        """Whether it would take a request, as of its last answer. None if that never came."""

    @property
    def ignores_frozen(self) -> bool: ...

    def awaited(self) -> list[str]:
        """The names of the engines that owe an answer. For any thread."""

    def members(self) -> Sequence["Member"]:
        """The engines, in the order in which they were given."""

    def attach(self, address: str, replica: str, timeout: float, token: str | None = None) -> int:
        """Make a Receiver on each of the engine's ranks, and return how many there are."""

    def gpus(self) -> list[str]:
        """The UUID of each rank's GPU. Empty on the CPU."""

    def share(self, ranks_on: Mapping[str, int]) -> None:
        """Hand-overs will follow, with this many engine ranks on each GPU. Raise if it can't sleep."""

    def sleep(self) -> None:
        """Drain, then give up the weights and the KV cache, keeping whatever no sync rewrites."""

    def wake_weights(self) -> None:
        """Give the weights memory. Raises if the engine has died. After a failure, `sleep` rolls back."""

    def restore(self) -> None:
        """Bring back what `sleep` kept."""

    def receiving(self) -> AbstractContextManager[None]:
        """Every rank receives during the block. Leaving it waits for them, and raises if one failed."""

    def wake_cache(self) -> None:
        """Give the KV cache memory, clear stale caches, and admit requests."""

    def detach(self) -> None:
        """Close the Receivers. The engine stays in its state."""


class Member(EngineInterface, Protocol):
    """One engine. The last four calls are for atomic links."""

    name: str

    def replicas(self) -> set[str]:
        """The names under which its ranks receive."""

    def prefetch(self) -> None:
        """Have it take the next send in the background, and return at once."""

    def apply(self, version: int) -> bool:
        """After that send. False if it has only traced its loader, and needs the send again."""

    def rollback(self) -> int:
        """Returns the version that it has gone back to."""

    def withhold(self) -> None:
        """Have it refuse requests until its next sync."""
