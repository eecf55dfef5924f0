"""The Channels to a `vllm.LLM` and to vLLM's server. Both use its `collective_rpc`. This needs no vLLM."""

import time
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

from changeover.engines.base.client import Channel, in_background, silence
from changeover.engines.base.messages import Answer, Command, decode_answers, encode
from changeover.engines.vllm import private
from changeover.engines.vllm.plugin import COMMAND, GREETING, REFUSAL
from changeover.errors import ChangeoverError, describe

if TYPE_CHECKING:
    from changeover.engines.base.http import Server

_PROBE_SECONDS = 30.0
_POLL_SECONDS = 0.2


def for_object(engine: object) -> Channel | None:
    return _ToObject(engine) if any(kind.__name__ == "LLM" for kind in type(engine).__mro__) else None


def for_server(server: "Server") -> Channel | None:
    reply = server.get("/version", _PROBE_SECONDS)
    ours = reply.status == 200 and isinstance(reply.body, dict) and "version" in reply.body
    return _ToServer(server) if ours else None


class _Channel:
    name: str

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        if command.verb == "attach":
            self._greet(seconds)
        results = self._rpc(COMMAND, None, [encode(command)], seconds)
        answers = decode_answers(results[0]) if isinstance(results, list) and results else None
        if answers is None:
            raise ChangeoverError(f"{self.name} gave an answer that isn't changeover's: {results!r:.200}")
        return answers

    def _greet(self, seconds: float | None) -> None:
        match self._rpc(*GREETING, [], seconds):
            case [dict() as greeting] if COMMAND in greeting:
                if greeting[COMMAND] is not None:
                    raise ChangeoverError(f"{self.name}: {greeting[COMMAND]!s:.500}")
            case _:
                raise ChangeoverError(
                    f"{self.name} hasn't loaded changeover's plugin. Install changeover in the engine's "
                    "environment, add it to VLLM_PLUGINS if that is set, and restart the engine. If it is "
                    f"there already, see the engine's log: the checked release is {private.CHECKED[-1]}."
                )

    def _rpc(self, method: str, timeout: float | None, args: list[str], seconds: float | None) -> Any:
        raise NotImplementedError


class _ToServer(_Channel):
    def __init__(self, server: "Server") -> None:
        self._server, self.name = server, f"vLLM at {server.url}"

    def close(self) -> None:
        self._server.close()

    def _rpc(self, method: str, timeout: float | None, args: list[str], seconds: float | None) -> Any:
        reply = self._server.post(
            "/collective_rpc", {"method": method, "timeout": timeout, "args": args}, seconds
        )
        if reply.status == 404:
            raise ChangeoverError(
                f"{self.name} has its routes for weights turned off. Start it with VLLM_SERVER_DEV_MODE=1."
            )
        if reply.status != 200 or not isinstance(reply.body, dict):
            raise ChangeoverError(f"{self.name} answered {reply.status}: {reply.body!s:.500}. See its log.")
        return reply.body.get("results")


class _ToObject(_Channel):
    name = "vLLM"

    def __init__(self, llm: Any) -> None:
        self._llm, self._closings = llm, 0

    def close(self) -> None:
        self._closings += 1

    def _greet(self, seconds: float | None) -> None:
        super()._greet(seconds)
        private.before_requests(self._llm, _admit)

    def _rpc(self, method: str, timeout: float | None, args: list[str], seconds: float | None) -> Any:
        # vLLM's own wait has no deadline, and doesn't end when the engine dies.
        start, closings = time.monotonic(), self._closings
        future = in_background(lambda: self._llm.collective_rpc(method, timeout, tuple(args)))
        while not wait([future], _POLL_SECONDS).done:
            waited = time.monotonic() - start
            if private.has_died(self._llm):
                raise ChangeoverError("vLLM has died. See its log, start it again, and connect again.")
            if closings != self._closings or (seconds is not None and waited > seconds):
                raise silence(self.name, seconds or round(waited))
        try:
            return future.result()
        except Exception as error:
            raise ChangeoverError(f"vLLM failed ({describe(error)}). See its log.") from error


def _admit(llm: Any) -> None:
    if (reason := llm.collective_rpc(REFUSAL)[0]) is not None:
        raise ChangeoverError(reason)
