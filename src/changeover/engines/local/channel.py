"""Typed messages between a parent and one process that it started, over a socket pair.

A frame is an 8-byte length, then that many bytes of JSON.
"""

import os
import select
import shutil
import socket
import sys
import threading
from typing import Any, NamedTuple

import msgspec

from changeover.errors import ChangeoverError, Fault

MAX_MESSAGE_BYTES = 1 << 30
_HEADER = 8


class Crash(msgspec.Struct, tag=True):
    """A worker's last message: it can't go on, and so neither can its peers."""

    fault: Fault


def encode(message: msgspec.Struct) -> bytes:
    body = msgspec.json.encode(message)
    if len(body) > MAX_MESSAGE_BYTES:
        raise ChangeoverError(
            f"A message of {len(body):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}. Send less at once."
        )
    return len(body).to_bytes(_HEADER, "little") + body


class Channel:
    """One end of the pair. `incoming` is the union of the message types that the other end sends."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.socket = connection
        self._decoder = msgspec.json.Decoder(incoming)
        self._buffer = bytearray()

    def send(self, message: msgspec.Struct) -> None:
        self.socket.sendall(encode(message))

    def fill(self) -> bool:
        """Read once from the socket. False when the other end has gone."""
        try:
            data = self.socket.recv(1 << 18)
        except OSError:  # reset, or closed by another thread
            return False
        self._buffer += data
        return bool(data)

    def waiting(self) -> bool:
        """Whether the other end has said anything that hasn't been taken."""
        readable = select.poll()
        readable.register(self.socket, select.POLLIN)
        return bool(self._buffer or readable.poll(0))

    def take(self) -> Any:
        """The next message if all of it has been read, else None."""
        end = _HEADER + int.from_bytes(self._buffer[:_HEADER], "little")
        if len(self._buffer) < end:
            return None
        message = self._decoder.decode(self._buffer[_HEADER:end])
        del self._buffer[:end]
        return message

    def receive(self) -> Any:
        """Wait for the next message. None when the other end has gone."""
        while (message := self.take()) is None and self.fill():
            pass
        return message


class Placement(NamedTuple):
    """A worker's place among the processes started with it."""

    rank: int
    size: int
    directory: str
    """Private to these processes, for their rendezvous."""


def meet_parent(incoming: Any) -> tuple[Channel, Placement]:
    """The first call of a process started by `Workers`. From here on it can't outlive its parent."""
    descriptor, parent, rank, size = map(int, sys.argv[1:5])
    placement = Placement(rank, size, sys.argv[5])
    os.set_inheritable(descriptor, False)

    def watch() -> None:
        # PR_SET_PDEATHSIG would fire when the parent's *thread* ends. The hang-up alone is not enough
        # either: a process forked from the parent keeps its end of the pair open.
        hangup = select.poll()
        hangup.register(descriptor, select.POLLRDHUP)
        while not hangup.poll(500) and os.getppid() == parent:
            pass
        shutil.rmtree(placement.directory, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
    return Channel(socket.socket(fileno=os.dup(descriptor)), incoming), placement
