"""The adapter interface: how one rank of an engine holds its weights, sleeps and wakes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from torch import nn

from changeover.engines.base.messages import LinkConfig
from changeover.engines.base.slots import Slots
from changeover.engines.base.state import KV_CACHE, WEIGHTS
from changeover.errors import UnsupportedError
from changeover.tracing.sandbox import Loader


class KeptState(Protocol):
    """What outlasts a sleep that drops the weights: everything among them that no sync rewrites."""

    dropped: list[str]
    """The parameters and persistent buffers that the last `keep` left out."""

    def keep(self, frozen: Sequence[str]) -> None:
        """Harmless to repeat: until `restore`, the first copy is the only good one."""

    def restore(self) -> None: ...


class EngineAdapter(ABC):
    """Only a `Rank` calls it, in an order that its Guard allows, and with no request running."""

    module: nn.Module
    static: KeptState
    load_weights: Loader | None = None
    """That of `Receiver`, as is `quantize`."""
    quantize: str | None = None
    frozen: tuple[str, ...] = ()
    """Patterns of parameters that only the engine has, which are kept as a link's frozen ones are."""
    rank = 0
    """Unique within the engine."""
    group = ""
    """Tells apart the engine's data-parallel copies, each of which commits on its own."""
    group_size = 1
    gpu: str | None = None
    """Its UUID."""
    tags = frozenset({WEIGHTS, KV_CACHE})
    """The parts of its memory that can be released."""
    weight_tags = frozenset({WEIGHTS})
    """Those that have to be awake for a sync."""
    keeps_weights = False
    """Whether the weights' values survive every release."""
    repacks = True
    """Whether `updating` may leave the weights in another form than the loader gave them."""
    dummy = False
    """Whether it was started on random weights, which can't be frozen."""
    serves_in_session = True
    """Whether it can generate between the begin and the end of one of its own updates."""
    shares_gate = True
    """Whether one Gate hears from all the ranks of its group, and so can have them all undo a step."""
    warning: str | None = None
    """For the trainer's log, once."""

    def released(self) -> set[str]:
        """The tags that were released before changeover's first call, with their values kept."""
        return set()

    def check(self, config: LinkConfig) -> None:  # noqa: B027
        """Raise if this engine can't take that link's syncs. Requests may be running, so it only looks."""

    def share(self, ranks_on: Mapping[str, int]) -> None:  # noqa: B027
        """Hand-overs will follow, with this many engine ranks on each GPU. Raise if it can't sleep."""

    @abstractmethod
    def release(self, tags: set[str], *, keep_weights: bool) -> None:
        """Give up this memory. Harmless to repeat after a failure."""

    @abstractmethod
    def resume(self, tags: set[str]) -> None:
        """Take this memory back, or raise and leave it released."""

    def slots(self) -> Slots:
        """Those for LoRA adapters. It is asked until it first succeeds."""
        raise UnsupportedError(
            "Only SGLang and vLLM have slots for adapters. Leave out adapter= to send the weights merged."
        )

    def prepare(self) -> None:  # noqa: B027
        """A sync is next, and the weights are awake. What fails here fails before the trainer waits."""

    def updating(self, config: LinkConfig, wrote: Callable[[], bool]) -> AbstractContextManager[None]:
        """Surrounds a sync: unpack before it, and repack after it.

        Once the block has ended or raised, `wrote` tells whether it got as far as writing.
        """
        return nullcontext()

    def together(self, step: Callable[[], None]) -> None:
        """If the engine's ranks meet in a barrier after `step`, a failure on one has to be raised on all."""
        step()
