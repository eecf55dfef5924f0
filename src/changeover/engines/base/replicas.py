"""Several engines as one. They work side by side, and each commits or fails on its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from changeover.background import Background
from changeover.engines.base.client import EngineClient
from changeover.engines.base.messages import Answer
from changeover.errors import ChangeoverError, merged
from changeover.sync.engine_interface import SERVES


class Replicas:
    def __init__(self, engines: Sequence[Any]) -> None:
        self._engines: list[EngineClient] = list(engines)
        self.ignores_frozen = any(engine.ignores_frozen for engine in engines)

    @property
    def serves(self) -> bool | None:
        return max((engine.serves for engine in self._engines), key=SERVES.index)

    def awaited(self) -> list[str]:
        return [name for engine in self._engines for name in engine.awaited()]

    def attach(self, address: str, replica: str, timeout: float, token: str | None = None) -> int:
        attached: list[EngineClient] = []

        def attach(engine: EngineClient) -> int:
            ranks = engine.attach(address, f"{replica}.{self._engines.index(engine)}", timeout, token)
            attached.append(engine)
            return ranks

        try:
            return sum(self._each(attach))
        except ChangeoverError:
            with suppress(ChangeoverError):  # one that refused may belong to another link
                Replicas(attached).detach()
            raise

    def members(self) -> list[EngineClient]:
        return self._engines

    def gpus(self) -> list[str]:
        return [gpu for engine in self._engines for gpu in engine.gpus()]

    def as_attached(self) -> list[Answer]:
        return [rank for one in self._engines for rank in one.as_attached()]

    def share(self, ranks_on: Mapping[str, int]) -> None:
        self._each(lambda engine: engine.share(ranks_on))

    def sleep(self) -> None:
        self._each(EngineClient.sleep)

    def wake_weights(self) -> None:
        self._each(EngineClient.wake_weights)

    def restore(self) -> None:
        self._each(EngineClient.restore)

    def wake_cache(self) -> None:
        self._each(EngineClient.wake_cache)

    def detach(self) -> None:
        self._each(EngineClient.detach)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        # All drain at once, and none starts to wait for the sender until all have.
        try:
            self._each(EngineClient.pause)
        except ChangeoverError:
            self._each(EngineClient.resume)
            raise
        with ExitStack() as blocks:
            for engine in self._engines:
                blocks.enter_context(engine.taking())
            yield

    def _each(self, call: Callable[[EngineClient], Any]) -> list[Any]:
        """Each call has a deadline of its own, and all have ended before a failure is raised."""
        futures = [Background(partial(call, engine)) for engine in self._engines]
        errors = [error for one in futures if one.join(None) and (error := one.exception()) is not None]
        if errors:
            raise merged(errors) from errors[0]
        return [future.result() for future in futures]
