"""Tiny models that vLLM can generate from, and their checkpoints at each version."""

from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from tests.lanes.sweep.architectures import ARCHITECTURES, GEMMA4_MOE, SMALL, build, randomise

LONG = {"max_position_embeddings": 32768}
KINDS = {
    "dense": ("qwen2", LONG),
    "text": ("llama", {}),  # Qwen2 would ignore our tokenizer
    "tied": ("llama", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", LONG),
    "gemma4": ("gemma4_text", dict.fromkeys(GEMMA4_MOE) | {"enable_moe_block": False}),
    "mla": ("deepseek_v3", {"kv_lora_rank": 256, "qk_rope_head_dim": 64}),
}
ENDLESS = 30_000
"""More tokens than any test waits for."""
ROUNDING = 0.05
"""An upper bound on `gap` for the same weights."""
PROMPTS = [[5, 6, 7, 8], list(range(20, 60))]


def model(kind, version):
    if kind == "vision":
        return randomise(_llava(), version)
    name, settings = KINDS[kind]
    return build(name, ARCHITECTURES[name] | settings, version)


def _llava():
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=28, patch_size=14, hidden_act="gelu", **tower),
        text_config=transformers.LlamaConfig(**SMALL, architectures=["LlamaForCausalLM"]),
        image_token_index=3,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config).to(torch.bfloat16)


def checkpoint(root, kind, version):
    folder = root / f"{kind}-{version}"
    if not folder.exists():
        model(kind, version).save_pretrained(folder)
        if kind == "vision":  # vLLM knows only the names that published checkpoints have
            tower = "vision_tower.", "vision_tower.vision_model."
            save_file(
                {n.replace(*tower): t for n, t in tensors(folder).items()}, folder / "model.safetensors"
            )
        text_processor(kind).save_pretrained(folder)
    return str(folder)


def text_processor(kind):
    words = {"<image>" if number == 3 else f"w{number}": number for number in range(SMALL["vocab_size"])}
    core = Tokenizer(WordLevel(words, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w2")
    if kind != "vision":
        return tokenizer
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    return transformers.LlavaProcessor(images, tokenizer, 14, "default", num_additional_image_tokens=1)


@cache
def _in_full_precision(kind, version):
    return model(kind, version).float().eval()


@torch.no_grad()
def gap(kind, version, prompt, tokens, logprobs, part=slice(None)):
    """How far this part of an answer's log-probabilities is from transformers', at the median."""
    logits = _in_full_precision(kind, version)(torch.tensor([prompt + tokens])).logits[
        0, len(prompt) - 1 : -1
    ]
    theirs = logits.log_softmax(-1)[range(len(tokens)), tokens]
    return (theirs - torch.tensor(logprobs))[part].abs().median().item()


def tensors(folder):
    return load_file(f"{folder}/model.safetensors")
