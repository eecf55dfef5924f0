"""The Channel to a vLLM that verl has started.

It goes through the server's Ray actor. The HTTP route would have to be opened to anyone on the network.
"""

import time
from concurrent.futures import wait
from typing import Any

from changeover.engines.base.client import silence
from changeover.engines.vllm.client import _POLL_SECONDS, _Channel
from changeover.errors import ChangeoverError, describe
from changeover.frameworks.verl import private


class ThroughRay(_Channel):
    def __init__(self, server: Any, url: str) -> None:
        self._server, self.name, self._closings = server, f"vLLM at {url}", 0

    def close(self) -> None:
        self._closings += 1

    def _rpc(self, method: str, timeout: float | None, args: list[str], seconds: float | None) -> Any:
        start, closings = time.monotonic(), self._closings
        future = private.ask_vllm(self._server, method, timeout, args)
        while not wait([future], _POLL_SECONDS).done:
            waited = time.monotonic() - start
            if closings != self._closings or (seconds is not None and waited > seconds):
                raise silence(self.name, seconds or round(waited))
        try:
            return future.result()
        except Exception as error:
            raise ChangeoverError(f"{self.name} failed ({describe(error)[-500:]}). See its log.") from error
