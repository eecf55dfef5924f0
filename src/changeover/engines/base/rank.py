"""One rank of an engine. Our commands and the engine's own calls all reach its adapter through its Guard."""

import logging
import os
from collections.abc import Callable, Iterable, Set
from dataclasses import replace
from functools import partial

from changeover.control.address import is_tcp
from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.atomic import AtomicUpdates
from changeover.engines.base.loras import Loras
from changeover.engines.base.messages import Answer, Command, LinkConfig
from changeover.engines.base.state import WEIGHTS, Guard, StockStep
from changeover.errors import ChangeoverError, Fault, MismatchError, some
from changeover.layout.inventory import Inventory, matches
from changeover.sync.receiver import Receiver
from changeover.sync.report import Report

log = logging.getLogger("changeover")
_ERROR_CHARACTERS = 3000


class Rank:
    def __init__(self, adapter: EngineAdapter) -> None:
        self.adapter = adapter
        self.guard = Guard(adapter.released(), serves_in_session=adapter.serves_in_session)
        self.config = LinkConfig()
        """That of the latest link, which also applies when the engine's own routes put it to sleep."""
        self.report: Report | None = None
        """Of the last sync, if it succeeded."""
        self._receiver: Receiver | None = None
        self._updates: AtomicUpdates | None = None
        self._loras = Loras(adapter)
        self._lost = self._unfrozen() if adapter.dummy else []

    def answer(self, command: Command) -> Answer:
        return self.attempt(partial(self._run, command))

    def attempt(self, action: Callable[[], object]) -> Answer:
        """Never raises, since an exception in an engine's loop ends the engine."""
        try:
            action()
        except Exception as error:
            if not isinstance(error, ChangeoverError):
                log.exception("Engine rank %d failed", self.adapter.rank)
            return self.status(Fault.of(error))
        return self.status()

    def status(self, fault: Fault | None = None) -> Answer:
        return Answer(
            rank=self.adapter.rank,
            version=self.guard.version,
            lora_version=self._loras.version(self.config.lora),
            state=self.guard.state,
            refusal=self.guard.refusal,
            released=tuple(sorted(self.guard.released)),
            gpu=self.adapter.gpu,
            warning=self.adapter.warning,
            replica=self.config.replica + self.adapter.group,
            untraced=self._updates is not None and self._updates.untraced,
            fault=fault and replace(fault, message=fault.message[:_ERROR_CHARACTERS]),
        )

    def tags(self, given: Iterable[str] | None) -> frozenset[str]:
        """None, or none at all, means every tag."""
        known = self.adapter.tags
        if unknown := sorted(map(repr, set(given or ()) - known)):
            raise ChangeoverError(
                f"The engine has no tag {some(unknown):.200}. Use {', '.join(map(repr, sorted(known)))}."
            )
        return frozenset(given or known)

    def release(self, given: Iterable[str] | None = None, *, keep_weights: bool = False) -> None:
        """With `keep_weights`, the engine itself is to keep their values on the host."""
        adapter, tags = self.adapter, self.tags(given)
        kept = keep_weights or adapter.keeps_weights
        if WEIGHTS in tags and self._updates is not None:
            self._updates.stop()  # a prefetch of deltas reads the weights
        if WEIGHTS in tags and self.guard.weights_awake and not kept:
            kept = bool(self.config.lora)  # no sync of an adapter would bring the base back
            adapter.together(lambda: adapter.static.keep(("*",) if kept else self._frozen))
            self._lost = list(dict.fromkeys(self._lost + adapter.static.dropped))
        self.guard.release(tags, partial(adapter.release, keep_weights=keep_weights), keeps_weights=kept)

    def resume(self, given: Iterable[str] | None = None) -> None:
        """For the engine's own routes, which have no step for the static state."""
        adapter, tags = self.adapter, self.tags(given)
        if WEIGHTS in tags:
            self.guard.resume(adapter.weight_tags, adapter.resume)
            adapter.together(lambda: self.guard.restore(adapter.static.restore))
        self.guard.resume(tags, adapter.resume)

    def stock_update(
        self,
        step: StockStep,
        run: Callable[[], object],
        wrote: Callable[[], bool],
        names: Set[str] = frozenset(),
    ) -> None:
        """`run` is one of the engine's own update calls, and `wrote` is asked afterwards. By the time
        it ends, `names` holds the tensors that it is known to have loaded."""
        self.guard.begin_update()
        try:
            run()
        except BaseException:
            self.guard.end_stock_step(step, names, failed=True, wrote=wrote())
            raise
        if self.guard.end_stock_step(step, names, failed=False, wrote=wrote()):
            self._lost = []

    @property
    def _frozen(self) -> tuple[str, ...]:
        return (*self.config.frozen, *self.adapter.frozen)

    def _run(self, command: Command) -> None:
        adapter, guard = self.adapter, self.guard
        if command.verb != "detach":
            self._adopt(command.config)
        if command.config.lora and self._run_for_lora(command):
            return
        match command.verb:
            case "attach":
                self._attached()
            case "share":
                adapter.share(command.ranks_on)
            case "check":
                adapter.check(command.config)
            case "sleep":
                if guard.released != adapter.tags:
                    adapter.together(lambda: adapter.check(command.config))
                    self.release()
            case "wake_weights":
                guard.resume(adapter.weight_tags, adapter.resume)
            case "restore":
                guard.restore(adapter.static.restore)
            case "pause":
                adapter.check(command.config)
                if guard.weights_awake:
                    adapter.prepare()
            case "receive":
                self._receive()
            case "wake_cache":
                guard.resume(adapter.tags - {WEIGHTS}, adapter.resume)
            case "prefetch":
                adapter.check(command.config)
                self._atomic().prefetch()
            case "landed" if command.version is None:
                self._atomic().check_rollback()
            case "landed":
                self._atomic().landed(command.version)
            case "learn":
                self._atomic().learn()
            case "apply":
                self._atomic().apply(command.version)
                self._lost = []
            case "rollback":
                self._atomic().rollback(command.version)
            case "withhold":
                guard.outdated = True
            case "detach" if command.config == self.config:
                self._detach()

    def _run_for_lora(self, command: Command) -> bool:
        """False for a command that is the same for every link."""
        loras, guard, config = self._loras, self.guard, command.config
        may_differ = not self.adapter.shares_gate  # after a failure here, the other ranks may have gone on
        match command.verb:
            case "attach":
                self._check_base(config)
                loras.attach(config)
            case "check" | "pause":
                self._check_base(config)
            case "receive":
                receiver = loras.attach(config).receiver
                guard.begin_update()
                try:
                    loras.receive(config)
                finally:
                    guard.end_sync(None, wrote=may_differ and receiver.broken)
            case "load_lora":
                loras.load(config.lora)
            case "undo_lora":
                undone = False
                try:
                    loras.undo(config.lora)
                    undone = True
                finally:
                    guard.end_sync(None, wrote=may_differ or not undone)
            case "detach":
                loras.detach(config)
            case _:
                return False
        return True

    def _check_base(self, config: LinkConfig) -> None:
        self.adapter.check(config)
        self._loras.check(config.lora)
        if self._lost or not self.guard.whole:
            raise MismatchError(
                "The engine has no base for the adapter: its weights are dummy weights, or were dropped in a "
                "sleep or half written. Send the base once, by a link without adapter= and inside `with "
                "model.disable_adapter():`, or restart the engine on the base's checkpoint.",
                tensors=self._lost,
            )

    def _adopt(self, config: LinkConfig) -> None:
        """One link at a time has a Receiver, so a trainer that died can't keep its memory mapped here."""
        if config != self.config:
            self.adapter.together(lambda: self._check_link(config))
            self._detach()
            self.config = config

    def _check_link(self, config: LinkConfig) -> None:
        self._check_base(config) if config.lora else self.adapter.check(config)
        opens = os.path.isdir(config.address) and os.access(config.address, os.R_OK | os.W_OK | os.X_OK)
        if not opens and not is_tcp(config.address):
            raise ChangeoverError(
                f"The engine can't open the trainer's directory {config.address!r:.200}. Run both on one "
                "host, as one user, with the same TMPDIR; or give the trainer a tcp:// address."
            )
        if lost := [name for name in self._lost if matches(name, config.frozen)]:
            raise MismatchError(
                f"{some(lost)} can't be frozen: they are dummy weights, or were dropped in a sleep or half "
                "written before this link. Send them once, or restart the engine on a real checkpoint.",
                tensors=lost,
            )

    def _attached(self) -> Receiver:
        if self._receiver is None:
            adapter, config = self.adapter, self.config
            self._receiver = Receiver(
                adapter.module,
                config.address,
                adapter.load_weights,
                timeout=config.timeout,
                frozen=self._frozen,
                replica=config.replica + adapter.group,
                replica_size=adapter.group_size,
                quantize=adapter.quantize,
                token=config.token,
                atomic="host" if config.atomic == "host" else bool(config.atomic),
            )
        return self._receiver

    def _atomic(self) -> AtomicUpdates:
        if self._updates is None:
            self._updates = AtomicUpdates(self._attached(), self.adapter, self.guard, self.config)
        return self._updates

    def _receive(self) -> None:
        receiver, self.report = self._attached(), None
        committed: Report | None = None

        def wrote() -> bool:
            return committed is not None or receiver.broken

        self.guard.begin_update()
        try:
            with self.adapter.updating(self.config, wrote):
                committed = receiver.receive()
            self.report, self._lost = committed, []
        finally:
            self.guard.end_sync(None if self.report is None else self.report.version, wrote=wrote())
            if self.report is None and wrote():
                self._lost = self._unfrozen()

    def _unfrozen(self) -> list[str]:
        saved = (entry.name for entry in Inventory(self.adapter.module, ["*"]).entries)
        return [name for name in saved if not matches(name, self._frozen)]

    def _detach(self) -> None:
        if self._updates is not None:
            self._updates.stop()
        receiver, self._receiver, self._updates = self._receiver, None, None
        if receiver is not None:
            receiver.close()
