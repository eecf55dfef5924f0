"""Safetensors folders as people save, copy and clone them."""

import json
from contextlib import suppress

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import changeover
from changeover.sources.safetensors import Checkpoint
from tests.support.fuzzing import JSON, spliced
from tests.support.processes import Side, fails, run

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
            "one.bin, two.bin: weights in torch's pickle format",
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


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ("pytorch_model.bin training_args.bin", "pytorch_model.bin", "pickle format"),
        ("pytorch_model.bin checkpoint-5/model.safetensors", "", "holds pytorch_model.bin:"),
        ("model.gguf", "model.gguf", "GGUF"),
        ("__0_0.distcp __1_0.distcp", "", "keep all its files"),
        ("model_world_size_2_rank_0.pt optim_world_size_2_rank_0.pt", "", "verl.model_merger"),
        ("adapter_config.json adapter_model.safetensors", "", "merge_and_unload"),
        ("adapter_config.json adapter_model.safetensors", "adapter_model.safetensors", "merge_and_unload"),
        ("adapter_config.json adapter_model.bin model.safetensors", "", "If a merged model"),
        ("adapter_model.safetensors model.safetensors", "", "merge_and_unload"),
        ("training_args.bin c-5/model.safetensors c-9/pytorch_model.bin runs/log", "", "in c-5, c-9; give"),
        ("data.pt actor/model_world_size_2_rank_0.pt actor/huggingface/config.json", "", "in actor; give"),
        ("blobs/12 snapshots/ab/model.safetensors .no_exist/ab/a.safetensors", "", "in snapshots/ab; give"),
    ],
)
def test_what_else_people_save_is_named(tmp_path, files, given, message):
    for file in (tmp_path / name for name in files.split()):
        file.parent.mkdir(parents=True, exist_ok=True)
        (save_file if file.suffix == ".safetensors" else torch.save)({file.name: torch.ones(4)}, file)
    with fails(message):
        Checkpoint(tmp_path / given).tensors()


def test_a_file_or_an_index_chooses_among_what_a_folder_holds(folder):
    index(folder, **FILES)
    beside(folder, "model.safetensors", a=(4,), b=(4,))
    (folder / "adapter_config.json").write_text("{}")
    assert Checkpoint(folder / INDEX).tensors()["a"].tolist() == [1] * 4
    assert Checkpoint(folder / "model.safetensors").tensors()["a"].tolist() == [7] * 4


def test_the_shards_of_ranks_are_refused_and_both_remedies_work(tmp_path):
    whole = torch.arange(24.0).view(4, 6)

    def save(rank):
        mesh = init_device_mesh("cpu", (2,))
        for name, dim, joined in (("rows", 0, False), ("columns", 1, False), ("joined", 0, True)):
            writer = dcp.HuggingFaceStorageWriter(
                str(tmp_path / name), save_distributed=True, enable_consolidation=joined
            )
            dcp.save({"w": distribute_tensor(whole, mesh, [Shard(dim)])}, storage_writer=writer)

    run(Side(save, 2))
    for path in (tmp_path / "rows", tmp_path / "columns", max((tmp_path / "rows").glob("*.safetensors"))):
        with fails("one rank's shards", "keep all"):
            Checkpoint(path).tensors()
    state = {"w": torch.zeros(4, 6)}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "rows")), no_dist=True)
    assert state["w"].equal(whole) and Checkpoint(tmp_path / "joined").tensors()["w"].equal(whole)
