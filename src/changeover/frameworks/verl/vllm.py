"""The Channel to a vLLM that verl has started.

It goes through the server's Ray actor. The HTTP route would have to be opened to anyone on the network.
"""

from typing import Any

from changeover.engines.vllm.client import RpcChannel
from changeover.errors import ChangeoverError, describe
from changeover.frameworks.verl import private


class ThroughRay(RpcChannel):
    def __init__(self, server: Any, url: str) -> None:
        self._server, self.name = server, f"vLLM at {url}"

    def rpc(self, method: str, timeout: float | None, args: list[str], seconds: float | None) -> Any:
        future = private.ask_vllm(self._server, method, timeout, args)
        self.wait(future, seconds)
        try:
            return future.result()
        except Exception as error:
            raise ChangeoverError(f"{self.name} failed ({describe(error)[-500:]}). See its log.") from error
