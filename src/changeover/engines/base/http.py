"""An engine's HTTP server, as a client sees it."""

import json
import os
import socket
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakSet

import httpx

from changeover.engines.base.client import silence
from changeover.engines.base.messages import MAX_ANSWERS_BYTES
from changeover.errors import ChangeoverError, PeerLostError, describe

API_KEY = "CHANGEOVER_API_KEY"
_CONNECT_SECONDS = 10.0
"""For a request with no deadline of its own, which follows one that has just been answered."""


class KeyRefused(ChangeoverError):
    pass


class Reply(NamedTuple):
    status: int
    body: Any
    """Decoded JSON, or else the text."""


class Server:
    def __init__(self, url: str) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.userinfo:
            shown = url.rpartition("@")[2]  # a password must not reach a log
            raise ChangeoverError(
                f"{shown!r:.100} isn't a server's address. Give one such as http://localhost:30000, and "
                f"any API key in {API_KEY}."
            )
        # The address that OpenAI clients are given ends in /v1, and the routes that we use are beside it.
        self.url = str(parsed).rstrip("/").removesuffix("/v1")
        self._client: httpx.Client | None = None
        self._sockets: WeakSet[socket.socket] = WeakSet()

    def get(self, path: str, seconds: float | None) -> Reply:
        return self._request("GET", path, None, seconds)

    def post(self, path: str, body: Any, seconds: float | None) -> Reply:
        return self._request("POST", path, body, seconds)

    def close(self) -> None:
        """A later request opens a new connection."""
        client, self._client = self._client, None
        for one in list(self._sockets):  # closing one wouldn't wake a thread that is reading it
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        if client is not None:
            with suppress(RuntimeError):  # httpcore 0.15 closes, and then objects to a request in flight
                client.close()

    def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            self._sockets.add(details["return_value"].get_extra_info("socket"))

    def _request(self, method: str, path: str, body: Any, seconds: float | None) -> Reply:
        if self._client is None:
            key = os.environ.get(API_KEY, "").strip()
            # The engine is part of the job, so a proxy named in the environment isn't meant for it. Servers
            # drop idle connections after a few seconds, and a command must not race with that.
            self._client = httpx.Client(
                headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
                trust_env=False,
                limits=httpx.Limits(keepalive_expiry=1),
            )
        timeout = httpx.Timeout(seconds, connect=seconds or _CONNECT_SECONDS)
        content = bytearray()
        try:
            with self._client.stream(
                method, self.url + path, json=body, timeout=timeout, extensions={"trace": self._trace}
            ) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_ANSWERS_BYTES:
                        raise ChangeoverError(
                            f"{self.url}{path} sent over {MAX_ANSWERS_BYTES} bytes. Is it an engine?"
                        )
        except httpx.TimeoutException:
            raise silence(f"The server at {self.url}", seconds or _CONNECT_SECONDS) from None
        except httpx.HTTPError as error:
            raise PeerLostError(
                f"The server at {self.url} can't be reached ({describe(error)}). Check the address, and "
                "that the engine is running.",
                ranks=[f"The server at {self.url}"],
            ) from None
        if response.status_code in (401, 403):
            raise KeyRefused(
                f"The server at {self.url} refused {path} with status {response.status_code}. Put its API "
                f"key, or its admin key if it has one, in {API_KEY}. From 1.0 on, SGLang takes weights only "
                "if it was started with --admin-api-key."
            )
        try:
            return Reply(response.status_code, json.loads(content))
        except (ValueError, RecursionError):
            return Reply(response.status_code, content.decode(errors="replace"))
