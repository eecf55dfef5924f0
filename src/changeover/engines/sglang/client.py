"""The trainer's side: channels to an sglang.Engine and to a server. The second needs no SGLang installed."""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

from changeover.engines.base.client import GRACE_SECONDS, Channel, silence
from changeover.engines.base.messages import Answer, Command, decode_answers, encode
from changeover.errors import ChangeoverError

if TYPE_CHECKING:
    from changeover.engines.base.http import Server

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
    from changeover.engines.base.http import KeyRefused

    try:
        for path in ("/model_info", "/get_model_info"):  # an old release is told so, not taken for a stranger
            status, body = server.get(path, _PROBE_SECONDS)
            if status == 200 and isinstance(body, dict) and "is_generation" in body:
                return _ServerChannel(server)
    except KeyRefused:
        # A server with two keys takes the admin's only on the routes for weights. This command does nothing.
        _, body = server.post("/weights_checker", {"action": MARK}, _PROBE_SECONDS)
        if not isinstance(body, dict) or "success" not in body:
            raise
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
    name = "sglang.Engine"

    def __init__(self, engine: Any) -> None:
        from changeover.engines.sglang.private import Front

        self._front = Front(engine)
        self._closes = 0
        self._busy = threading.Lock()

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        start, closes = time.monotonic(), self._closes

        def check() -> None:
            if closes != self._closes or (seconds is not None and time.monotonic() - start > seconds):
                raise silence(self.name, round(time.monotonic() - start))
            if not self._front.alive():
                raise ChangeoverError(f"{self.name} has died or been shut down. Start another, and connect.")

        with self._busy:
            check()
            exchange = self._by_loop if self._front.data_parallel else self._by_socket
            answers = _answers(self.name, exchange(MARK + encode(command), check).split(SEPARATOR))
        if (version := _committed(command, answers)) is not None:
            self._front.announce(version)
        return answers

    def close(self) -> None:
        self._closes += 1

    def _by_socket(self, text: str, check: Callable[[], None]) -> str:
        """Unlike the Engine's methods, its RPC socket doesn't need its event loop."""
        ticket = uuid.uuid4().hex
        while not self._front.send(text, ticket, _POLL_SECONDS):
            check()
        while (message := self._front.receive(ticket, _POLL_SECONDS)) is None:
            check()
        return message

    def _by_loop(self, text: str, check: Callable[[], None]) -> str:
        loop, here = self._front.loop, _running_loop()
        if loop.is_closed() or here is loop or (here is not None and not loop.is_running()):
            raise ChangeoverError(
                f"A data-parallel {self.name} answers only through its event loop, which this call can't "
                "run. In a coroutine, use `async with link.rollout()`, and asyncio.to_thread for the rest."
            )
        future = asyncio.run_coroutine_threadsafe(self._front.broadcast(text), loop)
        while not future.done():
            check()
            if loop.is_running():
                wait([future], _POLL_SECONDS)
            else:
                answered = asyncio.wrap_future(future, loop=loop)
                loop.run_until_complete(asyncio.wait([answered], timeout=_POLL_SECONDS))
        return future.result()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def to_message(answers: list[Answer]) -> str:
    """JSON in which SEPARATOR can't occur."""
    return encode(answers).replace("|", "\\u007c")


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
