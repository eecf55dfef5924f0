"""Has each answer's `meta_info` say which versions made which tokens.

Newer releases do that themselves, once they are told of a version. In older ones, a request's history travels
to the front end inside its finish reason, which every process on the way passes on as it is.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import msgspec

from changeover.engines.base.versions import KEY, Start, VersionHistory, spans
from changeover.engines.sglang import releases

_CARRIED = "changeover_versions"


class Versions:
    """In a scheduler."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._record: Callable[[str], None] = (
            partial(releases.record_version, scheduler)
            if releases.RECORD_VERSION
            else _Carrier(scheduler).record
        )
        self._processed = 0
        self._deferred: deque[tuple[int, str]] = deque()
        self._process, scheduler.process_batch_result = scheduler.process_batch_result, self._after_result

    def publish(self, version: str) -> None:
        """A scheduler that was paused in place has yet to append the last tokens of the old weights."""
        if pending := len(releases.unprocessed(self._scheduler)):
            self._deferred.append((self._processed + pending, version))
        else:
            self._deferred.clear()
            self._record(version)

    def _after_result(self, *arguments: Any, **options: Any) -> Any:
        result = self._process(*arguments, **options)
        self._processed += 1
        while self._deferred and self._deferred[0][0] <= self._processed:
            self._record(self._deferred.popleft()[1])
        return result


class _Carrier:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._history = VersionHistory(releases.setting(scheduler, "weight_version"))
        for sender in releases.senders(scheduler):
            sender.send_output = partial(self._send, sender.send_output)

    def record(self, version: str) -> None:
        requests = releases.unfinished(self._scheduler)
        self._history.change(version, {request.rid: len(request.output_ids) for request in requests})

    def _send(self, stock: Callable[..., None], output: Any, *arguments: Any, **options: Any) -> None:
        if type(output).__name__ == "BatchTokenIDOutput":
            output.finished_reasons = [
                reason and self._with_history(reason, rid)
                for rid, reason in zip(output.rids, output.finished_reasons, strict=True)
            ]
        elif releases.kind_of(output) == "abort":
            plain = {"type": "abort", "message": output.abort_message or releases.ABORTED_IN_QUEUE}
            output.finished_reason = self._with_history(output.finished_reason or plain, output.rid)
        stock(output, *arguments, **options)

    def _with_history(self, reason: dict[str, Any], rid: str) -> dict[str, Any]:
        return reason | {_CARRIED: msgspec.json.encode(self._history.pop(rid)).decode()}


async def unpacking(original: Any, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
    """In the front end, around the generator of one request's outputs."""
    async for output in original(*arguments, **options):
        info = output["meta_info"]
        if (text := (info.get("finish_reason") or {}).pop(_CARRIED, None)) is not None:
            info[KEY] = spans(msgspec.json.decode(text, type=list[Start]), info.get("completion_tokens", 0))
        yield output
