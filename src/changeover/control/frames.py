"""Frames and file descriptors over a socket that never blocks.

A frame is a length, a number, a check and a body.
"""

import array
import contextlib
import errno
import os
import socket
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from changeover.control.handshake import Handshake, Refusal

MAX_FRAME_BYTES = 1 << 30
DIED = "has died or dropped its connection"
_HEADER = struct.Struct("<III")
_FDS_PER_CALL = 200
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * _FDS_PER_CALL)
_CLOEXEC, _TRUNCATED, _QUIET = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC), int(socket.MSG_NOSIGNAL)
_READ_BYTES = 1 << 16


def frame(number: int, body: bytes) -> bytes:
    return _HEADER.pack(len(body), number, _length_check(len(body)) | _check(number, body) << 8) + body


def _length_check(length: int) -> int:
    """A check of its own, since a length that has grown would have us wait for a body that never ends."""
    return (length ^ length >> 8 ^ length >> 16 ^ length >> 24) & 0xFF


def _check(number: int, body: bytes) -> int:
    """The weights have checksums, but nothing else would notice a changed version or offset."""
    return zlib.crc32(body, number) >> 8


def frames_in(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Of whole frames that follow each other."""
    end = 0
    while end < len(data):
        length, number, _ = _HEADER.unpack_from(data, end)
        end += _HEADER.size + length
        yield number, data[end - length : end]


def addressed(channels: Sequence[int], frames: bytes) -> bytes:
    """A frame between the coordinator and a relay: what these ranks all say or are told. Nothing ends
    them."""
    return frame(len(channels), struct.pack(f"<{len(channels)}I", *channels) + frames)


def addressees(count: int, body: bytes) -> tuple[tuple[int, ...], bytes]:
    return struct.unpack_from(f"<{count}I", body), body[4 * count :]


class FrameSocket:
    """Over TCP, both ends first prove that they have the token. `on_frame` gets each frame that follows."""

    def __init__(
        self, sock: socket.socket, token: bytes, on_frame: Callable[[int, bytes], None], *, accepted: bool
    ) -> None:
        self.sock, self.on_frame, self.limit = sock, on_frame, MAX_FRAME_BYTES
        self.over_tcp = sock.family != socket.AF_UNIX
        self.descriptors: deque[int] = deque()
        self.ended: str | None = None
        self.refused = self.lapsed = False
        """It ended with a wrong token, or because the network failed."""
        self._received = bytearray()
        self._outbox: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._handshake = Handshake(token, accepted=accepted) if self.over_tcp else None
        if self._handshake is not None:
            self._say_first(self._handshake.opening)

    @property
    def trusted(self) -> bool:
        return self._handshake is None

    @property
    def backlog(self) -> bool:
        return bool(self._outbox) and (self._handshake is None or self._handshake.answered)

    def write(self, data: bytes, descriptors: Sequence[int] = ()) -> None:
        """Queue whole frames. The descriptors must stay open until those have been answered."""
        sent = 0
        if not (self._outbox or descriptors or self._handshake):  # nearly always, thousands of times a step
            try:
                if (sent := self.sock.send(data, _QUIET)) == len(data):
                    return
            except OSError:  # `flush` meets it again
                pass
        rest = memoryview(data)[sent:]
        for start in range(0, len(descriptors), _FDS_PER_CALL):
            self._outbox.append((rest[:1], descriptors[start : start + _FDS_PER_CALL]))
            rest = rest[1:]
        self._outbox.append((rest, ()))
        self.flush()

    def flush(self) -> None:
        while self.backlog:
            data, fds = self._outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            try:
                sent = self.sock.sendmsg([data], rights, _QUIET)
            except BlockingIOError:
                return
            except OSError:  # reading will find the end, after whatever the other side said last
                self._outbox.clear()
                return
            if sent < len(data):
                self._outbox[0] = data[sent:], ()
            else:
                self._outbox.popleft()

    def read(self, *, to_the_end: bool = True) -> bool:
        """Take in what has arrived, and say whether anything has. A poller can leave the end for next
        time."""
        heard = False
        while not self.ended:
            try:
                data, ancillary, flags, _ = self.sock.recvmsg(_READ_BYTES, _ANCILLARY_BYTES, _CLOEXEC)
            except BlockingIOError:
                break
            except OSError as error:
                self.lapsed = error.errno not in (errno.ECONNRESET, errno.EPIPE)
                self.ended = f"can't be reached ({error.strerror})" if self.lapsed else DIED
                break
            for _, _, raw in ancillary:
                self.descriptors.extend(array.array("i", raw))
            if flags & _TRUNCATED:
                self.ended = "sent more file descriptors than this process may open; raise `ulimit -n`"
            elif not data:
                self.ended = DIED
            else:
                heard = True
                self._received += data
                self._parse()
                if len(data) < _READ_BYTES and not to_the_end:
                    break
        return heard

    def close(self) -> None:
        self.ended = self.ended or "has been disconnected"
        self.sock.close()
        self._outbox.clear()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _say_first(self, words: bytes) -> None:
        """They are few enough for any socket that has sent nothing else."""
        if words:
            with contextlib.suppress(OSError):  # reading will find the end
                self.sock.send(words, _QUIET)

    def _shake(self) -> None:
        while self._handshake is not None and len(self._received) >= (size := self._handshake.awaited):
            heard, self._received = bytes(self._received[:size]), self._received[size:]
            try:
                self._say_first(self._handshake.hear(heard))
            except Refusal as refusal:
                self._say_first(refusal.words)
                self.ended, self.refused = str(refusal), True
                return
            if self._handshake.done:
                self._handshake = None
            self.flush()

    def _give_up(self) -> None:
        """The other end learns of it at once, and needn't wait for an answer until its timeout."""
        self.ended = "sent something that was damaged on the way, or is no changeover message"
        self.lapsed = True
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def _parse(self) -> None:
        self._shake()
        while len(self._received) >= _HEADER.size and self._handshake is None and not self.ended:
            # Earlier releases leave the check at 0, and their greeting must get its answer.
            length, number, check = _HEADER.unpack_from(self._received)
            end = _HEADER.size + length
            if length > self.limit:
                self.ended = f"announced a message of {length} bytes, which is over the limit"
            elif check and check & 0xFF != _length_check(length):
                self._give_up()
            elif len(self._received) < end:
                return
            else:
                body = bytes(self._received[_HEADER.size : end])
                del self._received[:end]
                if check and check >> 8 != _check(number, body):
                    self._give_up()
                else:
                    self.on_frame(number, body)
