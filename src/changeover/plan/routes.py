"""Choose how bytes travel between two devices. The transports say which routes there are."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from changeover.layout.records import Record
from changeover.plan.stream import Aligned, Medium

HOST = "cpu"
PCIE_COST = 3
"""No route between a GPU and host memory is cheaper than this."""


class Path(NamedTuple):
    """From a trainer rank's buffer to an engine rank's. Devices are GPU UUIDs, or HOST."""

    source: str
    target: str
    local: bool
    """Both ranks are on one host."""
    mappable: bool
    """The engine rank can map memory that the trainer rank allocates beside the source."""
    shareable: bool
    """The buffer itself can be mapped, and needs nothing done to it by the trainer rank."""
    relayable: bool
    """A trainer rank on the target's GPU can get the bytes over NCCL, and share them with the engine rank."""


class Route(NamedTuple):
    name: str
    cost: int
    """Of the routes that serve a path, the cheapest is taken, unless the user asks for another."""
    serves: Callable[[Path], bool]
    selectable: bool = False
    """Users may ask for it, with `route=`."""
    in_place: bool = False
    """The engine reads the trainer's own tensors."""
    fed: bool = False
    """Its bytes travel over torch.distributed, to a gateway on the reader's host."""
    maps: bool = True
    """The engine maps memory of the trainer rank's."""
    require: Callable[[], object] = lambda: None
    """Raises if this process lacks a package that the route needs."""


class Lane(Record, frozen=True):
    """All that goes by one route from one device of a trainer rank to one device of an engine rank."""

    reader: int
    number: int
    """Its position among its reader's lanes."""
    rank: int
    route: str
    source_device: str
    target_device: str
    nbytes: Aligned

    @property
    def medium(self) -> Medium:
        return "host" if self.source_device == self.target_device == HOST else "gpu"


def choose_route(routes: Iterable[Route], path: Path, asked: str | None) -> Route:
    return min((route for route in routes if route.serves(path)), key=lambda r: (r.name != asked, r.cost))


def distance(route: Route, path: Path) -> int:
    """By which to choose among the replicas of a shard. Lower is nearer."""
    crosses_pcie = (path.source == HOST) != (path.target == HOST)
    return 2 * max(route.cost, PCIE_COST * crosses_pcie) + (path.source != path.target)
