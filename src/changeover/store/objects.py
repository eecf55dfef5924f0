"""The objects under a store's address, through fsspec. Requests run side by side, and have a deadline."""

import contextlib
import logging
import os
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from functools import lru_cache, partial
from typing import Any, TypeVar

from changeover.background import Background
from changeover.control.address import Address, shown
from changeover.errors import ChangeoverError, PeerLostError, TimedOutError, VerificationError
from changeover.progress import progress

T = TypeVar("T")
READS, WRITES = 8, 4
"""Requests in flight."""
_POLL_SECONDS = 0.05


class Missing(VerificationError):
    """An object isn't there, which pruning may explain."""


class Store(Address):
    """Paths are relative to it. `setting` is how the user changes the timeout."""

    def __init__(self, url: str, timeout: float, setting: str) -> None:
        scheme, _, path = url.partition("://")
        self._local, self._root = scheme.lower() == "file", path.rstrip("/")
        if not re.fullmatch(r"/[^\0]+" if self._local else r"[\w.-]+(/[^\0?#]+)?", self._root):
            raise ChangeoverError(
                f"the address is {shown(url)}; write s3://BUCKET/FOLDER or file:///FOLDER. Credentials "
                "and the server go in the environment, as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
                "AWS_ENDPOINT_URL"
            )
        self._url, self.timeout, self._setting = f"{scheme.lower()}://{self._root}", timeout, setting
        self._files = _filesystem(scheme.lower())
        self.done_bytes = self.total_bytes = 0
        """Of the weights and deltas in this call. Whoever moves them counts them."""
        super().__init__(timeout, "", b"")

    def __str__(self) -> str:
        return self._url

    def names(self, folder: str) -> list[str]:
        """The paths of all objects below a folder, relative to it."""
        find, full = _find if self._local else self._files.find, f"{self._root}/{folder}"
        found = self._one(f"list {folder}", partial(find, full))
        return [name[len(full) + 1 :] for name in found]

    def read(self, path: str, most: int) -> bytes:
        """Its first `most` bytes, if it has more."""
        return self._one(f"read {path}", partial(self._read, path, 0, most))

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[bytes]:
        """For each (path, start, end), in order. An object that is too short gives less."""
        return self._each(((f"read {one[0]}", partial(self._read, *one)) for one in ranges), READS)

    def write(self, objects: Iterable[tuple[str, bytes | bytearray]]) -> None:
        """Return once all are durable. It takes the next from `objects` only when there is room for it."""
        requests = (
            (f"write {path}", partial(self._write, path, data, "overwrite")) for path, data in objects
        )
        deque(self._each(requests, WRITES), 0)

    def create(self, path: str, data: bytes) -> bool:
        """It appears whole or not at all. False if another object has that name."""
        try:
            self._one(f"write {path}", partial(self._write, path, data, "create"))
        except ChangeoverError:
            # Servers refuse in different words, and a client repeats a request whose answer was lost.
            found = None
            with contextlib.suppress(ChangeoverError):
                found = self.read(path, len(data) + 1)
            if found is None or (found == data and self._local):  # there, but it may not be durable
                raise
            return found == data
        return True

    def delete(self, paths: Iterable[str]) -> None:
        deque(self._each(((f"delete {path}", partial(self._delete, path)) for path in paths), READS), 0)

    def _read(self, path: str, start: int, end: int) -> bytes:
        return self._files.cat_file(f"{self._root}/{path}", start=start, end=end)

    def _write(self, path: str, data: bytes | bytearray, mode: str) -> None:
        (_write_durably if self._local else self._files.pipe_file)(f"{self._root}/{path}", data, mode=mode)
        self.done_bytes = min(self.done_bytes + len(data), self.total_bytes)

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{path}")
        if self._local:
            with contextlib.suppress(OSError):  # it has other files
                os.rmdir(os.path.dirname(f"{self._root}/{path}"))

    def _one(self, what: str, request: Callable[[], T]) -> T:
        return next(self._each([(what, request)], 1))

    def _each(self, requests: Iterable[tuple[str, Callable[[], T]]], width: int) -> Iterator[T]:
        flight: deque[tuple[str, Background[T]]] = deque()
        for what, request in requests:
            flight.append((what, Background(request)))
            if len(flight) == width:
                yield self._result(flight)
        while flight:
            yield self._result(flight)

    def _result(self, flight: deque[tuple[str, Background[T]]]) -> T:
        """Of the oldest. Requests share the link, so the time starts again when any of them ends."""
        (what, oldest), ended, since = flight[0], 0, time.monotonic()
        progress()
        while not wait([oldest], _POLL_SECONDS).done:
            progress()
            if (count := sum(future.done() for _, future in flight)) > ended:
                ended, since = count, time.monotonic()
            elif time.monotonic() - since > self.timeout:
                raise TimedOutError(
                    f"a request to {what} in {self} hasn't ended in {self.timeout:g} s; check the store and "
                    f"the network, or raise {self._setting}"
                )
        flight.popleft()
        if (error := oldest.exception()) is not None:
            raise self._explained(what, error)
        return oldest.result()

    def _explained(self, what: str, error: BaseException) -> ChangeoverError:
        """A client's own messages and tracebacks may hold credentials, so only its codes are passed on."""
        answer = getattr(error.__cause__ or error, "response", None)
        code = str(answer.get("Error", {}).get("Code", "")) if isinstance(answer, dict) else ""
        if not re.fullmatch(r"[A-Za-z]{1,60}|\d{3}", code):
            code = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else ""
        text = f"can't {what} in {self} ({code or type(error).__name__})"
        if code == "NoSuchBucket":
            return ChangeoverError(f"{text}; create the bucket, or correct the address")
        if code == "InvalidRange":
            return VerificationError(f"{text}: it is truncated; the next full version won't need it")
        if isinstance(error, FileNotFoundError):
            return Missing(f"{text}: it has been pruned or deleted")
        if self._local:
            return ChangeoverError(f"{text}; check that folder's permissions and free space")
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return ChangeoverError(f"{text}; check this process's AWS credentials, and what they permit")
        return PeerLostError(f"{text}; check AWS_ENDPOINT_URL, the server and the network, and try again")


def _filesystem(scheme: str) -> Any:
    # Their debug lines show signed requests. A program that turns on all debug lines hasn't asked for those.
    for name in ("botocore", "aiobotocore", "s3fs") if scheme == "s3" else ():
        if (logger := logging.getLogger(name)).level == logging.NOTSET:
            logger.setLevel(max(logger.getEffectiveLevel(), logging.INFO))
    try:
        return _client(
            scheme, os.getpid(), frozenset(one for one in os.environ.items() if one[0][:4] == "AWS_")
        )
    except ImportError:
        raise ChangeoverError("an s3:// address needs s3fs; pip install s3fs") from None


@lru_cache(maxsize=4)
def _client(scheme: str, pid: int, settings: object) -> Any:
    """Making one is slow, and fsspec's own cache would keep it after the credentials had been changed."""
    import fsspec

    return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)


def _find(folder: str) -> list[str]:
    """fsspec takes a local folder that it fails to list for an empty one."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    return [f"{parent}/{name}" for parent, _, names in os.walk(folder, onerror=fail) for name in names]


def _write_durably(path: str, data: bytes | bytearray, mode: str) -> None:
    """fsspec's local files are neither synced nor atomic."""
    _make_folder(folder := os.path.dirname(path))
    first = f"{path}.{secrets.token_hex(8)}.tmp" if mode == "create" else path
    try:
        with open(first, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if first != path:
            os.link(first, path)
    finally:
        if first != path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(first)
    _sync(folder)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        _sync(parent)


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
