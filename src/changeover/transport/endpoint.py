"""Unix sockets in the address directory, private to the user."""

import contextlib
import os
import socket
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path

from changeover.errors import ChangeoverError

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked data loader that kept our sockets open would hide our death from our peers."""
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


def _prepared(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


def credentials(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end, as the kernel knows them."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


class Address:
    """A directory with one socket for each trainer rank."""

    def __init__(self, address: str | os.PathLike[str]) -> None:
        if not isinstance(address, str | os.PathLike) or not os.fspath(address):
            raise ChangeoverError(f"the address is {address!r}; give the path of a directory")
        if "://" in os.fspath(address):
            raise ChangeoverError(
                f"the address is {address}, but this release syncs within one host; "
                "give the path of a directory that both sides can reach"
            )
        self.directory = Path(address).absolute()
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise ChangeoverError(
                f"can't use {self.directory} as the address ({error}); give a directory that you can write to"
            ) from error

    def __str__(self) -> str:
        return str(self.directory)

    @contextlib.contextmanager
    def _path(self, rank: int) -> Iterator[str]:
        """A socket's path may have only 107 bytes, so go through a descriptor of the directory."""
        fd = os.open(self.directory, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{fd}/trainer-{rank}.sock"
        finally:
            os.close(fd)

    def connect(self, rank: int) -> socket.socket | None:
        """None while nobody is listening."""
        sock = _prepared(socket.socket(socket.AF_UNIX))
        try:
            with self._path(rank) as path:
                sock.connect(path)
            if credentials(sock)[1] == os.geteuid():
                return sock
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            sock.close()
            return None
        except PermissionError:
            pass
        sock.close()
        raise ChangeoverError(f"the trainer at {self} belongs to another user; use an address of your own")

    def listen(self, rank: int) -> socket.socket:
        if (other := self.connect(rank)) is not None:
            with other:
                raise ChangeoverError(
                    f"another Sender (pid {credentials(other)[0]}) is using {self}; "
                    "close it, or give each job an address of its own"
                )
        sock = _prepared(socket.socket(socket.AF_UNIX))
        try:
            self.remove(rank)  # left by a process that was killed
            with self._path(rank) as path:
                sock.bind(path)
                os.chmod(path, 0o600)
            sock.listen(socket.SOMAXCONN)
        except OSError as error:
            sock.close()
            raise ChangeoverError(
                f"can't listen in {self} ({error.strerror}); give a local directory that you can write to"
            ) from error
        return sock

    def remove(self, rank: int) -> None:
        with contextlib.suppress(FileNotFoundError), self._path(rank) as path:
            os.unlink(path)


def accept(listener: socket.socket) -> Iterator[socket.socket]:
    """The connections that are waiting. Other users' are dropped."""
    while True:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        if credentials(sock)[1] == os.geteuid():
            yield _prepared(sock)
        else:
            sock.close()
