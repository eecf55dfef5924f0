import json

import pytest
import torch
from safetensors.torch import save_file

import changeover
from tests.support.processes import fails


@pytest.fixture
def folder(tmp_path):
    save_file({"a": torch.ones(4)}, tmp_path / "one.safetensors")
    save_file({"b": torch.ones(4)}, tmp_path / "two.safetensors")
    return tmp_path


def index(folder, **files):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: (f / "two.safetensors").write_bytes((f / "two.safetensors").read_bytes()[:-3]),
            "two.safetensors is truncated",
        ),
        (lambda f: (f / "two.safetensors").write_text("version https://git-lfs"), "not a safetensors file"),
        (lambda f: index(f, a="one.safetensors", c="three.safetensors"), "three.safetensors"),
        (lambda f: index(f, a="one.safetensors", c="two.safetensors"), "lists c"),
        (lambda f: (f / "model.safetensors.index.json").write_text("{"), "not JSON"),
        (lambda f: save_file({"a": torch.ones(4)}, f / "three.safetensors"), "a is in"),
        (lambda f: [file.unlink() for file in f.glob("*.safetensors")], "no .safetensors file"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(folder, address, damage, message):
    changeover.Sender(folder, address).close()
    damage(folder)
    with fails(message):
        changeover.Sender(folder, address)
