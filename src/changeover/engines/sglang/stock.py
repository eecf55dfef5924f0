"""SGLang's own routes for memory and weights, passed through the Guard. A mistake gets an error."""

import logging
from typing import Any

from changeover.engines.base.rank import Rank
from changeover.engines.sglang import private
from changeover.engines.sglang.adapter import Ranks, SchedulerAdapter
from changeover.engines.sglang.private import CACHE_TAGS, WEIGHTS, Seat
from changeover.errors import ChangeoverError, describe, some

log = logging.getLogger("changeover")


class StockRoutes:
    """Each method returns the output for a request, or raises the same ChangeoverError on every rank."""

    def __init__(self, seat: Seat, ranks: Ranks, host: SchedulerAdapter, rank: Rank) -> None:
        self._seat, self._ranks, self._host, self._rank, self._guard = seat, ranks, host, rank, rank.guard
        self._session_is_whole = False
        self.sync_failed = False
        """One of our syncs left the weights half-written. A session may write just one tensor, so it
        can't be taken to mend that."""

    def tags(self, request: Any) -> set[str]:
        known = {WEIGHTS, *CACHE_TAGS}
        if unknown := sorted(map(repr, set(request.tags or ()) - known)):
            raise ChangeoverError(f"SGLang has no tag {some(unknown):.200}. Use {', '.join(sorted(known))}.")
        return set(request.tags or known)

    def release(self, request: Any) -> Any:
        tags = self.tags(request)
        if WEIGHTS in tags:
            self._ranks.together(self._rank.keep)
            self._rank.sleep(lambda: self._host.release(tags))
        else:
            self._host.release(tags)
        return self._done(request)

    def resume(self, request: Any) -> Any:
        tags = self.tags(request)
        if WEIGHTS in tags:
            self._guard.wake_weights(self._host.wake_weights)
            self._ranks.together(lambda: self._guard.restore(self._rank.static.restore))
        self._host.resume(tags - {WEIGHTS})
        return self._done(request)

    def read(self, request: Any) -> Any:
        self._need_weights()
        return self._seat.run(request)

    def update(self, request: Any) -> Any:
        kind = private.kind_of(request)
        self._need_weights()
        self._guard.begin_update()
        output, failure, wrote = self._attempt(request)
        failed, wrote = self._ranks.any(failure is not None, wrote)
        spoilt = failed and wrote
        self._guard.end_update(None, wrote=spoilt)
        if spoilt or (kind == "begin" and not failed):
            self._session_is_whole = not spoilt
        if failed:
            raise ChangeoverError(max(self._ranks.gather(failure or "")))
        if kind == "reload" or (kind == "end" and self._session_is_whole and not self.sync_failed):
            self._rank.refilled()
            self.sync_failed = False
        return output

    def _attempt(self, request: Any) -> tuple[Any, str | None, bool]:
        """This rank's output; why it failed, if it did; and whether it may have written."""
        try:
            output = self._seat.run(request)
        except Exception as error:
            log.exception("%s failed", type(request).__name__)
            self._seat.after_failed(request)
            return None, describe(error), private.raised_writing(error)
        if output.success:
            return output, None, private.kind_of(request) in ("write", "reload")
        return output, output.message, private.failed_writing(output)

    def _need_weights(self) -> None:
        if not self._guard.weights_awake:
            raise ChangeoverError("The engine's weights are released. Resume them first.")

    def _done(self, request: Any) -> Any:
        self._guard.cache_awake = not self._seat.released & CACHE_TAGS
        return private.output_for(request, True, "")
