"""Who hears of a failure, what is left serving, and that the next sync works."""

import os
import signal
import socket
import stat
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import changeover
from changeover.control.network import Peer
from changeover.sync.engine_rank import EngineRank
from changeover.sync.trainer_rank import TrainerRank
from changeover.transports.receive_executor import ReceiveExecutor
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import Tensors, assert_same, checkpoint, overwrite, poison, step

SPEC = {"a": (64, 64), "b": (5,)}


def module():
    return Tensors(checkpoint(SPEC, 0))


def once(kind, phase, fault):
    """Have this process's next answer in a phase run `fault` first."""
    answer = kind.answer

    def faulty(self, request):
        if type(request).__name__ == phase:
            kind.answer = answer
            fault()
        return answer(self, request)

    kind.answer = faulty


def boom():
    raise OSError("boom")


PHASES = [(TrainerRank, p) for p in ("Check", "Describe", "Schedule", "Transfer")]
PHASES += [(EngineRank, p) for p in ("Check", "Plan", "Schedule", "Transfer")]


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize(("kind", "phase"), PHASES, ids=lambda value: getattr(value, "__name__", value))
def test_an_error_reaches_every_rank_and_a_retry_is_exact(address, kind, phase, culprit):
    named = f"{'trainer' if kind is TrainerRank else 'engine'} rank {culprit}"

    def train(rank):
        sender = changeover.Sender(checkpoint(SPEC, 1), address, 2, route="staged", staging_bytes=4096)
        if (kind, rank) == (TrainerRank, culprit):
            once(kind, phase, boom)
        with fails(named, "boom"):
            sender.send()
        assert sender.send().version == 1

    def serve(rank):
        receiver = changeover.Receiver(model := module(), address)
        if (kind, rank) == (EngineRank, culprit):
            once(kind, phase, boom)
        with fails(named, "boom"):
            receiver.receive()
        assert receiver.version is None
        if not receiver.broken:
            assert_same(model, module())
        assert phase == "Transfer" or not receiver.broken
        poison(model)
        assert (receiver.receive().version, receiver.broken) == (1, False)
        assert_same(model, checkpoint(SPEC, 1))

    run(Side(train, 2), Side(serve, 2))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize(("kind", "culprit"), [(TrainerRank, 0), (TrainerRank, 1), (EngineRank, 1)])
def test_survivors_name_a_dead_or_stopped_rank_and_commit_nothing(address, kind, culprit, how):
    named, meet = f"{'trainer' if kind is TrainerRank else 'engine'} rank {culprit}", barrier(4)

    def work(mine, rank, party, call):
        meet("start")
        call()
        if (kind, rank) == (mine, culprit):
            once(kind, "Transfer", lambda: os.kill(os.getpid(), how))
        with fails(named):
            call()
        assert getattr(party, "version", 1) == 1

    def train(rank):
        sender = changeover.Sender(checkpoint(SPEC, 1), address, 2, timeout=2)
        work(TrainerRank, rank, sender, sender.send)

    def serve(rank):
        receiver = changeover.Receiver(module(), address, timeout=2)
        work(EngineRank, rank, receiver, receiver.receive)

    dying = {kind: culprit}
    run(Side(train, 2, dying=dying.get(TrainerRank)), Side(serve, 2, dying=dying.get(EngineRank)))


def test_a_flipped_bit_names_its_tensor_and_leaves_the_replica_broken(address, device, route, monkeypatch):
    model, weights = Tensors(checkpoint(SPEC, 0, device)), checkpoint(SPEC, 1, device)
    verify = ReceiveExecutor._verify

    def damaged(self):
        model.b.data.view(torch.int32)[3] ^= 1
        verify(self)

    with (
        changeover.Sender(weights, address, route=route) as sender,
        changeover.Receiver(model, address) as receiver,
    ):
        step(sender, receiver)
        with monkeypatch.context() as patch, fails("checksum of b in", "trainer rank 0", "engine rank"):
            patch.setattr(ReceiveExecutor, "_verify", damaged)
            step(sender, receiver)
        assert (receiver.version, receiver.broken) == (1, True)
        step(sender, receiver)
        assert (receiver.version, receiver.broken) == (2, False)
    assert_same(model, weights)


def test_named_replicas_fail_join_and_leave_on_their_own(address):
    weights, good, late = checkpoint(SPEC, 1), module(), [module(), module()]
    bad = Tensors(checkpoint(SPEC | {"b": (6,)}, 0))
    with changeover.Sender(weights, address, receivers=2, timeout=20) as sender:
        first, second = (
            changeover.Receiver(m, address, replica=n) for m, n in ((good, "good"), (bad, "bad"))
        )
        with fails("replica 'bad'", "[6]", "committed by replica 'good'"):
            step(sender, first, second)
        assert (first.version, second.version) == (1, None)
        second.close()

        joining = [changeover.Receiver(m, address, replica="late", replica_size=2) for m in late]
        with ThreadPoolExecutor(2) as pool:
            waiting = [pool.submit(joining[0].receive)]
            time.sleep(0.2)
            assert step(sender, first)[0].bytes == 64 * 64 * 4 + 20, "half a replica took part"
            waiting.append(pool.submit(joining[1].receive))
            time.sleep(0.2)
            overwrite(weights, checkpoint(SPEC, 3))
            step(sender, first)
            assert [future.result().version for future in waiting] == [3, 3]
        first.close()
        assert step(sender, *joining)[0].version == 4
    for model in (good, *late):
        assert_same(model, checkpoint(SPEC, 3))


def test_either_side_may_be_replaced_between_syncs(address):
    model = module()
    with changeover.Receiver(model, address) as receiver:
        with changeover.Sender(checkpoint(SPEC, 1), address) as sender:
            step(sender, receiver)
        sender = changeover.Sender(checkpoint(SPEC, 7), address)
        assert step(sender, receiver, version=7)[1].version == 7
        assert_same(model, checkpoint(SPEC, 7))
    with sender, changeover.Receiver(poison(model), address) as receiver:
        assert step(sender, receiver)[1].version == 8
    assert_same(model, checkpoint(SPEC, 7))
    assert os.listdir(address) == []


def test_an_engine_may_poll_with_a_short_timeout(address, route):
    model, weights = module(), checkpoint(SPEC, 0)
    sender = changeover.Sender(weights, address, route=route, staging_bytes=4096)

    def poll():
        with changeover.Receiver(model, address, timeout=1) as receiver:
            receiver.receive()
            with fails("didn't call send()"):
                receiver.receive()
            time.sleep(0.5)  # the next sync begins while the engine is elsewhere
            return receiver.receive()

    with sender, ThreadPoolExecutor(1) as pool:
        polled = pool.submit(poll)
        sender.send()
        time.sleep(1.25)
        overwrite(weights, checkpoint(SPEC, 2))
        assert not sender.send().planned
        assert polled.result().version == 2
    assert_same(model, weights)


@pytest.mark.parametrize("message", ["Hello", "Ready"])
def test_an_engine_that_is_interrupted_as_it_calls_in_takes_the_next_sync(address, monkeypatch, message):
    send = Peer.send

    def interrupted(self, sent, *descriptors):
        if type(sent).__name__ == message:
            raise KeyboardInterrupt
        send(self, sent, *descriptors)

    sender = changeover.Sender(checkpoint(SPEC, 1), address, timeout=20)
    with sender, changeover.Receiver(module(), address, timeout=20) as receiver:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Peer, "send", interrupted)
            receiver.receive()
        assert step(sender, receiver)[1].version == 1


def test_a_data_connection_that_is_interrupted_as_it_says_hello_is_closed(address, monkeypatch):
    send, opened = Peer.send, []

    def interrupted(self, sent, *descriptors):
        if getattr(sent, "role", None) == "data" and not opened:
            opened.append(self.frames.sock)
            raise KeyboardInterrupt
        send(self, sent, *descriptors)

    monkeypatch.setattr(Peer, "send", interrupted)
    model, sender = module(), changeover.Sender(checkpoint(SPEC, 1), address, timeout=20)
    with sender, changeover.Receiver(model, address, timeout=20) as receiver, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(sender.send)
        with pytest.raises(KeyboardInterrupt):
            receiver.receive()
        with fails("KeyboardInterrupt"):
            sending.result()
        step(sender, receiver)
        assert opened[0].fileno() == -1
    assert_same(model, checkpoint(SPEC, 1))


def test_a_retry_is_not_failed_by_the_sync_that_the_engine_missed(address):
    sender = changeover.Sender(checkpoint(SPEC, 1), address, timeout=0.5)
    with sender, changeover.Receiver(module(), address, timeout=0.5) as receiver:
        with fails("didn't call send()"):
            receiver.receive()
        with fails("engine rank", "no progress"):
            sender.send()
        assert step(sender, receiver)[1].version == 1


def test_waiting_alone_ends_with_a_reason_and_does_no_harm(address):
    receiver = changeover.Receiver(module(), address, timeout=0.5)
    with fails("no Sender appeared", address):
        receiver.receive()
    sender = changeover.Sender(checkpoint(SPEC, 1), address, timeout=0.5)
    with fails("none came"):
        sender.send()
    step(sender, receiver)
    with fails("didn't call send()"):
        receiver.receive()
    assert not step(sender, receiver)[0].planned
    with fails("didn't call receive()"):
        sender.send()
    assert step(sender, receiver)[1].version == 3


def test_the_timeout_limits_silence_and_not_the_whole_sync(address):
    spec = {f"w{n}": (n + 1,) for n in range(3)}
    model = Tensors(checkpoint(spec, 0))

    def slow(weights):
        for name, tensor in weights:
            time.sleep(0.25)
            model.get_parameter(name).data.copy_(tensor)

    sender = changeover.Sender(checkpoint(spec, 1), address, timeout=1)
    with sender, changeover.Receiver(model, address, slow, timeout=1) as receiver:
        assert step(sender, receiver)[0].seconds > 1.4


def test_trainer_ranks_must_agree_on_the_version(address):
    def train(rank):
        with fails("version=0", "version=1"):
            changeover.Sender(checkpoint(SPEC, 1), address).send(rank)

    def serve(rank):
        with fails("version=0"):
            changeover.Receiver(module(), address).receive()

    run(Side(train, 2), Side(serve))


def test_the_address_is_private_exclusive_and_may_be_long(tmp_path):
    address = tmp_path / ("d" * 200) / "sync"
    with (
        changeover.Sender(checkpoint(SPEC, 1), address) as sender,
        changeover.Receiver(module(), address) as receiver,
    ):
        assert [stat.S_IMODE(path.stat().st_mode) for path in (address, *address.iterdir())] == [0o700, 0o600]
        with fails("another Sender"):
            changeover.Sender({}, address)
        assert step(sender, receiver)[0].version == 1


@pytest.mark.parametrize(
    "junk",
    [
        b"\x80\x04\x95 a pickle" * 3,
        struct.pack("<IQ", 3, 0) + b"\xc1\xc1\xc1",
        struct.pack("<IQ", 2**32 - 1, 0),
        b"",
    ],
)
def test_a_client_that_talks_nonsense_is_dropped(address, junk):
    model = module()
    sender, receiver = changeover.Sender(checkpoint(SPEC, 1), address), changeover.Receiver(model, address)
    with sender, receiver, socket.socket(socket.AF_UNIX) as client:
        client.connect(f"/proc/self/fd/{os.open(address, os.O_PATH)}/{next(Path(address).iterdir()).name}")
        client.sendall(junk)
        step(sender, receiver)
    assert_same(model, checkpoint(SPEC, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a: changeover.Sender([torch.ones(1)], a), "can't send a list"),
        (lambda a: changeover.Sender({}, a, receivers=0), "receivers is 0"),
        (lambda a: changeover.Sender({}, a, timeout=float("nan")), "timeout is nan"),
        (lambda a: changeover.Sender({}, a, route="fast"), "route is 'fast'"),
        (lambda a: changeover.Sender({}, a, ignore=[1]), "glob patterns"),
        (lambda a: changeover.Sender({}, a, staging_bytes=8), "staging_bytes is 8"),
        (lambda a: changeover.Sender({}, a).send(version=-1), "version is -1"),
        (lambda a: changeover.Sender({}, "tcp://127.0.0.1:1"), "needs a token"),
        (lambda a: changeover.Sender({}, __file__), "can't use"),
        (lambda a: changeover.Receiver({}, a), "can't receive into a dict"),
        (lambda a: changeover.Receiver(module(), a, load_weights="x"), "load_weights is"),
        (lambda a: changeover.Receiver(module(), a, replica_size=0), "replica_size is 0"),
        (lambda a: ((r := changeover.Receiver(module(), a)).close(), r.receive()), "closed"),
    ],
)
def test_bad_arguments(address, make, message):
    with fails(message):
        make(address)
