"""What an engine rank does when the coordinator asks: prepare, transfer, apply, commit."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace
from torch import nn

from changeover.control import messages as m
from changeover.control.address import Address
from changeover.control.waits import PlanCut, Waits, out_of_turn
from changeover.deltas.landing import DeltaLanding
from changeover.errors import ChangeoverError, Fault, MismatchError, UnsupportedError, VerificationError, some
from changeover.formats.base import Format
from changeover.layout.inventory import Inventory
from changeover.memory.chunk import chunks_at, losses_so_far
from changeover.memory.devices import Devices
from changeover.plan.catalogue import Catalogue, unpack
from changeover.plan.manifest import Manifest
from changeover.plan.reads import Reader, plan_reads
from changeover.plan.routes import HOST
from changeover.progress import progress
from changeover.sync import residence
from changeover.sync.destination import Destination, Landing
from changeover.sync.skipping import Held
from changeover.tracing.sandbox import Loader
from changeover.transports import imports
from changeover.transports.base import Context, routes
from changeover.transports.receive_executor import ReceiveExecutor


class EngineRank:
    def __init__(
        self,
        module: nn.Module,
        load: Loader | None,
        frozen: Sequence[str],
        format_: Format | None,
        address: Address,
        waits: Waits,
    ) -> None:
        self._module, self._load, self._frozen, self._format = module, load, frozen, format_
        self._address, self._waits, self._timeout = address, waits, waits.timeout
        self.broken = self.planned = self._begun = self._finite_only = False
        self._losses = 0
        self._destination: Destination | None = None
        self._held: Held | None = None
        self._devices = Devices(())
        self._executor: ReceiveExecutor | None = None
        self.written = m.Written({}, 0, 0)

    def answer(self, request: m.Message) -> m.Message:
        if isinstance(request, m.Plan):
            return self._plan(request)
        with self._devices.current():
            try:
                return self._work(request)
            except PlanCut as cut:
                self._stop()
                return m.Stranded(cut.fault, cut.scope)

    def _work(self, request: m.Message) -> m.Message:
        destination, executor = self._destination, self._executor
        match request:
            case m.Check():
                return self._check()
            case m.Schedule() if destination and executor:
                return self._prepare(request, destination, executor)
            case m.Keys() if executor:
                return executor.rendezvous(request)
            case m.Transfer() if destination and executor and executor.prepared:
                self._transfer(request, destination, executor)
                self._apply(destination, executor)
                return self.written
        raise out_of_turn(request)

    def _check(self) -> m.Checked:
        self._begun = True
        if self._destination is not None and not self._destination.holds():
            self._destination = None
        destination, executor = self._destination, self._executor
        if destination is None or self._look(destination) or executor is None or not executor.usable:
            return m.Checked(changed=True)
        self._bind(destination, executor)
        return m.Checked(changed=False)

    def _plan(self, request: m.Plan) -> m.ReadPlan:
        self.forget_plan()
        self.planned, catalogue = True, unpack(request.catalogue)
        destination, (number, name) = self._learn(catalogue), request.readers[self._address.endpoint]
        near, known, skipped = request.neighbours, routes(), self._held.skipped if self._held else ()
        with self._devices.current():
            reach = self._probe(near.values())
        landing = self._landing(destination)
        targets = [self._devices.names.get(buffer.device, HOST) for buffer in landing.buffers]
        reader = Reader(number, request.host, targets, {rank: one.gpu for rank, one in near.items()}, reach)
        pieces, scales = (
            [p for p in found if p.tensor not in skipped] for found in (landing.pieces, landing.scales)
        )
        lanes, measured = plan_reads(catalogue, reader, known.values(), pieces, self._format, scales)

        fed = sorted({lane.rank for lane in lanes if known[lane.route].fed})
        gpu = min(self._devices.named.keys() - {HOST}, default=None) if fed else None
        sizes = [buffer.nbytes for buffer in landing.buffers]
        processes = {rank: one.process for rank, one in near.items()}
        place = self._address, self._waits, self._devices, request.plan, gpu, sizes
        journal = landing if isinstance(landing, DeltaLanding) else None
        context = Context(*place, reader=number, name=name, processes=processes, journal=journal)
        self._executor = ReceiveExecutor(context)
        return m.ReadPlan(
            sources=self._executor.pull(lanes, request.contacts),
            fed=fed,
            taken=destination.taken(),
            contact=self._address.listen_locally() if fed else self._address.contact,
            gpu=gpu,
            format=self._format.name if self._format else None,
            measured=measured,
        )

    def _learn(self, catalogue: Catalogue) -> Destination:
        """The module's layout, and what may be left out of this plan."""
        if self._destination is None or not self._destination.suits(catalogue.manifest):
            self._destination = self._trace(catalogue.manifest)
        with self._devices.current():
            if self._held is None and catalogue.digests:
                self._held = Held(self._destination.lasting(), [b.device for b in self._destination.buffers])
            if self._held is not None:
                self._held.choose(catalogue.digests)
        return self._destination

    def _trace(self, manifest: Manifest) -> Destination:
        self._destination = self._held = None
        try:
            destination = Destination(self._module, self._load, manifest, self._frozen, self._format)
        except (MismatchError, UnsupportedError) as error:
            if obstacle := getattr(self._load, "obstacle", None):
                raise UnsupportedError(f"{obstacle} ({error})", tensors=error.tensors) from error
            raise
        self._devices = Devices(destination.devices())
        return destination

    def _landing(self, destination: Destination) -> Landing:
        return destination

    def _probe(self, neighbours: Iterable[m.Neighbour]) -> set[tuple[str, str]]:
        """The pairs of GPUs that work, with every trainer process on them."""
        pairs = {(gpu, gpu) for gpu in self._devices.named}
        failed: set[tuple[str, str]] = set()
        for one in neighbours:
            for device in self._devices.gpus:
                for gpu, probe in one.probes.items():
                    progress()
                    pair = gpu, self._devices.names[device]
                    (pairs if imports.reaches(device, gpu, probe, one.process) else failed).add(pair)
        return pairs - failed

    def _prepare(self, schedule: m.Schedule, destination: Destination, executor: ReceiveExecutor) -> m.Done:
        lost, self._finite_only = executor.prepare(schedule), schedule.finite_only
        self._rebind(destination, executor)
        skipped = self._held.skipped_bytes if self._held else 0
        self.written = m.Written(executor.written(), destination.fallback, skipped)
        return m.Done(lost)

    def _rebind(self, destination: Destination, executor: ReceiveExecutor) -> None:
        """A trainer in this very process may have moved memory that both use, to share it."""
        if not destination.holds():
            raise ChangeoverError("the module changed during receive(); leave it alone while a sync runs")
        self._bind(destination, executor)

    def _transfer(self, request: m.Transfer, destination: Destination, executor: ReceiveExecutor) -> None:
        """The bytes arrive where the recipe wants them, and are verified."""
        executor.acquire()
        self.broken = True
        if self._held is not None:
            self._held.doubt()
        destination.before_copies()
        self._fetch(request, destination, executor)
        if self._held is not None:
            self._held.record(destination.addresses, self._devices, self._timeout)

    def _fetch(self, request: m.Transfer, landing: Landing, executor: ReceiveExecutor) -> None:
        executor.transfer(request.absent)
        names = landing.nonfinite({name for copy in executor.suspects for name in copy.tensors})
        if names and self._finite_only:
            raise VerificationError(
                f"{some(names)} has NaN or infinite values, from training that diverged or from a cast that "
                "overflowed; go back to weights that are finite in the engine's dtype, and sync those",
                tensors=names,
            )
        self.written = replace(
            self.written, nonfinite=tuple(names[: m.MAX_NAMED]), wire_bytes=executor.wire_bytes()
        )

    def _apply(self, destination: Destination, executor: ReceiveExecutor) -> None:
        """The engine's own arithmetic makes weights of them."""
        self._waits.begin("apply")
        destination.after_copies()
        self._devices.wait(self._timeout)
        executor.release()
        destination.release()
        self._waits.begin("commit")

    def commit(self) -> None:
        self.broken = self._begun = False
        self._losses = losses_so_far()

    def count_write(self) -> None:
        """After the commit has been confirmed, so that the trainer doesn't wait for it."""
        if self._destination is not None:
            self._destination.count_write()

    def abandon(self, fault: Fault) -> None:
        """After a failure: free the trainer ranks that wait for us, and let go of their memory."""
        if not self._begun:
            return
        self._begun = False
        if self._executor is not None:
            self._executor.fail(fault)
        with suppress(ChangeoverError):  # a GPU that is hung must not hide the first cause
            self._stop()
        self.forget_plan()
        if self._destination is not None:
            self._destination.release()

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
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.close()

    def close(self) -> None:
        self.forget_plan()
        self._destination = self._held = None

    def _stop(self) -> None:
        """End all transfers and copies, so that what they use may be freed."""
        if self._executor is not None:
            self._executor.abort()
        self._devices.wait(self._timeout)

    def _look(self, destination: Destination) -> bool:
        """Whether the plan should leave out other tensors than it does."""
        if self._held is None:
            return False
        lost = chunks_at(destination.addresses, lambda chunk: chunk.lost_at > self._losses).keys()
        return self._held.look(destination.addresses, lost, self._devices, self._timeout)

    def _bind(self, destination: Destination, executor: ReceiveExecutor) -> None:
        executor.bind(destination.targets())
        # A forward pass that is still running, on whichever stream, must finish on the old weights.
        self._devices.wait(self._timeout, all_streams=True)
        if self._devices.gpus:
            self._waits.spin()
