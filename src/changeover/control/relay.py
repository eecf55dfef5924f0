"""In a large job, each host's ranks reach the coordinator through one small process.

The coordinator then writes a request once for a host, and reads equal answers once. The relay is a process
and not a thread, so that a rank which dies or stops takes no neighbour's connection with it. It passes on
each rank's heartbeats and its end, decodes nothing, and exits with its last rank or with the coordinator.
"""

import json
import os
import selectors
import socket
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import count
from pathlib import Path

from changeover.control import sockets
from changeover.control.frames import FrameSocket, addressed, addressees, frame

_HOLD_SECONDS = 0.02
"""How long an answer waits for its neighbours'. The coordinator usually needs those too before it goes on."""
_START_SECONDS = 30


def start(listener: socket.socket, ip: str, port: int, timeout: float, token: bytes, hello: bytes) -> None:
    """The relay takes the listener over. If it can't start, whoever has connected sees that end."""
    settings = json.dumps([listener.fileno(), ip, port, timeout, token.hex(), hello.hex()])
    subprocess.run(
        [sys.executable, "-S", "-P", "-m", __name__],
        input=settings.encode(),
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        pass_fds=[listener.fileno()],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,  # out of Ctrl-C's reach
        timeout=_START_SECONDS,
    )


class Relay:
    def __init__(self, listener: socket.socket, upstream: socket.socket, token: bytes, hello: bytes) -> None:
        self._listener, self._selector, self._channels = listener, selectors.PollSelector(), count()
        self._upstream = FrameSocket(upstream, token, self._pass_down, accepted=False)
        self._upstream.write(frame(0, hello))
        self._ranks: dict[int, FrameSocket] = {}
        self._held: dict[int, bytes] = defaultdict(bytes)
        self._asked: set[int] = set()
        self._release_by = 0.0
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(upstream, selectors.EVENT_READ, self._upstream)

    def run(self) -> None:
        self._accept()
        while self._ranks and not self._upstream.ended:
            for one in (self._upstream, *self._ranks.values()):
                self._selector.modify(
                    one.sock, selectors.EVENT_READ | selectors.EVENT_WRITE * one.backlog, one
                )
            for key, _ in self._selector.select(self._release_by - time.monotonic() if self._held else None):
                if key.data is None:
                    self._accept()
                else:
                    key.data.flush()
                    key.data.read()
            ended = [channel for channel, rank in self._ranks.items() if rank.ended]
            answered = (self._asked or self._ranks.keys()) <= self._held.keys()
            if ended or (self._held and (answered or time.monotonic() >= self._release_by)):
                self._pass_up(ended)

    def _accept(self) -> None:
        for sock in sockets.accept(self._listener, 0):
            channel = next(self._channels)
            self._ranks[channel] = FrameSocket(sock, b"", partial(self._hold, channel), accepted=True)
            self._selector.register(sock, selectors.EVENT_READ, self._ranks[channel])

    def _hold(self, channel: int, turn: int, body: bytes) -> None:
        if not self._held:
            self._release_by = time.monotonic() + _HOLD_SECONDS
        self._held[channel] += frame(turn, body)

    def _pass_up(self, ended: list[int]) -> None:
        speakers = defaultdict(list)
        for channel, frames in self._held.items():
            speakers[frames].append(channel)
        if ended:
            speakers[b""] = ended
        self._upstream.write(b"".join(addressed(channels, frames) for frames, channels in speakers.items()))
        self._asked -= {*self._held, *ended}
        self._held.clear()
        for rank in map(self._ranks.pop, ended):
            self._selector.unregister(rank.sock)
            rank.close()

    def _pass_down(self, number: int, body: bytes) -> None:
        channels, frames = addressees(number, body)
        for channel in self._ranks.keys() & channels:
            if frames:
                self._ranks[channel].write(frames)
                self._asked.add(channel)
            else:
                self._ranks[channel].ended = "has been dropped"


def main() -> None:
    fd, ip, port, timeout, token, hello = json.load(sys.stdin)
    if os.fork() == 0 and (upstream := sockets.connect_tcp(ip, port, timeout)):  # it may outlive its starter
        Relay(sockets.prepared(socket.socket(fileno=fd)), upstream, *map(bytes.fromhex, (token, hello))).run()


if __name__ == "__main__":
    main()
