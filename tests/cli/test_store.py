"""`changeover versions`, `changeover export`, and `changeover push` from a store."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from changeover import Sender
from changeover.cli.main import main
from changeover.cli.push import follow
from changeover.engines import dispatch
from changeover.store import export
from tests.engines.tiny_checkpoints import random_model
from tests.support.deltas import nudge
from tests.support.stores import BF16, Objects, at_step
from tests.support.toy import Toy
from tests.support.weights import assert_same, overwrite, snapshot

TOY = {"text.weight": (3, 4), "tower.weight": (2, 2)}
URL = "http://127.0.0.1:1"


@pytest.fixture
def store(tmp_path):
    return f"file://{tmp_path}/run"


@pytest.fixture
def command(monkeypatch, tmp_path):
    def run(words):
        monkeypatch.setattr(sys, "argv", ["changeover", *words.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(dispatch, "channel_to", lambda url, timeout: made)
    made = Toy()
    return made


def test_versions_are_listed_in_the_order_of_publication(store, command, capsys):
    assert "has no version" in command(f"versions {store}")
    with Sender(weights := at_step(0), store, delta=True, full_every=2) as sender:
        sent = [
            (overwrite(weights, at_step(n)), sender.send(version))[1] for n, version in enumerate((4, 9, 2))
        ]
    assert command(f"versions {store} --json") == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(one["version"], bool(one["full_bytes"]), bool(one["delta_bytes"])) for one in lines] == [
        (4, True, False),
        (9, False, True),
        (2, True, True),
    ]
    assert [(one["full_bytes"] or 0) + (one["delta_bytes"] or 0) for one in lines] == [
        r.wire_bytes for r in sent
    ]
    Objects(store)["versions/changeover-000000000002.json"] = b"[red]"
    assert "000000000002.json in file" in command(f"versions {store}")
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["Version", "4", "2"]


@pytest.mark.parametrize(("kind", "dtype", "shard_bytes"), [("dense", None, 1 << 30), ("moe", BF16, 20000)])
def test_transformers_loads_any_exported_version(store, command, monkeypatch, kind, dtype, shard_bytes):
    monkeypatch.setattr(export, "SHARD_BYTES", shard_bytes)
    model, expected = random_model(kind), {}
    with Sender(model, store, delta=True, dtype=dtype) as sender:
        for version in (1, 2, 3):
            for parameter in model.parameters():
                nudge(parameter, 0.05, version), parameter.data.view(-1)[version].add_(1)
            expected[sender.send().version] = snapshot(
                {n: t.to(dtype) for n, t in model.state_dict().items()}
            )
    for option, version in (("--version 2", 2), ("", 3)):
        assert command(f"export {store} out/{version} {option}") == 0
        loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
            f"out/{version}", output_loading_info=True
        )
        assert type(loaded) is type(model) and not any(notes.values())
        assert_same(loaded.state_dict(), expected[version])


def test_an_export_that_fails_leaves_nothing_and_overwrites_nothing(store, command, tmp_path, capsys):
    for step in (1, 2):
        with Sender(at_step(step), store) as sender:
            sender.send(7)
    assert command(f"export {store} out --version 7") == 0
    assert "Copy the model's" in capsys.readouterr().err
    assert "not an empty folder" in command(f"export {store} out")
    assert_same(load_file("out/model.safetensors"), at_step(2))
    assert "has no version 8" in command(f"export {store} new --version 8")
    assert "is not a store" in command("export ./run new")
    (objects := Objects(store))[objects.names("safetensors")[-1]] = b"short"
    assert "truncated" in command(f"export {store} new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def test_push_takes_a_stores_newest_version_or_the_one_named(store, command, toy, capsys):
    for version in (3, 4):
        with Sender(at_step(0, TOY, run=version), store) as sender:
            sender.send(version)
    for option, version in (("", 4), ("--version 3 --address tcp://127.0.0.1:0", 3)):
        assert command(f"push {store} --to {URL} {option}") == 0
        assert_same(toy.module.state_dict(), at_step(0, TOY, run=version))
        assert toy.own.guard.version == version and "Read 100%" in capsys.readouterr().err


def test_push_refuses_rounded_weights_for_a_wider_engine(store, command, toy):
    before = snapshot(toy.module)
    with Sender(at_step(0, TOY), store, dtype=BF16) as sender:
        sender.send()
    assert "was rounded from float32 to bfloat16" in command(f"push {store} --to {URL}")
    assert_same(toy.module, before)


@pytest.mark.parametrize("options", ["", "--address tcp://127.0.0.1:0"])
def test_push_follows_past_damage_and_a_restarted_trainer(store, command, toy, monkeypatch, capsys, options):
    def trainer():
        """A turn whenever the command waits."""
        for version, dtype in ((1, None), (2, None), (3, None), (2, torch.float16)):
            weights = {name: tensor.to(dtype) for name, tensor in at_step(0, TOY, run=version).items()}
            with Sender(weights, store) as sender:
                sender.send(version)
            if version == 3:
                (objects := Objects(store))[objects.names("safetensors")[-1]] = b"short"
                yield
            yield
            held.append(toy.own.guard.version)
            if version != 3:
                assert_same(toy.module.state_dict(), {name: t.float() for name, t in weights.items()})
        raise KeyboardInterrupt

    held, turns = [], trainer()
    monkeypatch.setattr(follow, "sleep", lambda seconds: next(turns))
    assert command(f"push {store} --to {URL} --follow --json {options}") == 130
    said = capsys.readouterr()
    assert held == [1, 2, 2, 2] and [json.loads(line)["version"] for line in said.out.splitlines()] == [
        1,
        2,
        2,
    ]
    assert said.err.count("warning: ") == 1 and "it is truncated" in said.err and toy.own._receiver is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("./folder --follow", "--follow needs a store"),
        ("{} --follow --version 1", "no --version"),
        ("{} --revision main", "give --version"),
        ("{} --address 10.0.0.1", "Give tcp://IP:0"),
        ("{}", "has no version"),
        ("gs://bucket/run", "is not a store"),
    ],
)
def test_mistakes_are_named(store, command, toy, options, message):
    assert message in command(f"push {options.format(store)} --to {URL}")
