"""The trainer's side: channels to an sglang.Engine and to a server. The second needs no SGLang installed."""

import threading
import time
import uuid
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from changeover.errors import ChangeoverError
from changeover.integrations.remote.engine import GRACE_SECONDS, Channel, silence
from changeover.integrations.remote.messages import Answer, Command, decode_answers, encode

if TYPE_CHECKING:
    from changeover.integrations.remote.http import Server

MARK = "changeover:"
"""Begins the `action` of a /weights_checker request, or the `method` of an RPC, that carries a command.

Those two reach every scheduler without waiting for requests in flight, and are harmless to an engine that
lacks the plugin. The routes for updates are neither.
"""
SEPARATOR = " | "
"""What the server puts between the messages of data-parallel copies."""
_PROBE_SECONDS = 30.0
_POLL_SECONDS = 0.2


def for_server(server: "Server") -> Channel | None:
    for path in ("/model_info", "/get_model_info"):  # an old release is told so, not taken for a stranger
        status, body = server.get(path, _PROBE_SECONDS)
        if status == 200 and isinstance(body, dict) and "is_generation" in body:
            return _ServerChannel(server)
    return None


def for_object(engine: object) -> Channel | None:
    return _EngineChannel(engine) if hasattr(engine, "tokenizer_manager") else None


class _ServerChannel:
    def __init__(self, server: "Server") -> None:
        self._server, self.name = server, f"SGLang at {server.url}"

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        _, body = self._server.post("/weights_checker", {"action": MARK + encode(command)}, seconds)
        message = body.get("message") if isinstance(body, dict) else None
        answers = _answers(self.name, message.split(SEPARATOR) if isinstance(message, str) else [body])
        if (version := _committed(command, answers)) is not None:
            update = {"new_version": version, "abort_all_requests": False}
            self._server.post("/update_weight_version", update, command.terms.timeout + GRACE_SECONDS)
        return answers

    def close(self) -> None:
        self._server.close()


class _EngineChannel:
    """Through the Engine's RPC socket, which unlike its methods works whether or not its event loop runs."""

    name = "sglang.Engine"

    def __init__(self, engine: Any) -> None:
        from changeover.integrations.sglang.private import EngineSocket

        self._socket = EngineSocket(engine)
        self._closes = 0
        self._busy = threading.Lock()

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        start, closes, ticket = time.monotonic(), self._closes, uuid.uuid4().hex

        def check() -> None:
            if closes != self._closes or (seconds is not None and time.monotonic() - start > seconds):
                raise silence(self.name, round(time.monotonic() - start))
            if not self._socket.alive():
                raise ChangeoverError(f"{self.name} has died or been shut down. Start another, and connect.")

        with self._busy:
            check()
            for _ in range(self._socket.copies):
                while not self._socket.send(MARK + encode(command), ticket, _POLL_SECONDS):
                    check()
            messages: list[str] = []
            while len(messages) < self._socket.copies:
                if (message := self._socket.receive(ticket, _POLL_SECONDS)) is None:
                    check()
                else:
                    messages.append(message)
        answers = _answers(self.name, messages)
        if (version := _committed(command, answers)) is not None:
            self._socket.announce(version)
        return answers

    def close(self) -> None:
        self._closes += 1


def _answers(name: str, messages: Iterable[object]) -> list[Answer]:
    by_rank: dict[int, Answer] = {}
    for message in messages:
        answers = decode_answers(message)
        if answers is None:
            raise ChangeoverError(
                f"{name} hasn't loaded changeover's plugin. Install changeover in SGLang's environment, "
                "name it in SGLANG_PLUGINS if that is set, and restart the engine. If you have, the "
                "engine's log says why the plugin failed."
            )
        by_rank |= {answer.rank: answer for answer in answers}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _committed(command: Command, answers: list[Answer]) -> str | None:
    """The schedulers have recorded the version already. The front end keeps its own, for /model_info."""
    done = command.verb == "receive" and all(answer.error is None for answer in answers)
    return str(answers[0].version) if done else None
