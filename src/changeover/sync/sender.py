"""The trainer's end."""

import os
from collections.abc import Iterable, Mapping, Set
from concurrent.futures import Future
from typing import Any, Literal, overload

import torch

from changeover.arguments import checked_version, patterns, place_of_copy, seconds, whole_number
from changeover.background import Pending
from changeover.control.address import address_of, is_store
from changeover.control.coordinator import Coordinator
from changeover.control.membership import Membership
from changeover.control.messages import MAX_RANKS, PROTOCOL, Finish, Hello, Ready
from changeover.control.participant import Participant
from changeover.control.waits import Waits
from changeover.errors import ChangeoverError
from changeover.interrupts import held
from changeover.memory.devices import aside
from changeover.sources.base import Model, open_source
from changeover.store.documents import documents_of
from changeover.store.format import MAX_CHAIN
from changeover.store.objects import Store
from changeover.store.team import Team
from changeover.store.tiles import rounding
from changeover.sync.endpoint import Endpoint, process_group
from changeover.sync.publisher import Policy, Publisher
from changeover.sync.report import Report
from changeover.sync.trainer_rank import Settings, TrainerRank
from changeover.transports.base import routes

_TIMEOUT = "Sender(timeout=...)"


class Sender(Endpoint):
    """Made on every trainer rank. It doesn't wait for the engine; the first `send` does.

    Args:
        model: an nn.Module (plain, DDP, FSDP2, tensor-parallel, compiled, PEFT), a Megatron model or its
            chunks, a mapping of checkpoint names to Tensors or DTensors, or the path of a safetensors file or
            folder. It is read anew at each send.
        address: on one host, a directory, which is created if it is missing. Else `tcp://HOST:PORT`, where
            rank 0 listens. Or a store, `s3://BUCKET/FOLDER` or `file:///FOLDER`.
        receivers: how many engine processes the first send waits for.
        timeout: the longest time, in seconds, for which another rank may make no progress.
        verify: compare checksums of the sources with what is read back from the engine.
        ignore: glob patterns of checkpoint names that aren't sent.
        route: "direct", "staged", "network" or "nixl", in place of the automatic choice.
        staging_bytes: the most that this rank keeps in staging rings.
        hf_config: which Hugging Face model a Megatron model is, if Megatron-Bridge didn't build it: a folder,
            a hub name, a config or an AutoBridge.
        token: the secret that a TCP address needs. The default is in CHANGEOVER_TOKEN.
        group: the process group of the ranks that hold the model. The default is the whole job.
        nonfinite: "warn" or "refuse", for weights that reach the engine as NaN or infinity. It is `verify`
            that finds them.
        delta: send only what has changed. The rank keeps a copy of what it sent last: with True on the
            weights' device, and with "host" in pinned memory.
        dtype: for a store: what wider matrices are rounded to, or a mapping of glob patterns to that. An
            engine that keeps a rounded matrix in another dtype refuses it.
        full_every: for a store, with `delta`: one version in this many is also written in full.
        keep: for a store: how many full versions stay, each with the deltas that follow it.
    """

    def __init__(
        self,
        model: Model,
        address: str | os.PathLike[str],
        receivers: int = 1,
        timeout: float = 60,
        verify: bool = True,
        ignore: str | Iterable[str] = (),
        *,
        route: str | None = None,
        staging_bytes: int | None = None,
        hf_config: Any = None,
        token: str | None = None,
        group: Any = None,
        nonfinite: Literal["warn", "refuse"] = "warn",
        delta: bool | Literal["host"] = False,
        dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
        full_every: int = 20,
        keep: int = 3,
        _adapter: str | None = None,
    ) -> None:
        base = place_of_copy("delta", delta)
        if route not in (None, *(choices := [name for name, one in routes().items() if one.selectable])):
            raise ChangeoverError(f"route is {route!r}; give one of {choices}, or leave it out")
        if nonfinite not in ("warn", "refuse"):
            raise ChangeoverError(f'nonfinite is {nonfinite!r:.80}; give "warn" or "refuse"')
        if nonfinite == "refuse" and not verify:
            raise ChangeoverError('nonfinite="refuse" needs verify=True, since that is what reads the values')
        if base and not verify:
            raise ChangeoverError("delta= needs verify=True, since only checksums show what an engine holds")
        if route is not None and is_store(address):
            raise ChangeoverError("a store is a route of its own; leave out route=")
        if dtype is not None and not is_store(address):
            raise ChangeoverError(
                "dtype= is for a store, since other routes cast for each engine; leave it out"
            )
        policy = Policy(
            base=base,
            dtypes=list(rounding(dtype).items()),
            full_every=whole_number("full_every", full_every, 1, MAX_CHAIN),
            keep=whole_number("keep", keep, 1, 1 << 40),
            finite_only=nonfinite == "refuse",
        )
        if base and route not in (None, "network"):
            raise ChangeoverError(f"deltas can't go by the {route} route; leave out either route= or delta=")
        if route is not None:
            routes()[route].require()
        if staging_bytes is not None:
            staging_bytes = whole_number("staging_bytes", staging_bytes, 1024, 1 << 40)
        receivers, timeout = whole_number("receivers", receivers, 1, MAX_RANKS), seconds("timeout", timeout)
        rank, ranks = process_group(group) or (0, 1)
        source = open_source(model, hf_config, patterns("ignore", ignore), adapter=_adapter)
        place = (
            Store(str(address), timeout, _TIMEOUT)
            if is_store(address)
            else address_of(address, timeout, token)
        )
        waits = Waits(place.loop, f"trainer rank {rank}", _TIMEOUT)
        self._rank: TrainerRank | Publisher
        self._role: Coordinator | Participant | None = None
        if isinstance(place, Store):
            team = Team.of_trainer(waits, str(place), group, ranks)
            documents = {} if rank else documents_of(model, hf_config)
            self._rank = Publisher(source, place, team, waits, policy, documents)
        else:
            place.listen(rank)
            settings = Settings(rank, ranks, "delta" if base else route, staging_bytes, base)
            self._rank = TrainerRank(source, settings, place, waits)
            if rank == 0:
                membership = Membership(waits, ranks, receivers, str(place), place.fingerprint)
                self._role = Coordinator(waits, membership, bool(verify), nonfinite == "refuse")
            else:
                self._role = Participant(place, waits, Hello(PROTOCOL, "trainer", rank, ranks), lambda: None)
        self._pending = Pending()
        super().__init__(place, waits, self._rank)

    @overload
    def send(self, version: int | None = None, *, wait: Literal[True] = True) -> Report: ...

    @overload
    def send(self, version: int | None = None, *, wait: Literal[False]) -> Future[Report]: ...

    def send(self, version: int | None = None, *, wait: bool = True) -> Report | Future[Report]:
        """Sync, and return when every receiver has committed, or when the version is durable in a store.
        Collective over the process group, if any.

        `version` defaults to one more than the last, starting from 1. With `wait=False` it returns a Future
        as soon as the weights have been captured, and training may overwrite them. The next call waits for
        that sync, and raises its failure if nobody has looked at it.
        """
        version = checked_version(version)
        self._pending.settle()
        self._capture(always=not wait)
        if wait:
            return self._send(version, settled=False, patience=1)
        return self._pending.start(aside()(lambda: self._send(version, settled=True)))

    def close(self) -> None:
        try:
            self._pending.settle()
        finally:
            super().close()

    def _capture(self, *, always: bool) -> None:
        if always or self._rank.captures:
            with held(), self._turn():
                self._rank.capture()

    @property
    def _has_snapshot(self) -> bool:
        return self._rank.captures

    def _choose(self, replicas: Set[str]) -> None:
        """Have the next sends be for these alone."""
        if isinstance(self._role, Coordinator):
            self._role.membership.choose(replicas)

    def _expect(self, receivers: int) -> None:
        """Have the next send wait for this many, as the first does, and for no earlier replica."""
        if isinstance(self._role, Coordinator):
            self._role.membership.expect(receivers)

    def _send(self, version: int | None, *, settled: bool, patience: int = 2) -> Report:
        """`settled`: the caller has waited for the GPU, and nothing that it has queued since writes to the
        weights. So the sync needn't wait for an offload. `patience` is that of `held`: a link finishes its
        sync at a first Ctrl-C, since its engines would otherwise be left waiting in an update."""
        with held(), self._call(patience):
            self._rank.settled = settled or self._rank.captures
            if isinstance(self._rank, Publisher):
                finish = self._rank.publish(version, self._begin)
            elif isinstance(self._role, Coordinator):
                finish = self._role.sync(version, self._answering(self._rank.answer))
            else:
                assert self._role is not None
                finish = self._role.follow(Ready(version), self._answering(self._rank.answer), Finish)
            return self._report(finish.version, finish.planned, finish.written)
