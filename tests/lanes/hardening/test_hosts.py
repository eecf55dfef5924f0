"""Small containers, neighbours, leaks, and what a killed process leaves behind."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import changeover
from benchmarks.endurance import holdings
from tests.engines.tiny_checkpoints import save_checkpoint
from tests.support.memory import in_use
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import Tensors, assert_same, checkpoint, overwrite, poison, step

SPEC = {"a": (64, 64), "b": (5,)}


@pytest.mark.parametrize(("route", "cycles"), [("direct", 1000), ("staged", 100), ("network", 100)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.alone])])
def test_cycles_of_sleep_and_sync_leak_nothing(address, device, route, cycles):
    cycles //= 5 if device == "cuda" else 1

    def cycle(rank):
        weights, model = checkpoint(SPEC, 0, device), Tensors(checkpoint(SPEC, 0, device))
        arena, samples = changeover.Arena(device), []
        arena.adopt(weights, tag="trainer")
        arena.adopt(model, tag="engine", keep=False)
        sender, receiver = (
            changeover.Sender(weights, address, route=route),
            changeover.Receiver(model, address),
        )
        for version in range(cycles):
            arena.sleep()
            arena.wake()
            overwrite(weights, checkpoint(SPEC, version))
            if version % 20 == 0:  # a new engine, and so a new plan
                receiver.close()
                receiver = changeover.Receiver(model, address)
            step(sender, receiver)
            assert_same(model, weights)
            if version in (cycles // 5, cycles - 1):
                samples.append(holdings(os.getpid()) | {"device": in_use(device), "threads": 0})
        early, late = samples
        assert late.pop("resident MiB") - early.pop("resident MiB") < 8 and early == late, samples

    run(Side(cycle))


SMALL = """
import sys, torch, changeover
from tests.support.weights import Tensors, assert_same, step
weights, model = {"w": torch.rand(24 << 20)}, Tensors({"w": torch.zeros(24 << 20)})
for route in ("direct", "staged"):
    with changeover.Sender(weights, sys.argv[1], route=route) as sender:
        step(sender, changeover.Receiver(model, sys.argv[1]))
    assert_same(model, weights)
offload = changeover.Offload(model)
try:
    offload.sleep()
    offload.wake()
except changeover.ChangeoverError as error:
    print(error)
assert_same(model, weights)
"""


def test_64_mib_of_shared_memory_and_of_temporary_files_give_no_bus_error(address):
    mount = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    alone = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--mount", "sh", "-c", mount, "sh"]
    environment = os.environ | {"TMPDIR": "/dev/shm", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [*alone, sys.executable, "-c", SMALL, address], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "TMPDIR" in done.stdout, done


@pytest.mark.parametrize("route", ["direct", "network"])
def test_a_low_descriptor_limit_gives_an_error_or_a_sync(address, route):
    def squeeze(rank):
        model, outcomes, (_, hard) = (
            Tensors(checkpoint(SPEC, 0)),
            [],
            resource.getrlimit(resource.RLIMIT_NOFILE),
        )
        for spare in (999, 0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 32, 99):
            weights, made = checkpoint(SPEC, spare), []
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + spare, hard))
            try:
                made.append(
                    changeover.Sender(weights, address, route=route, timeout=20 if spare > 32 else 0.5)
                )
                made.append(changeover.Receiver(poison(model), address, timeout=20 if spare > 32 else 0.5))
                step(*made)
                outcomes.append(True)
                assert_same(model, weights)
            except changeover.ChangeoverError:
                outcomes.append(False)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
                for party in made:
                    party.close()
        assert outcomes[0] and not outcomes[1] and outcomes[-1], outcomes

    run(Side(squeeze))


def test_two_jobs_on_a_host_get_only_their_own_weights_while_one_is_killed_and_restarted(tmp_path):
    meet = barrier(2)

    def train(number):
        job, versions = [(0, range(1, 7)), (1, range(1, 3)), (1, range(3, 7))][number]
        if number == 2:
            meet("killed")
        weights = checkpoint(SPEC, 0)
        sender = changeover.Sender(weights, tmp_path / str(job))
        for version in versions:
            overwrite(weights, checkpoint(SPEC, 100 * job + version))
            sender.send(version)
        if number == 1:
            with fails("another Sender"):
                changeover.Sender(weights, tmp_path / str(job))
            os.kill(os.getpid(), signal.SIGKILL)

    def serve(job):
        receiver = changeover.Receiver(model := Tensors(checkpoint(SPEC, 0)), tmp_path / str(job))
        for version in range(1, 7):
            if (job, version) == (1, 3):
                until(lambda: not os.listdir(tmp_path / "1"))
                meet("killed")
            assert receiver.receive().version == version
            assert_same(model, checkpoint(SPEC, 100 * job + version))

    run(Side(train, 3, grouped=False, dying=1), Side(serve, 2, grouped=False))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def marked(mark):
    """The living processes that have this in their environment."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            found += [int(folder.name)] if mark.encode() in (folder / "environ").read_bytes() else []
        except OSError:
            continue
    return found


LOOP = """
import sys, torch, transformers, changeover
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
engine = changeover.LocalEngine(sys.argv[1], device="cpu")
link = changeover.connect(model, engine, optimizer=torch.optim.AdamW(model.parameters()))
while True:
    with link.rollout():
        print(engine._workers.pids[0], flush=True)
"""


@pytest.mark.parametrize(
    ("victim", "how"), [("trainer", signal.SIGKILL), ("trainer", signal.SIGINT), ("engine", signal.SIGKILL)]
)
def test_a_kill_leaves_no_process_socket_or_file(tmp_path, victim, how):
    folder = save_checkpoint("dense", tmp_path / "model")
    with tempfile.TemporaryDirectory() as temporary:
        environment = os.environ | {"TMPDIR": temporary, "PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(
            [sys.executable, "-c", LOOP, folder], env=environment, stdout=subprocess.PIPE
        ) as job:
            try:
                engine = [int(job.stdout.readline()) for _ in range(3)][-1]
                assert list(Path(temporary).glob("changeover-*/*.sock")) and engine in marked(temporary)
                os.kill(job.pid if victim == "trainer" else engine, how)
                assert job.wait(120) != 0
            finally:
                job.kill()
        # A janitor shows no environment while it turns into `rm`, so its work is waited for too.
        until(lambda: not marked(temporary) and not list(Path(temporary).glob("changeover*")))
