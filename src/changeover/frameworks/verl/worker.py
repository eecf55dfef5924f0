"""In each of verl's training processes. The driver calls these functions on all of them at once."""

import dataclasses
from concurrent.futures import Future
from functools import partial
from typing import Any

from changeover.background import Background
from changeover.engines.connect import connect
from changeover.frameworks.verl import private
from changeover.frameworks.verl.offload import OnDemand, Parts
from changeover.frameworks.verl.releases import HOOKS
from changeover.frameworks.verl.settings import SPELLINGS, Settings
from changeover.frameworks.verl.vllm import ThroughRay
from changeover.memory.room import Room
from changeover.sync.endpoint import process_group
from changeover.sync.link import Link
from changeover.sync.report import Report
from changeover.sync.rollout import Rollout
from changeover.sync.wording import ROLLOUT_TIMEOUT, worded

_worded = partial(worded, SPELLINGS, {f", or raise {ROLLOUT_TIMEOUT}": ""})


class Worker:
    def __init__(self, process: Any, settings: Settings, follows: bool) -> None:
        self._settings, options = settings, settings.options
        self._actor, others = private.trainers_in(process)
        ours = options.offload == "changeover"
        room = None if options.leave_free is None else Room(options.leave_free)
        self._parts = Parts(self._actor, options.timeout, room, ours=ours, waits_for_sync=follows)
        self._others = [Parts(other, options.timeout, room, ours=ours) for other in others]
        self._links: dict[str, Link] = {}
        self._hands_over: dict[str, OnDemand] = {}
        self._atomic: dict[str, list[tuple[str, Any]]] = {}
        """For each atomic link, the URLs and Ray actors of this rank's servers."""
        self._pending: dict[str, Future[Report]] = {}
        self._rollout: tuple[Rollout, Report, int] | None = None
        """The one that we are in, its report, and how many of its phases have been reported."""

    def link(
        self, name: str, servers: list[tuple[int, str, Any]], colocated: bool, address: str | None
    ) -> None:
        if (pending := self._pending.pop(name, None)) is not None:
            pending.result()
        if (old := self._links.pop(name, None)) is not None:
            old.close()
        if not servers:
            return
        settings, options, (rank, _) = self._settings, self._settings.options, process_group() or (0, 1)
        engines = [self._engine(url, server) for holder, url, server in servers if holder == rank]
        if atomic := not colocated and options.atomic:
            self._atomic[name] = [(url, server) for holder, url, server in servers if holder == rank]
        if colocated and settings.sleeps:
            self._hands_over[name] = OnDemand(self._actor.model, self._parts, self._others, options.timeout)
        delta = not colocated and options.delta
        self._links[name] = connect(
            self._actor.model,
            engines or None,
            offload=self._hands_over.get(name),
            timeout=options.timeout,
            atomic=atomic,
            delta=delta,
            # verl's clients go on with an aborted request, and so know which step made which tokens.
            in_flight="abort" if atomic else "drain",
            verify=options.verify,
            nonfinite=options.nonfinite,
            ignore=options.ignore,
            frozen=options.frozen,
            # A mapping would keep the memory that verl's functions free.
            route=options.route or ("staged" if self._parts.moved_by_verl and not delta else None),
            hf_config=self._actor.hf_config,
            address=address,
            staging_bytes=settings.staging_bytes,
            adapter=settings.adapter,
        )

    def update(self, name: str, step: int | None) -> dict[str, float]:
        if name in self._hands_over:
            rollout = self._links[name].rollout(version=step)
            report = rollout.__enter__()
            self._rollout = rollout, report, len(report.phases)
        else:
            self._parts.before_sync()
            report = self._send(name, step) if name in self._atomic else self._links[name].sync(step)
            self._parts.after_sync()
        private.after_sync()
        metrics = report.metrics("") | {"overlapped": float(self._parts.lingering)}
        for other in self._others:
            for key, seconds in other.take_seconds().items():
                metrics[f"seconds/others/{key}"] = metrics.get(f"seconds/others/{key}", 0) + seconds
        return metrics | {f"seconds/actor/{key}": value for key, value in self._parts.take_seconds().items()}

    def finish(self) -> None:
        if self._parts.lingering:
            self._parts.after_sync()

    def leave(self) -> dict[str, float]:
        if self._rollout is None:
            return {}
        (rollout, report, reported), self._rollout = self._rollout, None
        rollout.__exit__(None, None, None)
        resident = {phase.name: phase.resident_bytes for phase in report.phases}
        for offloader in self._hands_over.values():
            offloader.engine_bytes = max(offloader.engine_bytes, resident["wait"] - resident["sleep"])
        late = dataclasses.replace(report, phases=report.phases[reported:]).metrics("")
        return {key: value for key, value in late.items() if key.startswith(("seconds/", "resident_bytes/"))}

    def _send(self, name: str, step: int | None) -> Report:
        """In the background, and so with the last sync's report. A link's first is waited for, since its
        engines may have any weights."""
        link, before = self._links[name], self._pending.get(name)
        future = link.sync(step, wait=False)
        report = before and before.result()

        def stamp() -> Report:
            done = future.result()
            servers = [
                server
                for url, server in self._atomic[name]
                if not any(one.endswith(url) for one in done.behind)
            ]
            private.stamp(servers, done.version, self._settings.options.timeout)
            return done

        self._pending[name] = Background(stamp)
        return report or self._pending[name].result()

    def _engine(self, url: str, server: Any) -> Any:
        if self._settings.engine == "sglang":
            return url
        return ThroughRay(server, url)


def start(process: Any, settings: Settings, follows: bool) -> None:
    if not hasattr(process, "_changeover"):
        HOOKS.require()
        process._changeover = Worker(process, settings, follows)


@_worded()
def link(process: Any, *args: Any) -> None:
    process._changeover.link(*args)


@_worded()
def update(process: Any, name: str, step: int | None) -> dict[str, float]:
    worker: Worker = process._changeover
    return worker.update(name, step)


@_worded()
def finish(process: Any) -> None:
    process._changeover.finish()


@_worded()
def leave(process: Any) -> dict[str, float]:
    worker: Worker = process._changeover
    return worker.leave()
