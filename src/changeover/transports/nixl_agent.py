"""All that changeover asks of NIXL: an agent that offers its memory, and reads that of other agents.

The agent has no listener, since its metadata travels over our own connections. It has no progress thread
either, because NIXL's keeps a core busy for as long as the agent lives. So UCX works only inside these calls.

Over TCP, UCX answers a read by sending, and ends the process if such a send fails (`ucp_progress_get_reply`,
seen in UCX 1.21 and 1.23). A reader's death must not do that to a trainer. A send fails only if an earlier
one has met the dead reader, or lay unread when it died. So a pair of agents has one read at a time, which one
send answers.
"""

import contextlib
import secrets
import traceback
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Annotated, Any

import msgspec
import torch

from changeover.errors import ChangeoverError, PeerLostError, UnsupportedError, describe
from changeover.layout.records import Record

OLDEST = "1.1"
"""From this release on, the `nixl` package picks the build for torch's CUDA."""
ADVICE = "give UCX_NET_DEVICES devices that lead to the other hosts, and see UCX_LOG_LEVEL=info"
_SEGMENT_BYTES = (4 << 20) - 1024
"""What one send may have. UCX's addresses of version 2 can't state 4 MiB or more."""
MAX_READ_BYTES = _SEGMENT_BYTES - 3072  # whole pages, with room for the headers
# A blocking connection would have no deadline.
_UCX_SETTINGS = f"TCP_TX_SEG_SIZE={_SEGMENT_BYTES},TCP_RX_SEG_SIZE={_SEGMENT_BYTES},TCP_CONN_NB=y"
Metadata = Annotated[bytes, msgspec.Meta(max_length=1 << 20)]


class Place(Record, frozen=True):
    """An address in an agent's registered memory."""

    address: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    gpu: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)] | None
    """The number under which its owner has registered it. It picks no device in any other process."""

    @classmethod
    def on(cls, device: torch.device, address: int) -> "Place":
        return cls(address, device.index if device.type == "cuda" else None)

    @property
    def kind(self) -> str:
        return "DRAM" if self.gpu is None else "VRAM"

    def span(self, offset: int, nbytes: int) -> tuple[int, int, int]:
        return self.address + offset, nbytes, self.gpu or 0


def library() -> Any:
    try:
        return import_module("nixl")
    except ImportError as error:
        raise UnsupportedError(
            f'route="nixl" needs NIXL in the trainer and in every engine, and here it can\'t be imported '
            f"({describe(error):.300}); pip install 'nixl>={OLDEST}', or leave out route="
        ) from error


class Agent:
    def __init__(self, *, loopback: bool) -> None:
        """Unless `loopback`, UCX listens on every device. Either way UCX_NET_DEVICES has the last word."""
        nixl = library()
        self._registered: list[Any] = []
        self._others: dict[int, bytes] = {}
        self._reads: dict[int, Any] = {}
        """By trainer rank. A handle keeps the agent alive, so nobody else gets one."""
        # A connection that isn't closed by force waits for its reads, even those from a stopped process.
        options = {
            "ucx_ep_close_force": "true",
            "engine_config": _UCX_SETTINGS + ",NET_DEVICES=lo" * loopback,
        }
        config = nixl.nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False, backends=[])
        with _raising(UnsupportedError, "NIXL can't start", f"{ADVICE}, or leave out route="):
            self._agent: Any = nixl.nixl_agent(f"changeover-{secrets.token_hex(8)}", config)
            self._agent.create_backend("UCX", options)

    def register(self, place: Place, nbytes: int) -> None:
        """The memory must stay until `close`."""
        remedy = "lower Sender(staging_bytes=...), and see `changeover doctor`"
        with _raising(UnsupportedError, f"NIXL can't register {nbytes} bytes of {place.kind}", remedy):
            self._registered.append(self._agent.register_memory([(*place.span(0, nbytes), "")], place.kind))

    def metadata(self) -> bytes:
        return bytes(self._agent.get_agent_metadata())

    def meet(self, rank: int, metadata: bytes) -> None:
        with _reaching(rank):
            self._others[rank] = self._agent.add_remote_agent(metadata)

    def read(self, rank: int, theirs: Place, ours: Place, offset: int, nbytes: int) -> None:
        """Start to fetch the bytes that lie `offset` after a trainer rank's place, to as far after ours."""
        assert rank not in self._reads and nbytes <= MAX_READ_BYTES
        with _reaching(rank):
            ends = [self._agent.get_xfer_descs([x.span(offset, nbytes)], x.kind) for x in (ours, theirs)]
            self._reads[rank] = self._agent.initialize_xfer("READ", *ends, self._others[rank])
            _checked(self._agent.transfer(self._reads[rank]))

    def landed(self, rank: int) -> bool:
        """Whether the read from that rank has. The next may then start."""
        with _reaching(rank):
            if _checked(self._agent.check_xfer_state(self._reads[rank])) != "DONE":
                return False
            self._reads.pop(rank).release()
        return True

    def serve(self) -> None:
        """Answer other agents. They need it to connect, and without RDMA hardware also to read."""
        with _raising(ChangeoverError, "NIXL can't serve its readers", "sync again"):
            self._agent.get_new_notifs()

    def close(self) -> None:
        """Needs no other agent. Afterwards nothing reads or writes the memory.

        Reads end before their memory is deregistered, since UCX still uses the registration as they do.
        """
        agent, self._agent = self._agent, None
        if agent is None:
            return
        steps = [read.release for read in self._reads.values()]
        steps += [partial(agent.remove_remote_agent, name) for name in self._others.values()]
        steps += [agent.get_new_notifs, *(partial(agent.deregister_memory, x) for x in self._registered)]
        for step in steps:
            with contextlib.suppress(Exception):  # NIXL has already forgotten a peer that died
                step()
        self._reads, self._others, self._registered = {}, {}, []


def _checked(state: str) -> str:
    if state == "ERR":
        raise RuntimeError("the read failed")
    return state


def _reaching(rank: int) -> contextlib.AbstractContextManager[None]:
    name = f"trainer rank {rank}"
    remedy = f"restart it if it has died, or else {ADVICE}"
    return _raising(PeerLostError, f"NIXL can't read from {name}", remedy, name)


@contextlib.contextmanager
def _raising(kind: type[ChangeoverError], what: str, remedy: str, *ranks: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no nearer base in common
        traceback.clear_frames(error.__traceback__)  # they hold the agent, and so its sockets
        raise kind(f"{what} ({describe(error):.300}); {remedy}", ranks=ranks) from error
