"""A transport in one file: each lane's bytes go in a message, over its data connection."""

import numpy as np
import torch

from changeover.control.messages import Message
from changeover.control.waits import Task
from changeover.kernels.program import copier
from changeover.plan.routes import HOST, Route
from changeover.plan.stream import packing, unpacking
from changeover.transports.base import Receiving, Sending, Transport


class Letter(Message, frozen=True):
    data: bytes


def address_of(array):
    return np.array([array.ctypes.data])


class Once(Task):
    done = False

    def __init__(self, work):
        self._work = work

    def advance(self):
        self._work()
        self.done = True
        return True


class Posting(Sending):
    def bind(self, addresses):
        self._sources = addresses

    def start(self, absent):
        for lane, copies in self.lanes.items():
            if lane.reader not in absent:
                data, program = (
                    np.zeros(lane.nbytes, np.uint8),
                    copier(torch.device(HOST), [packing(copies, lane.nbytes, 0)[0]]),
                )
                program.bind(self._sources, address_of(data))
                program.run(0)
                self.peers[lane.reader].send(Letter(data.tobytes()))
        return []


class Opening(Receiving):
    def bind(self, addresses):
        self._targets = addresses

    def start(self, absent):
        return [Once(self._open)]

    def _open(self):
        for lane, copies in self.lanes.items():
            data = np.frombuffer(self.waits.expect(self.peers[lane.rank], Letter).data, np.uint8)
            assert len(data) == lane.nbytes
            program = copier(torch.device(HOST), [unpacking(copies, lane.nbytes, 0)[0]])
            program.bind(address_of(data), self._targets)
            program.run(0)


class Post(Transport):
    routes = (Route("toy-post", 99, lambda path: path.source == path.target == HOST, selectable=True),)
    sending, receiving = Posting, Opening
