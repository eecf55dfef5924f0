"""The ways of syncing that the bench times. benchmarks/ adds other projects' to these."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from changeover.cli.bench.job import Job
from changeover.cli.bench.models import Engine, Trainer
from changeover.sync.receiver import Receiver
from changeover.sync.sender import Sender

Step = Callable[[], object]
TIMEOUT = 300


class Method(Protocol):
    @property
    def name(self) -> str: ...

    def sending(self, trainer: Trainer, rank: int, address: str) -> AbstractContextManager[Step]: ...

    def receiving(self, engine: Engine, rank: int, address: str) -> AbstractContextManager[Step]: ...


@dataclass(frozen=True)
class Changeover:
    job: Job
    route: Literal["direct", "staged"]
    verify: bool

    @property
    def name(self) -> str:
        return self.route + (", verified" if self.verify else "")

    @contextmanager
    def sending(self, trainer: Trainer, rank: int, address: str) -> Iterator[Step]:
        # The automatic choice is direct wherever that works, and doesn't fail where it doesn't.
        route, staging = (None if self.route == "direct" else self.route), self.job.staging_bytes
        with Sender(
            trainer.model,
            address,
            self.job.engine_ranks,
            TIMEOUT,
            self.verify,
            route=route,
            staging_bytes=staging,
        ) as sender:
            yield sender.send

    @contextmanager
    def receiving(self, engine: Engine, rank: int, address: str) -> Iterator[Step]:
        with Receiver(engine, address, timeout=TIMEOUT) as receiver:
            yield receiver.receive


def ours(job: Job, device_type: str) -> list[Method]:
    routes: tuple[Literal["direct", "staged"], ...] = ("direct", "staged")
    return [Changeover(job, route, verify) for verify in (True, False) for route in routes]
