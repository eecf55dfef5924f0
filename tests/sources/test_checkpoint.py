"""Safetensors folders as people save, copy and clone them."""

import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import changeover
from changeover.sources.safetensors import Checkpoint
from tests.support.fuzzing import JSON, spliced
from tests.support.processes import fails

INDEX = "model.safetensors.index.json"
FILES = {"a": "one.safetensors", "b": "two.safetensors"}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 96\n"


@pytest.fixture
def folder(tmp_path):
    save_file({"a": torch.ones(4)}, tmp_path / "one.safetensors")
    save_file({"b": torch.zeros(4)}, tmp_path / "two.safetensors")
    return tmp_path


def index(folder, encoding="utf-8", **files):
    (folder / INDEX).write_text(json.dumps({"weight_map": files}, indent=2), encoding, newline="\r\n")


def beside(folder, name, **shapes):
    save_file({key: torch.full(shape, 7.0) for key, shape in shapes.items()}, folder / name)


def as_in_the_hubs_cache(folder):
    index(folder, **FILES)
    (folder / "blobs").mkdir()
    for number, name in enumerate([INDEX, *FILES.values()]):
        (folder / name).rename(folder / f"blobs/{number}")
        (folder / name).symlink_to(f"blobs/{number}")


@pytest.mark.parametrize(
    "save",
    [
        lambda f: index(f, "utf-8-sig", **FILES),
        lambda f: index(f, "utf-16", **FILES),
        lambda f: index(f, a="./one.safetensors", b="two.safetensors"),
        lambda f: [index(f, **FILES), beside(f, "model-00001-of-00003.safetensors", a=(4,))],
        lambda f: [index(f, **FILES), beside(f, "consolidated.safetensors", other=(4,))],
        lambda f: beside(f, "consolidated.safetensors", other=(4,)),
        lambda f: (f / "._one.safetensors").write_bytes(b"macOS"),
        as_in_the_hubs_cache,
    ],
)
def test_the_same_tensors_are_read(folder, save):
    save(folder)
    found = Checkpoint(folder).tensors()
    assert {name: tensor.tolist() for name, tensor in found.items()} == {"a": [1] * 4, "b": [0] * 4}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: (f / "two.safetensors").write_bytes((f / "two.safetensors").read_bytes()[:-3]),
            "two.safetensors is truncated",
        ),
        (lambda f: (f / "two.safetensors").write_text("<html>"), "not a safetensors file"),
        (lambda f: (f / "two.safetensors").write_text(POINTER), "two.safetensors is only a Git LFS pointer"),
        (lambda f: (f / INDEX).write_text(POINTER), "json is only a Git LFS pointer"),
        (lambda f: (f / "three.safetensors").symlink_to("gone"), "three.safetensors, a link to gone"),
        (lambda f: (f / INDEX).symlink_to("gone"), "json, a link to gone"),
        (lambda f: [index(f, **FILES), beside(f, "model.safetensors", a=(4,), b=(4,))], "two checkpoints"),
        (lambda f: index(f, a=f"../{f.name}/one.safetensors"), "no file in its folder"),
        (lambda f: index(f, a=str(f / "one.safetensors")), "no file in its folder"),
        (index, "lists no tensor"),
        (
            lambda f: [file.rename(file.with_suffix(".bin")) for file in f.glob("*.*")],
            "only one.bin, two.bin",
        ),
        (lambda f: index(f, a="one.safetensors", c="three.safetensors"), "three.safetensors"),
        (lambda f: index(f, a="one.safetensors", c="two.safetensors"), "lists c"),
        (lambda f: (f / INDEX).write_text("{"), "not JSON"),
        (lambda f: save_file({"a": torch.ones(4)}, f / "three.safetensors"), "a is in"),
        (lambda f: [file.unlink() for file in f.glob("*.safetensors")], "no .safetensors file"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(folder, address, damage, message):
    changeover.Sender(folder, address).close()
    damage(folder)
    with fails(message):
        changeover.Sender(folder, address)


def test_any_index_gives_its_tensors_or_our_error(folder):
    files = st.sampled_from([*FILES.values(), "", ".", "a\0", "\ud800", "x" * 300]) | spliced("..", "/")
    weight_maps = st.dictionaries(st.sampled_from("abc"), files) | JSON

    @settings(max_examples=60, deadline=None)
    @given(weight_maps.map(lambda found: json.dumps({"weight_map": found}).encode()) | st.binary())
    def read(content):
        (folder / INDEX).write_bytes(content)
        with suppress(changeover.ChangeoverError):
            assert Checkpoint(folder).tensors().keys() >= json.loads(content)["weight_map"].keys()

    read()
