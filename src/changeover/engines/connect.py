"""`connect`: link a trainer to whichever engine the user has."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

from changeover.engines.base.messages import InFlight
from changeover.engines.base.replicas import Replicas
from changeover.engines.dispatch import adapt
from changeover.sync.link import Link
from changeover.sync.offloader import TrainerOffloader


def connect(
    model: Any,
    engine: Any,
    *,
    optimizer: Any = None,
    offload: Iterable[Any] | TrainerOffloader | None = None,
    timeout: float = 60,
    verify: bool = True,
    ignore: Sequence[str] = (),
    route: str | None = None,
    frozen: Sequence[str] = (),
    in_flight: InFlight = "drain",
    keep_cache: bool = False,
    hf_config: Any = None,
    address: str | None = None,
    token: str | None = None,
    staging_bytes: int | None = None,
    group: Any = None,
    nonfinite: Literal["warn", "refuse"] = "warn",
    leave_free: float | None = None,
    atomic: bool | Literal["host"] = False,
    delta: bool | Literal["host"] = False,
    adapter: str | None = None,
) -> Link:
    """Link a trainer's `model` to its engines. Nothing moves until the first sync or rollout.

    With a process group initialised this is collective: each rank passes an engine that it holds, or None.
    Each engine is a replica of its own. `model`, `timeout`, `verify`, `nonfinite`, `ignore`, `route`,
    `hf_config`, `staging_bytes` and `delta` are those of `Sender`. For SGLang and vLLM, `frozen` is that of
    `Receiver`, `in_flight` says what a sync does to running requests, and `keep_cache` lets prefixes that an
    older version computed be reused.

    With `atomic`, which is that of `Receiver`, an engine serves while a version arrives, and pauses only to
    apply it. A failed sync leaves it on the version that it had, and `link.rollback()` goes back by one.

    With `adapter`, the link sends only a LoRA adapter, which the engines serve under that name on the base
    that they have. It is the model's adapter of that name, or else its only one. Each has its own link.

    `group` is the process group of the trainer's ranks, by default the whole job's. Other ranks make no call.
    `timeout` also limits each wait for an engine, whatever the engine was built with.

    On several hosts, give rank 0 an `address` of its own host, such as "tcp://10.0.0.1:0"; port 0 takes a
    free one. The other ranks and the engines are told it, and the `token`, which is made up if there is none.
    A token in CHANGEOVER_TOKEN is told to nobody: each process reads its own.

    Give `optimizer`, the model's, or `offload`, and each rollout hands the GPU's memory over. `offload` lists
    the other models and optimizers that must leave the GPU; it may be empty. With `leave_free`, in bytes or
    as a share of the GPU, only as much leaves as it takes to have that much free for the engine, and it comes
    back while training already runs.
    """
    return Link(
        model,
        engine,
        partial(
            adapt,
            timeout=timeout,
            in_flight=in_flight,
            keep_cache=keep_cache,
            frozen=frozen,
            atomic=atomic,
            adapter=adapter,
        ),
        Replicas,
        atomic=bool(atomic),
        optimizer=optimizer,
        offload=offload,
        timeout=timeout,
        address=address,
        token=token,
        group=group,
        leave_free=leave_free,
        verify=verify,
        nonfinite=nonfinite,
        ignore=ignore,
        route=route,
        hf_config=hf_config,
        staging_bytes=staging_bytes,
        delta=delta,
        _adapter=adapter,
    )
