"""SGLang's own updates of the weights, and whether one that failed had begun to write."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from changeover.engines.base.rank import Rank
from changeover.engines.base.state import StockStep
from changeover.engines.sglang import releases
from changeover.engines.sglang.scheduler import Ranks
from changeover.engines.sglang.weights import Weights
from changeover.errors import ChangeoverError, describe

log = logging.getLogger("changeover")


class StockUpdates:
    def __init__(self, ranks: Ranks, rank: Rank, weights: Weights) -> None:
        self._ranks, self._rank, self._weights = ranks, rank, weights
        self._wrote = False
        self._names: set[str] = set()

    def run(self, request: Any, stock: Callable[[], Any]) -> Any:
        """SGLang's output for the request, or the same ChangeoverError on every rank."""
        step, outputs = cast(StockStep, releases.kind_of(request)), []
        self._names = set()

        def attempt() -> None:
            # What doesn't go through the loader can't be seen to write, and so is taken to.
            self._wrote = hasattr(request, "handler") or (
                getattr(request, "load_format", None) not in releases.THROUGH_LOADER
            )
            try:
                with ExitStack() as stack:
                    for model in self._weights.models:
                        stack.enter_context(self._watching(model))
                    outputs.append(stock())
                failure = releases.error_in(outputs[0])
            except Exception as error:
                log.exception("%s failed", type(request).__name__)
                failure, self._wrote = describe(error), self._wrote or step in ("begin", "end")
                if type(request).__name__ in releases.ENDS_IN_BARRIER:
                    self._ranks.barrier()  # which it has missed, and in which the other ranks may wait
            failed, self._wrote = self._ranks.any(failure is not None, self._wrote)
            if failed:
                raise ChangeoverError(max(self._ranks.gather(failure or "")))

        self._rank.stock_update(step, attempt, lambda: self._wrote, self._names)
        return outputs[0]

    @contextmanager
    def _watching(self, model: Any) -> Iterator[None]:
        """A loader that has been handed a tensor may have written it."""
        load, own = model.load_weights, vars(model).get("load_weights")

        def noted(weights: Iterable[Any]) -> Iterator[Any]:
            for item in weights:
                self._wrote = True
                self._names.add(item[0])
                yield item

        def load_weights(weights: Iterable[Any], *arguments: Any, **options: Any) -> Any:
            # A reader of files may fail before its first tensor, and some loaders go through a list twice.
            given = noted(weights) if isinstance(weights, Iterator) else list(noted(weights))
            return load(given, *arguments, **options)

        model.load_weights = load_weights
        try:
            yield
        finally:
            del model.load_weights
            if own is not None:
                model.load_weights = own
