"""`connect`, in one process and over FSDP2 ranks, with real engines."""

import asyncio
import os
import signal
import tempfile
import time

import msgspec
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import changeover
from changeover.cli.ranks import Rank, Ranks
from changeover.control.messages import Transfer
from changeover.errors import ChangeoverError
from changeover.sync.trainer_rank import TrainerRank
from tests.engines.tiny_checkpoints import PROMPTS, random_model, save_checkpoint, serves


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint("dense", tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def engine(folder):
    with changeover.LocalEngine(folder, device="cpu") as engine:
        yield engine


def kill(engine):
    """It waits, because an engine that is still dying when a sync begins costs that sync its timeout."""
    (worker,) = engine._workers.pids
    os.kill(worker, signal.SIGKILL)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)


def test_rollout_syncs_on_entry_with_or_without_async(engine):
    model = random_model("dense")

    def plain(rollout):
        with rollout as report:
            return report, serves(engine, model)

    async def awaited(rollout):
        async with rollout as report:
            return report, serves(engine, model)

    with changeover.connect(model, engine) as link:
        for version in range(1, 7):
            rollout = link.rollout()
            model.load_state_dict(random_model("dense", seed=version).state_dict())
            assert not serves(engine, model)
            report, current = plain(rollout) if version % 2 else asyncio.run(awaited(rollout))
            assert (report.version, report.bytes, current) == (version, 4 * model.num_parameters(), True)
        with pytest.raises(KeyError), link.rollout():
            raise KeyError
        assert link.sync().version == 8


@pytest.mark.long
def test_replicas_join_and_leave_a_link_over_tcp(engine, folder):
    model = random_model("dense", seed=30)
    with (
        changeover.LocalEngine(folder, device="cpu") as other,
        changeover.connect(model, engine, address="tcp://:0", route="network", staging_bytes=1 << 16) as link,
    ):
        link.sync()
        for version, used in enumerate(([engine, other], [other], [engine]), 2):
            if used == [engine]:
                kill(other)
                with pytest.raises(ChangeoverError, match="signal 9"):
                    link.sync()
            link.use(used)
            model.load_state_dict(random_model("dense", seed=30 + version).state_dict())
            report = link.sync()
            assert (report.version, report.routes) == (
                version,
                {"network": len(used) * 4 * model.num_parameters()},
            )
            assert all(serves(one, model) for one in used) and serves(engine, model) == (engine in used)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": "tcp://0.0.0.0:0"}, "Other hosts can't connect"),
        ({"address": "/tmp"}, "tcp://HOST:PORT"),
        ({"address": "tcp://:0", "token": ""}, "isn't empty"),
    ],
)
def test_a_bad_address_or_token_is_refused(engine, options, message):
    with pytest.raises(ChangeoverError, match=message):
        changeover.connect(random_model("dense"), engine, **options)


def test_close_removes_what_connect_made(engine, tmp_path_factory, monkeypatch):
    temporary = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    model = random_model("dense", seed=20)
    with changeover.connect(model, engine) as link:
        (directory,) = temporary.glob("changeover-*")
        assert directory.stat().st_mode & 0o777 == 0o700
        with pytest.raises(ChangeoverError, match="already has a link"):
            changeover.connect(model, engine)
        link.sync()
    link.close()
    assert not list(temporary.glob("changeover-*"))
    assert serves(engine, model)
    with pytest.raises(ChangeoverError, match="link is closed"):
        link.sync()


def test_a_refused_sync_leaves_the_old_version_serving(engine):
    old, new = random_model("dense", seed=21), random_model("dense", seed=22)
    with changeover.connect(old, engine) as link:
        link.sync()
    new.value_head = torch.nn.Linear(2, 1)
    with changeover.connect(new, engine) as link, pytest.raises(ChangeoverError, match="value_head"):
        link.sync()
    assert serves(engine, old)
    with changeover.connect(new, engine, ignore=["value_head.*"], route="staged", verify=False) as link:
        assert {route for route, size in link.sync().routes.items() if size} == {"staged"}
    assert serves(engine, new)


def test_a_sync_that_fails_midway_breaks_the_engine_until_one_succeeds(engine, monkeypatch):
    answer = TrainerRank.answer

    def fail_after_sending(self, request):
        reply = answer(self, request)
        if isinstance(request, Transfer):
            raise OSError("the trainer fell over")
        return reply

    model = random_model("dense", seed=23)
    with changeover.connect(model, engine, route="staged") as link, monkeypatch.context() as patch:
        patch.setattr(TrainerRank, "answer", fail_after_sending)
        with pytest.raises(ChangeoverError, match="the trainer fell over"):
            link.sync()
    with changeover.connect(model, engine) as link:
        with pytest.raises(ChangeoverError, match="engine is broken"):
            engine.generate(PROMPTS)
        link.sync()
    assert serves(engine, model)


@pytest.mark.parametrize(
    ("given", "message"),
    [(7.5, r"can't drive a builtins.float"), (None, "No trainer rank gave")],
)
def test_what_is_not_an_engine(given, message):
    with pytest.raises(ChangeoverError, match=message):
        changeover.connect(torch.nn.Linear(2, 2), given)


def test_a_bad_option_leaves_the_engine_free(engine):
    for options in ({"route": "pigeon"}, {"timeout": -1}):
        with pytest.raises(ChangeoverError, match=next(iter(options))):
            changeover.connect(random_model("dense"), engine, **options)
    with changeover.connect(random_model("dense"), engine) as link:
        assert link.sync().version == 1


class Job(msgspec.Struct):
    folder: str


class Seen(msgspec.Struct):
    rank: int
    what: str
    outcome: str


def two_trainers(rank: Rank, job: Job) -> None:
    def attempt(what, call):
        try:
            outcome = call()
        except ChangeoverError as error:
            outcome = error
        rank.report(Seen(rank.index, what, str(outcome)))

    model = random_model("dense")
    mesh = init_device_mesh("cpu", (2,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)

    def sync_new_weights(link, seed, holds_engine):
        whole = random_model("dense", seed)
        for shard, weight in zip(model.parameters(), whole.parameters(), strict=True):
            shard.detach().to_local().copy_(weight.detach().chunk(2)[rank.index])
        report = link.sync()
        copies = report.bytes / (4 * whole.num_parameters())
        return report.version, copies, serves(engine, whole) == holds_engine

    attempt("no engine", lambda: changeover.connect(model, [None, 7][rank.index]))
    with changeover.LocalEngine(job.folder, device="cpu") as engine:
        with changeover.connect(model, engine if rank.index == 1 else None) as link:
            attempt("one engine", lambda: sync_new_weights(link, 1, rank.index == 1))
        with changeover.connect(model, engine) as link:
            for seed in (2, 3):
                attempt("two engines", lambda: sync_new_weights(link, seed, True))  # noqa: B023
            if rank.index == 1:
                kill(engine)
            attempt("dead engine", link.sync)
        with changeover.connect(model, engine if rank.index == 0 else None, timeout=1) as link:
            if rank.index == 0:
                start = time.monotonic()
                attempt("alone", link.sync)
                attempt("on time", lambda: time.monotonic() - start < 20)
            dist.barrier()


@pytest.mark.long
def test_every_trainer_rank_sees_the_same_outcome(folder):
    with Ranks(
        "tests.sync.test_link:two_trainers", Job(str(folder)), size=2, device="cpu", timeout=200
    ) as ranks:
        events = list(ranks.events(Seen))

    def seen(what, rank):
        return " ".join(event.outcome for event in events if (event.what, event.rank) == (what, rank))

    for rank in (0, 1):
        assert "can't drive a builtins.int" in seen("no engine", rank)
        assert seen("one engine", rank) == "(1, 1.0, True)"
        assert seen("two engines", rank) == "(1, 2.0, True) (2, 2.0, True)"
        assert "Engine rank 0 was ended by signal 9" in seen("dead engine", rank)
    assert seen("dead engine", 0).startswith("On trainer rank 1:")
    assert "did not make this call in time" in seen("alone", 0)
    assert seen("on time", 0) == "True"
