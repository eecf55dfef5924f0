"""What an engine rank does when the leader asks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache

import msgspec
from torch import nn

from changeover.control.address import Address
from changeover.control.messages import (
    PROTOCOL,
    Begin,
    Checked,
    Failed,
    Go,
    Hello,
    Keys,
    Message,
    Needs,
    Offer,
    Offers,
    Planned,
    Pull,
    Schedule,
    Stranded,
    Written,
    decode_offers,
)
from changeover.control.peer import Peer
from changeover.control.switchboard import Severed, Task
from changeover.errors import ChangeoverError
from changeover.kernels.program import check_bounds
from changeover.layout.boxes import Box
from changeover.layout.inventory import Inventory
from changeover.memory.chunk import chunks_at, losses_so_far
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.plan.manifest import Manifest
from changeover.plan.planner import choose_remote
from changeover.plan.routes import HOST, Lane, Topology, owners
from changeover.plan.stream import stream_bytes
from changeover.plan.transforms import Planner
from changeover.progress import progress
from changeover.sync import residence
from changeover.sync.destination import Destination
from changeover.sync.skipping import Held
from changeover.tracing.sandbox import Loader
from changeover.transports.imports import reaches
from changeover.transports.intake import Intake
from changeover.transports.station import Station
from changeover.transports.taps import Tapping


class EngineRank:
    def __init__(
        self, module: nn.Module, load: Loader | None, frozen: Sequence[str], quantize: bool, address: Address
    ) -> None:
        self._module, self._load, self._frozen, self._quantize = module, load, frozen, quantize
        self._address, self._board = address, address.board
        self.broken = False
        self._begun = False
        self._losses = 0
        self._links: dict[int, Peer] = {}
        self._destination: Destination | None = None
        self._held: Held | None = None
        self._devices = Devices(())
        self._copies: dict[Lane, list[Copy]] = {}
        self._processes: list[str] = []
        self._intake: Intake | None = None
        self._station: Station | None = None
        self._tapping: Tapping | None = None
        self.written = Written({}, 0)

    def answer(self, request: Message) -> Message:
        if isinstance(request, Offers):
            return self._plan(request)
        with self._devices.current():
            try:
                return self._work(request)
            except Severed as error:
                self._stop()
                return Stranded(str(error), error.scope)

    def _work(self, request: Message) -> Message:
        match request:
            case Begin():
                return self._check()
            case Schedule():
                return self._prepare(request)
            case Keys():
                return self._station.join(request) if self._station else Keys({}, joined=True)
            case Go():
                return self._write(request)
        raise ChangeoverError(f"the leader sent {type(request).__name__} out of turn; sync again")

    def abandon(self, reason: str) -> None:
        """After a failure: free the trainer ranks that wait for us, and let go of their memory."""
        if not self._begun:
            return
        self._begun = False
        for link in self._links.values():
            link.send(Failed(reason))
        with suppress(ChangeoverError):  # a GPU that is hung must not hide the first cause
            self._stop()
        self.forget_plan()
        if self._destination is not None:
            self._destination.release()

    def _stop(self) -> None:
        """End all transfers and copies, so that what they use may be freed."""
        if self._station is not None:
            self._station.sever()
        self._devices.wait(self._board.timeout)

    def commit(self) -> None:
        self.broken = self._begun = False
        self._losses = losses_so_far()

    def dropped(self) -> bool:
        """Whether an arena has dropped any of the weights since the last commit."""
        losses = losses_so_far()
        if losses != self._losses:
            inventory = Inventory(self._module, self._frozen)
            if residence.dropped(inventory, inventory.addresses, self._losses):
                return True
            self._losses = losses
        return False

    def forget_plan(self) -> None:
        for part in (self._tapping, self._station, self._intake):
            if part is not None:
                part.close()
        self._tapping = self._station = None
        for link in self._links.values():
            self._board.drop(link)
        self._intake, self._links, self._copies = None, {}, {}

    def close(self) -> None:
        self.forget_plan()
        self._destination = self._held = None

    def _check(self) -> Checked:
        self._begun = True
        if self._destination is not None and not self._destination.holds():
            self._destination = None
        if self._destination is None or self._look(self._destination) or self._intake is None:
            return Checked(changed=True)
        self._bind(self._destination, self._intake)
        return Checked(changed=False)

    def _look(self, destination: Destination) -> bool:
        """Whether the plan should leave out other tensors than it does."""
        if self._held is None:
            return False
        lost = chunks_at(destination.addresses, lambda chunk: chunk.lost_at > self._losses).keys()
        return self._held.look(destination.addresses, lost, self._devices, self._board)

    def _bind(self, destination: Destination, intake: Intake) -> None:
        intake.bind(targets := destination.targets())
        if self._tapping is not None:
            self._tapping.bind(targets)
        # A forward pass that is still running, on whichever stream, must finish on the old weights.
        self._devices.wait(self._board.timeout, all_streams=True)
        if self._devices.gpus:
            self._board.hurry()

    def _plan(self, request: Offers) -> Needs:
        self.forget_plan()
        offers = decode_offers(request.offers)
        manifest = Manifest.of([offer.layout for offer in offers])
        if self._destination is None or not self._destination.suits(manifest):
            self._destination = self._held = None
            destination = Destination(self._module, self._load, manifest, self._frozen, self._quantize)
            self._devices = Devices(destination.devices())
            self._destination = destination
        with self._devices.current():
            if self._held is None and any(offer.digests for offer in offers):
                self._held = Held(self._destination.lasting(), [b.device for b in self._destination.buffers])
            if self._held is not None:
                self._held.choose(manifest, [offer.digests for offer in offers])
            self._copies, measured = self._route(request, offers, manifest, self._destination)
        self._processes = [offer.process for offer in offers]
        for rank in sorted({lane.rank for lane in self._copies}):
            sock = self._address.connect(rank, offers[rank].contact)
            if sock is None:
                raise ChangeoverError(
                    f"can't reach trainer rank {rank} of {self._address}; give all ranks one address, and "
                    "let all hosts reach each other"
                )
            link = self._links[rank] = self._board.add(sock, f"trainer rank {rank}")
            link.send(Hello(PROTOCOL, "data", rank=request.reader, plan=request.plan))
            link.send(Pull({lane.number: found for lane, found in self._copies.items() if lane.rank == rank}))
        fed = any(lane.fed for lane in self._copies)
        contact = self._address.listen_locally() if fed else self._address.contact
        return Needs(
            list(self._copies), self._destination.taken(), contact, self._gpu() if fed else None, measured
        )

    def _gpu(self) -> str | None:
        return min(self._devices.named.keys() - {HOST}, default=None)

    def _route(
        self, request: Offers, offers: list[Offer], manifest: Manifest, destination: Destination
    ) -> tuple[dict[Lane, list[Copy]], dict[str, list[Box]]]:
        """The copies, and the blocks whose scales they need the trainer to measure."""
        near = {
            n: offer for n, offer in enumerate(offers) if offer.contact.host == self._address.contact.host
        }
        relays = {rank: gpu for gpu, rank in owners([offer.gpu for offer in offers]).items() if rank in near}
        remote = frozenset(n for n, offer in enumerate(offers) if n not in near or offer.route == "network")
        topology = Topology(self._probe([o for n, o in near.items() if n not in remote]), relays, remote)
        choose, distance = cache(topology.choose), cache(topology.distance)
        targets = [self._devices.names.get(buffer.device, HOST) for buffer in destination.buffers]

        def ends(rank: int, source: int, target: int) -> tuple[int, str, str, bool]:
            return rank, offers[rank].devices[source], targets[target], offers[rank].shareable[source]

        def table_of(rank: int, source: int) -> int:
            return offers[rank].tables[offers[rank].devices[source]]

        def is_direct(rank: int, source: int, ours: tuple[int, ...]) -> bool:
            return len({targets[b] for b in ours}) == 1 and choose(*ends(rank, source, ours[0])) == "direct"

        grouped = defaultdict(list)
        abroad = choose_remote(manifest, near, request.host) if len(near) < len(offers) else {}
        layouts, skipped = [offer.layout for offer in offers], self._held.skipped if self._held else ()
        planner = Planner(manifest, layouts, lambda *b: distance(*ends(*b)), abroad, table_of, is_direct)
        pieces, scales = (
            [p for p in all_ if p.tensor not in skipped] for all_ in (destination.pieces, destination.scales)
        )
        for rank, copies in planner.plan(pieces, scales, request.reader).items():
            progress()
            check_bounds(copies, "target", [buffer.nbytes for buffer in destination.buffers])
            for copy in copies:
                _, source, target, shareable = ends(rank, copy.source.buffer, copy.target.buffer)
                computed = copy.needs_trainer or copy.source.buffer == offers[rank].tables[source]
                route = choose(rank, source, target, shareable and not computed)
                if offers[rank].route == "direct" and route != "direct" and not computed:
                    cause = (
                        f"{target} can't map memory on {source}"
                        if shareable
                        else "its allocator doesn't share it"
                    )
                    raise ChangeoverError(
                        f"{copy.tensors[0]} on trainer rank {rank} can't go by the direct route, because "
                        f"{cause if rank in near else 'it is on another host'}; leave out route= to have "
                        "another chosen"
                    )
                grouped[rank, route, source, target].append(copy)
        lanes = {
            Lane(request.reader, number, *key, nbytes=stream_bytes(copies)): copies
            for number, (key, copies) in enumerate(grouped.items())
        }
        return lanes, planner.measured

    def _probe(self, offers: list[Offer]) -> frozenset[tuple[str, str]]:
        """The pairs of GPUs that work, with every trainer process on them."""
        pairs = {(gpu, gpu) for gpu in self._devices.named}
        failed: set[tuple[str, str]] = set()
        for device in self._devices.gpus:
            for offer in offers:
                for gpu, probe in offer.probes.items():
                    progress()
                    pair = gpu, self._devices.names[device]
                    (pairs if reaches(device, gpu, probe, offer.process) else failed).add(pair)
        return frozenset(pairs - failed)

    def _prepare(self, schedule: Schedule) -> Planned:
        assert self._destination is not None
        unsized = {msgspec.structs.replace(lane, slot=0): lane for lane in schedule.lanes}
        copies = {unsized[lane]: found for lane, found in self._copies.items()}
        lost = {}
        if schedule.gateways:
            self._tapping = Tapping(schedule, self._address, self._devices)
            self._tapping.connect()
        if schedule.groups:
            self._station = Station(schedule, self._board, self._devices, self._gpu())
            lost = self._station.prepare(())
        with ExitStack() as unless_done:
            intake = Intake(self._board, self._devices, self._links)
            unless_done.callback(intake.close)
            intake.prepare(copies, self._processes, schedule.verify)
            if any(lane.fed for lane in copies):
                tapping = self._tapping or Tapping(schedule, self._address, self._devices)
                tapping.prepare(
                    intake.bundles, copies, [b.nbytes for b in self._destination.buffers], reaches
                )
            # A trainer in this very process may have moved memory that both use, to share it.
            if not self._destination.holds():
                raise ChangeoverError("the module changed during receive(); leave it alone while a sync runs")
            self._bind(self._destination, intake)
            self._intake = intake
            unless_done.pop_all()
        routes: Counter[str] = Counter()
        for lane, found in copies.items():
            routes[lane.route] += sum(part.nbytes for copy in found for part in copy.writes())
        self.written = Written(
            dict(routes), self._destination.fallback, self._held.skipped_bytes if self._held else 0
        )
        return Planned(lost)

    def _write(self, go: Go) -> Written:
        assert self._destination is not None and self._intake is not None
        self._intake.borrow()
        self.broken = True
        if self._held is not None:
            self._held.doubt()
        self._destination.before_copies()
        feeds: list[Task] = [self._station.step(go.readers)] if self._station else []
        drains = self._intake.run(feeds + ([self._tapping.drain()] if self._tapping else []))
        if self._held is not None:
            self._held.record(self._destination.addresses, self._devices, self._board)
        self._destination.after_copies()
        self._devices.wait(self._board.timeout)
        for drain in drains:
            drain.confirm()
        self._intake.give_back()
        self._destination.release()
        return self.written
