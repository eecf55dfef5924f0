"""Whatever befalls a store or its publisher, a reader gets an exact version or a clear error."""

import itertools
import os
import random
import signal
import threading

import pytest
import torch

import changeover
from changeover import Receiver, Sender
from changeover.store.objects import Store
from tests.support.processes import context, fails
from tests.support.stores import Objects, at_step, engine_for
from tests.support.weights import assert_same, overwrite, snapshot


def publish(store, steps, **options):
    with Sender(weights := at_step(0), store, delta=True, **options) as sender:
        for step in steps:
            overwrite(weights, at_step(step))
            sender.send(step)


def newest(store):
    with Receiver(engine := engine_for(), store) as receiver:
        version = receiver.receive().version
    assert_same(engine, at_step(version))
    return version


def _die_at(store, point):
    """Versions 2 and 3, with a delta, a full version and pruning. Each change to the store has two points."""
    points, lock = itertools.count(), threading.Lock()

    def mortal(change):
        def counted(self, path, *arguments):
            with lock:
                if next(points) == point:
                    if arguments and arguments[1] != "create":  # as a file system may leave it
                        change(self, path, arguments[0][: len(arguments[0]) // 2], arguments[1])
                    os.kill(os.getpid(), signal.SIGKILL)
                change(self, path, *arguments)
                if next(points) == point:
                    os.kill(os.getpid(), signal.SIGKILL)

        return counted

    torch.set_num_threads(1)
    with Sender(weights := at_step(1), store, delta=True, full_every=2, keep=1) as sender:
        sender.send()
        Store._write, Store._delete = mortal(Store._write), mortal(Store._delete)
        for step in (2, 3):
            overwrite(weights, at_step(step))
            sender.send()


def _child(function, *arguments):
    code = f"from tests.store.test_faults import {function.__name__} as f; f(*arguments)"
    child = context.Process(target=exec, args=(code, {"arguments": arguments}))
    child.start(), child.join(120)
    child.kill()
    return child.exitcode


def _survives(store):
    """What a dead publisher has left is whole, and its successor clears the rest away."""
    listed = dict(Objects(store).versions())
    for version, weights in listed.items():
        assert_same(weights, at_step(version))
    last = newest(store)
    assert last == list(listed)[-1]
    publish(store, [7, 8], full_every=1, keep=1)
    assert newest(store) == 8 and len({name.split("/")[1] for name in Objects(store).names()}) == 2
    return last


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.long)])
def test_a_publisher_is_killed_at_each_change_to_the_store(store, stride):
    found = []
    for point in itertools.count(0, stride):
        status = _child(_die_at, f"{store}/{point}", point)
        assert status in (0, -signal.SIGKILL)
        found.append(_survives(f"{store}/{point}"))
        if not status:
            break
    assert found == sorted(found) and set(found) == {1, 2, 3} and point > 30


def _die_after(store, seconds):
    torch.set_num_threads(1)
    with Sender(weights := at_step(1), store, delta=True, full_every=2, keep=1) as sender:
        steps = {step: at_step(step) for step in range(2, 7)}
        sender.send()
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
        for step in itertools.cycle(steps):
            overwrite(weights, steps[step])
            sender.send(step)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 20))])
def test_a_publisher_is_killed_at_any_moment(store, seed):
    assert _child(_die_after, store, random.Random(seed).uniform(0, 0.4)) == -signal.SIGKILL
    _survives(store)


DAMAGE = {
    "deleted": None,
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:-2],
    "altered": lambda data: data[:-9] + bytes([data[-9] ^ 4]) + data[-8:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_object_is_damaged_in_turn(store, damage):
    publish(store, [1, 2, 3])
    objects, outcomes, engine = Objects(store), {}, engine_for()
    before = snapshot(engine)
    with Receiver(engine, store) as receiver:
        for name in objects.names():
            good = objects[name]
            if DAMAGE[damage]:
                objects[name] = DAMAGE[damage](good)
            else:
                del objects[name]
            try:
                outcomes[name] = newest(store)
            except changeover.VerificationError as error:
                assert store in str(error) and "next full version" in str(error) and error.engine_serves
                outcomes[name] = None
            if name.endswith("full-00000.safetensors"):
                with fails(store):
                    receiver.receive()
                assert_same(engine, before)
            objects[name] = good
        assert receiver.receive().version == 3
    assert_same(engine, at_step(3))
    # Without its record, a version was never published.
    assert outcomes.pop("versions/changeover-000000000003.json") == (2 if damage == "deleted" else None)
    assert set(outcomes.values()) <= {None, 3}
    assert all(found is None for name, found in outcomes.items() if "00000." in name or "json" in name)


def test_a_damaged_delta_is_got_round_by_the_next_full_version(store):
    objects, weights, engine = Objects(store), at_step(1), engine_for()
    with Sender(weights, store, delta=True, full_every=2) as sender, Receiver(engine, store) as receiver:
        sender.send(), receiver.receive()
        overwrite(weights, at_step(2)), sender.send()
        name = objects.names("delta-00000")[0]
        objects[name] = DAMAGE["altered"](objects[name])
        with fails("damaged"):
            receiver.receive()
        assert (receiver.version, receiver.broken) == (1, False)
        assert_same(engine, at_step(1))
        overwrite(weights, at_step(3)), sender.send()
        assert receiver.receive().version == 3
    assert_same(engine, at_step(3))


def test_a_trainer_goes_on_past_a_damaged_record(store):
    objects, weights = Objects(store), at_step(1)
    with Sender(weights, store, delta=True) as sender:
        sender.send()
        objects["versions/changeover-000000000001.json"] = b"{"
        overwrite(weights, at_step(2))
        assert sender.send().version == newest(store) == 2


def test_either_sides_own_copy_is_damaged(store):
    weights, engine = at_step(1), engine_for()
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store) as receiver:
        sender.send(), receiver.receive()
        for step, memory in [
            (2, sender._rank._writer._bases[torch.device("cpu")][0].values),
            (3, receiver._participant._mirror.values),
        ]:
            memory[100] ^= 1
            overwrite(weights, at_step(step)), sender.send()
            assert 125 * 48 * 2 < receiver.receive().wire_bytes < 3 * 125 * 48 * 2
            assert_same(engine, at_step(step))


@pytest.mark.parametrize("when", ["000001.json", "layout", "index", "safetensors", "delta"])
def test_a_version_is_pruned_while_it_is_read(store, when):
    weights, engine, done, lock = at_step(1), engine_for(), [], threading.Lock()
    with (
        Sender(weights, store, delta=True, full_every=2, keep=1) as sender,
        Receiver(engine, store) as receiver,
    ):
        sender.send(), overwrite(weights, at_step(2)), sender.send()
        read = receiver._address._read

        def overtaken(path, start, end):
            with lock:
                if when in path and not done:
                    overwrite(weights, at_step(3)), done.append(sender.send())
            return read(path, start, end)

        receiver._address._read = overtaken
        assert receiver.receive().version == 3
    assert_same(engine, at_step(3))


def test_a_reader_that_is_always_outrun_says_what_to_change(store):
    weights, engine, lock = at_step(0), engine_for(), threading.Lock()
    with Sender(weights, store, keep=1) as sender, Receiver(engine, store) as receiver:
        sender.send()
        read = receiver._address._read

        def overtaken(path, start, end):
            with lock:
                if "index" in path:
                    sender.send()
            return read(path, start, end)

        receiver._address._read = overtaken
        with fails("pruned", "5 versions in a row", "keep="):
            receiver.receive()
        assert not receiver.broken


def test_pruning_deletes_nothing_of_anyone_elses(store):
    publish(store, [1])
    objects = Objects(store)
    folder = objects.names("index.bin")[0].rpartition("/")[0]
    theirs = ["notes.txt", "versions/000000000001.json", "data/train.bin", f"{folder}/model.safetensors"]
    theirs += [f"{folder}/mine/index.bin", f"eval/{folder}/index.bin", f"data/{folder}/index.bin"]
    for name in theirs:
        objects[name] = b"theirs"
    publish(f"{store}/other", [1]), publish(f"{store}-2", [1])
    publish(store, [2, 3], full_every=1, keep=1)
    assert [objects[name] for name in theirs] == [b"theirs"] * len(theirs)
    assert f"{folder}/index.bin" not in objects.names()
    assert newest(f"{store}/other") == newest(f"{store}-2") == 1


def test_a_new_publisher_takes_over_and_the_old_one_is_refused(store):
    with Sender(at_step(1), store, delta=True) as old, Sender(at_step(2), store, delta=True) as new:
        old.send(), new.send()
        for _ in range(2):
            with fails("another Sender has published", "an address of its own"):
                old.send()
        assert new.send(2).wire_bytes == 0
    assert newest(store) == 2


def test_of_two_publishers_that_commit_at_once_one_wins(store):
    together, outcomes = threading.Barrier(2, timeout=60), {}

    def train(step):
        with Sender(at_step(step), store) as sender:
            create = sender._address.create
            sender._address.create = lambda *arguments: (together.wait(), create(*arguments))[1]
            try:
                outcomes[step] = sender.send(step).version
            except changeover.MismatchError as error:
                assert "another Sender has published" in str(error)
                outcomes[step] = None

    threads = [threading.Thread(target=train, args=[step]) for step in (1, 2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sorted(outcomes) == [1, 2] and set(outcomes.values()) == {None, newest(store)}


def test_a_failed_send_leaves_no_version_and_the_next_is_exact(store):
    weights, engine = at_step(1), engine_for()
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store) as receiver:
        sender.send(), receiver.receive()
        write, read = sender._address._write, sender._address._read
        for step, lands in ((2, False), (4, True)):

            def failing(path, data, mode, lands=lands):
                if mode != "create" or lands:
                    write(path, data, mode)
                if mode == "create":
                    sender._address._read = lambda *_: 1 / 0
                    raise OSError(28, "hunter2")

            sender._address._write = failing
            overwrite(weights, at_step(step))
            with fails("can't write versions/", "No space left on device"):
                sender.send(step)
            assert newest(store) == (step if lands else step - 1)
            sender._address._write, sender._address._read = write, read
            overwrite(weights, at_step(step + 1)), sender.send(step + 1), receiver.receive()
            assert_same(engine, at_step(step + 1))


def test_a_request_that_hangs_has_a_deadline(store):
    released = threading.Event()
    with Sender(at_step(1), store) as sender:
        seen, sender._address.timeout = [], 0.5
        sender._address._write = lambda *_: (seen.append(sender.status()), released.wait(60))
        with pytest.raises(changeover.TimedOutError, match=r"write data/.*Sender\(timeout=...\)"):
            sender.send()
    released.set()
    assert (seen[0].phase, seen[0].done_bytes) == ("copy", 0)
    assert seen[0].total_bytes == sum(tensor.nbytes for tensor in at_step(1).values())
