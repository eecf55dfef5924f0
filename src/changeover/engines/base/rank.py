"""One rank of an engine: it carries out commands, through the Guard."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import nn

from changeover.engines.base.messages import Answer, Command, LinkConfig
from changeover.engines.base.state import Guard
from changeover.engines.base.static import StaticState
from changeover.errors import ChangeoverError, describe, some
from changeover.layout.fp8 import Format
from changeover.layout.inventory import Inventory, matches
from changeover.sync.receiver import Receiver
from changeover.transport.address import is_tcp

log = logging.getLogger("changeover")
_ERROR_CHARACTERS = 3000


class Host(Protocol):
    """The engine's own ways, on one rank. Requests in flight are dealt with before a command gets here."""

    module: nn.Module
    rank: int
    """Unique within the engine."""
    group: str
    """Tells apart the engine's data-parallel copies, each of which commits on its own. Else empty."""
    group_size: int
    gpu: str | None
    keeps_weights: bool
    """Whether the weights' values survive `release`."""
    quantize: Format | None
    frozen: tuple[str, ...]
    """Patterns of parameters that only the engine has, which are kept as a link's frozen ones are."""

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> object: ...

    def caches(self) -> Iterable[torch.Tensor]:
        """Tensors that the module refers to and that sleep may forget."""

    def check(self, *, sleeps: bool) -> None:
        """Raise if this engine can't take syncs, or with `sleeps`, hand-overs."""

    def release(self) -> None:
        """Give up whatever is awake. Harmless to repeat, as are the next two."""

    def wake_weights(self) -> None: ...

    def wake_cache(self) -> None: ...

    def updating(self, terms: LinkConfig, wrote: Callable[[], bool]) -> AbstractContextManager[None]:
        """Surrounds a sync: unpack before it; repack and clear stale caches after it.

        Once the block has ended or raised, `wrote` tells whether it got as far as writing.
        """


class Rank:
    def __init__(self, host: Host) -> None:
        self.host, self.guard = host, Guard()
        self.static = StaticState(host.module, host.caches)
        self.terms = LinkConfig()
        """Those of the latest link, which also apply when the engine's own routes put it to sleep."""
        self._receiver: Receiver | None = None
        self._lost: list[str] = []

    def answer(self, command: Command) -> Answer:
        """Never raises, since an exception in an engine's loop ends the engine."""
        try:
            self._run(command)
        except Exception as error:
            if not isinstance(error, ChangeoverError):
                log.exception("%s failed", command.verb)
            return self.status(describe(error))
        return self.status()

    def status(self, error: str | None = None) -> Answer:
        return Answer(
            rank=self.host.rank,
            version=self.guard.version,
            state=self.guard.state,
            gpu=self.host.gpu,
            error=error and error[:_ERROR_CHARACTERS],
        )

    def keep(self) -> None:
        """The part of `sleep` that loses nothing if it fails."""
        if self.guard.weights_awake and not self.host.keeps_weights:
            self.static.keep(self._frozen)

    def sleep(self, release: Callable[[], None]) -> None:
        self.keep()
        if self.guard.weights_awake and not self.host.keeps_weights:
            self._lost = list(dict.fromkeys(self._lost + self.static.dropped))
        self.guard.sleep(release, keeps_weights=self.host.keeps_weights)

    def refilled(self) -> None:
        """The engine has loaded all its weights in a way of its own."""
        self.guard.end_update(self.guard.version, wrote=True)
        self._lost = []

    @property
    def _frozen(self) -> tuple[str, ...]:
        return (*self.terms.frozen, *self.host.frozen)

    def _run(self, command: Command) -> None:
        host, guard = self.host, self.guard
        if command.verb != "detach":
            self.adopt(command.terms)
        match command.verb:
            case "attach":
                self._attached()
            case "share":
                host.check(sleeps=True)
            case "sleep":
                self.sleep(host.release)
            case "wake_weights":
                guard.wake_weights(host.wake_weights)
            case "restore":
                guard.restore(self.static.restore)
            case "receive":
                self._receive()
            case "wake_cache":
                guard.wake_cache(host.wake_cache)
            case "detach" if command.terms == self.terms:
                self._detach()

    def adopt(self, terms: LinkConfig) -> None:
        """One link at a time has a Receiver, so a trainer that died can't keep its memory mapped here."""
        if terms == self.terms:
            return
        self.host.check(sleeps=False)
        opens = os.path.isdir(terms.address) and os.access(terms.address, os.R_OK | os.W_OK | os.X_OK)
        if not opens and not is_tcp(terms.address):
            raise ChangeoverError(
                f"The engine can't open the trainer's directory {terms.address!r:.200}. Run both on one "
                "host, as one user, with the same TMPDIR; or give the trainer a tcp:// address."
            )
        if lost := [name for name in self._lost if matches(name, terms.frozen)]:
            raise ChangeoverError(
                f"{some(lost)} can't be frozen: they were dropped in a sleep, or half written, before this "
                "link. Send them once, or restart the engine."
            )
        self._detach()
        self.terms = terms

    def _attached(self) -> Receiver:
        if self._receiver is None:
            host, terms = self.host, self.terms
            self._receiver = Receiver(
                host.module,
                terms.address,
                host.load_weights,
                timeout=terms.timeout,
                frozen=self._frozen,
                replica=terms.replica + host.group,
                replica_size=host.group_size,
                quantize=host.quantize,
                token=terms.token,
            )
        return self._receiver

    def _receive(self) -> None:
        receiver = self._attached()
        version: int | None = None
        committed: int | None = None

        def wrote() -> bool:
            return committed is not None or receiver.broken

        self.guard.begin_update()
        try:
            with self.host.updating(self.terms, wrote):
                committed = receiver.receive().version
            version, self._lost = committed, []
        finally:
            self.guard.end_update(version, wrote=wrote())
            if version is None and wrote():
                saved = (entry.name for entry in Inventory(self.host.module, ["*"]).entries)
                self._lost = [name for name in saved if not matches(name, self._frozen)]

    def _detach(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.close()
