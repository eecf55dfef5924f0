"""A process group of our own, for sends and receives between nodes.

It isn't registered with torch.distributed, so it needs no default group, can join a trainer's processes to
an engine's, and leaves the groups of both alone. Whatever may block runs on its own thread.
"""

import contextlib
import os
import queue
import resource
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from changeover.control.address import Address
from changeover.control.waits import PlanCut
from changeover.errors import ChangeoverError, Fault, PeerLostError, TimedOutError, describe

_ABORT_SECONDS = 10
_SPARE_DESCRIPTORS = 32
_GREETING, _NEVER_SENT, _FIRST_TAG = 0, 1, 2
# Torch's watchdog would end this process when a peer dies. With these it starts none, and we watch instead.
_NO_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
_NCCL_ADVICE = "; the trainer and the engines need one release of NCCL; NCCL_DEBUG=WARN says more"
_environment_lock = threading.Lock()
Submit = Callable[[Callable[[], Any]], "Future[Any]"]


class Transfer(NamedTuple):
    tensor: torch.Tensor
    node: int
    sends: bool
    tag: int
    """Unique among the transfers in flight between two nodes."""


class Flight:
    """Transfers that were started together."""

    def __init__(
        self, submit: Submit, job: Callable[[], Any], what: str, seconds: float, advice: str = ""
    ) -> None:
        """`job` either waits for the transfers, or returns NCCL's handle to them."""
        self._submit, self.job, self._advice = submit, submit(job), advice
        self._what, self._seconds, self._since = what, seconds, time.monotonic()

    def landed(self, since: float = 0) -> bool:
        """Its time runs from `since` if that is later, because it may have been queued behind another."""
        if self.job.done():
            try:
                work = self.job.result()
                if work is None:
                    return True
                if work.is_completed():  # or failed, which only its wait tells
                    self.job = self._submit(lambda: _wait_for([work]))
            except RuntimeError as error:
                error.__traceback__ = None  # its frames hold the rings, in a cycle with the job
                raise _failed(self._what, error, self._advice) from error
        if time.monotonic() - max(since, self._since) > self._seconds:
            text = f"{self._what} made no progress in {self._seconds:g} s, which is twice the timeout"
            raise PlanCut(Fault.of(TimedOutError(text + self._advice)))
        return False


class Communicator:
    def __init__(
        self,
        name: str,
        members: list[int],
        own: int,
        peers: Collection[int],
        device: torch.device,
        address: Address,
    ) -> None:
        """It starts to join at once, and needs `trade` until it has."""
        _require_descriptors(_SPARE_DESCRIPTORS + 2 * len(peers))
        self._name, self._device, self._wake = name, device, address.loop.waker()
        self._ranks = {node: rank for rank, node in enumerate(members)}
        self._own, self._peers = own, sorted(peers)
        # A rank that is to blame is found within the timeout. Waiting longer leaves the naming to that.
        self._seconds = 2 * address.loop.timeout
        self._timeout = timedelta(seconds=min(4 * address.loop.timeout + 600, 1e7))
        self._ip = address.own_ip()
        self._store: Any = dist.HashStore()
        self._store.set_timeout(self._timeout)
        self._traded: set[str] = set()
        self._backend: Any = None
        self._group: Any = None
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="changeover-communicator", daemon=True)
        self._thread.start()
        what, advice = f"forming the {self.library} group", _NCCL_ADVICE if self.polled else ""
        self.joining = Flight(self._submit, self._join, what, self._seconds, advice)
        self._joined = self.joining.job

    @property
    def library(self) -> str:
        return "NCCL" if self.polled else "gloo"

    @property
    def polled(self) -> bool:
        """Whether a flight lands without waking the event loop."""
        return self._device.type == "cuda"

    def trade(self, theirs: Mapping[str, bytes]) -> dict[str, bytes]:
        """Take the other members' keys, and give those of our own that are new."""
        for key, value in theirs.items():
            name, _, key = key.partition("/")
            if name == self._name and key not in self._traded:
                self._traded.add(key)
                self._store.set(key, value)
        new = set(self._store.list_keys()) - self._traded
        self._traded |= new
        return {f"{self._name}/{key}": self._store.get(key) for key in new}

    def start(self, transfers: Sequence[Transfer]) -> Flight:
        """Both ends list the transfers between them in the same order. The tensors must be ready."""
        what = f"a {self.library} transfer"
        if self.polled:
            return Flight(self._submit, lambda: self._launch(transfers), what, self._seconds)
        try:
            works = [self._post(transfer) for transfer in transfers]
        except RuntimeError as error:
            raise _failed(what, error) from error
        return Flight(self._submit, lambda: _wait_for(works, self._timeout), what, self._seconds)

    def close(self) -> bool:
        """Needs no other member. False if NCCL might still be using the memory that it was given."""
        aborter = threading.Thread(target=self._abort, name="changeover-abort", daemon=True)
        aborter.start()
        if not self.polled:  # a join may outlast this call
            self._submit(lambda: self._forget(aborter))
        self._jobs.put(None)
        aborter.join(_ABORT_SECONDS)
        if self._joined.done():
            self._thread.join(1)
        if not aborter.is_alive() and not self._thread.is_alive():
            self._backend = self._group = None
        return not (self.polled and aborter.is_alive())

    def _forget(self, aborter: threading.Thread) -> None:
        aborter.join(_ABORT_SECONDS)
        if not aborter.is_alive():
            self._backend = self._group = None

    def _submit(self, job: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            job, future = item
            try:
                future.set_result(job())
            except RuntimeError as error:  # its frames hold the rings, and nobody may come for it
                future.set_exception(error.with_traceback(None))
            except Exception as error:
                future.set_exception(error)
            self._wake()

    def _join(self) -> Any:
        """Greet each peer, since both libraries connect at the first transfer, and block while they do."""
        rank, size = self._ranks[self._own], len(self._ranks)
        if not self.polled:
            self._backend = self._group = self._gloo(rank, size)
            for peer in self._peers:  # in ascending order, so that no cycle of waits can form
                _wait_for([self._post(greeting) for greeting in self._greetings(peer)])
            return None
        torch.cuda.set_device(self._device)
        # NCCL waits for the current stream, and the caller's has later packs on it.
        torch.cuda.set_stream(torch.cuda.Stream(self._device))
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        with _environment(_NO_WATCHDOG):
            self._backend = dist.ProcessGroupNCCL(self._store, rank, size, options)
        self._group = dist.ProcessGroup(self._store, rank, size)
        self._group._register_backend(self._device, dist.ProcessGroup.BackendType.NCCL, self._backend)
        self._backend.eager_connect_single_device(self._device)
        self._kept = [greeting for peer in self._peers for greeting in self._greetings(peer)]
        return self._launch(self._kept)

    def _gloo(self, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        place = {"interface": interface} if interface not in ("", "lo") else {"hostname": self._ip}
        options = gloo._Options()
        options._devices = [gloo.create_device(**place, lazy_init=True)]
        # Nothing but this ends a join whose peer has died. Transfers have a longer one of their own.
        options._timeout, options._threads = timedelta(seconds=min(2 * self._seconds, 1e7)), 1
        return gloo(self._store, rank, size, options)

    def _greetings(self, peer: int) -> list[Transfer]:
        made = (torch.empty(16, dtype=torch.uint8, device=self._device) for _ in range(2))
        return [Transfer(byte, peer, bool(n), _GREETING - _FIRST_TAG) for n, byte in enumerate(made)]

    def _post(self, transfer: Transfer) -> Any:
        call = self._group.send if transfer.sends else self._group.recv
        return call([transfer.tensor], self._ranks[transfer.node], transfer.tag + _FIRST_TAG)

    def _launch(self, transfers: Sequence[Transfer]) -> Any:
        self._group._start_coalescing(self._device)
        for transfer in transfers:
            self._post(transfer)
        return self._group._end_coalescing(self._device)

    def _abort(self) -> None:
        if self._backend is None:
            return
        if self.polled:
            torch.cuda.set_device(self._device)
            with contextlib.suppress(RuntimeError):
                self._backend.abort()
        elif self._joined.done() and self._joined.exception() is None:
            # Gloo has no abort, but a wait that times out closes every connection, and ends the other waits.
            for peer in self._peers:
                with contextlib.suppress(RuntimeError):
                    never = self._group.recv([torch.empty(1, device="cpu")], self._ranks[peer], _NEVER_SENT)
                    never.wait(timedelta(milliseconds=1))


def _failed(what: str, error: Exception, advice: str = "") -> PlanCut:
    return PlanCut(Fault.of(PeerLostError(f"{what} failed ({describe(error):.500}){advice}")))


def _require_descriptors(count: int) -> None:
    """Gloo ends the process if it runs out while it accepts a connection."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < (needed := len(os.listdir("/proc/self/fd")) + count):
        raise ChangeoverError(
            f"the network route needs {needed} file descriptors, and the limit is {limit}; raise `ulimit -n`"
        )


def _wait_for(works: list[Any], *timeout: timedelta) -> None:
    for work in works:
        work.wait(*timeout)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Torch reads these when a group is made, and takes them in no other way."""
    with _environment_lock:
        before = {name: os.environ.get(name) for name in values}
        os.environ.update(values)
        try:
            yield
        finally:
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})
