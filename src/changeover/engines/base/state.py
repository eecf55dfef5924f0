"""The one state machine that guards an engine. Each engine rank has a Guard, and every caller passes it.

                 wake_weights              begin_update             end_update, with a version
    asleep ───────────────────▶ mapped ───────────────▶ updating ─────────────────────────────▶ mapped
       ▲                                                   │                                      │
       │ sleep, from any state but updating                │ a failure after the first write      │ wake_cache
       │                                                   ▼                                      ▼
                                                         broken ── only an update leads on     serving

An engine whose cache is awake goes from serving to updating and straight back. `restore` comes between
`wake_weights` and an update, once every rank and device has got that far. The Guard does no work itself: each
transition is given the action that performs it, and takes effect only if that returns. A transition that has
already happened does nothing, and its action isn't called.
"""

from collections.abc import Callable
from typing import Literal

from changeover.errors import ChangeoverError

State = Literal["asleep", "mapped", "updating", "serving", "broken"]
Action = Callable[[], object]


class Guard:
    """It starts as an engine does: serving its checkpoint, as version 0."""

    def __init__(self) -> None:
        self.version = 0
        """The last version committed."""
        self.weights_awake = self.cache_awake = True
        self._restored = self._filled = True
        self._updating = self._broken = False

    @property
    def state(self) -> State:
        if self._updating:
            return "updating"
        if not self.weights_awake:
            return "asleep"
        if self._broken:
            return "broken"
        return "serving" if self._restored and self._filled and self.cache_awake else "mapped"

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
                    "The engine is broken: a sync failed after it had begun to write, so the weights may be "
                    "a mix of two versions. It will generate again once a sync succeeds."
                )
        if not self._filled:
            return "The engine's weights were dropped in sleep, and no sync has refilled them. Sync first."
        missing = "static state hasn't been restored" if not self._restored else "KV cache is asleep"
        return f"The engine's {missing}. Finish waking it, or generate inside `with link.rollout():`."

    def admit(self) -> None:
        if reason := self.refusal:
            raise ChangeoverError(reason)

    def sleep(self, release: Action, *, keeps_weights: bool = False) -> None:
        """`release` gives up whatever is awake, and must be harmless to repeat if it fails."""
        self._not_updating("sleep")
        if self.weights_awake or self.cache_awake:
            # If it fails halfway, some of the weights may be gone.
            self._restored = False
            self._filled &= keeps_weights or not self.weights_awake
            release()
            self.weights_awake = self.cache_awake = False

    def wake_weights(self, wake: Action) -> None:
        """`wake` gives the weights memory, or leaves them with none."""
        if not self.weights_awake:
            wake()
            self.weights_awake = True

    def restore(self, restore: Action) -> None:
        """`restore` brings back what sleep kept and no sync rewrites."""
        if not self.weights_awake:
            raise ChangeoverError("The engine's static state has nowhere to go. Wake its weights first.")
        if not self._restored:
            restore()
            self._restored = True

    def wake_cache(self, wake: Action) -> None:
        """`wake` gives the KV cache memory and forgets what was in it, or leaves it with none."""
        self._not_updating("wake its KV cache")
        if not self.cache_awake:
            wake()
            self.cache_awake = True

    def begin_update(self) -> None:
        self._not_updating("begin another")
        if not (self.weights_awake and self._restored):
            raise ChangeoverError("The engine is asleep, so it can't take a sync. Wake its weights first.")
        self._updating = True

    def end_update(self, version: int | None, *, wrote: bool) -> None:
        """`version` was committed, or is None after a failure, which `wrote` if it got as far as writing."""
        self._updating = False
        if version is None:
            self._broken |= wrote
        else:
            self.version, self._filled, self._broken = version, True, False

    def _not_updating(self, wish: str) -> None:
        if self._updating:
            raise ChangeoverError(f"The engine is in an update, so it can't {wish}. Wait for that to end.")
