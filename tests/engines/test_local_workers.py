"""Worker processes: their messages, their deaths, and that none is left behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from changeover.engines.local.workers import Workers
from changeover.errors import ChangeoverError, MismatchError
from tests.engines.echo_worker import Order

MODULE = "tests.engines.echo_worker"


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def workers():
    workers = Workers(MODULE, 2, Order, "engine")
    workers.send(Order("hello"), 60)
    assert {workers.next([0, 1], 60)[0] for _ in range(2)} == {0, 1}
    yield workers
    workers.close()
    assert not any(map(running, workers.pids))


def test_a_message_larger_than_the_socket_buffer(workers):
    order = Order("é" * 3_000_000)
    workers.send(order, 60)
    assert [workers.next([0, 1], 60)[1] for _ in range(2)] == [order, order]


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("exit", "Engine rank 1 exited with status 3"),
        ("crash", "Engine rank 1 failed: out of luck"),
        ("hang", r"Engine rank 1 \(process \d+\) made no progress for 0.5 s"),
    ],
)
def test_a_failure_names_the_rank_and_ends_the_rest(workers, what, message):
    workers.send(Order(what, rank=1), 60)
    with pytest.raises(ChangeoverError, match=message):
        while True:
            workers.next([1], 0.5 if what == "hang" else 60)
    assert not any(map(running, workers.pids))
    with pytest.raises(ChangeoverError, match=message):
        workers.send(Order("hello"), 60)


def test_a_crash_keeps_its_kind_and_tensors(workers):
    workers.send(Order("crash", rank=1), 60)
    with pytest.raises(MismatchError) as caught:
        while True:
            workers.next([1], 60)
    assert (caught.value.ranks, caught.value.tensors) == (("engine rank 1",), ("a", "b"))


def test_sending_to_a_stopped_worker_has_a_deadline(workers):
    os.kill(workers.pids[0], signal.SIGSTOP)
    with pytest.raises(ChangeoverError, match=r"rank 0 .* made no progress"):
        workers.send(Order("x" * 10_000_000), 0.3)


def test_a_busy_worker_dies_with_its_parent_and_leaves_no_files(tmp_path):
    script = f"""
import time
from changeover.engines.local.workers import Workers
from {MODULE} import Order
workers = Workers({MODULE!r}, 1, Order, "engine")
workers.send(Order("hello"), 60), workers.next([0], 60), workers.send(Order("hang"), 60)
print(*workers.pids, flush=True)
time.sleep(600)
"""
    root, environment = Path(__file__).parents[2], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=root, env=environment
    ) as parent:
        worker = int(parent.stdout.readline())
        existed = running(worker) and any(tmp_path.iterdir())
        parent.kill()
    deadline = time.monotonic() + 20
    while running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert existed
    assert not running(worker)
    assert not any(tmp_path.iterdir())
