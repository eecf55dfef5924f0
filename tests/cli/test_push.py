"""`changeover push`, into the engines' shared parts. The lanes push into real SGLang and vLLM."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from changeover import ChangeoverError
from changeover.cli.main import main
from changeover.cli.push.locate import locate
from changeover.engines import dispatch as engines
from tests.support.toy import Toy


@pytest.fixture
def toys(monkeypatch, tmp_path):
    found = {"http://127.0.0.1:1": Toy(), "http://127.0.0.1:2": Toy()}
    monkeypatch.setattr(engines, "channel_to", lambda url, timeout: found[url])
    monkeypatch.chdir(tmp_path)
    return list(found.values())


def push(monkeypatch, options):
    monkeypatch.setattr(sys, "argv", ["changeover", "push", *options.split()])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code


def save(folder, seed, **changes):
    torch.manual_seed(seed)
    weights = {"text.weight": torch.randn(3, 4), "tower.weight": torch.randn(2, 2).bfloat16()}
    weights |= {name.replace("_", "."): tensor for name, tensor in changes.items()}
    folder.mkdir()
    files = {name: f"model-{n}.safetensors" for n, name in enumerate(weights) if weights[name] is not None}
    for name, file in files.items():
        save_file({name: weights[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return weights


def holds(toy, weights):
    return all(torch.equal(weight, weights[name].float()) for name, weight in toy.module.named_parameters())


def test_versions_go_on_from_the_engines(toys, tmp_path, monkeypatch, capsys):
    one, two = "http://127.0.0.1:1", "http://127.0.0.1:2"
    runs = [(f"--to {one} {two}", 1), (f"--to {one} --to {two} --version 40", 40), (f"--to {one},{two}", 41)]
    for seed, (options, version) in enumerate(runs):
        weights = save(tmp_path / f"step{seed}", seed)
        assert push(monkeypatch, f"step{seed} {options} --json") == 0
        said = capsys.readouterr()
        assert json.loads(said.out).items() >= {"version": version, "engines": 2, "bytes": 2 * 64}.items()
        assert "Copied 100%" in said.err
        assert all(holds(toy, weights) and toy.own.guard.version == version for toy in toys)


def truncate(folder):
    file = folder / "model-1.safetensors"
    file.write_bytes(file.read_bytes()[:-3])


@pytest.mark.parametrize(
    ("changes", "damage", "message"),
    [
        ({}, truncate, "model-1.safetensors is truncated"),
        ({}, lambda folder: (folder / "model-0.safetensors").unlink(), "can't read new/model-0.safetensors"),
        ({"tower_weight": None}, str, "tower.weight; send what is missing, or list it in --frozen if"),
        ({"tower_weight": torch.ones(2, 3)}, str, "tower.weight"),
        ({"tower_weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}, str, "isn't quantised"),
        ({"other_weight": torch.ones(2)}, str, "no effect on the logits in --ignore"),
    ],
)
def test_a_bad_checkpoint_leaves_the_old_weights_serving(
    toys, tmp_path, monkeypatch, changes, damage, message
):
    old = save(tmp_path / "old", 1)
    assert push(monkeypatch, "old --to http://127.0.0.1:1") == 0
    save(tmp_path / "new", 2, **changes)
    damage(tmp_path / "new")
    assert message in push(monkeypatch, "new --to http://127.0.0.1:1 --timeout 20")
    assert holds(toys[0], old) and (toys[0].own.guard.state, toys[0].own.guard.version) == ("serving", 1)


def test_what_is_declared_may_be_missing_or_spare(toys, tmp_path, monkeypatch):
    weights = save(tmp_path / "new", 2, tower_weight=None, other_weight=torch.ones(2))
    assert push(monkeypatch, "new --to http://127.0.0.1:1 --frozen tower.* --ignore other.*") == 0
    assert holds(toys[0], weights | {"tower.weight": toys[0].tower})


def test_a_sleeping_engine_is_left_asleep(toys, tmp_path, monkeypatch):
    save(tmp_path / "new", 2)
    toys[0].own.release()
    assert "asleep" in push(monkeypatch, "new --to http://127.0.0.1:1")
    assert toys[0].own.guard.state == "asleep"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("./absent --to http://127.0.0.1:1", "does not exist"),
        ("new/absent --to http://127.0.0.1:1", "does not exist"),
        ("new --to 127.0.0.1:1", "isn't a server's address"),
        ("new --to ,", "--to needs"),
        ("new --to http://127.0.0.1:1 http://127.0.0.1:1/v1", "twice"),
        ("new --to http://127.0.0.1:1 --revision main", "--revision is for"),
        ("new --to http://127.0.0.1:1 --in-flight wait", '"drain"'),
        ("--to http://127.0.0.1:1 http://127.0.0.1:2 new", "checkpoint first"),
    ],
)
def test_mistakes_are_named(toys, tmp_path, monkeypatch, options, message):
    save(tmp_path / "new", 2)
    assert message in push(monkeypatch, options)


def test_a_hub_model_is_found_in_its_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--team--model", "a" * 40
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    save(repository / "snapshots" / commit, 1)
    assert locate("team/model", None) == repository / "snapshots" / commit
    with pytest.raises(ChangeoverError, match="team/other is not on this host, and can't be fetched"):
        locate("team/other", None)
    (repository / "refs/adapter").write_text("b" * 40)
    (repository / "snapshots" / ("b" * 40)).mkdir()
    (repository / "snapshots" / ("b" * 40) / "adapter_config.json").write_text("{}")
    with pytest.raises(ChangeoverError, match="a PEFT adapter"):
        locate("team/model", "adapter")
