"""Has each answer say which versions made which tokens, in a release that has no `weight_versions`.

`kv_transfer_params` is the one free-form field that goes from the engine core to a client.
"""

from collections.abc import Iterable
from typing import Any

from changeover.engines.base.versions import KEY, VersionHistory, spans


class Versions:
    def __init__(self, core: Any, *, has_loop: bool) -> None:
        self._scheduler = core.scheduler
        self._history = VersionHistory("default")  # as newer releases call the weights that they start with
        self._requests: dict[str, Any] = dict(core.scheduler.requests)
        """As they were before the last step, since the scheduler forgets one before its output is sent."""
        stock_step = core.step_fn

        def step() -> Any:
            self._requests = dict(core.scheduler.requests)
            outputs, executed = stock_step()
            if outputs and not has_loop:
                self._label(outputs.values())
            return outputs, executed

        core.step_fn = step
        if has_loop:  # its queue also has the outputs of aborts, which no step makes
            stock_put = core.output_queue.put_nowait

            def put(item: Any) -> None:
                if isinstance(item, tuple):
                    self._label(item[1:])
                stock_put(item)

            core.output_queue.put_nowait = put

    def publish(self, version: str) -> None:
        requests = self._scheduler.requests
        self._history.change(version, {name: request.num_output_tokens for name, request in requests.items()})

    def _label(self, batches: Iterable[Any]) -> None:
        for output in (output for batch in batches for output in batch.outputs):
            request, finished = self._requests.get(output.request_id), output.finish_reason is not None
            if request is None or request.sampling_params is None:
                continue
            # The front end finds stop strings, so any output of such a request may turn out to be its last.
            if finished or request.sampling_params.stop:
                starts = (self._history.pop if finished else self._history.of)(output.request_id)
                made_by = {KEY: spans(starts, request.num_output_tokens)}
                output.kv_transfer_params = (output.kv_transfer_params or {}) | made_by
