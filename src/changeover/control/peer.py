"""One link: framed messages and file descriptors over a socket that never blocks."""

import array
import contextlib
import errno
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Sequence

import msgspec

from changeover.control.handshake import Handshake, Refusal
from changeover.control.messages import PROTOCOL, Bye, Hello, Message, Pulse, decode, encode_parts
from changeover.errors import ChangeoverError

MAX_MESSAGE_BYTES = 1 << 30
_MAX_HELLO_BYTES = 4096
_HEADER = struct.Struct("<IQ")  # the length, and the turn
_FDS_PER_CALL = 200
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * _FDS_PER_CALL)
_CLOEXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)
_READ_BYTES = 1 << 16


class Peer:
    """Each message carries a *turn*: the number of the send() or receive() that it belongs to, counted by
    the side that connected. So what is left over from a failed sync can't be taken for part of the next."""

    def __init__(self, sock: socket.socket, name: str, token: bytes, *, accepted: bool = False) -> None:
        self.sock, self.name, self.accepted = sock, name, accepted
        self.hello: Hello | None = None
        self.turn = 0
        self.inbox: deque[tuple[int, Message]] = deque()
        self.descriptors: deque[int] = deque()
        self.made = self.heard = self.worked = time.monotonic()
        self.gone: str | None = None
        """Why the link has ended."""
        self.said_bye = self.refused = self.lapsed = False
        """It ended with a goodbye, with a wrong token, or because the network was down."""
        self._awaits_hello = accepted
        self._received = bytearray()
        self._outbox: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._handshake = Handshake(token, accepted=accepted) if self.over_tcp else None
        if self._handshake is not None:
            self._say_first(self._handshake.opening)

    @property
    def over_tcp(self) -> bool:
        return self.sock.family != socket.AF_UNIX

    @property
    def trusted(self) -> bool:
        """On TCP: it has shown that it has the token."""
        return self._handshake is None

    @property
    def backlog(self) -> bool:
        return bool(self._outbox) and self._may_speak

    @property
    def _may_speak(self) -> bool:
        return self._handshake is None or self._handshake.answered

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """Queue a message. The descriptors must stay open until it has been answered."""
        if self.gone:
            return
        body, shared = encode_parts(message)
        if (length := len(body) + len(shared)) > MAX_MESSAGE_BYTES:
            raise ChangeoverError(
                f"a message to {self.name} has {length} bytes, over the limit of {MAX_MESSAGE_BYTES}; "
                "send fewer tensors from each Sender"
            )
        frame = memoryview(_HEADER.pack(length, self.turn) + body)
        for start in range(0, len(descriptors), _FDS_PER_CALL):
            self._outbox.append((frame[:1], descriptors[start : start + _FDS_PER_CALL]))
            frame = frame[1:]
        self._outbox.extend((part, ()) for part in (frame, shared) if part)
        self.flush()

    def flush(self) -> None:
        while self.backlog:
            data, descriptors = self._outbox[0]
            rights = (
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
            )
            try:
                sent = self.sock.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except OSError:  # reading will find the end, after whatever the peer said last
                self._outbox.clear()
                return
            if sent < len(data):
                self._outbox[0] = data[sent:], ()
            else:
                self._outbox.popleft()

    def read(self) -> None:
        """Take in what has arrived."""
        while not self.gone:
            try:
                data, ancillary, flags, _ = self.sock.recvmsg(_READ_BYTES, _ANCILLARY_BYTES, _CLOEXEC)
            except BlockingIOError:
                return
            except OSError as error:
                data, ancillary, flags = b"", [], 0
                if error.errno not in (errno.ECONNRESET, errno.EPIPE):
                    self.gone, self.lapsed = f"can't be reached ({error.strerror})", True
                    return
            for _, _, raw in ancillary:
                self.descriptors.extend(array.array("i", raw))
            if flags & _TRUNCATED:
                self.gone = "sent more file descriptors than this process may open; raise `ulimit -n`"
            elif not data:
                self.gone = "has closed" if self.said_bye else "has died or dropped its connection"
            else:
                self.heard = time.monotonic()
                self._received += data
                self._parse()

    def _say_first(self, words: bytes) -> None:
        """They are few enough for any socket that has sent nothing else."""
        if words:
            with contextlib.suppress(OSError):  # reading will find the end
                self.sock.send(words, socket.MSG_NOSIGNAL)

    def _shake(self) -> None:
        while self._handshake is not None and len(self._received) >= (size := self._handshake.awaited):
            heard, self._received = bytes(self._received[:size]), self._received[size:]
            try:
                self._say_first(self._handshake.hear(heard))
            except Refusal as refusal:
                self._say_first(refusal.words)
                self.gone, self.refused = str(refusal), True
                return
            if self._handshake.done:
                self._handshake = None
            self.flush()

    def _parse(self) -> None:
        self._shake()
        while len(self._received) >= _HEADER.size and self.trusted and not self.gone:
            length, turn = _HEADER.unpack_from(self._received)
            end = _HEADER.size + length
            if length > (_MAX_HELLO_BYTES if self._awaits_hello else MAX_MESSAGE_BYTES):
                self.gone = f"announced a message of {length} bytes, which is over the limit"
            elif len(self._received) < end:
                return
            else:
                body = self._received[_HEADER.size : end]
                del self._received[:end]
                try:
                    self._accept(turn, decode(body))
                except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                    self.gone = f"sent something that is no changeover message ({error})"

    def _accept(self, turn: int, message: Message) -> None:
        if self._awaits_hello:
            self._awaits_hello = False
            if isinstance(message, Hello):
                self.hello = message
            else:
                self.gone = "didn't introduce itself"
        elif isinstance(message, Bye):
            self.said_bye = True
        elif not isinstance(message, Pulse):
            self.inbox.append((turn, message))
        if turn == self.turn and (not isinstance(message, Pulse) or message.busy):
            self.worked = self.heard

    def head(self) -> Message | None:
        """The next message of this turn."""
        while self.inbox and self.inbox[0][0] < self.turn:
            self.inbox.popleft()
        return self.inbox[0][1] if self.inbox and self.inbox[0][0] == self.turn else None

    @property
    def compatible(self) -> bool:
        return self.hello is not None and self.hello.protocol == PROTOCOL

    def hang_up(self) -> None:
        """Unlike a message, which might have to queue, this is sure to be seen at the peer's next read."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.gone = self.gone or "has been disconnected"
        self.sock.close()
        self._outbox.clear()
        while self.descriptors:
            os.close(self.descriptors.pop())
