"""The engines of a link: how they join and leave, and which of them a call is for."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from changeover.control.address import is_tcp
from changeover.errors import ChangeoverError
from changeover.sync.engine_interface import EngineInterface, Member
from changeover.sync.fleet import Fleet
from changeover.sync.sender import Sender
from changeover.sync.trainer_group import RankStatus, TrainerGroup


def _listed(engines: object) -> list[object]:
    return [] if engines is None else list(engines) if isinstance(engines, list | tuple) else [engines]


@dataclass
class LinkedEngines:
    """On one trainer rank, whose TrainerGroup it gives its `engine`. All but `chosen` and `detach` are
    collective. What is `given` is as in `connect`."""

    trainers: TrainerGroup
    adapt: Callable[[object], EngineInterface]
    join: Callable[[Sequence[Member]], EngineInterface]
    hands_over: bool
    address: str = ""
    token: str | None = None
    ignores_frozen: bool = False
    """Whether any rank's engine does."""
    _given: object = None
    _members: list[tuple[object, Member]] = field(default_factory=list)
    """This rank's engines, each as it was given."""
    _replicas: set[str] = field(default_factory=set)
    """The names of all ranks'."""
    _joined: Iterator[int] = field(default_factory=count)
    _selective: bool = False
    """Some sync has left a replica out."""

    def attach(self, given: object) -> list[RankStatus]:
        """Have each engine make its Receivers. `admit` takes the result."""
        trainers = self.trainers

        def step() -> RankStatus | None:
            if not is_tcp(self.address) and not os.path.isdir(self.address):
                raise ChangeoverError(
                    f"This rank can't see rank 0's directory {self.address}. If the job has several hosts, "
                    'give connect address="tcp://HOST:0", with the IP address of rank 0\'s host.'
                )
            if given is None:
                return None
            engine = self.adapt(given)
            ranks = engine.attach(self.address, f"engine-{trainers.rank}", trainers.timeout, self.token)
            trainers.engine, gpus = engine, engine.gpus() if self.hands_over else []
            self._members = list(zip(_listed(given), engine.members(), strict=True))
            names = [name for member in engine.members() for name in member.replicas()]
            return RankStatus(
                receivers=ranks, gpus=gpus, ignores_frozen=engine.ignores_frozen, replicas=names
            )

        engines = trainers.together(step)
        if not any(one.receivers for one in engines):
            raise ChangeoverError("No trainer rank gave connect an engine. Pass one on at least one rank.")
        self._replicas = {name for one in engines for name in one.replicas}
        self.ignores_frozen = any(one.ignores_frozen for one in engines)
        return engines

    def admit(self, given: object, engines: list[RankStatus], sender: Sender) -> None:
        def step() -> None:
            sender._expect(sum(one.receivers for one in engines))
            if self.hands_over and self.trainers.engine is not None:
                self.trainers.engine.share(Counter(gpu for one in engines for gpu in one.gpus))

        self.trainers.together(step)
        # The caller may add to its list of replicas, and give that list again.
        self._given = list(given) if isinstance(given, list) else given

    def replace(self, given: object, sender: Sender) -> None:
        """Detach all, and attach these. If one is refused, go back to the earlier ones."""

        def use(engines: object) -> None:
            self.trainers.together(self._let_go)
            self.admit(engines, self.attach(engines), sender)

        try:
            use(given)
        except ChangeoverError as error:
            try:
                use(self._given)
            except ChangeoverError as again:
                error.add_note(f"The link has no engine now, so call use() again: {again}")
            raise

    def regroup(self, given: object, fleet: Fleet, sender: Sender) -> None:
        """`replace` for an atomic link, which leaves alone the engines that stay."""
        trainers, members, new = self.trainers, list[tuple[object, Member]](), list[Member]()

        def attach() -> RankStatus:
            made = self.adapt(given).members() if given is not None else []
            for one, member in zip(_listed(given), made, strict=True):
                if (known := self._member(one)) is None:
                    name = f"engine-{trainers.rank}+{next(self._joined)}"
                    member.attach(self.address, name, trainers.timeout, self.token)
                    new.append(member)
                    if fleet.last is not None:
                        member.withhold()
                members.append((one, known or member))
            return RankStatus(receivers=len(members), again=bool(new))

        leaving = new
        try:
            found = trainers.together(attach)
            if not any(one.receivers for one in found):
                raise ChangeoverError("No trainer rank gave an engine. Pass one on at least one rank.")
            staying = [member for _, member in members]
            leaving, self._members = [m for _, m in self._members if m not in staying], members
            trainers.engine = self.join(staying) if staying else None
            self._given = None  # or an engine that has left would be kept alive
        finally:
            for member in leaving:
                with contextlib.suppress(ChangeoverError):
                    if not fleet.forget(member):
                        member.detach()
        if fleet.current is not None and sender._has_snapshot and any(one.again for one in found):
            fleet.sync(fleet.current, new, None)

    def detach(self) -> None:
        self._given = None
        self._let_go()

    def chosen(self, engines: object) -> list[Member]:
        """Those of this rank's that a call's `engines=` lists, or all if it is None."""
        if engines is None:
            return [member for _, member in self._members]
        found = [self._member(one) for one in _listed(engines)]
        if None in found:
            raise ChangeoverError(
                "engines= has one that isn't this rank's. List them as they were given to connect."
            )
        return list(dict.fromkeys(filter(None, found)))

    def choose_all(self, sender: Sender) -> None:
        if self._selective:
            sender._choose(self._replicas)

    @contextlib.contextmanager
    def only(self, chosen: list[Member], sender: Sender) -> Iterator[None]:
        """In the block, the link has no other engines. It begins with a barrier."""
        trainers, everyone = self.trainers, self.trainers.engine
        spared = [name for _, one in self._members if one not in chosen for name in one.replicas()]
        found = trainers.together(lambda: RankStatus(replicas=spared) if spared else None, trainers.timeout)
        if not (replicas := self._replicas.difference(*(one.replicas for one in found))):
            raise ChangeoverError("No rank listed an engine to sync. Give at least one in engines=.")
        self._selective |= bool(found)
        if self._selective:
            sender._choose(replicas)
        if spared:
            trainers.engine = self.join(chosen) if chosen else None
        try:
            yield
        finally:
            trainers.engine = everyone

    def _let_go(self) -> None:
        engine, self.trainers.engine, self._members = self.trainers.engine, None, []
        # An engine that has died has no Receivers left, and its next call reports the death.
        with contextlib.suppress(ChangeoverError):
            if engine is not None:
                engine.detach()

    def _member(self, given: object) -> Member | None:
        same = (m for one, m in self._members if one is given or (isinstance(one, str) and one == given))
        return next(same, None)
