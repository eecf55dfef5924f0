"""Run the planner for every engine rank, and count the bytes between each pair of GPUs."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from changeover.layout.boxes import Box
from changeover.layout.records import Layout
from changeover.plan.manifest import Manifest
from changeover.plan.planner import Distance, choose, choose_remote, divide, wanted_pieces


class Traffic(NamedTuple):
    matrix: np.ndarray
    """Bytes from each trainer rank (rows) to each engine rank. Ranks of one number share a GPU."""
    across: np.ndarray
    """Bytes on the network from each host (rows) to each other. What its ranks share crosses once."""
    bound: int
    """No plan can put less on its busiest host's network: the most that one host needs and doesn't hold, or
    holds alone while another needs it."""
    absent: int
    """The most of the whole model that one host doesn't hold."""


def measure(
    manifest: Manifest,
    layout_of: Callable[[int], Layout],
    tp: int,
    gpus: int,
    per_host: int,
    advance: Callable[[], None],
) -> Traffic:
    """Engine ranks are in replicas of `tp`, so each layout is traced and divided once."""
    matrix = np.zeros((gpus, gpus), dtype=np.int64)
    parts: dict[tuple[str, Box], tuple[int, frozenset[int], int]] = {}
    """Of each distinct part: its bytes, the hosts that hold it, and a bit for each rank that needs it."""
    hosts: dict[tuple[int, ...], frozenset[int]] = {}
    count = -(-gpus // per_host)
    remote = [choose_remote(manifest, range(h * per_host, (h + 1) * per_host), h) for h in range(count)]
    spread: dict[tuple[str, Box], set[Box]] = defaultdict(set)
    """The parts of each box that several hosts hold."""
    for rank in range(tp):
        fixed, replicated = divide(manifest, wanted_pieces(manifest, layout_of(rank)))
        unavoidable: Counter[int] = Counter()
        for part in fixed:
            unavoidable[part.replicas[0][0]] += part.nbytes
        for part in fixed + replicated:
            holders = tuple([holder // per_host for holder, _ in part.replicas])
            _, _, takers = parts.get(key := (part.piece.tensor, part.box), (0, 0, 0))
            parts[key] = (
                part.nbytes,
                hosts.get(holders) or hosts.setdefault(holders, frozenset(holders)),
                takers | 1 << rank,
            )
            if len(hosts[holders]) > 1:
                spread[part.piece.tensor, part.replicas[0][1].box].add(part.box)
        for reader in range(rank, gpus, tp):
            far = [(other != reader) + (other // per_host != reader // per_host) for other in range(gpus)]
            load = unavoidable.copy()
            deque(choose(replicated, _by_rank(far), reader, load, remote[reader // per_host]), maxlen=0)
            matrix[list(load), reader] = list(load.values())
            advance()

    kinds: Counter[tuple[frozenset[int], int]] = Counter()
    for nbytes, held_on, takers in parts.values():
        kinds[held_on, takers] += nbytes
    across = np.zeros((count, count), dtype=np.int64)
    here = [
        sum({1 << gpu % tp for gpu in range(h * per_host, min((h + 1) * per_host, gpus))})
        for h in range(count)
    ]
    needs, gives, lacks = [0] * count, [0] * count, [0] * count
    for (held_on, takers), nbytes in kinds.items():
        wanting = [host for host in range(count) if host not in held_on and here[host] & takers]
        for host in wanting:
            needs[host] += nbytes
        for host in set(range(count)) - held_on:
            lacks[host] += nbytes
        if wanting and len(held_on) == 1:
            gives[min(held_on)] += nbytes
            across[min(held_on), wanting] += nbytes
    for key, boxes in spread.items():
        found = [parts[key[0], box] for box in boxes]
        for host in (host for host in range(count) if key in remote[host]):
            wanted = sum(nbytes for nbytes, _, takers in found if here[host] & takers)
            across[remote[host][key][0] // per_host, host] += wanted
    return Traffic(matrix, across, max(needs + gives), max(lacks))


def _by_rank(distances: list[int]) -> Distance:
    return lambda rank, source, target: distances[rank]


def by_host(matrix: np.ndarray, per_host: int) -> np.ndarray:
    starts = np.arange(0, len(matrix), per_host)
    return np.add.reduceat(np.add.reduceat(matrix, starts, axis=0), starts, axis=1)
