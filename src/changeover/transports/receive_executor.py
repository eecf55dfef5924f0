"""An engine rank's part in one plan: it asks for its copies, runs the transports, and checks the result."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from changeover.control.event_loop import Connection
from changeover.control.messages import Contact, Failed, Lost, Pull, Schedule, Sums, digest
from changeover.errors import Fault, PeerLostError, VerificationError, some
from changeover.kernels.program import check_bounds, checksummer
from changeover.plan.copies import Copy
from changeover.plan.routes import Lane
from changeover.progress import progress
from changeover.transports.base import Lanes, Receiving, routes, transports
from changeover.transports.executor import Executor, set_going


class _Expected(NamedTuple):
    """The checksums that come over one connection."""

    peer: Connection
    pull: Pull
    digest: int
    places: np.ndarray
    """Where ours are: those of the copies, or of their samples."""


class ReceiveExecutor(Executor[Receiving]):
    suspects: list[Copy]
    """The copies that may have written a NaN or an infinity, as seen in the last step's verification."""

    def pull(self, lanes: Lanes, contacts: Sequence[Contact]) -> dict[str, list[int]]:
        """Ask the trainer ranks for these. Returns whom each transport has asked."""
        self.lanes, self._pulls, asked = lanes, dict[Connection, Pull](), {}
        for name, transport in transports().items():
            ours = {route.name for route in transport.routes}
            own = {lane: copies for lane, copies in lanes.items() if lane.route in ours}
            by_rank, peers = defaultdict(list), {}
            for lane, copies in own.items():
                check_bounds(copies, "target", self._context.sizes)
                by_rank[lane.rank].append((lane, copies))
                progress()
            for rank, found in by_rank.items():
                if (peer := self._context.call(name, rank, f"trainer rank {rank}", contacts[rank])) is None:
                    raise PeerLostError(
                        f"can't reach trainer rank {rank} of {self._context.address}; give all ranks one "
                        "address, and let all hosts reach each other",
                        ranks=[f"trainer rank {rank}"],
                    )
                self._connections.append(peer)
                peers[rank] = peer
                peer.send(pull := Pull(found))
                if transport.summed_by != "both":
                    self._pulls[peer] = pull
                progress()
            self.halves.append(transport.receiving(self._context, peers, own))
            asked[name] = list(peers)
        return asked

    def prepare(self, schedule: Schedule) -> Lost:
        for half in self.halves:
            half.prepare(schedule)
        checked = {lane: copies for pull in self._pulls.values() for lane, copies in pull.lanes}
        self._compile_checksums(checked if schedule.verify else {})
        known = routes()
        lanes = {peer: [lane for lane, _ in pull.lanes] for peer, pull in self._pulls.items()}
        # Only its data connection tells us if a trainer rank on another host has been cut off from this one.
        self._vital = [peer for peer, found in lanes.items() if known[found[0].route].fed]
        self.prepared = True
        return self._lost()

    def written(self) -> dict[str, int]:
        """The bytes of a step, by route."""
        found: Counter[str] = Counter()
        for lane, copies in self.lanes.items():
            found[lane.route] += sum(part.nbytes for copy in copies for part in copy.writes())
        return dict(found)

    def wire_bytes(self) -> int:
        return sum(half.wire_bytes() for half in self.halves)

    def bind(self, targets: np.ndarray) -> None:
        for half in self.halves:
            half.bind(targets)
        for summer in self._summers:
            summer.bind(targets, targets)

    def acquire(self) -> None:
        for half in self.halves:
            half.acquire()

    def transfer(self, absent: Iterable[int]) -> None:
        """One step's copies, and their verification. On a GPU, unverified copies may still be in flight."""
        tasks = self._start(absent)
        set_going(tasks)
        with self._waits.depending_on(self._vital):
            self._waits.drive(tasks)
        self.suspects = [copy for half in self.halves for copy in half.suspects]
        if self._expected:
            self._confirm()  # that would be the cause of a wrong checksum
            self._verify()

    def release(self) -> None:
        """Once the copies have ended."""
        self._confirm()
        for half in self.halves:
            half.release()

    def fail(self, fault: Fault) -> None:
        """Free the trainer ranks that wait for us."""
        self._waits.network.broadcast(self._connections, Failed(fault))

    def _confirm(self) -> None:
        for half in self.halves:
            half.confirm()

    def _compile_checksums(self, lanes: Lanes) -> None:
        sampled = {
            r.name for one in transports().values() if one.summed_by == "receiving" for r in one.routes
        }
        by_device: dict[str, list[Copy]] = defaultdict(list)
        self._places: dict[Lane, slice] = {}
        vouched: dict[Lane, np.ndarray] = {}
        count = 0
        for lane in sorted(lanes, key=lambda lane: lane.target_device):
            copies = lanes[lane] + [copy.sample() for copy in lanes[lane] if lane.route in sampled]
            self._places[lane], count = slice(count, count + len(lanes[lane])), count + len(copies)
            vouched[lane] = np.arange(count - len(lanes[lane]), count)
            by_device[lane.target_device] += copies
        named, self._read_back = self._devices.named, list(by_device.values())
        self._summers = [
            checksummer(named[name], copies, read_back=True) for name, copies in by_device.items()
        ]
        self._expected = [
            _Expected(peer, pull, digest(pull), np.concatenate([vouched[lane] for lane, _ in pull.lanes]))
            for peer, pull in (self._pulls.items() if lanes else ())
        ]

    def _verify(self) -> None:
        for summer in self._summers:
            summer.run(0)
        theirs = [self._waits.expect(one.peer, Sums) for one in self._expected]
        self._devices.wait(self._waits.timeout)
        ours = np.concatenate([summer.checksums() for summer in self._summers])
        self.suspects += [
            c[n] for c, s in zip(self._read_back, self._summers, strict=True) for n in s.suspects
        ]
        copied = {lane: sums for half in self.halves for lane, sums in half.checksums().items()}
        wrong: dict[tuple[str, str], list[str]] = defaultdict(list)
        for (peer, pull, known, places), sums in zip(self._expected, theirs, strict=True):
            own = ours[places]
            if sums.digest != known or sums.sums != own.tobytes():
                # Checksums of other copies than ours say nothing, whether they agree or not.
                comparable = sums.digest == known and len(sums.sums) == own.nbytes
                differs = own != np.frombuffer(sums.sums, np.uint64) if comparable else np.ones_like(own)
                copies = [(lane, copy) for lane, found in pull.lanes for copy in found]
                for lane, copy in (copies[index] for index in np.flatnonzero(differs)):
                    wrong[peer.name, lane.route] += copy.tensors
        for lane, read in copied.items():
            for index in np.flatnonzero(read != ours[self._places[lane]]):
                wrong[f"trainer rank {lane.rank}", lane.route] += self.lanes[lane][index].tensors
        if wrong:
            (name, route), first = next(iter(wrong.items()))
            raise VerificationError(
                f"the checksum of {some(list(dict.fromkeys(first)))} in the engine differs from {name}'s "
                f"({route} route); make sure that nothing writes to either side during a sync, then sync "
                "again",
                ranks=dict.fromkeys(name for name, _ in wrong),
                tensors=dict.fromkeys(tensor for tensors in wrong.values() for tensor in tensors),
            )
