"""What slime's actor calls, on every rank, in place of its own weight updaters."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import changeover
from changeover.frameworks.slime import private

_OPTIONS = ("timeout", "verify", "ignore", "frozen", "route", "in_flight", "staging_bytes", "nonfinite")
_DEFAULTS = {"timeout": 300, "in_flight": "abort"}  # slime's own updates abort requests too


def take_over(args: Any) -> None:
    _options(args)
    if (args.update_weight_mode, args.update_weight_transport) != ("full", "nccl"):
        raise changeover.UnsupportedError(
            "changeover can't stand in for slime's updates through the disk; leave out --update-weight-mode, "
            "--update-weight-transport and --release-train, or take changeover out of "
            "--custom-megatron-init-path"
        )
    private.replace_updaters(Updater)


def _options(args: Any) -> dict[str, Any]:
    given = getattr(args, "changeover", None) or {}
    if not isinstance(given, Mapping) or not given.keys() <= set(_OPTIONS):
        raise changeover.ChangeoverError(
            f"`changeover` in --custom-config-path is {given!r:.200}; give a mapping with any of "
            f"{', '.join(_OPTIONS)}"
        )
    return _DEFAULTS | dict(given)


class Updater:
    """slime itself puts the trainer and the engines to sleep, so this only syncs. The link uses none of
    slime's process groups, and outlives them."""

    def __init__(
        self,
        args: Any,
        model: Any,
        weights_getter: Callable[[], Mapping[str, torch.Tensor]],
        *,
        model_name: str,
        quantization_config: object = None,
    ) -> None:
        self.weight_version = 0
        self._options = _options(args)
        self._weights = private.Weights(args, model, weights_getter, model_name)
        self._link: Any = None
        self._engines: list[Any] = []
        self._linked: list[Any] | None = None
        self._offsets: Sequence[int] = ()
        self._metrics: dict[str, float] = {}

    def connect_rollout_engines(
        self,
        engines: Sequence[Any],
        lock: object,
        engine_gpu_offsets: Sequence[int] | None = None,
        **_: object,
    ) -> None:
        """Only notes them. Here the trainer's allocator may be paused, which slime lifts for an update."""
        self._engines, self._offsets = list(engines), engine_gpu_offsets or range(len(engines))

    def update_weights(self) -> None:
        if not self._engines:
            return
        if self._linked != self._engines:  # a replica that slime has restarted is another Ray actor
            self._connect()
        report = self._link.sync(self.weight_version + 1)
        self.weight_version, self._metrics = report.version, report.metrics()

    def pop_metrics(self) -> dict[str, float]:
        taken, self._metrics = self._metrics, {}
        return taken

    def _connect(self) -> None:
        """A colocated replica is driven by the trainer rank on its first GPU."""
        places = zip(self._engines, self._offsets, strict=True)
        own = [engine for engine, offset in places if offset % dist.get_world_size() == dist.get_rank()]
        urls = private.urls_of(own) or None
        if self._link is None:
            host = os.environ["MASTER_ADDR"].strip("[]")  # any engine may be on another host
            address = f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0"
            self._link = changeover.connect(self._weights.model, urls, address=address, **self._options)
        else:
            self._link.use(urls)
        self._linked = self._engines
