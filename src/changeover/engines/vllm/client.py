"""The Channels to a `vllm.LLM` and to vLLM's server. Both use its `collective_rpc`. This needs no vLLM."""

import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from changeover.background import Background
from changeover.engines.base.client import Channel, PolledChannel
from changeover.engines.base.messages import Answer, Command, decode_answers, encode
from changeover.engines.vllm.methods import COMMAND, GREETING, STATUS
from changeover.engines.vllm.releases import HOOKS, LORA_PATH
from changeover.errors import ChangeoverError, MismatchError, PeerLostError, UnsupportedError, describe

if TYPE_CHECKING:
    from changeover.engines.base.http import Server

_LOAD_LORA = "/v1/load_lora_adapter"


def for_object(engine: object) -> Channel | None:
    return _ToObject(engine) if any(kind.__name__ == "LLM" for kind in type(engine).__mro__) else None


def for_server(server: "Server", seconds: float) -> Channel | None:
    reply = server.get("/version", seconds)
    ours = reply.status == 200 and isinstance(reply.body, dict) and "version" in reply.body
    return _ToServer(server) if ours else None


class RpcChannel(PolledChannel, ABC):
    """A Channel over any way to an engine's `collective_rpc`. A subclass sets `name` and supplies `rpc`."""

    @abstractmethod
    def rpc(self, method: str, timeout: float | None, args: list[str], seconds: float | None) -> Any:
        """The result of `collective_rpc(method, timeout, args)`. Raises ChangeoverError if it fails, or
        hasn't come within `seconds`; `self.wait(future, seconds)` does that waiting."""

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        if command.verb == "attach":
            self._greet(seconds)
        results = self.rpc(COMMAND, None, [encode(command)], seconds)
        answers = decode_answers(results[0]) if isinstance(results, list) and results else None
        if answers is None:
            raise MismatchError(
                f"{self.name} gave an answer that isn't from this changeover release: {results!r:.300}"
            )
        return answers

    def _greet(self, seconds: float | None) -> None:
        match self.rpc(*GREETING, [], seconds):
            case [dict() as greeting] if COMMAND in greeting:
                if greeting[COMMAND] is not None:
                    raise UnsupportedError(f"{self.name}: {greeting[COMMAND]!s:.2000}")
            case _:
                raise UnsupportedError(
                    f"{self.name} hasn't loaded changeover's plugin. Install changeover in the engine's "
                    "environment, add it to VLLM_PLUGINS if that is set, and restart the engine. If it is "
                    f"there already, see the engine's log. It needs vLLM {HOOKS.oldest} or later."
                )


class _ToServer(RpcChannel):
    def __init__(self, server: "Server") -> None:
        self._server, self.name = server, f"vLLM at {server.url}"

    def close(self) -> None:
        self._server.close()

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        answers, name = super().call(command, seconds), command.config.lora
        if name and command.verb in ("attach", "receive") and not any(one.error for one in answers):
            self._list_lora(name, command.config.timeout, sent=command.verb == "receive")
        return answers

    def _list_lora(self, name: str, seconds: float, *, sent: bool) -> None:
        """The front end keeps its own list of the names that requests may give. Until the adapter has been
        sent, this only checks that it can be added."""
        reply = self._server.get("/v1/models", seconds)
        cards = reply.body.get("data", []) if isinstance(reply.body, dict) else []
        if listed := [card for card in cards if card.get("id") == name]:
            if listed[0].get("root") != LORA_PATH:
                raise ChangeoverError(
                    f"{self.name} already serves a model or a file as {name!r}. Give adapter= another name."
                )
        elif sent:
            body = {"lora_name": name, "lora_path": LORA_PATH}
            if (reply := self._server.post(_LOAD_LORA, body, seconds)).status != 200:
                raise ChangeoverError(
                    f"{self.name} has the adapter, but wouldn't list it: {reply.body!s:.500}. Sync again."
                )
        elif self._server.get(_LOAD_LORA, seconds).status == 404:
            raise UnsupportedError(
                f"{self.name} takes no new adapters. Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
            )

    def rpc(self, method: str, timeout: float | None, args: list[str], seconds: float | None) -> Any:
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


class _ToObject(RpcChannel):
    name = "vLLM"

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def check_alive(self) -> None:
        if getattr(getattr(self._llm.llm_engine.engine_core, "resources", None), "engine_dead", False):
            raise PeerLostError(
                "vLLM has died. See its log, start it again, and connect again.",
                ranks=[self.name],
                engine_serves=False,
            )

    def rpc(self, method: str, timeout: float | None, args: list[str], seconds: float | None) -> Any:
        future = Background(lambda: self._llm.collective_rpc(method, timeout, tuple(args)))
        self.wait(future, seconds)
        future.join(seconds)
        try:
            return future.result()
        except Exception as error:
            raise ChangeoverError(f"vLLM failed ({describe(error)}). See its log.") from error

    def _greet(self, seconds: float | None) -> None:
        super()._greet(seconds)
        _ask_before_requests(self._llm)


def served_version(llm: Any) -> int:
    """That of the last sync, on any release."""
    return int(llm.collective_rpc(STATUS)[0]["version"])


def _ask_before_requests(llm: Any) -> None:
    """`LLM.generate` would turn a refusal into empty outputs."""
    reference = weakref.ref(llm)  # a cycle would keep the engine's processes alive after `del llm`

    def add(*args: Any, **kwargs: Any) -> Any:
        llm: Any = reference()
        if (reason := llm.collective_rpc(STATUS)[0]["refusal"]) is not None:
            raise ChangeoverError(reason)
        return type(llm)._render_and_add_requests(llm, *args, **kwargs)

    llm._render_and_add_requests = add
