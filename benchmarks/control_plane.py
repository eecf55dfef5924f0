"""The real coordinator and relays, with simulated ranks on loopback: python -m benchmarks.control_plane

Every trainer rank holds a shard of every tensor, and every engine rank reads from every trainer rank, which
is the worst case. One rank of each kind also runs the real planner, to count what it would send to its peers.
"""

import argparse
import multiprocessing
import os
import resource
import secrets
import socket
import statistics
import threading
import time

from benchmarks.simulated import PER_HOST, TP, Job, layout
from changeover.control import messages as m
from changeover.control import relay, sockets
from changeover.control.address import Tcp
from changeover.control.coordinator import Coordinator
from changeover.control.event_loop import EventLoop
from changeover.control.membership import Membership
from changeover.control.waits import Waits
from changeover.layout.boxes import intersect
from changeover.layout.records import Piece
from changeover.plan.catalogue import unpack
from changeover.plan.feeds import Cluster
from changeover.plan.manifest import Manifest
from changeover.plan.planner import plan
from changeover.plan.reads import Reader, plan_reads
from changeover.plan.routes import Lane
from changeover.plan.stream import stream_bytes
from changeover.transports.base import routes
from changeover.transports.collective import FeedSections

TIMEOUT, TOKEN, LOOPBACK = 600.0, secrets.token_hex(), "127.0.0.1"


def connect_ranks(job, port, loop):
    """Each host gets a relay. The last one's is a thread here, so that its CPU time can be read."""
    nodes, hello = {}, m.encode(m.Hello(m.PROTOCOL, "relay"))
    for first in range(0, job.gpus, PER_HOST):
        name = f"\0changeover-{secrets.token_hex(12)}"
        listener = sockets.listening(socket.socket(socket.AF_UNIX), name)
        for node in (n for n in range(1, 2 * job.ranks) if job.host(n) == job.host(first)):
            nodes[peer := loop.add(sockets.connect_unix(name), "the coordinator")] = node
            peer.send(job.hello(node, TIMEOUT))
        if first + PER_HOST < job.gpus:
            with listener:
                relay.start(listener, LOOPBACK, port, TIMEOUT, TOKEN.encode(), hello)
    last = relay.Relay(listener, sockets.connect_tcp(LOOPBACK, port, TIMEOUT), TOKEN.encode(), hello)
    (thread := threading.Thread(target=last.run, daemon=True)).start()
    return nodes, time.pthread_getcpuclockid(thread.ident)


def simulate(options, port, pipe, cores):
    os.sched_setaffinity(0, cores)
    job, loop = Job(options.ranks, options.tensors, options.separate), EventLoop(TIMEOUT)
    (nodes, relay_clock), seen, relay_seconds = connect_ranks(job, port, loop), {}, []
    pipe.send("started")
    for _ in range(options.steps + 1):
        start, left, deadline = time.clock_gettime(relay_clock), len(nodes), time.monotonic() + TIMEOUT
        for peer in nodes:
            peer.turn += 1
            peer.send(m.Ready())
        while left:
            assert time.monotonic() < deadline
            loop.news.clear()
            loop.pump(1)
            for peer in list(loop.news):
                assert not peer.gone, peer.gone
                while (request := peer.head()) is not None:
                    assert not isinstance(request, m.Failed), request
                    seen[type(request)] = peer.inbox.popleft()[1]
                    if (answer := job.answer(nodes[peer], request)) is not None:
                        peer.send(answer)
                    left -= isinstance(request, m.Finish | m.Commit)
        assert pipe.poll(TIMEOUT) and pipe.recv() == "next"
        relay_seconds.append(time.clock_gettime(relay_clock) - start)
    pipe.send((seen[m.Plan], seen[m.Arrange], relay_seconds[1:]))
    loop.close()


def engine_rank(job, request):
    """The bytes that one sends to plan, and its CPU seconds."""
    start, gpu = time.process_time(), job.gpu(job.ranks)
    reader = Reader(0, request.host, [gpu] * job.tensors, {}, {(gpu, gpu)})
    lanes, _ = plan_reads(unpack(request.catalogue), reader, routes().values(), job.engine_layout(0).pieces)
    assert len(lanes) == job.ranks
    sent = [*(m.Pull([pair]) for pair in lanes.items()), job.answer(job.ranks, request)]
    return sum(len(m.encode(message)) for message in sent), time.process_time() - start


def trainer_rank(job, request):
    """The same, for rank 0, whose copies are planned here from its own shards alone."""
    shard = layout(job.tensors, 0, job.ranks, engine=False)
    held, wanted = {piece.tensor: piece.box for piece in shard.pieces}, []
    for rank in range(TP):
        boxes = [(p, intersect(p.box, held[p.tensor])) for p in job.engine_layout(rank).pieces]
        pieces = [Piece(p.tensor, box, p.view_of(box)) for p, box in boxes if box]
        wanted.append(plan(Manifest.of([shard]), pieces, lambda *_: 0)[0])
    lanes = {
        Lane(n, 0, 0, "network", job.gpu(0), one.gpu, stream_bytes(wanted[n % TP])): wanted[n % TP]
        for n, one in request.readers.items()
        if one.host != job.host(0)
    }
    start = time.process_time()
    feeds = Cluster(request.trainers, request.readers).feeds(lanes, {}, rails=request.rails)
    if request.rails:
        assert {f.stream.gateway for f in feeds} == {s.gateway for s in job.streams(0, request)}
    parts = [
        (f.stream, [(0, 0, copies)]) for f in feeds for bundle in f.bundles for copies in bundle.values()
    ]
    sent = [FeedSections(parts), job.answer(0, m.Describe()), m.Demands([feed.stream for feed in feeds])]
    return sum(len(m.encode(message)) for message in sent), time.process_time() - start


def checksum_seconds(ranks, copies):
    """CPU time in which a trainer rank sends a step's checksums to all readers, and a reader hears all."""
    ours, theirs = EventLoop(TIMEOUT, b"token"), EventLoop(TIMEOUT, b"token")
    theirs.listen(listener := sockets.listening(sockets.tcp(LOOPBACK, TIMEOUT), (LOOPBACK, 0)))
    for rank in range(ranks):
        ours.add(sockets.connect_tcp(*listener.getsockname(), TIMEOUT), "").send(
            m.Hello(m.PROTOCOL, "data", rank)
        )
        for loop in 3 * (theirs, ours):
            loop.pump(0)
    waits, message, start = Waits(theirs, "", ""), m.Sums(bytes(8 * copies), 0), time.process_time()
    for peer in ours.peers:
        peer.send(message)
    middle = time.process_time()
    for peer in list(theirs.peers):
        waits.expect(peer, m.Sums)
    return middle - start, time.process_time() - middle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("ranks", 1024), ("tensors", 700), ("steps", 9)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--separate", action="store_true", help="give the engines hosts of their own")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    job, address = (
        Job(options.ranks, options.tensors, options.separate),
        Tcp(f"tcp://:{port}", TIMEOUT, TOKEN),
    )
    address.listen(0)
    waits = Waits(address.loop, "trainer rank 0", "TIMEOUT")
    coordinator = Coordinator(waits, Membership(waits, job.ranks, job.ranks, str(address)), verify=True)
    own, *others = os.sched_getaffinity(0)  # the other hosts mustn't take the coordinator's core
    os.sched_setaffinity(0, [own])
    pipe, theirs = multiprocessing.Pipe()
    ranks = multiprocessing.get_context("fork").Process(
        target=simulate, args=(options, port, theirs, others or [own]), daemon=True
    )
    ranks.start()
    assert pipe.poll(TIMEOUT) and pipe.recv() == "started"
    costs = []
    for step in range(options.steps + 1):
        waits.begin("meet")
        start, before = time.process_time(), address.loop.sent_bytes
        finish = coordinator.sync(None, lambda request: job.answer(0, request))
        costs.append((time.process_time() - start, address.loop.sent_bytes - before))
        assert (finish.planned, finish.written.routes) == (step == 0, {"network": job.ranks << 34})
        pipe.send("next")
    assert pipe.poll(TIMEOUT)
    request, arrangement, relay_seconds = pipe.recv()
    ranks.join(TIMEOUT)
    address.close()

    print(f"{job.ranks} ranks on each side, {job.tensors} tensors, {job.gpus // PER_HOST} hosts")
    print(f"The catalogue of {job.ranks * job.tensors:,} shards takes {len(request.catalogue):,} bytes")
    print("To plan (target: 100 MB from any process)")
    planners = {"the coordinator": costs[0][::-1]}
    planners |= {
        "a trainer rank": trainer_rank(job, arrangement),
        "an engine rank": engine_rank(job, request),
    }
    for name, (nbytes, seconds) in planners.items():
        print(f"  {name:34} sends {nbytes / 1e6:6.1f} MB, in {seconds:5.1f} s of a core")
    print("A steady step, median (target: 50 ms of a core in any process)")
    sends, hears = checksum_seconds(job.ranks, job.tensors // 3)
    steady = {"the coordinator": statistics.median(seconds for seconds, _ in costs[1:])}
    steady |= {"a relay": statistics.median(relay_seconds), "a trainer rank's checksums": sends}
    for name, seconds in (steady | {"an engine rank's checksums": hears}).items():
        print(f"  {name:34} {1000 * seconds:6.1f} ms")


if __name__ == "__main__":
    main()
