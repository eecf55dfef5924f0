"""Syncs with a fault at a random point of a random process: python -m benchmarks.faults --help

Two trainer ranks update two TP2 replicas over TCP on loopback. After each fault, every engine rank must hold
exactly the version that it claims, or say that it is broken. Then a sync must succeed, and be exact.

With --atomic, the trainer's ranks are killed and stopped, links are cut and bits are flipped, under an atomic
link. No engine may ever be broken: each must serve a whole version all the time.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist

import changeover
from benchmarks import atomic_faults
from benchmarks.endurance import holdings
from benchmarks.tripwire import Tripwire
from tests.lanes.cluster.jobs import Replica, Trainer
from tests.support.ports import free_port
from tests.support.processes import context

TIMEOUT, PATIENCE = 1.5, 60
FAULTS = ("raise", "interrupt", "kill", "stop")
SHARES = {"network": 2, "staged": 4, "direct": 4}
SEATS = [("trainer", 0), ("trainer", 1), ("a", 0), ("a", 1), ("b", 0), ("b", 1)]
SURVIVOR = ("b", 1)
"""It is never killed, so that a leak would show."""


def trip(fault):
    if fault in ("kill", "stop"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    raise OSError("injected") if fault == "raise" else KeyboardInterrupt


def work(pipe, seat, address, route, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    (name, rank), wire = seat, Tripwire(trip)
    if name == "trainer":
        store = dist.FileStore(rendezvous, 2)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=PATIENCE)
        )
        trainer = Trainer(address, 4, timeout=TIMEOUT, route=route, staging_bytes=16384)
    else:
        replica = Replica(address, name, rank, timeout=TIMEOUT)
    pipe.send(None)
    while pipe.poll(10 * PATIENCE):
        version, armed = pipe.recv()
        wire.armed, wire.passed, serving = armed, 0, None
        try:
            if name == "trainer":
                time.sleep(0.05)  # engines that are new must be waiting by then
            error = (trainer.send(version) if name == "trainer" else replica.receiver.receive()) and None
        except (changeover.ChangeoverError, KeyboardInterrupt) as caught:
            error = repr(caught)
        tripped, wire.armed = armed is not None and wire.armed is None, None
        if name != "trainer" and not replica.receiver.broken:
            replica.holds(serving := replica.receiver.version or 0)
        pipe.send((error, serving, wire.passed, tripped))


class Job:
    def __init__(self, folder, route):
        self._folder, self._route, self._address = folder, route, f"tcp://:{free_port()}"
        self.workers, self.version, self.points = {}, 0, {}
        self.restart(SEATS)

    def restart(self, seats):
        self.end(seats)
        rendezvous = f"{self._folder}/{time.monotonic_ns()}"
        for seat in seats:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=work, args=(theirs, seat, self._address, self._route, rendezvous)
            )
            process.start()
            theirs.close()
            self.workers[seat] = process, ours
        for seat in seats:
            self._answer(seat)

    def end(self, seats):
        for process, _ in filter(None, (self.workers.pop(seat, None) for seat in seats)):
            process.kill()
            process.join(PATIENCE)

    def sync(self, victim=None, trap=None):
        """The answer of each rank that has survived."""
        self.version += 1
        for seat, (_, pipe) in self.workers.items():
            pipe.send((self.version, trap if seat == victim else None))
        answers = {seat: self._answer(seat) for seat in SEATS if seat != victim}
        if victim is not None:
            try:
                fatal = trap[1] in ("kill", "stop")
                answers[victim] = self._answer(victim, 1 if fatal else PATIENCE)
            except (EOFError, TimeoutError):
                assert fatal, f"{victim} hung or crashed after {trap}"
                self.restart(SEATS[:2] if victim[0] == "trainer" else [victim])
        for name in "ab":
            serving = {answer[1] for seat, answer in answers.items() if seat[0] == name}
            assert None in serving or len(serving) == 1, f"replica {name} would serve {serving}"
        return answers

    def heal(self):
        """A replica that a stopped rank has held up may miss one sync."""
        for tries in range(1, 4):
            answers = self.sync()
            if all(
                error is None and serving in (None, self.version) for error, serving, *_ in answers.values()
            ):
                assert all(answers[seat][1] == self.version for seat in SEATS[2:])
                self.points = {seat: answer[2] for seat, answer in answers.items()}
                return tries
        raise AssertionError(f"no sync succeeded again: {answers}")

    def _answer(self, seat, seconds=PATIENCE):
        if not self.workers[seat][1].poll(seconds):
            raise TimeoutError(f"{seat} hangs")
        return self.workers[seat][1].recv()


def endure(rounds, route, seed):
    """Counts of what happened, and what the survivor holds after each round but the first tenth."""
    rng, counts, samples = random.Random(seed), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, route)
        try:
            job.heal()
            while counts["faults"] < rounds:
                victim = rng.choice(SEATS)
                fault = rng.choice(FAULTS[:2] if victim == SURVIVOR else FAULTS)
                point = rng.randint(1, job.points[victim])
                if rng.random() < 0.5:  # a new replica makes the sync plan, so that faults fall there too
                    job.restart([("a", 0), ("a", 1)])
                elif job.heal():
                    point = rng.randint(1, job.points[victim])
                answers = job.sync(victim, (point, fault))
                if victim not in answers or answers[victim][3]:
                    counts.update(["faults", fault])
                    counts["left a replica broken"] += any(
                        answers[s][1] is None for s in SEATS[2:] if s in answers
                    )
                counts[f"healed at try {job.heal()}"] += 1
                if counts["faults"] > rounds // 10:
                    samples.append(holdings(job.workers[SURVIVOR][0].pid))
        finally:
            job.end(SEATS)
    return counts, samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=200, help="half on the network route, and the rest shared"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--atomic", action="store_true")
    parser.add_argument("--route", choices=SHARES, help="run only this route's share of the rounds")
    parser.add_argument("--delta", action="store_true", help="as --atomic, with deltas in every round")
    args = parser.parse_args()
    for route in ["delta"] if args.delta else [args.route] if args.route else SHARES:
        rounds, samples = args.rounds // SHARES.get(route, 1), []
        if args.atomic or args.delta:
            counts = atomic_faults.endure(atomic_faults.draw(rounds, route, args.seed), route, args.seed)
        else:
            counts, samples = endure(rounds, route, args.seed)
        print(f"{route}: " + ", ".join(f"{what}: {n}" for what, n in sorted(counts.items())), flush=True)
        for name in samples[0] if samples else ():
            values = [sample[name] for sample in samples]
            print(f"  {name} {values[0]} to {values[-1]}, at most {max(values)}", flush=True)


if __name__ == "__main__":
    main()
