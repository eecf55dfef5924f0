"""An engine in an actor of its own, driven by a link in another."""

from changeover.engines.base.client import PolledChannel
from changeover.engines.base.messages import Answer, Command
from changeover.engines.dispatch import channel_to
from changeover.frameworks.ray.actors import Actor
from changeover.sync.engine_interface import answer_seconds


class Hosted:
    """What the actor holds, or the base of it."""

    def __init__(self, engine: object) -> None:
        self._channel = channel_to(engine)

    def command(self, command: Command, seconds: float | None) -> list[Answer]:
        return self._channel.call(command, seconds)


class RayEngine(PolledChannel):
    def __init__(self, actor: Actor, timeout: float) -> None:
        self._actor, self._timeout, self.name = actor, timeout, f"{actor.name} on {actor.ip}"

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        answers = self._actor.start("command", command, seconds)
        # The channel in the actor keeps its own deadline, and knows more about a failure.
        self.wait(answers.future(), seconds and answer_seconds(seconds))
        return list(self._actor.result(answers, self._timeout))
