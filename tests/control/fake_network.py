"""A network with no sockets, whose clock moves only while the coordinator waits."""

import heapq
from itertools import count

from benchmarks.simulated import Job
from changeover.control import messages as m
from changeover.control.coordinator import Coordinator
from changeover.control.membership import Membership
from changeover.control.network import Network, Peer
from changeover.control.waits import PeerError, Waits

TIMEOUT = 60


class Cluster(Network):
    """Eight trainer ranks, and replicas of eight. `script[node, request's name]` replaces an answer, once."""

    def __init__(self, ranks=8, readers=16):
        self._now, self._events, self._order = 0.0, [], count()
        super().__init__(TIMEOUT)
        self.job, self.script, self.heard, self.nodes = Job(ranks, 9), {}, {}, {}
        self.waits = Waits(self, "trainer rank 0", "Sender(timeout=...)")
        self.coordinator = Coordinator(self.waits, Membership(self.waits, ranks, readers, "here"), True)
        for node in range(1, ranks + readers):
            self.connect(node)

    def connect(self, node):
        self.nodes[peer := Peer(self, "new", accepted=True)], self.heard[node] = node, []
        self.deliver([peer], 0, self.job.hello(node, TIMEOUT))

    def peer(self, node):
        return next(peer for peer, number in reversed(self.nodes.items()) if number == node)

    def now(self):
        return self._now

    def after(self, seconds, action):
        heapq.heappush(self._events, (self._now + seconds, next(self._order), action))

    def say(self, node, message, seconds=0.001):
        peer = self.peer(node)
        turn, beat = peer.turn + isinstance(message, m.Ready), isinstance(message, m.Heartbeat)
        self.after(seconds, lambda: self.deliver([peer], peer.turn if beat else turn, message))

    def pump(self, seconds):
        assert self._now < 100 * TIMEOUT, "a wait has no deadline"
        self._now = max(self._now, min([self._now + seconds, *(event[0] for event in self._events[:1])]))
        while self._events and self._events[0][0] <= self._now:
            heapq.heappop(self._events)[2]()

    def broadcast(self, peers, message, descriptors=()):
        for node in [self.nodes[peer] for peer in peers if not peer.gone]:
            self.heard[node].append(message)
            if action := self.script.pop((node, type(message).__name__), None):
                action()
            elif not isinstance(message, m.Heartbeat | m.Failed | m.Cut | m.Finish):
                self.say(node, self.job.answer(node, message))

    def sync(self, absent=(), version=None):
        """The Finish, or the error."""
        for peer, node in self.nodes.items():
            self.heard[node] = []
            if node not in absent and not peer.gone:
                self.say(node, m.Ready(version if node < self.job.ranks else None))
        self.waits.begin("meet")
        try:
            return self.coordinator.sync(version, self._own)
        except PeerError as error:
            return error.fault.error()

    def told(self, kind):
        return {node for node, heard in self.heard.items() if any(type(one) is kind for one in heard)}

    def _own(self, request):
        if request.phase:
            self.waits.begin(request.phase)
        return self.job.answer(0, request)
