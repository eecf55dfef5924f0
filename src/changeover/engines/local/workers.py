"""Start a set of processes, talk to them, and explain why one stopped."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Collection
from typing import Any, NoReturn

import msgspec

from changeover.engines.local.channel import Channel, Crash, encode
from changeover.errors import ChangeoverError, Fault, PeerLostError, TimedOutError

# What a launcher tells the parent about the parent's own job. Workers form a job of their own.
_LAUNCHER_NAMES = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
_LAUNCHER_PREFIXES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_", "ACCELERATE_", "FSDP_")
_STDERR = 2


def _environment() -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_NAMES and not name.startswith(_LAUNCHER_PREFIXES)
    }
    return inherited | {
        "GLOO_SOCKET_IFNAME": "lo",
        # A process has one setting for all its groups, and one of them may lead to a trainer on another host.
        "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo"),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONUNBUFFERED": "1",
    }


def _end(owner: int, processes: list[subprocess.Popen[bytes]], channels: list[Channel], path: str) -> None:
    if os.getpid() != owner:
        return
    # Workers hold nothing that needs saving, and one stuck in a collective would ignore a request to stop.
    for process in processes:
        process.kill()
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
    for channel in channels:
        channel.socket.close()
    shutil.rmtree(path, ignore_errors=True)


def _how_it_ended(status: int | None) -> str:
    if status is None:
        return "closed its connection"
    if status >= 0:
        return f"exited with status {status}; its own output is above"
    hint = ", as happens when the host runs out of memory" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


class Workers:
    """`size` processes running `python -m module`, each of which begins with `meet_parent`.

    `replies` is the union of the message types that they send, and `role` names them in errors. They stand
    or fall together: when one crashes, dies or stalls, all are ended, and every later call says why.
    """

    def __init__(self, module: str, size: int, replies: Any, role: str) -> None:
        self.failure: Fault | None = None
        self._role = role
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        directory = tempfile.mkdtemp(prefix="changeover-")
        self._end = weakref.finalize(self, _end, os.getpid(), self._processes, self._channels, directory)
        for rank in range(size):
            try:
                self._start(module, rank, size, directory, replies)
            except OSError as error:
                remedy = "Use fewer ranks, or raise the limit."
                self._fail(ChangeoverError(f"Can't start {role} rank {rank}: {error}. {remedy}"), [rank])

    def _start(self, module: str, rank: int, size: int, directory: str, replies: Any) -> None:
        ours, theirs = socket.socketpair()
        self._channels.append(Channel(ours, replies | Crash))
        arguments = map(str, (theirs.fileno(), os.getpid(), rank, size, directory))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                env=_environment(),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # Standard output is the parent's, and may be JSON.
                start_new_session=True,  # So is Ctrl-C.
            )
        self._processes.append(process)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def check(self) -> None:
        """Raise unless every worker is alive."""
        if self.failure is not None:
            raise self.failure.error()
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                self._lost(rank)

    def send(self, message: msgspec.Struct, timeout: float, setting: str = "") -> None:
        """Send one message to every worker. `setting` is how the user changes `timeout`."""
        frame = encode(message)
        self.check()
        for rank, channel in enumerate(self._channels):
            channel.socket.settimeout(timeout)
            try:
                channel.socket.sendall(frame)
            except TimeoutError:
                self._stalled([rank], timeout, setting)
            except OSError:
                self._lost(rank)
            except BaseException:
                self.close(f"The {self._role} was interrupted in the middle of a message.")
                raise

    def next(self, awaited: Collection[int], timeout: float, setting: str = "") -> tuple[int, Any]:
        """The next message from any worker, with its rank. Silence is blamed on the `awaited` ranks."""
        if self.failure is not None:
            raise self.failure.error()
        ranks = {channel.socket.fileno(): rank for rank, channel in enumerate(self._channels)}
        readable = select.poll()
        for descriptor in ranks:
            readable.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + timeout
        while True:
            for rank, channel in enumerate(self._channels):
                message = channel.take()
                if isinstance(message, Crash):
                    self._crashed(rank, message)
                if message is not None:
                    return rank, message
            ready = readable.poll(500)
            for descriptor, _ in ready:
                if not self._channels[ranks[descriptor]].fill():
                    self._lost(ranks[descriptor])
            if not ready:
                # A dead worker's socket stays open if it had forked.
                self.check()
                if time.monotonic() > deadline:
                    self._stalled(awaited, timeout, setting)

    def close(self, reason: str | None = None) -> None:
        self.failure = self.failure or Fault.of(PeerLostError(reason or f"The {self._role} is closed."))
        self._end()

    def _fail(self, error: ChangeoverError, ranks: Collection[int]) -> NoReturn:
        error.ranks = error.ranks or tuple(f"{self._role} rank {rank}" for rank in sorted(ranks))
        self.failure = self.failure or Fault.of(error)
        self._end()
        raise self.failure.error() from None

    def _lost(self, rank: int) -> NoReturn:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._processes[rank].wait(5)
        ending = _how_it_ended(self._processes[rank].returncode)
        self._fail(PeerLostError(f"{self._role.capitalize()} rank {rank} {ending}."), [rank])

    def _crashed(self, rank: int, crash: Crash) -> NoReturn:
        # A crashed worker waits to be ended, so its peers see nothing. But one that is killed breaks its
        # peers' collectives, and their complaints can arrive before its own exit is visible.
        if len(self._processes) > 1:
            time.sleep(0.2)
            self.check()
        error = crash.fault.error()
        self._fail(error.saying(f"{self._role.capitalize()} rank {rank} failed: {error}"), [rank])

    def _stalled(self, ranks: Collection[int], timeout: float, setting: str) -> NoReturn:
        which = ", ".join(f"rank {rank} (process {self._processes[rank].pid})" for rank in sorted(ranks))
        what = f"{self._role.capitalize()} {which} made no progress for {timeout:g} s"
        remedy = f" If the machine is just slow, raise {setting}." if setting else ""
        self._fail(TimedOutError(f"{what}.{remedy}"), ranks)
