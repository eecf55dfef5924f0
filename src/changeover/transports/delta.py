"""The delta route: only what has changed travels, over the data connections, and needs no process group.

Neither side takes the other's history on trust. In each step, between one reader and one trainer rank:

    reader    Holds              the checksum of each of its parts
    trainer   Patch.., Whole..   for each page: its changes, and the parts that those don't bring up to date,
              Expect             and then the checksums of the trainer's own tensors
    reader    Wrong              the parts that differ from those when it reads them back
    trainer   Whole..            those. The reader checks again, and says that none is wrong, or fails.
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from changeover.control.event_loop import Connection
from changeover.control.messages import Failed, Lost, Message, Schedule, Size, digest
from changeover.control.waits import PeerError, Task, Waits
from changeover.deltas.landing import DeltaLanding, InPlace
from changeover.deltas.page import Targets
from changeover.deltas.sources import Sources, Update, give_bases
from changeover.deltas.steps import interleaved
from changeover.errors import ChangeoverError, Fault, VerificationError, some
from changeover.layout.records import itemsize
from changeover.plan.copies import Copy
from changeover.plan.pages import DELTA, GPU_PAGE_BYTES, paginate, parts_of
from changeover.plan.routes import PCIE_COST, Route
from changeover.plan.stream import Stream
from changeover.transports.base import Lanes, Receiving, Sending, Transport

_WINDOW_BYTES = 64 << 20
"""How far a trainer rank may be ahead of a reader, which bounds the memory that messages take."""
_RECEIPT_BYTES = _WINDOW_BYTES // 8


class Pages(Message, frozen=True):
    pages: list[tuple[int, list[Size]]]
    """For each, the number of a lane, and which of its parts."""
    digest: int
    """Of the reader's lanes, as the trainer rank has them."""


class Holds(Message, frozen=True):
    sums: list[bytes]


class Patch(Message, frozen=True):
    page: Size
    data: bytes


class Whole(Message, frozen=True):
    page: Size
    part: Size
    data: bytes


class Expect(Message, frozen=True):
    page: Size
    sums: bytes


class Receipt(Message, frozen=True):
    nbytes: Size


class Wrong(Message, frozen=True):
    parts: list[tuple[Size, Size]]
    """Each a page, and a part of it."""


def _digest(lanes: Lanes) -> int:
    return digest(sorted(lanes.items(), key=lambda item: item[0].number))


def _misunderstood(peer: Connection) -> ChangeoverError:
    return ChangeoverError(f"{peer.name}'s deltas don't match the plan; sync again", ranks=[peer.name])


class DeltaSending(Sending):
    _pages: Sequence[Sources] = ()

    def prepare(self, schedule: Schedule, streams: Sequence[Stream]) -> None:
        bases = self.context.bases
        if bases is None:
            if self.lanes:
                raise ChangeoverError(
                    "an engine rank has asked for deltas, which weren't offered; sync again"
                )
            return
        pages = paginate(self.lanes, bases.page_bytes)
        self._pages = [Sources(self.devices.named[page.device], page.parts) for page in pages]
        self._taken: dict[int, list[Sources]] = {reader: [] for reader in self.peers}
        listed: dict[int, list[tuple[int, list[int]]]] = {reader: [] for reader in self.peers}
        for page, sources in zip(pages, self._pages, strict=True):
            for lane, numbers in page.takers.items():
                self._taken[lane.reader].append(sources)
                listed[lane.reader].append((lane.number, numbers))
        for reader, peer in self.peers.items():
            own = {lane: copies for lane, copies in self.lanes.items() if lane.reader == reader}
            peer.send(Pages(listed[reader], _digest(own)))

    def bind(self, addresses: np.ndarray) -> None:
        self._addresses = addresses

    def start(self, absent: Collection[int]) -> list[Task]:
        self.lost = {}
        if self.context.bases is None:
            return []
        readers = {n: _Reader(peer, self._taken[n]) for n, peer in self.peers.items() if n not in absent}
        return [_Serving(self.waits, readers, self.lost, self._updates(readers, self.lost))]

    def close(self) -> None:
        pages, self._pages, self._taken = self._pages, (), {}
        if self.context.bases is not None:
            self.context.bases.leave(base for page in pages for base in page.bases)

    def _updates(self, readers: Mapping[int, "_Reader"], lost: Lost) -> Iterator[None]:
        """Once all have said what they hold: compare the pages in order, and queue what each one needs.

        A page whose readers are all absent keeps its base, so that they get a delta when they are back.
        """
        takers: dict[Sources, list[tuple[_Reader, int]]] = {page: [] for page in self._pages}
        for reader in (reader for number, reader in readers.items() if number not in lost):
            for number, page in enumerate(reader.pages):
                takers[page].append((reader, number))
        due = {page: found for page, found in takers.items() if found}
        assert self.context.bases is not None
        give_bases(self.context.bases, {page: [r.holds[n] for r, n in found] for page, found in due.items()})
        updates = interleaved(
            (page.compare(self._addresses) for page in due), self.devices, self.waits.timeout
        )
        for found, update in zip(due.values(), updates, strict=True):
            for reader, number in found:
                reader.queue.append(reader.messages(number, update))
            yield


@dataclass
class _Reader:
    """In one step."""

    peer: Connection
    pages: list[Sources]
    holds: list[np.ndarray] = field(default_factory=list)
    queue: deque[Iterator[Patch | Whole | Expect]] = field(default_factory=deque)
    in_flight: int = 0
    pages_sent: int = 0
    done: bool = False

    def hear(self, message: Holds | Receipt | Wrong) -> None:
        match message:
            case Holds(sums) if list(map(len, sums)) == [8 * len(page.parts) for page in self.pages]:
                self.holds = [np.frombuffer(one, np.uint64) for one in sums]
            case Receipt(nbytes):
                self.in_flight -= nbytes
            case Wrong(parts) if self.pages_sent == len(self.pages) and all(
                page < len(self.pages) and part < len(self.pages[page].parts) for page, part in parts
            ):
                self.queue.append(self._whole(page, part) for page, part in parts)
                self.done = not parts
            case _:
                raise _misunderstood(self.peer)

    def messages(self, page: int, update: Update) -> Iterator[Patch | Whole | Expect]:
        patches, whole = update.for_holder_of(self.holds[page])
        yield from (Patch(page, data) for data in patches)  # type: ignore[arg-type]
        yield from (self._whole(page, part) for part in whole)
        self.pages_sent += 1
        yield Expect(page, update.sums.tobytes())

    def send(self) -> bool:
        while self.queue and self.in_flight < _WINDOW_BYTES:
            if (message := next(self.queue[0], None)) is not None:
                self.peer.send(message)
                self.in_flight += 0 if isinstance(message, Expect) else len(message.data)
                return True
            self.queue.popleft()
        return False

    def _whole(self, page: int, part: int) -> Whole:
        return Whole(page, part, self.pages[page].bases[part].values.cpu().numpy().data)  # type: ignore[arg-type]


class _Serving(Task):
    """Each reader goes at its own pace, so one that needs dense data holds up no other."""

    def __init__(
        self, waits: Waits, readers: dict[int, _Reader], lost: Lost, updates: Iterator[None]
    ) -> None:
        self._waits, self._readers, self._lost, self._updates = waits, readers, lost, updates
        self._left, self._comparing = dict(readers), True

    @property
    def done(self) -> bool:
        return not self._left and not self._comparing

    @property
    def progress(self) -> tuple[int, int]:
        readers = self._readers.values()
        done = sum(page.nbytes for reader in readers for page in reader.pages[: reader.pages_sent])
        return done, sum(page.nbytes for reader in readers for page in reader.pages)

    def advance(self) -> bool:
        moved = False
        for number, reader in list(self._left.items()):
            answer = self._waits.poll(reader.peer, (Holds, Receipt, Wrong))
            try:
                if isinstance(answer, Holds | Receipt | Wrong):
                    reader.hear(answer)
            except ChangeoverError as error:
                answer = Fault.of(error)
            if isinstance(answer, Fault):
                self._lost[number] = answer
                reader.peer.send(Failed(answer))
            if isinstance(answer, Fault) or reader.done:
                del self._left[number]
            moved |= (number in self._left and reader.send()) or answer is not None
        if self._comparing and all(reader.holds for reader in self._left.values()):
            self._comparing, moved = next(self._updates, False) is None, True
        return moved


class DeltaReceiving(Receiving):
    _task: "_Taking | None" = None

    def prepare(self, schedule: Schedule) -> None:
        self._landing = self.context.journal or InPlace(self.devices, self.waits.timeout)
        self._pages = {peer: self._hear_pages(rank, peer) for rank, peer in self.peers.items()}

    def bind(self, addresses: np.ndarray) -> None:
        self._landing.bind(addresses)

    def start(self, absent: Collection[int]) -> list[Task]:
        if not self.lanes:
            return []
        pages = [page for found in self._pages.values() for page in found]
        holds = iter(self._landing.begin(pages))
        for peer, found in self._pages.items():
            peer.send(Holds([next(holds).tobytes() for _ in found]))
        self._task = _Taking(self.waits, [_Sender(*one, self._landing) for one in self._pages.items()])
        return [self._task]

    @property
    def suspects(self) -> list[Copy]:
        return [c for found in self._pages.values() for page in found for c in self._landing.suspects(page)]

    def wire_bytes(self) -> int:
        return sum(sender.received for sender in self._task.senders) if self._task else 0

    def _hear_pages(self, rank: int, peer: Connection) -> list[Targets]:
        """They must have each of our parts once."""
        told, own = self.waits.expect(peer, Pages), {x: c for x, c in self.lanes.items() if x.rank == rank}
        devices: dict[int, torch.device] = {x.number: self.devices.named[x.target_device] for x in own}
        left = {(x.number, n): part for x, copies in own.items() for n, part in enumerate(parts_of(copies))}
        pages = []
        for lane, numbers in told.pages:
            parts = [left.pop((lane, n)).writes()[0] for n in numbers if (lane, n) in left]
            units = {itemsize(part.target.dtype) for part in parts}
            if len(parts) < len(numbers) or len(units) != 1 or sum(p.nbytes for p in parts) > GPU_PAGE_BYTES:
                raise _misunderstood(peer)
            pages.append(Targets(devices[lane], parts))
        if left or told.digest != _digest(own):
            raise _misunderstood(peer)
        return pages


class _Sender:
    """One trainer rank, to a reader in one step."""

    def __init__(self, peer: Connection, pages: list[Targets], landing: DeltaLanding) -> None:
        self.peer, self.pages, self._landing = peer, pages, landing
        self.expected: list[bytes] = []
        self.received = self._receipted = 0
        self.done = False
        self._wrong: list[tuple[int, int]] = []
        self._mending: deque[tuple[int, int]] = deque()

    def hear(self, message: Patch | Whole | Expect) -> None:
        mending = self._mending
        if mending:
            due = isinstance(message, Whole) and (message.page, message.part) == mending.popleft()
        else:
            due = message.page == len(self.expected) < len(self.pages)
        page = self.pages[message.page] if due else None
        match message:
            case Patch(_, data) if page:
                self._landing.patch(page, data)
            case Whole(_, part, data) if page and [len(data)] == [
                c.nbytes for c in page.copies[part : part + 1]
            ]:
                self._landing.replace(page, part, data)
            case Expect(_, sums) if page and len(sums) == 8 * len(page.copies):
                self.expected.append(sums)
                self._landing.read_back(page)
            case _:
                raise _misunderstood(self.peer)
        self.received += 0 if isinstance(message, Expect) else len(message.data)
        if self.received - self._receipted >= _RECEIPT_BYTES:
            self.peer.send(Receipt(self.received - self._receipted))
            self._receipted = self.received
        if len(self.expected) == len(self.pages) and not mending:
            self._conclude(again=isinstance(message, Whole))

    def _differences(self, page: int) -> list[tuple[int, int]]:
        differs = self._landing.checksums(self.pages[page]) != np.frombuffer(self.expected[page], np.uint64)
        return [(page, part) for part in np.flatnonzero(differs).tolist()]

    def _conclude(self, *, again: bool) -> None:
        pages = sorted(dict(self._wrong)) if again else range(len(self.pages))
        for page in pages if again else ():
            self._landing.read_back(self.pages[page])
        self._wrong = [one for page in pages for one in self._differences(page)]
        if again and self._wrong:
            names = [name for page, part in self._wrong for name in self.pages[page].copies[part].tensors]
            raise VerificationError(
                f"the checksum of {some(list(dict.fromkeys(names)))} in the engine differs from "
                f"{self.peer.name}'s (delta route), even when sent whole; make sure that nothing writes to "
                "either side during a sync, then sync again",
                ranks=[self.peer.name],
                tensors=dict.fromkeys(names),
            )
        self.peer.send(Wrong(self._wrong))
        self._mending.extend(self._wrong)
        self.done = not self._wrong


class _Taking(Task):
    def __init__(self, waits: Waits, senders: list[_Sender]) -> None:
        self._waits, self.senders, self._left = waits, senders, list(senders)

    @property
    def done(self) -> bool:
        return not self._left

    @property
    def progress(self) -> tuple[int, int]:
        done = sum(page.nbytes for one in self.senders for page in one.pages[: len(one.expected)])
        return done, sum(page.nbytes for one in self.senders for page in one.pages)

    def advance(self) -> bool:
        moved = False
        for sender in self._left:
            answer = self._waits.poll(sender.peer, (Patch, Whole, Expect))
            if isinstance(answer, Fault):
                raise PeerError(answer)
            if isinstance(answer, Patch | Whole | Expect):
                sender.hear(answer)
                moved = True
        self._left = [sender for sender in self._left if not sender.done]
        return moved


class Deltas(Transport):
    routes = (Route(DELTA, PCIE_COST + 3, lambda path: True, maps=False),)
    sending, receiving = DeltaSending, DeltaReceiving
    summed_by = "both"
