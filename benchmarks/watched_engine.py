"""A TP2 engine on a host of its own. In place of a forward pass, it checks every byte that it would serve."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import wait

import torch

import changeover
from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.admission import Scheduler
from changeover.engines.base.gate import Gate
from changeover.engines.base.messages import decode_answers, decode_command, encode
from changeover.engines.base.rank import Rank
from changeover.engines.base.static import StaticState
from tests.lanes.cluster.jobs import SPEC, Sliced
from tests.support.deltas import nudge
from tests.support.weights import addresses, assert_same, checkpoint, loaded, snapshot

TP, PASS_SECONDS, REQUEST_SECONDS = 2, 0.05, 5


class Idle(Scheduler):
    admit = refuse = suspend = resume = abort = clear_caches = publish = lambda *_, **__: None

    def running(self):
        return False


class Shard(EngineAdapter):
    def __init__(self, rank):
        self.module, self.rank, self.group_size = Sliced(rank, TP), rank, TP
        self.static, self.places = StaticState(self.module), addresses(self.module)
        self.own = Rank(self)

    def load_weights(self, weights):
        self.module.load_weights(weights)

    def release(self, tags, *, keep_weights):
        raise AssertionError("an atomic link never puts an engine to sleep")

    resume = release


def weights_of(version, sparse):
    """If `sparse`, two versions differ in a few elements of each matrix, and in all of the norm."""
    weights = checkpoint(SPEC, version)
    for name in ("up", "down") if sparse and version else ():
        nudge(weights[name].copy_(checkpoint(SPEC, 0)[name]), 0.01, version)
    return weights


@lru_cache(4)
def expected(rank, version, sparse):
    return snapshot(loaded(Sliced(rank, TP), weights_of(version, sparse)))


def forward(gate, shards, sparse):
    """The version that a request would get now. It raises if that isn't a whole one."""
    assert gate.admission.refusal is None, gate.admission.refusal
    versions = [shard.own.guard.version for shard in shards]
    assert len(set(versions)) == 1, f"its ranks are at {versions}"
    for shard in shards:
        assert_same(shard.module, expected(shard.rank, versions[0], sparse))
        assert addresses(shard.module) == shard.places
    return versions[0]


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b"")).decode()


def serve(pipe, host, port, sparse):
    """Commands come over TCP, between passes. Each word on `pipe` is answered with the version."""
    host.enter()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    gate, shards = Gate(Idle()), [Shard(rank) for rank in range(TP)]
    with socket.create_server((host.ip, port)) as listener, ThreadPoolExecutor(TP) as pool:

        def ask(command):
            return list(pool.map(lambda shard: shard.own.answer(command), shards))

        pipe.send(0)
        while True:
            ready = wait([listener, pipe], PASS_SECONDS)
            if listener in ready:
                with listener.accept()[0] as caller, suppress(OSError):
                    caller.settimeout(REQUEST_SECONDS)
                    if request := read_all(caller):
                        answers = []
                        gate.submit(decode_command(request), ask, answers.extend)
                        caller.sendall(encode(answers).encode())
            version = forward(gate, shards, sparse)
            if pipe in ready:
                pipe.recv(), pipe.send(version)


class Remote:
    """The trainer's Channel to it. `point` is called before each command and after its answer."""

    def __init__(self, name, address, point):
        self.name, self._address, self._point = name, address, point

    def call(self, command, seconds):
        self._point()
        try:
            with socket.create_connection(self._address, seconds) as sock:
                sock.sendall(encode(command).encode())
                sock.shutdown(socket.SHUT_WR)
                if not (reply := read_all(sock)):
                    raise ConnectionResetError("it has hung up")
        except OSError as error:
            raise changeover.PeerLostError(f"{self.name} can't be reached: {error}") from error
        self._point()
        return decode_answers(reply)

    def close(self):
        pass
