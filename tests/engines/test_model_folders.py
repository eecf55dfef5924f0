"""A model's folder as people edit, copy and clone it. Every command, and LocalEngine, reads it this way."""

import json

import pytest
from safetensors.torch import load_file, save_file

from changeover.engines.local.config import read_config
from changeover.engines.local.loading import load_config, load_weights
from tests.engines.tiny_checkpoints import save_checkpoint
from tests.support.processes import fails


def config(**changes):
    return json.dumps({"model_type": "qwen2", "num_hidden_layers": 3} | changes, indent=2).encode()


def test_windows_line_ends_and_a_link(tmp_path):
    (tmp_path / "blob").write_bytes(config().replace(b"\n", b"\r\n\r\n"))
    (tmp_path / "config.json").symlink_to("blob")
    assert load_config(str(tmp_path), False).num_hidden_layers == 3
    with fails("is a file", "folder"):
        load_config(str(tmp_path / "config.json"), False)
    (tmp_path / "blob").unlink()
    with fails("Can't read", "config.json"):
        load_config(str(tmp_path), False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (config().decode().encode("utf-8-sig"), "BOM"),
        (config().decode().encode("utf-16"), "as UTF-8"),
        (config()[:-1], "line 4"),
        (b"[]", "isn't a JSON object"),
        (b"{}", "model_type"),
        (config(hidden_size="64"), "expected int"),
        (config(num_hidden_layers=10**9), "num_hidden_layers in"),
        (config(text_config={"num_experts": 10**9}), "num_experts in"),
        (config(num_attention_heads=0), "num_attention_heads in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_configuration_names_its_fault(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    with fails(str(tmp_path), cause):
        read_config(str(tmp_path), False)


def test_weights_that_are_missing_are_not_made_up(tmp_path):
    file = save_checkpoint("dense", tmp_path, tokenizer=False) / "model.safetensors"
    weights = {
        name: tensor.clone() for name, tensor in load_file(file).items() if name != "model.norm.weight"
    }
    save_file(weights, file)
    with fails("no weights for model.norm.weight"):
        load_weights(str(tmp_path), False)
    file.write_bytes(file.read_bytes()[:-1])
    with fails("model.safetensors is truncated"):
        load_weights(str(tmp_path), False)
