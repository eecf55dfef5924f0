"""From counted bytes to memory in each phase, and to times at given rates."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from changeover.cli.plan.traffic import Traffic
from changeover.cli.plan.trainers import Rank
from changeover.errors import ChangeoverError
from changeover.plan.feeds import MAX_PEERS
from changeover.plan.schedule import GPU_RING_BYTES, default_budget

_PEER_BYTES = 32 << 20
"""An estimate of NCCL's buffers: its default of 4 MiB, for four channels in each direction."""


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    """Bytes, and bytes a second in each direction."""

    gpus: int
    gpus_per_host: int
    gpu_memory: int
    reserve: int
    copy: float
    nvlink: float
    network: float
    pcie: float


class Memory(msgspec.Struct, kw_only=True):
    """Bytes on the fullest GPU, without the reserve."""

    phases: dict[str, int]
    engine_weights: int
    kv_cache: int
    kv_tokens: int | None
    """None if no layer keeps anything for each token."""
    gpu_memory_utilization: float
    leave_free: float
    keeping_parameters: tuple[float, float] | None
    """The same two shares, if the trainer's parameters are to stay on the GPU. None if they can't."""
    pinned_per_host: int


class Link(msgspec.Struct):
    name: str
    bytes: int
    seconds: float


class Times(msgspec.Struct, kw_only=True):
    """Estimates, in seconds."""

    sync: float
    gather_and_broadcast: float
    offload_and_reload: float


class Outcome(msgspec.Struct, kw_only=True):
    model: str
    tensors: int
    model_bytes: int
    replicas: int
    hardware: Hardware
    sent: list[int]
    received: list[int]
    links: list[Link]
    """The busiest of each kind, the slowest first."""
    network_bytes: int
    network_lower_bound: int
    network_peers: int
    network_memory: int
    """An estimate of what rings and NCCL keep on a GPU. It comes out of the reserve."""
    memory: Memory
    estimated_seconds: Times


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e8 else f"{nbytes / 1e6:,.1f} MB"


def memory_of(
    trainers: Sequence[Rank], engine: Sequence[int], sequence_bytes: int, context: int, hardware: Hardware
) -> Memory:
    """`engine` has the bytes of each rank of a replica. A sequence has `context` tokens."""
    weights, usable = max(engine), hardware.gpu_memory - hardware.reserve
    both = max(rank.weights + engine[number % len(engine)] for number, rank in enumerate(trainers))
    room = f"a GPU has {gigabytes(hardware.gpu_memory)}, less the --reserve of {gigabytes(hardware.reserve)}"
    # Engines take the share in hundredths.
    share = math.floor(100 * usable / hardware.gpu_memory) / 100
    if weights >= share * hardware.gpu_memory:
        raise ChangeoverError(
            f"The engine's weights take {gigabytes(weights)} on each GPU, and {room}. Raise the engine's "
            "tp, or use larger GPUs."
        )
    if both > usable:
        raise ChangeoverError(
            f"During a sync the trainer's and the engine's weights take {gigabytes(both)} on one GPU, and "
            f"{room}. Spread either over more GPUs."
        )
    cache, per_host = int(share * hardware.gpu_memory) - weights, hardware.gpus_per_host
    kept = [rank.weights + rank.optimizer for rank in trainers]
    phases = {
        "train": max(rank.weights + rank.gradients + rank.optimizer for rank in trainers),
        "offload": max(rank.weights for rank in trainers),
        "sync": both,
        "offload_weights": weights,
        "rollout": weights + cache,
        "sleep": 0,
    }
    lower = math.floor(100 * (usable - phases["offload"]) / hardware.gpu_memory) / 100

    def free(share: float) -> float:
        """The other half of the reserve is taken even while the engine sleeps."""
        return min(math.ceil(100 * share + 50 * hardware.reserve / hardware.gpu_memory) / 100, 1)

    return Memory(
        phases=phases,
        engine_weights=weights,
        kv_cache=cache,
        kv_tokens=cache * context // sequence_bytes if sequence_bytes else None,
        gpu_memory_utilization=share,
        leave_free=free(share),
        keeping_parameters=(lower, free(lower)) if lower * hardware.gpu_memory > weights else None,
        pinned_per_host=max(sum(kept[start : start + per_host]) for start in range(0, len(kept), per_host)),
    )


def network_needs(traffic: Traffic, per_host: int) -> tuple[int, int]:
    """The most NCCL peers that a rank has, and the bytes that they and its rings take."""
    host = np.arange(len(traffic.matrix)) // per_host
    crossing = traffic.matrix * (host[:, None] != host)
    both_ways = crossing + crossing.T
    peers = int(np.count_nonzero(both_ways, axis=1).max())
    if peers > MAX_PEERS:
        peers = int(np.count_nonzero(traffic.across + traffic.across.T, axis=1).max())
    rings = default_budget(int(both_ways.sum(1).max()), GPU_RING_BYTES) if peers else 0
    return peers, rings + peers * _PEER_BYTES


def links_of(traffic: Traffic, hardware: Hardware) -> list[Link]:
    matrix, across = traffic.matrix, traffic.across
    host = np.arange(len(matrix)) // hardware.gpus_per_host
    inside = matrix * (host[:, None] == host)
    np.fill_diagonal(inside, 0)
    kinds = (
        ("network, out of host", across.sum(1), hardware.network),
        ("network, into host", across.sum(0), hardware.network),
        ("NVLink, out of GPU", inside.sum(1), hardware.nvlink),
        ("NVLink, into GPU", inside.sum(0), hardware.nvlink),
        ("memory of GPU", matrix.sum(0), hardware.copy),
    )
    links = [
        Link(f"{name} {loads.argmax()}", int(loads.max()), float(loads.max() / rate))
        for name, loads, rate in kinds
    ]
    return sorted((link for link in links if link.bytes), key=lambda link: -link.seconds)


def times_of(traffic: Traffic, trainers: Sequence[Rank], model_bytes: int, hardware: Hardware) -> Times:
    """Gathering is at its best: each byte enters a host once and a GPU once, is packed, and is loaded."""
    gathered = max(model_bytes - min(rank.weights for rank in trainers), 0)
    collectives = max(
        traffic.absent / hardware.network, gathered / hardware.nvlink if len(trainers) > 1 else 0
    )
    return Times(
        sync=links_of(traffic, hardware)[0].seconds,
        gather_and_broadcast=collectives + float(model_bytes + traffic.matrix.sum(0).max()) / hardware.copy,
        offload_and_reload=2 * max(rank.weights + rank.optimizer for rank in trainers) / hardware.pcie,
    )
