"""The LoRA adapters that links send to one engine rank.

A version first lands in an Inbox, and is verified there. Only when every rank has it does the Gate have them
load it. If one of them then fails, all go back to the version before.
"""

from dataclasses import dataclass
from functools import partial

from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.inbox import Inbox
from changeover.engines.base.messages import LinkConfig
from changeover.engines.base.rearranged import rearranged_by
from changeover.engines.base.slots import Lora, Slots
from changeover.errors import ChangeoverError, UnsupportedError
from changeover.sync.receiver import Receiver

MAX_LORAS = 256


@dataclass
class _Link:
    config: LinkConfig
    inbox: Inbox
    receiver: Receiver


class Loras:
    """Each name has a Receiver of its own, so that links which take turns keep their plans."""

    def __init__(self, adapter: EngineAdapter) -> None:
        self._adapter = adapter
        self._slots: Slots | None = None
        self._links: dict[str, _Link] = {}
        self._served: dict[str, tuple[int, Lora]] = {}
        self._landed: tuple[int, Lora] | None = None
        self._before: tuple[int, Lora] | None = None

    @property
    def slots(self) -> Slots:
        if self._slots is None:
            self._slots = self._adapter.slots()
        return self._slots

    def version(self, name: str) -> int:
        return self._served[name][0] if name in self._served else 0

    def check(self, name: str) -> None:
        self.slots.check(name)
        if len({name, *self._served, *self._links}) > MAX_LORAS:
            raise UnsupportedError(
                f"The engine has been sent {MAX_LORAS} adapters, which is the most that it keeps. Use one of "
                "their names again, or restart it."
            )

    def attach(self, config: LinkConfig) -> _Link:
        if (link := self._links.get(config.lora)) is not None and link.config != config:
            self.detach(link.config)
        if config.lora not in self._links:
            inbox = Inbox(self.slots, partial(rearranged_by, self._adapter))
            receiver = Receiver(
                inbox,
                config.address,
                timeout=config.timeout,
                replica=config.replica + self._adapter.group,
                replica_size=self._adapter.group_size,
                token=config.token,
            )
            self._links[config.lora] = _Link(config, inbox, receiver)
        return self._links[config.lora]

    def detach(self, config: LinkConfig) -> None:
        """The adapter stays."""
        if (link := self._links.get(config.lora)) is not None and link.config == config:
            self._links.pop(config.lora).receiver.close()

    def receive(self, config: LinkConfig) -> None:
        link, self._landed = self.attach(config), None
        self._landed = link.receiver.receive().version, link.inbox.take()

    def load(self, name: str) -> None:
        landed, self._landed, self._before = self._landed, None, self._served.get(name)
        if landed is None:
            raise ChangeoverError("No version of the adapter is waiting to be loaded. Sync again.")
        self.slots.load(name, landed[1])
        self._served[name] = landed

    def undo(self, name: str) -> None:
        """Straight after a `load`, whether that failed or not."""
        self._served.pop(name, None)
        if self._before is None:
            self.slots.unload(name)
        else:
            self.slots.load(name, self._before[1])
            self._served[name] = self._before
