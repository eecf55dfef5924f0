"""transformers drops a prefix from a published vision tower's names. Other engines still want it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import changeover
from tests.support.weights import Tensors, assert_same, poison, step

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=28, patch_size=14, **SIZES),
        text_config=transformers.LlamaConfig(vocab_size=32, **SIZES),
    )
    return transformers.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("engine", ["the files' names", "a model made from its configuration"])
def test_a_model_from_published_files(engine, tmp_path, address):
    llava().save_pretrained(tmp_path)
    file, tower = tmp_path / "model.safetensors", ("vision_tower.", "vision_tower.vision_model.")
    saved = {
        name.replace(*reversed(tower)): tensor for name, tensor in load_file(file).items()
    }  # 5.5 keeps it
    published = {name.replace(*tower): tensor.clone() for name, tensor in saved.items()}
    save_file(published, file)
    trainer = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path)
    if engine == "the files' names":
        module = Tensors({name: torch.empty_like(tensor) for name, tensor in published.items()})
        expected = published
    else:
        module, expected = llava(), trainer.state_dict()
    poison(module.state_dict())
    with changeover.Sender(trainer, address) as sender, changeover.Receiver(module, address) as receiver:
        step(sender, receiver)
    assert_same(dict(module.state_dict()), dict(expected))
