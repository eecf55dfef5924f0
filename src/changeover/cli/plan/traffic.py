"""Run the planner for every engine rank, and count the bytes between each pair of GPUs."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from changeover.layout.boxes import Box
from changeover.layout.records import Layout
from changeover.plan.manifest import Manifest
from changeover.plan.planner import RemoteChooser, divide, wanted_pieces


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


class _Group:
    """The trainer ranks that hold the same box."""

    def __init__(self, ranks: tuple[int, ...], per_host: int) -> None:
        self._ranks, self._per_host = ranks, per_host
        self._positions: dict[int, list[int]] = defaultdict(list)
        for position, rank in enumerate(ranks):
            self._positions[rank // per_host].append(position)
        self.hosts = frozenset(self._positions)

    def nearest(self, reader: int) -> list[int]:
        """The one on the reader's GPU, or else those on its host, in the order in which it breaks ties."""
        here = self._positions.get(reader // self._per_host, ())
        ranks = [self._ranks[n] for n in sorted(here, key=lambda n: (n - reader) % len(self._ranks))]
        return [reader] if reader in ranks else ranks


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
    count, chooser = -(-gpus // per_host), RemoteChooser(manifest)
    remote = [chooser.choose(range(h * per_host, (h + 1) * per_host), h) for h in range(count)]
    groups: dict[tuple[int, ...], _Group] = {}
    spread: dict[tuple[str, Box], set[Box]] = defaultdict(set)
    """The parts of each box that several hosts hold."""
    for rank in range(tp):
        unavoidable, choices = [0] * gpus, []
        for piece, box, nbytes, replicas in divide(manifest, wanted_pieces(manifest, layout_of(rank))):
            holders, held = tuple([holder for holder, _ in replicas]), (piece.tensor, replicas[0][1].box)
            group = groups.get(holders) or groups.setdefault(holders, _Group(holders, per_host))
            _, _, takers = parts.get(key := (piece.tensor, box), (0, 0, 0))
            parts[key] = nbytes, group.hosts, takers | 1 << rank
            if len(group.hosts) > 1:
                spread[held].add(box)
            if len(holders) > 1:
                choices.append((held, group, nbytes))
            else:
                unavoidable[holders[0]] += nbytes
        # The planner's `sources_of`, with the nearest replicas found once for a group and not for each part.
        shared = {group for _, group, _ in choices}
        for reader in range(rank, gpus, tp):
            load, near = unavoidable.copy(), {group: group.nearest(reader) for group in shared}
            asked, load_of = remote[reader // per_host], load.__getitem__
            for held, group, nbytes in choices:
                load[min(ranks, key=load_of) if (ranks := near[group]) else asked[held][0]] += nbytes
            matrix[:, reader] = load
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


def by_host(matrix: np.ndarray, per_host: int) -> np.ndarray:
    starts = np.arange(0, len(matrix), per_host)
    return np.add.reduceat(np.add.reduceat(matrix, starts, axis=0), starts, axis=1)
