"""Each rank's share of a plan, so that none is told of the whole cluster's lanes and feeds."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import get_args

from changeover.control.messages import Needs, Offer, Pool, Schedule
from changeover.plan.bundles import Taker
from changeover.plan.feeds import Feed, Medium, peers
from changeover.plan.routes import Lane


class Schedules:
    def __init__(
        self, plan: str, offers: list[Offer], needs: Mapping[int, Needs], names: dict[int, str]
    ) -> None:
        self._plan, self._trainers, self._names = plan, len(offers), names
        self._contacts = {rank: offer.contact for rank, offer in enumerate(offers)}
        self._contacts |= {len(offers) + reader: found.contact for reader, found in needs.items()}
        self.arrange([lane for found in needs.values() for lane in found.lanes], [])

    def keep(self, readers: Collection[int]) -> None:
        self.arrange([lane for lane in self.lanes if lane.reader in readers], [])

    def arrange(self, lanes: list[Lane], feeds: list[Feed]) -> None:
        self.lanes = lanes
        self._lanes: dict[int, list[Lane]] = defaultdict(list)
        self._feeds: dict[int, list[Feed]] = defaultdict(list)
        self._gateways: dict[int, set[int]] = defaultdict(set)
        self._groups = {medium: sorted(peers(feeds, medium)) for medium in get_args(Medium)}
        for lane in lanes:
            self._lanes[lane.rank].append(lane)
            self._lanes[self._trainers + lane.reader].append(lane)
        for feed in feeds:
            readers = {self._trainers + reader for section in feed.sections for reader in section.readers}
            for station in readers | {feed.rank, feed.gateway}:
                self._feeds[station].append(feed)
            for station in readers:
                self._gateways[station].add(feed.gateway)

    def pool(self, rank: int, pools: list[list[Taker]]) -> Pool:
        return Pool(self._plan, self._lanes[rank], self._names, pools)

    def of(self, station: int, verify: bool) -> Schedule:
        return Schedule(
            plan=self._plan,
            lanes=self._lanes[station],
            readers=self._names,
            verify=verify,
            station=station,
            feeds=self._feeds[station],
            groups={medium: members for medium, members in self._groups.items() if station in members},
            gateways={gateway: self._contacts[gateway] for gateway in sorted(self._gateways[station])},
            trainers=self._trainers,
        )
