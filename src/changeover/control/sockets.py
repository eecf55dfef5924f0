"""Sockets that never block. Unix ones are private to the user; TCP ones notice a host that has gone."""

import errno
import ipaddress
import os
import socket
import struct
import weakref
from collections.abc import Iterator
from typing import Any

from changeover.errors import ChangeoverError

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked data loader that kept our sockets open would hide our death from our peers."""
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


def prepared(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


def credentials(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end of a Unix socket, as the kernel knows them."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def connect_unix(path: str) -> socket.socket | None:
    """None while nobody is listening. Raises PermissionError if another user is."""
    sock = prepared(socket.socket(socket.AF_UNIX))
    try:
        sock.connect(path)
        if credentials(sock)[1] != os.geteuid():
            raise PermissionError
    except OSError as error:
        sock.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError | BlockingIOError):
            return None
        raise
    return sock


def listening(sock: socket.socket, place: Any) -> socket.socket:
    try:
        sock.bind(place)
        sock.listen(socket.SOMAXCONN)
    except OSError:
        sock.close()
        raise
    return prepared(sock)


def tcp(ip: str, timeout: float) -> socket.socket:
    """Its links, accepted ones too, end when the other host hasn't acknowledged anything for `timeout`."""
    sock = prepared(socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET))
    probe_seconds = max(1, min(int(timeout / 4), 60))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_seconds)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_seconds)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * min(max(timeout, 1), 1e6)))
    return sock


def connect_tcp(ip: str, port: int, timeout: float) -> socket.socket | None:
    """None if that fails at once. A later failure shows when the socket is read."""
    sock = tcp(ip, timeout)
    # With nobody listening, the kernel may give a caller the very port that it calls.
    if sock.connect_ex((ip, port)) in (0, errno.EINPROGRESS) and sock.getsockname()[:2] != (ip, port):
        return sock
    sock.close()
    return None


def accept(listener: socket.socket, most: int) -> Iterator[socket.socket]:
    """The connections that are waiting; on TCP, at `most` so many. Other users' Unix ones are dropped."""
    local = listener.family == socket.AF_UNIX
    while local or most > 0:
        try:
            sock, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise ChangeoverError("no file descriptor is left for a link; raise `ulimit -n`") from error
            return
        most -= 1
        if not local or credentials(sock)[1] == os.geteuid():
            yield prepared(sock)
        else:
            sock.close()


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def far_ip(sock: socket.socket) -> str:
    """Empty for a Unix socket, or one that has ended."""
    try:
        return "" if sock.family == socket.AF_UNIX else str(sock.getpeername()[0])
    except OSError:
        return ""
