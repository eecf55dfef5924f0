"""Every name of SGLang's that changeover relies on."""

from typing import Any

import psutil
import zmq
from sglang.srt.managers import io_struct

from changeover.errors import ChangeoverError


class EngineSocket:
    """In the process that made an sglang.Engine."""

    def __init__(self, engine: Any) -> None:
        try:
            self._socket, self._front = engine.send_to_rpc, engine.tokenizer_manager
            self._socket.poll  # noqa: B018
            self.copies: int = self._front.check_weights_communicator._fan_out
            """The socket deals its messages out to the data-parallel schedulers in turn."""
            self._processes = [psutil.Process(pid) for pid in engine.get_all_child_pids()]
        except (AttributeError, psutil.Error) as error:
            raise ChangeoverError(
                f"This sglang.Engine can't be driven ({error}). Pass one that is running, in the process "
                "that started it."
            ) from error

    def alive(self) -> bool:
        try:
            running = all(process.status() != psutil.STATUS_ZOMBIE for process in self._processes)
        except psutil.Error:
            return False
        return running and not self._socket.closed

    def send(self, method: str, ticket: str, seconds: float) -> bool:
        if ready := bool(self._socket.poll(1000 * seconds, zmq.POLLOUT)):
            io_struct.sock_send(self._socket, io_struct.RpcReqInput(rid=ticket, method=method))
        return ready

    def receive(self, ticket: str, seconds: float) -> str | None:
        """Late answers to earlier calls are dropped. Without the plugin, an answer has no ticket."""
        if not self._socket.poll(1000 * seconds, zmq.POLLIN):
            return None
        output = io_struct.sock_recv(self._socket)
        return str(output.message) if output.rid in (ticket, None) else None

    def announce(self, version: str) -> None:
        self._front._update_weight_version_if_provided(version)
