"""Reserve a cluster's GPUs, or its cores, and start an actor for each trainer rank and each engine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from changeover.errors import ChangeoverError, TimedOutError, describe
from changeover.frameworks.ray.actors import Actor, Holder


@dataclass(frozen=True)
class Placement:
    """A trainer rank sees only its own GPU, and an engine only its replica's."""

    device: str
    trainers: list[Actor]
    engines: list[Actor]


@contextlib.contextmanager
def cluster(address: str) -> Iterator[None]:
    """Join one that is running. Starting Ray is left to the user, since it reaches out to cloud services."""
    if address.strip().lower() in ("", "local"):
        raise ChangeoverError(
            f"--ray {address!r} would start Ray. Give a running cluster's address, or auto."
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise ChangeoverError(
            f"Can't join Ray at {address} ({describe(error)}). Run this on one of the cluster's nodes."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def placed(ranks: int, tp: int, separate: int, device: str | None, timeout: float) -> Iterator[Placement]:
    """`separate` engines get GPUs of their own. With none, each `tp` trainer ranks share theirs with one."""
    if not separate and ranks % tp:
        raise ChangeoverError(
            f"Engines with tp={tp} can't share the GPUs of {ranks} trainer ranks evenly. Make the trainer's "
            "ranks a multiple of tp, or give the engines GPUs of their own."
        )
    have = ray.cluster_resources()
    device = device or ("cuda" if have.get("GPU") else "cpu")
    kind, unit = ("GPU", "num_gpus") if device == "cuda" else ("CPU", "num_cpus")
    # A bundle lies on one node.
    sizes = [1] * ranks + [tp] * separate if separate else [tp] * (ranks // tp)
    if sum(sizes) > have.get(kind, 0):
        raise ChangeoverError(
            f"The job needs {sum(sizes)} {kind}s, and the Ray cluster has {have.get(kind, 0):g}. Add nodes, "
            "or use fewer ranks."
        )
    group = placement_group([{kind: size} for size in sizes], strategy="PACK")

    def start(name: str, bundle: int, share: int, threads: int) -> Actor:
        where = PlacementGroupSchedulingStrategy(group, bundle)
        options = {"num_cpus": 0, unit: share, "max_concurrency": threads, "scheduling_strategy": where}
        return Actor(name, ray.remote(Holder).options(**options).remote(os.getcwd()))

    try:
        if not group.wait(timeout):
            raise TimedOutError(
                f"Ray found no room in {timeout:g} s for {sum(sizes)} {kind}s, with each engine's {tp} on "
                "one node. See `ray status`, and end other jobs or raise --timeout."
            )
        trainers = [start(f"Trainer rank {n}", n if separate else n // tp, 1, 2) for n in range(ranks)]
        engines = [
            start(f"Engine {n}", ranks + n if separate else n, tp if separate else 0, 1)
            for n in range(separate or ranks // tp)
        ]
        asked = [(actor, actor.handle.whereabouts.remote()) for actor in trainers + engines]
        for number, (actor, future) in enumerate(asked):
            actor.ip, gpus = actor.result(future, timeout)
            if number >= ranks and not separate:
                gpus = [one.gpus for one in trainers[(number - ranks) * tp :][:tp] if one.gpus]
            actor.gpus = actor.result(actor.handle.see.remote(gpus), timeout)
        yield Placement(device, trainers, engines)
    finally:
        remove_placement_group(group)  # which ends its actors
