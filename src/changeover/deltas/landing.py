"""Where an engine rank puts the deltas that arrive."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from changeover.deltas.coding import tensor_of
from changeover.deltas.page import Targets, decode
from changeover.memory.devices import Devices
from changeover.plan.copies import Copy


class DeltaLanding(ABC):
    """A step calls `begin`. Then each page gets its patches, the parts that come whole, and `read_back`.
    Parts that turn out wrong come whole after that, and their page is read back again."""

    def bind(self, addresses: np.ndarray) -> None:  # noqa: B027
        """Where the engine's buffers are."""

    @abstractmethod
    def begin(self, pages: Sequence[Targets]) -> list[np.ndarray]:
        """The checksum of what each part holds."""

    @abstractmethod
    def patch(self, page: Targets, data: bytes) -> None: ...

    @abstractmethod
    def replace(self, page: Targets, number: int, data: bytes) -> None: ...

    @abstractmethod
    def read_back(self, page: Targets) -> None:
        """With all that has arrived. A GPU may do it while the next page arrives."""

    @abstractmethod
    def checksums(self, page: Targets) -> np.ndarray:
        """What the last `read_back` found."""

    @abstractmethod
    def suspects(self, page: Targets) -> list[Copy]:
        """After `checksums`: the parts that may have a NaN or an infinity."""


class InPlace(DeltaLanding):
    """Straight into the engine's weights, which are their own base.

    They usually hold what the last step left, and reading them to make sure would double the work. If they
    don't, the read-back shows it and the part comes whole. From then on they are read first, until they have
    once been found as they were left.
    """

    def __init__(self, devices: Devices, timeout: float) -> None:
        self._devices, self._timeout = devices, timeout
        self._left: dict[Targets, np.ndarray] = {}
        self._trusted: set[Targets] = set()
        self._checked: set[Targets] = set()

    def bind(self, addresses: np.ndarray) -> None:
        self._addresses = addresses

    def begin(self, pages: Sequence[Targets]) -> list[np.ndarray]:
        for page in pages:
            if page not in self._trusted:
                before = self._left.get(page)
                self._left[page] = page.read_back(self._addresses, self._devices, self._timeout)
                if before is None or np.array_equal(before, self._left[page]):
                    self._trusted.add(page)
        self._checked.clear()
        return [self._left[page] for page in pages]

    def patch(self, page: Targets, data: bytes) -> None:
        page.add(self._addresses, *decode(data, page.elements, page.unit, page.device))

    def replace(self, page: Targets, number: int, data: bytes) -> None:
        page.write_whole(self._addresses, number, tensor_of(data))

    def read_back(self, page: Targets) -> None:
        if page in self._checked:
            self._trusted.discard(page)
        self._checked.add(page)
        page.start_checksums(self._addresses)

    def checksums(self, page: Targets) -> np.ndarray:
        self._devices.wait(self._timeout)
        self._left[page] = page.checksums()
        return self._left[page]

    def suspects(self, page: Targets) -> list[Copy]:
        return page.suspects
