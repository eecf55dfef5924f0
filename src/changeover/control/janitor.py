"""Remove a path when this process ends, even if it is killed."""

import contextlib
import os
import socket
import subprocess

from changeover.control import sockets


class Janitor:
    """A shell that waits for the end of a socket which only this process holds."""

    def __init__(self, path: str) -> None:
        ours, theirs = socket.socketpair()
        self._end, self._owner = sockets.prepared(ours), os.getpid()
        self._shell: subprocess.Popen[bytes] | None = None
        with theirs, contextlib.suppress(OSError):  # without one, a kill leaves something harmless behind
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", 'read word || exec rm -rf -- "$1"', "changeover-janitor", path],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,  # out of Ctrl-C's reach
            )

    def dismiss(self) -> None:
        """It leaves the path alone."""
        with self._end, contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if self._shell is not None and os.getpid() == self._owner:
                self._end.send(b"\n", socket.MSG_NOSIGNAL)
                self._shell.wait(5)
