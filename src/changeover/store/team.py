"""The ranks of one trainer, or of one replica, deciding things together.

With a store for an address nobody listens anywhere, so they leave notes in a torch.distributed key-value
store. Unlike a collective, that can say which rank is missing, works from any thread, and is unharmed by a
failed call. Each rank has one key for its note to the leader and one for the answer, so nothing piles up. A
note names the call that it belongs to, so what an earlier call left is never taken for part of this one.
"""

import contextlib
import hashlib
import os
import secrets
import socket
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from changeover.control.waits import PeerError, Waits, fault_of
from changeover.errors import ChangeoverError, Fault, PeerLostError, describe, some
from changeover.progress import reported_to

A = TypeVar("A")
B = TypeVar("B")
_OVER = -1


class _Note(msgspec.Struct, array_like=True):
    call: str = ""
    step: int = _OVER
    body: bytes = b""
    fault: Fault | None = None


class Team:
    """Seat 0 leads. A team of one needs no `board`. `member` names a seat, given as {}."""

    def __init__(self, waits: Waits, member: str, board: Any = None, seat: int = 0, size: int = 1) -> None:
        self._waits, self._member, self._board, self.seat, self.size = waits, member, board, seat, size
        self._others = [0] if seat else list(range(1, size))
        self._calls: dict[int, str] = {}
        """What each seat calls the present call, or the last that it was in."""
        self._met: set[int] = set()
        self._step = 0
        self._next_beat = 0.0
        self._leave: Callable[[], None] = lambda: None
        self.told_of_failure = False
        """After a failure: whether it is known that no rank has had the last answer."""

    @classmethod
    def of_trainer(cls, waits: Waits, address: str, group: Any, ranks: int) -> "Team":
        if ranks == 1:
            return cls(waits, "")
        group = group or dist.group.WORLD
        return cls(waits, "trainer rank {}", _board(group, f"trainer {address}"), group.rank(), ranks)

    @classmethod
    def of_replica(
        cls, waits: Waits, address: str, replica: str | None, size: int | None, ranks: int
    ) -> "Team":
        """`ranks` are in this process's group, and all are of the replica unless it has a `size`."""
        name, member = f"replica {replica!r} {address}", "rank {} of this replica"
        if (size or ranks) == 1:
            return cls(waits, "")
        if size is None or size == ranks:
            board = _board(dist.group.WORLD, f"engine {address}")
            return cls(waits, "engine rank {}", board, dist.get_rank(), ranks)
        if size > ranks:
            return cls._on_host(waits, member, name, size)
        board = _board(dist.group.WORLD, name)
        if not board.check([key := f"seat of {dist.get_rank()}"]):
            board.set(key, str(board.add("seats", 1) - 1))
        if (seat := int(board.get(key))) >= size:
            raise _crowded(size)
        return cls(waits, member, board, seat, size)

    @classmethod
    def _on_host(cls, waits: Waits, member: str, name: str, size: int) -> "Team":
        """For ranks with no process group in common. A seat is a socket's name, which death frees."""
        folder = os.path.join(tempfile.gettempdir(), f"changeover-replicas-{os.geteuid()}")
        os.makedirs(folder, 0o700, exist_ok=True)
        if (found := os.lstat(folder)).st_uid != os.geteuid() or found.st_mode & 0o077:
            raise ChangeoverError(f"{folder} isn't private to this user; set TMPDIR to a folder of your own")
        path = f"{folder}/{_digest(name)}"
        for seat in range(size):
            if (lock := _take_seat(path, seat)) is not None:
                team = cls(waits, member, dist.FileStore(path, -1), seat, size)
                team._leave = partial(_leave_host, path, size, lock)
                return team
        raise _crowded(size)

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """All ranks make the same decisions within it. A failure on one is raised on all."""
        self._step, self._met, self.told_of_failure = 0, set(), not self.seat
        if self.seat:
            self._calls[self.seat] = secrets.token_hex(8)
        try:
            with reported_to(self._progress):
                yield
        except BaseException as error:
            note = _Note(fault=fault_of(error, self._waits.name))
            with contextlib.suppress(ChangeoverError):
                for seat in [self.seat] if self.seat else self._met:
                    note.call = self._calls[seat]
                    # A rank that calls again at once would overwrite its note before it was read.
                    self._post(f"failed {seat}" if self.seat else f"to {seat}", note)
                if self.seat:
                    self._post(f"from {self.seat}", _Note(note.call))
            raise
        # The leader's process may hold the board, so it stays until all have read their last answer.
        with contextlib.suppress(ChangeoverError, PeerError):
            if self.seat:
                self._post(f"from {self.seat}", _Note(self._calls[self.seat]))
            else:
                self._await(lambda seat: self._has_left(seat) or None)

    def decide(self, own: A, kind: Any, decide: Callable[[list[A]], B], answer: Any) -> B:
        """The leader decides from what every rank brings, and all get the same answer. Kinds are types."""
        return self.deal(own, kind, lambda found: [decide(found)] * self.size, answer)

    def deal(self, own: A, kind: Any, decide: Callable[[list[A]], Sequence[B]], answer: Any) -> B:
        """As `decide`, with an answer for each seat."""
        if self.seat:
            self._post(f"from {self.seat}", _Note(self._calls[self.seat], self._step, _packed(own)))
            result: B = _unpacked(self._await(self._answer)[0], answer)
        else:
            answers = decide([own, *(_unpacked(body, kind) for body in self._await(self._request))])
            for seat in self._others:
                self._post(f"to {seat}", _Note(self._calls[seat], self._step, _packed(answers[seat])))
            result = answers[0]
        self._step += 1
        return result

    def idle(self, seconds: float) -> None:
        """A pause in a wait that has a deadline of its own."""
        deadline = self._waits.now() + seconds
        while (left := deadline - self._waits.now()) > 0:
            self._progress()
            self._waits.idle(left)

    def close(self) -> None:
        self._board = None
        self._leave()

    def _answer(self, leader: int) -> bytes | None:
        note = self._note(f"to {self.seat}")
        if note.call == self._calls[self.seat] and note.fault is not None:
            self.told_of_failure = True
            raise PeerError(note.fault)
        return note.body if (note.call, note.step) == (self._calls[self.seat], self._step) else None

    def _request(self, seat: int) -> bytes | None:
        note = self._note(f"from {seat}")
        if seat not in self._met:
            if note.step or note.call == self._calls.get(seat):
                return None
            self._calls[seat] = note.call
            self._met.add(seat)
        elif note.call != self._calls[seat] or note.step == _OVER:
            failed, name = self._note(f"failed {seat}"), self._member.format(seat)
            gone = Fault.of(PeerLostError(f"{name} was restarted during the sync; try again", ranks=[name]))
            raise PeerError((failed.fault if failed.call == self._calls[seat] else None) or gone)
        return note.body if note.step == self._step else None

    def _has_left(self, seat: int) -> bool:
        note = self._note(f"from {seat}")
        return note.call != self._calls[seat] or note.step == _OVER

    def _await(self, look: Callable[[int], A | None]) -> list[A]:
        """Something from each of the others, for as long as they show signs of life."""
        waits, found = self._waits, dict[int, A]()
        start = checked = waits.now()
        heard = dict.fromkeys(self._others, (b"", start))

        def absent() -> list[str]:
            return [self._member.format(seat) for seat in self._others if seat not in found]

        def everyone() -> bool | None:
            nonlocal checked
            for seat in self._others:
                if seat not in found and (result := look(seat)) is not None:
                    found[seat] = result
            if len(found) == len(self._others):
                return True
            self._progress()
            if (now := waits.now()) - checked > min(waits.timeout / 10, 1):
                checked = now
                for seat in heard.keys() - found.keys():
                    if (beat := self._get(f"beat {seat}")) != heard[seat][0]:
                        heard[seat] = beat, now
                silent = [
                    seat for seat in heard.keys() - found.keys() if now - heard[seat][1] > waits.timeout
                ]
                if names := [self._member.format(seat) for seat in sorted(silent)]:
                    remedy = (
                        "see whether it has died or is stuck, and that every rank makes the call, with the "
                        "same address"
                    )
                    raise PeerError(waits.expired(f"{some(names)} has made no progress for", remedy, names))
            waits.idle(min((now - start) / 10, 0.05))
            return None

        waits.wait(everyone, poll=0.001, absent=absent)
        return [found[seat] for seat in self._others]

    def _progress(self) -> None:
        self._waits.progress()
        if self._others and (now := self._waits.now()) >= self._next_beat:
            self._next_beat = now + min(self._waits.timeout / 10, 1)
            with self._reachable():
                self._board.set(f"beat {self.seat}", secrets.token_hex(4))

    def _post(self, key: str, note: _Note) -> None:
        with self._reachable():
            self._board.set(key, msgspec.msgpack.encode(note))

    def _note(self, key: str) -> _Note:
        return msgspec.msgpack.decode(data, type=_Note) if (data := self._get(key)) else _Note()

    def _get(self, key: str) -> bytes:
        with self._reachable():
            return self._board.get(key) if self._board.check([key]) else b""

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PeerLostError(
                f"the process group's store has gone ({describe(error).splitlines()[0]}); see the log of its "
                "rank 0, and restart the job"
            ) from error


def _take_seat(path: str, seat: int) -> socket.socket | None:
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0changeover-seat-{_digest(path)}-{seat}")
    except OSError:
        lock.close()
        return None
    return lock


def _leave_host(path: str, size: int, own: socket.socket) -> None:
    """The last to leave removes the board, and holds every seat meanwhile."""
    own.close()
    with contextlib.ExitStack() as seats:
        for seat in range(size):
            if (lock := _take_seat(path, seat)) is None:
                return
            seats.enter_context(lock)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _board(group: Any, name: str) -> Any:
    return dist.PrefixStore(f"changeover/{_digest(name)}", group.get_group_store())


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:24]


def _crowded(size: int) -> ChangeoverError:
    return ChangeoverError(
        f"this replica has its {size} ranks already; give each replica a name of its own, as "
        "Receiver(replica=...)"
    )


def _packed(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 1)


def _unpacked(data: bytes, kind: Any) -> Any:
    return msgspec.msgpack.decode(zlib.decompress(data), type=kind)
