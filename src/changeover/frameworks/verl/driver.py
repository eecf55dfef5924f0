"""In verl's driver: its requests to update and to sleep the replicas become calls on the workers' links."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from changeover.control.address import join
from changeover.frameworks.verl import private, worker
from changeover.frameworks.verl.settings import Settings, read


@contextmanager
def taken_over(trainer: Any) -> Iterator[None]:
    """Around a trainer's start."""
    settings, metrics = read(trainer.config), dict[str, float]()
    follows = private.syncs_after_each_update(trainer)

    def take_metrics() -> dict[str, float]:
        taken = dict(metrics)
        metrics.clear()
        return taken

    private.add_metrics(trainer, take_metrics)
    with private.setting_up(trainer, lambda fleet: Manager(fleet, settings, follows, metrics)):
        yield


class Manager:
    """Stands in for one of verl's managers, to which it leaves everything else."""

    def __init__(
        self, fleet: private.Fleet, settings: Settings, follows: bool, metrics: dict[str, float]
    ) -> None:
        """`follows`: a sync is the next thing after each update of the actor."""
        self._fleet, self._metrics = fleet, metrics
        self._atomic = bool(settings.options.atomic) and not fleet.colocated
        self._name = "colocated" if fleet.colocated else "separate"
        self._linked: list[str] = []
        self._in_rollout = False
        self._finishing: Callable[[], object] = list
        fleet.on_workers(worker.start, settings, follows)
        self._link()  # now, so that the engines' first sleep keeps what no sync rewrites

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fleet.stock, name)

    def update_weights(self, global_steps: int | None = None) -> dict[str, float]:
        fleet = self._fleet
        self._leave()
        if not self._link():
            return {}
        with ExitStack() as stack:
            if not fleet.colocated and not self._atomic:
                fleet.pause()
                stack.callback(fleet.resume)  # after a failure they serve the old version, or refuse requests
            self._record(fleet.on_workers(worker.update, self._name, global_steps))
            self._in_rollout = fleet.colocated
            if global_steps is not None and not self._atomic:  # or the workers do, once it is applied
                fleet.stamp(global_steps)
        if fleet.colocated:
            self._finishing = fleet.begin_on_workers(worker.finish)
        return {}

    def sleep_replicas(self) -> None:
        if self._in_rollout:
            self._leave()
        else:
            self._fleet.sleep()

    def _leave(self) -> None:
        if self._in_rollout:
            self._in_rollout = False
            self._finishing()
            self._record(self._fleet.on_workers(worker.leave))

    def _link(self) -> bool:
        """Connects again if verl has added or removed replicas. False if there are none."""
        fleet = self._fleet
        servers = fleet.servers()
        if (urls := [url for _, url, _ in servers]) != self._linked:
            hosts = fleet.hosts()
            address = join(hosts[0].strip("[]"), 0) if len(set(hosts)) > 1 else None
            fleet.on_workers(worker.link, self._name, servers, fleet.colocated, address)
            self._linked = urls
        return bool(servers)

    def _record(self, ranks: list[dict[str, float]]) -> None:
        """The slowest and the fullest rank's. A job may have both kinds of replica."""
        prefix = "changeover/" if self._fleet.colocated else "changeover/separate/"
        for name in {name for found in ranks for name in found}:
            self._metrics[prefix + name] = max(found.get(name, 0) for found in ranks)
