"""Several engines as one `Engine`. They work side by side, and each commits or fails on its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from changeover.engines.base.client import EngineClient, in_background
from changeover.engines.base.messages import Answer
from changeover.errors import ChangeoverError, describe
from changeover.sync.driven import Engine


class Replicas:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = list(engines)

    def _attach(self, address: str, replica: str, timeout: float, token: str | None = None) -> int:
        attached: list[Engine] = []

        def attach(engine: Engine) -> int:
            ranks = engine._attach(address, f"{replica}.{self._engines.index(engine)}", timeout, token)
            attached.append(engine)
            return ranks

        try:
            return sum(self._each(attach))
        except ChangeoverError:
            with suppress(ChangeoverError):  # one that refused may belong to another link
                Replicas(attached)._detach()
            raise

    def _gpus(self) -> list[str]:
        return [gpu for engine in self._engines for gpu in engine._gpus()]

    def _as_attached(self) -> list[Answer]:
        return [rank for one in self._engines if isinstance(one, EngineClient) for rank in one._as_attached()]

    def _share(self, ranks_on: Mapping[str, int]) -> None:
        self._each(lambda engine: engine._share(ranks_on))

    def _sleep(self) -> None:
        self._each(lambda engine: engine._sleep())

    def _wake_weights(self) -> None:
        self._each(lambda engine: engine._wake_weights())

    def _restore(self) -> None:
        self._each(lambda engine: engine._restore())

    def _wake_cache(self) -> None:
        self._each(lambda engine: engine._wake_cache())

    def _detach(self) -> None:
        self._each(lambda engine: engine._detach())

    @contextmanager
    def _receiving(self) -> Iterator[None]:
        # All drain at once, and none starts to wait for the sender until all have.
        try:
            self._each(lambda engine: engine._pause() if isinstance(engine, EngineClient) else None)
        except ChangeoverError:
            self._each(lambda engine: engine._resume() if isinstance(engine, EngineClient) else None)
            raise
        with ExitStack() as blocks:
            for engine in self._engines:
                block = engine._taking() if isinstance(engine, EngineClient) else engine._receiving()
                blocks.enter_context(block)
            yield

    def _each(self, call: Callable[[Engine], Any]) -> list[Any]:
        """Each call has a deadline of its own, and all have ended before a failure is raised."""
        futures = [in_background(partial(call, engine)) for engine in self._engines]
        errors = [error for future in futures if (error := future.exception()) is not None]
        if errors:
            raise ChangeoverError("\n".join(dict.fromkeys(map(describe, errors)))) from errors[0]
        return [future.result() for future in futures]
