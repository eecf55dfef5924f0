"""Runs a fault at a chosen point of this process's part in a sync."""

from changeover.control.event_loop import EventLoop
from changeover.control.waits import Waits


class Tripwire:
    """A point is a message that this process sends, or a sign of progress that it gives.

    `armed` is a point and a fault, and `trip` is called with the fault there.
    """

    def __init__(self, trip):
        self.passed, self.armed, self._trip = 0, None, trip
        for owner, name in ((EventLoop, "broadcast"), (Waits, "progress")):
            setattr(owner, name, self._before(getattr(owner, name)))

    def point(self):
        self.passed += 1
        if (armed := self.armed) and armed[0] == self.passed:
            self.armed = None
            self._trip(armed[1])

    def _before(self, method):
        def counted(owner, *arguments):
            if not arguments or type(arguments[1]).__name__ not in ("Heartbeat", "Failed"):
                self.point()
            return method(owner, *arguments)

        return counted
