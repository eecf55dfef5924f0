"""What an engine rank does when the leader asks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache

import msgspec
from torch import nn

from changeover.errors import ChangeoverError
from changeover.kernels.program import check_bounds
from changeover.layout.inventory import Inventory
from changeover.layout.sandbox import Loader
from changeover.memory.chunk import losses_so_far
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy
from changeover.plan.manifest import Manifest
from changeover.plan.planner import plan
from changeover.plan.routes import HOST, Lane, Topology, relay_ranks
from changeover.plan.stream import stream_bytes
from changeover.sync import residence
from changeover.sync.destination import Destination
from changeover.transport.endpoint import Address
from changeover.transport.imports import reaches
from changeover.transport.intake import Intake
from changeover.transport.messages import (
    PROTOCOL,
    Begin,
    Checked,
    Failed,
    Go,
    Hello,
    Message,
    Needs,
    Offer,
    Offers,
    Planned,
    Pull,
    Schedule,
    Written,
    decode_offers,
)
from changeover.transport.peer import Peer
from changeover.transport.switchboard import Switchboard


class EngineRank:
    def __init__(
        self,
        module: nn.Module,
        load: Loader | None,
        frozen: Sequence[str],
        address: Address,
        board: Switchboard,
    ) -> None:
        self._module, self._load, self._frozen, self._address, self._board = (
            module,
            load,
            frozen,
            address,
            board,
        )
        self.broken = False
        self._begun = False
        self._losses = 0
        self._links: dict[int, Peer] = {}
        self._destination: Destination | None = None
        self._devices = Devices(())
        self._copies: dict[Lane, list[Copy]] = {}
        self._processes: list[str] = []
        self._intake: Intake | None = None
        self.written = Written({}, 0)

    def answer(self, request: Message) -> Message:
        if isinstance(request, Offers):
            return self._plan(request)
        with self._devices.current():
            match request:
                case Begin():
                    return self._check()
                case Schedule():
                    return self._prepare(request)
                case Go():
                    return self._write()
        raise ChangeoverError(f"the leader sent {type(request).__name__} out of turn; sync again")

    def abandon(self, reason: str) -> None:
        """After a failure: free the trainer ranks that wait for us, and let go of their memory."""
        if not self._begun:
            return
        self._begun = False
        for link in self._links.values():
            link.send(Failed(reason))
        with suppress(ChangeoverError):  # a GPU that is hung must not hide the first cause
            self._devices.wait(lambda: None, self._board.timeout)
        self.forget_plan()
        if self._destination is not None:
            self._destination.release()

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
        if self._intake is not None:
            self._intake.close()
        for link in self._links.values():
            self._board.drop(link)
        self._intake, self._links, self._copies = None, {}, {}

    def close(self) -> None:
        self.forget_plan()
        self._destination = None

    def _check(self) -> Checked:
        self._begun = True
        if self._destination is not None and not self._destination.holds():
            self._destination = None
        if self._destination is None or self._intake is None:
            return Checked(changed=True)
        self._bind(self._destination, self._intake)
        return Checked(changed=False)

    def _bind(self, destination: Destination, intake: Intake) -> None:
        intake.bind(destination.targets())
        # A forward pass that is still running, on whichever stream, must finish on the old weights.
        self._devices.wait(self._board.tick, self._board.timeout, all_streams=True)
        if self._devices.gpus:
            self._board.hurry()

    def _plan(self, request: Offers) -> Needs:
        self.forget_plan()
        offers = decode_offers(request.offers)
        manifest = Manifest.of([offer.layout for offer in offers])
        if self._destination is None or not self._destination.suits(manifest):
            self._destination = None
            destination = Destination(self._module, self._load, manifest, self._frozen, self._board.tick)
            self._devices = Devices(destination.devices())
            self._destination = destination
        with self._devices.current():
            self._copies = self._route(request.reader, offers, manifest, self._destination)
        self._processes = [offer.process for offer in offers]
        for rank in sorted({rank for lane in self._copies for rank in (lane.rank, lane.via)}):
            sock = self._address.connect(rank)
            if sock is None:
                raise ChangeoverError(
                    f"trainer rank {rank} isn't listening in {self._address}; give all ranks one address"
                )
            link = self._links[rank] = self._board.add(sock, f"trainer rank {rank}")
            link.send(Hello(PROTOCOL, "data", rank=request.reader, plan=request.plan))
            link.send(Pull({lane.number: found for lane, found in self._copies.items() if lane.rank == rank}))
        return Needs(list(self._copies), self._destination.taken())

    def _route(
        self, reader: int, offers: list[Offer], manifest: Manifest, destination: Destination
    ) -> dict[Lane, list[Copy]]:
        topology = Topology(self._probe(offers), relay_ranks([offer.relay for offer in offers]))
        choose, distance = cache(topology.choose), cache(topology.distance)
        targets = [self._devices.names.get(buffer.device, HOST) for buffer in destination.buffers]

        def ends(rank: int, source: int, target: int) -> tuple[int, str, str, bool]:
            return rank, offers[rank].devices[source], targets[target], offers[rank].shareable[source]

        grouped = defaultdict(list)
        planned = plan(manifest, destination.pieces, lambda *buffers: distance(*ends(*buffers)), reader)
        for rank, copies in planned.items():
            self._board.tick()
            check_bounds(copies, "target", [buffer.nbytes for buffer in destination.buffers])
            for copy in copies:
                _, source, target, shareable = pair = ends(rank, copy.source.buffer, copy.target.buffer)
                route, via = choose(*pair)
                if offers[rank].route == "direct" and route != "direct":
                    cause = (
                        f"{target} can't map memory on {source}"
                        if shareable
                        else "its allocator doesn't share it"
                    )
                    raise ChangeoverError(
                        f"{copy.tensors[0]} on trainer rank {rank} can't go by the direct route, because "
                        f"{cause}; leave out route= to have another chosen"
                    )
                grouped[rank, route, via, source, target].append(copy)
        return {
            Lane(reader, number, *key, nbytes=stream_bytes(copies)): copies
            for number, (key, copies) in enumerate(grouped.items())
        }

    def _probe(self, offers: list[Offer]) -> frozenset[tuple[str, str]]:
        """The pairs of GPUs that work, with every trainer process on them."""
        pairs = {(gpu, gpu) for gpu in self._devices.named}
        failed: set[tuple[str, str]] = set()
        for device in self._devices.gpus:
            for offer in offers:
                for gpu, probe in offer.probes.items():
                    self._board.tick()
                    pair = gpu, self._devices.names[device]
                    (pairs if reaches(device, gpu, probe, offer.process) else failed).add(pair)
        return frozenset(pairs - failed)

    def _prepare(self, schedule: Schedule) -> Planned:
        assert self._destination is not None
        unsized = {msgspec.structs.replace(lane, slot=0): lane for lane in schedule.lanes}
        copies = {unsized[lane]: found for lane, found in self._copies.items()}
        with ExitStack() as unless_done:
            intake = Intake(self._board, self._devices, self._links)
            unless_done.callback(intake.close)
            intake.prepare(copies, self._processes, schedule.verify)
            # A trainer in this very process may have moved memory that both use, to share it.
            if not self._destination.holds():
                raise ChangeoverError("the module changed during receive(); leave it alone while a sync runs")
            self._bind(self._destination, intake)
            self._intake = intake
            unless_done.pop_all()
        routes: Counter[str] = Counter()
        for lane, found in copies.items():
            routes[lane.route] += sum(copy.nbytes for copy in found)
        self.written = Written(dict(routes), self._destination.fallback)
        return Planned()

    def _write(self) -> Written:
        assert self._destination is not None and self._intake is not None
        self._intake.borrow()
        self.broken = True
        self._destination.before_copies()
        self._intake.run()
        self._destination.after_copies()
        self._devices.wait(self._board.tick, self._board.timeout)
        self._intake.give_back()
        self._destination.release()
        return self.written
