"""The one state machine that guards an engine. Each engine rank has a Guard, and every caller passes it.

                resume the weights           begin_update               a commit
    asleep ───────────────────────▶ mapped ───────────────▶ updating ─────────────▶ mapped
       ▲                                                       │                      │
       │ release the weights,                                  │ a failure after      │ resume the
       │ from any state but updating                           ▼ the first write      ▼ other tags
                                      only an update leads on from broken          serving

An engine whose cache is awake goes from serving to updating and straight back. `restore` comes between waking
the weights and an update, once every rank and device has got that far. The Guard does no work itself: each
transition is given the action that performs it, and takes effect only if that returns. A transition that has
already happened does nothing, and its action isn't called.
"""

from collections.abc import Callable, Iterable, Set
from typing import Literal

from changeover.errors import ChangeoverError

State = Literal["asleep", "mapped", "updating", "serving", "broken"]
StockStep = Literal["begin", "write", "end", "reload"]
"""A call in an update by the engine's own routes. `write` loads some tensors, and `reload` a checkpoint."""
WEIGHTS, KV_CACHE = "weights", "kv_cache"


def furthest(states: Iterable[State]) -> State:
    """That of the rank furthest from serving."""
    return min(states, key=("updating", "asleep", "broken", "mapped", "serving").index)


class Guard:
    """It starts as an engine does: with its checkpoint, as version 0."""

    def __init__(self, released: Iterable[str] = (), *, serves_in_session: bool = True) -> None:
        self.version = 0
        """The last version committed."""
        self.released = frozenset(released)
        """The tags of the memory that has been given up."""
        self.outdated = False
        """It is whole, but isn't to be served: the link's other engines, or its other ranks, have moved
        on."""
        self._restored = self._filled = True
        self._updating = self._broken = self._sync_failed = False
        self._session: _Session | None = None
        self._spoilt: set[str] = set()
        """The tensors of the engine's own writes that failed."""
        self._serves_in_session = serves_in_session

    @property
    def weights_awake(self) -> bool:
        return WEIGHTS not in self.released

    @property
    def whole(self) -> bool:
        """Whether the weights are all there, or will be on waking."""
        return self._filled and not self._broken

    @property
    def state(self) -> State:
        if self._updating:
            return "updating"
        if not self.weights_awake:
            return "asleep"
        if self._broken:
            return "broken"
        if self._session is not None and not self._serves_in_session:
            return "updating"
        return (
            "serving"
            if self._restored and self._filled and not (self.released or self.outdated)
            else "mapped"
        )

    @property
    def refusal(self) -> str | None:
        """Why a request can't be served now, or None if it can."""
        match self.state:
            case "serving":
                return None
            case "updating":
                return "The engine's weights are being updated. Send the request again afterwards."
            case "asleep":
                return "The engine is asleep. Generate inside `with link.rollout():`."
            case "broken":
                return (
                    "The engine is broken: an update failed after it had begun to write, so the weights may "
                    "be a mix of two versions. It will generate again once a sync succeeds."
                )
        if self.outdated:
            return (
                "The engine doesn't have its link's current weights yet. Send the request again after a sync."
            )
        if not self._filled:
            return "The engine's weights were dropped in sleep, and no sync has refilled them. Sync first."
        missing = "static state hasn't been restored" if not self._restored else "KV cache is asleep"
        return f"The engine's {missing}. Finish waking it, or generate inside `with link.rollout():`."

    def release(
        self, tags: Iterable[str], action: Callable[[set[str]], None], *, keeps_weights: bool
    ) -> None:
        """`action` gives up the tags that are awake, and must be harmless to repeat if it fails."""
        self._not_updating("sleep")
        if awake := set(tags) - self.released:
            if WEIGHTS in awake:  # if it fails halfway, some of them may be gone
                self._restored = False
                self._filled &= keeps_weights
                if self._session is not None and not keeps_weights:
                    self._session.whole = False
            action(awake)
            self.released |= awake

    def resume(self, tags: Iterable[str], action: Callable[[set[str]], None]) -> None:
        """`action` gives memory to the tags that have none, or leaves them as they were."""
        self._not_updating("wake")
        if asleep := set(tags) & self.released:
            action(asleep)
            self.released -= asleep

    def restore(self, action: Callable[[], None]) -> None:
        """`action` brings back what sleep kept and no sync rewrites."""
        if not self.weights_awake:
            raise ChangeoverError("The engine's static state has nowhere to go. Wake its weights first.")
        if not self._restored:
            action()
            self._restored = True

    def begin_update(self) -> None:
        self._not_updating("begin another")
        if not (self.weights_awake and self._restored):
            raise ChangeoverError(
                "The engine is asleep, with its weights released, so it can't take an update. Wake its "
                "weights first."
            )
        self._updating = True

    def end_sync(self, version: int | None, *, wrote: bool) -> None:
        """`version` was committed, or is None after a failure, which `wrote` if it got as far as writing."""
        self._updating = False
        if version is not None:
            self.version = version
            self._refill()
        elif wrote:
            self._broken = self._sync_failed = True

    def end_stock_step(self, step: StockStep, names: Set[str], *, failed: bool, wrote: bool) -> bool:
        """Whether it has left every weight filled.

        Nothing proves that the engine's own updates are complete, so they are trusted as far as they go
        right. A session may write just one tensor, so it isn't taken to mend a failed sync.
        """
        self._updating, session = False, self._session
        begun = session is not None and session.wrote
        if failed:
            if wrote or (begun and step in ("write", "end")):
                self._broken = True
                self._spoilt |= names
                if session is not None:
                    session.whole = False
        elif step in ("write", "reload") and not wrote:
            return False
        elif step == "reload":
            return self._refill()
        elif step == "write":
            if session is None:  # a release without sessions never says which write is the last
                self._spoilt -= names
                self._filled, self._broken = True, self._sync_failed or bool(self._spoilt)
            else:
                session.wrote = True
        elif step == "end" and session is not None and begun and session.whole and not self._sync_failed:
            return self._refill()
        else:
            self._broken |= begun  # it was spoilt, or given up halfway
            self._session = _Session() if step == "begin" else None
        return False

    def _refill(self) -> bool:
        self._filled, self._broken, self._sync_failed, self._session = True, False, False, None
        self._spoilt, self.outdated = set(), False
        return True

    def _not_updating(self, wish: str) -> None:
        if self._updating:
            raise ChangeoverError(f"The engine is in an update, so it can't {wish}. Wait for that to end.")


class _Session:
    """The engine's own calls from a `begin` to an `end`."""

    wrote = False
    whole = True
