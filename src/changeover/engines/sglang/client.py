"""The trainer's side: channels to an sglang.Engine and to a server. The second needs no SGLang installed."""

import asyncio
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

from changeover.engines.base.client import POLL_SECONDS, Channel, PolledChannel
from changeover.engines.base.messages import Answer, Command, encode
from changeover.engines.sglang import releases
from changeover.engines.sglang.carrier import MARK, from_message
from changeover.engines.sglang.front import announce
from changeover.errors import ChangeoverError, PeerLostError, UnsupportedError

if TYPE_CHECKING:
    from changeover.engines.base.http import Server

_CARRIER = "/weights_checker"


def for_server(server: "Server", seconds: float) -> Channel | None:
    from changeover.engines.base.http import KeyRefused

    try:
        for path in ("/model_info", "/get_model_info"):  # an old release is told so, not taken for a stranger
            status, body = server.get(path, seconds)
            if status == 200 and isinstance(body, dict) and "is_generation" in body:
                return _ServerChannel(server)
    except KeyRefused:
        # A server with two keys takes the admin's only on the routes for weights. This command does nothing.
        _, body = server.post(_CARRIER, {"action": MARK}, seconds)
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
        _, body = self._server.post(_CARRIER, {"action": MARK + encode(command)}, seconds)
        return _answers(self.name, body.get("message") if isinstance(body, dict) else None)

    def close(self) -> None:
        self._server.close()


class _EngineChannel(PolledChannel):
    name = "sglang.Engine"

    def __init__(self, engine: Any) -> None:
        import psutil

        releases.HOOKS.require()
        releases.HOOKS.require(releases.IN_PROCESS)
        try:
            self._front, self._own_loop = engine.tokenizer_manager, engine.loop
            # The RPC socket doesn't need the event loop, but it reaches only one data-parallel copy.
            alone = self._front.check_weights_communicator._fan_out == 1
            self._socket = engine.send_to_rpc if alone and releases.RPC_SOCKET else None
            self._processes = [psutil.Process(pid) for pid in engine.get_all_child_pids()]
        except (AttributeError, psutil.Error) as error:
            raise ChangeoverError(
                f"This sglang.Engine can't be driven ({error}). Pass one that is running, in the process "
                "that started it."
            ) from error
        self._busy = threading.Lock()

    def call(self, command: Command, seconds: float | None) -> list[Answer]:
        check = self.watch(seconds)
        with self._busy:
            check()
            exchange = self._by_loop if self._socket is None else self._by_socket
            return _answers(self.name, exchange(encode(command), check))

    def check_alive(self) -> None:
        import psutil

        try:
            running = all(process.status() != psutil.STATUS_ZOMBIE for process in self._processes)
        except psutil.Error:
            running = False
        if not running or (self._socket is not None and self._socket.closed):
            raise PeerLostError(
                f"{self.name} has died or been shut down. Start another, and connect.",
                ranks=[self.name],
                engine_serves=False,
            )

    def _by_socket(self, text: str, check: Callable[[], None]) -> str:
        import zmq

        socket: Any = self._socket
        ticket = uuid.uuid4().hex
        while not socket.poll(1000 * POLL_SECONDS, zmq.POLLOUT):
            check()
        releases.send(socket, releases.message("RpcReqInput", rid=ticket, method=MARK + text))
        while True:
            if not socket.poll(1000 * POLL_SECONDS, zmq.POLLIN):
                check()
            # Late answers to earlier calls are dropped. Without the plugin, an answer has no ticket.
            elif (output := releases.receive(socket)).rid in (ticket, None):
                announce(self._front, text, output.message)
                return str(output.message)

    def _by_loop(self, text: str, check: Callable[[], None]) -> str:
        loop, here = self._front.event_loop or self._own_loop, _running_loop()
        if loop.is_closed() or here is loop or (here is not None and not loop.is_running()):
            raise ChangeoverError(
                f"This {self.name} answers only through its event loop, which this call can't run. In a "
                "coroutine, use `async with link.rollout()`, and asyncio.to_thread for the rest."
            )
        request = releases.message("CheckWeightsReqInput", action=MARK + text)
        future = asyncio.run_coroutine_threadsafe(self._front.check_weights(request), loop)
        while not future.done():
            check()
            if loop.is_running():
                wait([future], POLL_SECONDS)
            else:
                answered = asyncio.wrap_future(future, loop=loop)
                loop.run_until_complete(asyncio.wait([answered], timeout=POLL_SECONDS))
        return str(future.result()[1])


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _answers(name: str, message: object) -> list[Answer]:
    if (answers := from_message(message)) is None:
        raise UnsupportedError(
            f"{name} hasn't loaded changeover's plugin. Install this release of changeover in SGLang's "
            "environment, name it in SGLANG_PLUGINS if that is set, and restart the engine. If you have, the "
            "engine's log says why the plugin failed."
        )
    return answers
