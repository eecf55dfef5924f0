"""What a link says when it waits or fails: its status, its log and its errors."""

import ast
import asyncio
import logging
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import changeover
from changeover import MismatchError, PeerLostError, TimedOutError
from changeover.control.messages import Transfer
from changeover.sync.trainer_rank import TrainerRank
from tests.engines.tiny_checkpoints import PROMPTS, random_model, save_checkpoint, serves
from tests.support.processes import Side, run
from tests.support.toy import Toy

HEADS = [f"head{n}.weight" for n in range(8)]


def toy_weights(value=1.0):
    return {"text.weight": torch.full((3, 4), value), "tower.weight": torch.full((2, 2), value)}


def failure(kind, call):
    with pytest.raises(kind) as caught:
        call()
    return pickle.loads(pickle.dumps(caught.value))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint("dense", tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def engine(folder):
    """The last test to use it ends it."""
    with changeover.LocalEngine(folder, device="cpu", timeout=10_000) as engine:
        yield engine


def test_a_mismatch_lists_every_tensor_and_says_whether_the_engine_serves(engine):
    model = random_model("dense", 1)
    with changeover.connect(model, engine) as link:
        link.sync()
    spare = model.state_dict() | {name: torch.ones(2) for name in HEADS}
    with changeover.connect(spare, engine) as link:
        error = failure(MismatchError, link.sync)
    assert (sorted(error.tensors), error.engine_serves, serves(engine, model)) == (HEADS, True, True)
    assert "connect(ignore=...)" in str(error) and "Sender" not in str(error) and "Receiver" not in str(error)
    with changeover.connect(spare, engine, offload=[]) as link:
        error = failure(MismatchError, link.rollout().__enter__)
    assert (sorted(error.tensors), error.engine_serves, engine.state) == (HEADS, False, "asleep")


def test_a_refused_engine_leaves_the_link_with_those_that_it_had(engine):
    model = random_model("dense", 2)
    with changeover.connect(model, engines := [engine]) as link:
        link.sync()
        engines.append(object())
        failure(changeover.ChangeoverError, lambda: link.use(engines))
        model.load_state_dict(random_model("dense", 3).state_dict())
        with link.rollout() as report:  # another test may have left its cache asleep
            assert report.version == 2 and serves(engine, model)


def test_frozen_is_offered_only_for_an_engine_that_heeds_it(engine):
    few = {name: one for name, one in random_model("dense").state_dict().items() if "layers.0" not in name}
    with changeover.connect(few, engine) as link:
        error = failure(MismatchError, link.sync)
    assert len(error.tensors) > 5 and str(error).endswith("send what is missing")
    with changeover.connect({"text.weight": torch.ones(3, 4)}, Toy()) as link:
        assert "or list it in connect(frozen=...) if" in str(failure(MismatchError, link.sync))


def test_a_failure_in_mid_transfer_leaves_an_engine_that_does_not_serve(engine, monkeypatch):
    answer = TrainerRank.answer

    def fail_after_sending(self, request):
        reply = answer(self, request)
        if isinstance(request, Transfer):
            raise changeover.VerificationError("it fell over", tensors=HEADS)
        return reply

    with changeover.connect(random_model("dense"), engine, route="staged") as link:
        with link.rollout():
            assert engine.state == "serving"
        monkeypatch.setattr(TrainerRank, "answer", fail_after_sending)
        error = failure(changeover.VerificationError, link.sync)
    assert (error.ranks, error.tensors) == (("trainer rank 0",), tuple(HEADS))
    assert (error.engine_serves, engine.state) == (False, "broken")


def test_each_phase_and_each_change_of_the_engines_state_is_logged(engine, caplog):
    with changeover.connect(random_model("dense"), engine, offload=[]) as link:
        with link.rollout():
            caplog.clear()
        with caplog.at_level(logging.DEBUG, "changeover"), link.rollout() as report:
            assert (link.status().phase, link.status().waiting_for) == ("rollout", ())
        assert link.status().phase == "idle"
    for phase in report.phases:
        assert f"rank 0: {phase.name} begins" in caplog.text and f"rank 0: {phase.name} took" in caplog.text
    info = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
    assert sum("handed over version 2: offload" in line for line in info) == 1
    states = [line.split()[1] for line in info if line.startswith("engine:")]
    assert list(dict.fromkeys(states)) == ["mapped,", "serving,", "asleep,"]


def test_the_links_timeout_limits_the_wait_for_a_request(engine):
    model = random_model("dense", 2)
    with changeover.connect(model, engine, timeout=1) as link, ThreadPoolExecutor(1) as pool:
        link.rollout().__enter__()
        os.kill(engine._workers.pids[0], signal.SIGSTOP)
        request = pool.submit(engine.generate, PROMPTS, max_new_tokens=2)
        try:
            until(lambda: engine._channel._owing)
            error = failure(TimedOutError, link.sync)
        finally:
            os.kill(engine._workers.pids[0], signal.SIGCONT)
        assert "still running" in str(error) and error.engine_serves
        assert len(request.result(60)) == len(PROMPTS)


def test_a_stopped_engine_is_named_and_fails_the_sync_by_the_links_timeout(engine, caplog):
    caplog.set_level(logging.INFO, "changeover")
    with changeover.connect(random_model("dense"), engine, timeout=1) as link, ThreadPoolExecutor(1) as pool:
        os.kill(engine._workers.pids[0], signal.SIGSTOP)
        syncing = pool.submit(link.sync)
        until(lambda: (link.status().phase, link.status().waiting_for) == ("wake_weights", ("LocalEngine",)))
        error = failure(TimedOutError, syncing.result)
    assert "no progress for 4 s" in str(error) and "connect(timeout=...), which is 1 s. To" in str(error)
    assert (error.ranks, error.engine_serves) == (("engine rank 0",), False)
    assert "into phase wake_weights, waiting for LocalEngine" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize(("how", "kind"), [(signal.SIGKILL, PeerLostError), (signal.SIGSTOP, TimedOutError)])
def test_an_engine_that_is_lost_in_the_sync_itself(folder, monkeypatch, how, kind):
    answer = TrainerRank.answer

    def strike(self, request):
        if isinstance(request, Transfer):
            os.kill(engine._workers.pids[0], how)
        return answer(self, request)

    with changeover.LocalEngine(folder, device="cpu") as engine:
        with changeover.connect(random_model("dense"), engine) as link:
            link.sync()
        monkeypatch.setattr(TrainerRank, "answer", strike)
        with changeover.connect(random_model("dense"), engine, timeout=2, route="staged") as link:
            error = failure(kind, link.sync)
    assert error.engine_serves is False and error.ranks[0].startswith("engine rank")
    assert "changeover-engine" not in {thread.name for thread in threading.enumerate()}


def test_a_group_without_rank_0_hands_over_and_sees_who_is_late(tmp_path):
    """Rank 0 of the job makes no call."""
    late = tmp_path / "late"

    def train(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return "group is" in str(
                failure(changeover.ChangeoverError, lambda: changeover.connect({}, None, group=group))
            )
        toy, weights = Toy() if rank == 2 else None, toy_weights()
        with changeover.connect(weights, toy, offload=[], group=group) as link:
            for version in (1, 2):
                weights["text.weight"].fill_(version)
                with link.rollout() as report:
                    assert report.version == version
                    assert toy is None or torch.equal(toy.module.text.weight, weights["text.weight"])
            assert toy is None or toy.own.guard.state == "asleep"
        with changeover.connect(weights, toy, group=group) as link, ThreadPoolExecutor(1) as pool:
            if rank == 2:
                until(late.exists)
            syncing = pool.submit(lambda: link.rollout().__enter__())
            if rank == 1:
                until(lambda: link.status().waiting_for == ("trainer rank 1",))
                late.touch()
            syncing.result(60)

            def refuse(tags):
                raise changeover.UnsupportedError("no", tensors=HEADS)

            if toy:
                toy.resume = refuse
                toy.own.release(["weights"])
            refused = failure(changeover.UnsupportedError, link.sync)
        with changeover.connect(weights, toy, group=group, timeout=3) as link:
            alone = failure(TimedOutError, link.sync) if rank == 1 else None
            dist.barrier(group)
        return refused, alone

    ((outsider, (refused, alone), (also_refused, _)),) = run(Side(train, 3))
    assert outsider and str(refused) == "On trainer rank 1: the toy: no"
    for error in (refused, also_refused):
        assert (error.ranks, error.tensors, error.engine_serves) == (("the toy",), tuple(HEADS), False)
    assert (alone.ranks, alone.engine_serves) == (("trainer rank 1",), None)
    assert "connect(timeout=...), which is 3 s" in str(alone)


@pytest.mark.parametrize("members", [(0, 2), (1, 2)], ids=str)
def test_a_senders_group_needs_no_other_rank(address, members):
    def train(rank):
        group = dist.new_group(list(members))
        if rank not in members:
            return None
        mesh = dist.DeviceMesh.from_group(group, "cpu")
        shard = dist.tensor.DTensor.from_local(torch.full((1, 3), float(rank)), mesh, [dist.tensor.Shard(0)])
        with changeover.Sender({"weight": shard}, address, group=group) as sender:
            return sender.send().version

    def serve(rank):
        module = nn.Linear(3, 2, bias=False)
        with changeover.Receiver(module, address) as receiver:
            receiver.receive()
        return module.weight[:, 0].tolist()

    versions, (rows,) = run(Side(train, 3), Side(serve))
    assert versions == [1 if rank in members else None for rank in range(3)] and rows == list(members)


def test_closing_ends_every_thread(address):
    def train(rank):
        torch.set_num_threads(3)
        before, names = threading.enumerate(), set()
        weights, toys = {"weight": torch.ones(4096, 4096)}, [Toy(), Toy()]

        async def roll():
            async with link.rollout():
                names.update(thread.name for thread in threading.enumerate())

        loop = asyncio.new_event_loop()
        with changeover.connect(toy_weights(), toys, offload=[]) as link:
            loop.run_until_complete(roll())
        with (
            changeover.Sender(weights, address) as sender,
            changeover.Receiver(nn.Linear(4096, 4096, bias=False), address) as receiver,
            ThreadPoolExecutor(1) as pool,
        ):
            received = pool.submit(receiver.receive)
            assert sender.send().version == received.result(60).version
            names.update(thread.name for thread in threading.enumerate())
        assert threading.enumerate() == before
        return names

    ((names,),) = run(Side(train))
    assert {"changeover-monitor", "changeover-copy_0"} <= names


def test_integrations_use_no_private_member_of_a_link_a_sender_or_a_receiver(address):
    with (
        changeover.connect(toy_weights(), Toy()) as link,
        changeover.Sender({}, address) as sender,
        changeover.Receiver(nn.Linear(1, 1), address) as receiver,
    ):
        private = {n for one in (link, sender, receiver) for n in dir(one) if n[0] == "_" and n[1] != "_"}
    assert {"_trainers", "_send", "_participant"} <= private
    root = Path(changeover.__file__).parent
    uses = [
        f"{path.relative_to(root)}: {ast.unparse(node)}"
        for folder in ("frameworks", "engines", "cli")
        for path in (root / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert not uses
