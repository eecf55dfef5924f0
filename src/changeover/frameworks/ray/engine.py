"""An engine in an actor of its own, driven by a link in another."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from changeover.engines.base.client import GRACE_SECONDS
from changeover.engines.dispatch import adapt
from changeover.errors import ChangeoverError
from changeover.frameworks.ray.actors import Actor


class Hosted:
    """What the actor holds, or the base of it."""

    def __init__(self, engine: object) -> None:
        self._engine, self._block = adapt(engine), ExitStack()

    def step(self, name: str, *arguments: Any) -> Any:
        return getattr(self._engine, name)(*arguments)

    def begin_receiving(self) -> None:
        self._block.enter_context(self._engine._receiving())

    def end_receiving(self) -> None:
        self._block.close()


class RayEngine:
    """The `Engine` of a link."""

    def __init__(self, actor: Actor, timeout: float) -> None:
        # The engine keeps its own deadlines, and knows more about a failure.
        self._actor, self._seconds = actor, 2 * (timeout + GRACE_SECONDS)

    def _attach(self, address: str, replica: str, timeout: float, token: str | None = None) -> int:
        return int(self._call("step", "_attach", address, replica, timeout, token))

    def _gpus(self) -> list[str]:
        return list(self._call("step", "_gpus"))

    def _share(self, ranks_on: Mapping[str, int]) -> None:
        self._call("step", "_share", dict(ranks_on))

    def _sleep(self) -> None:
        self._call("step", "_sleep")

    def _wake_weights(self) -> None:
        self._call("step", "_wake_weights")

    def _restore(self) -> None:
        self._call("step", "_restore")

    def _wake_cache(self) -> None:
        self._call("step", "_wake_cache")

    def _detach(self) -> None:
        self._call("step", "_detach")

    @contextmanager
    def _receiving(self) -> Iterator[None]:
        self._call("begin_receiving")
        try:
            yield
        except Exception:
            with suppress(ChangeoverError):  # the sender has been told the same
                self._call("end_receiving")
            raise
        self._call("end_receiving")

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._actor.result(self._actor.start(method, *arguments), self._seconds)
