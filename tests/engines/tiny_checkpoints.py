"""Tiny random checkpoints, and a tokenizer for them that needs no network."""

import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTEXT = 96
EOS = 1
PROMPTS = [[3, 4, 5], [9]]
_WORDS = ["<pad>", "<eos>", "<unk>", *string.digits, *string.ascii_lowercase, *" +=.:?\n#-"]
VOCABULARY = len(_WORDS)

_COMMON = dict(  # noqa: C408
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=CONTEXT,
    bos_token_id=None,
    eos_token_id=EOS,
    pad_token_id=0,
    initializer_range=0.2,  # Large, so that different weights give clearly different predictions.
)
_CONFIGS = {
    "dense": lambda: transformers.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, **_COMMON),
    "moe": lambda: transformers.Qwen3MoeConfig(
        num_key_value_heads=2,
        head_dim=8,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        **_COMMON,
    ),
    "mla": lambda: transformers.DeepseekV3Config(
        num_key_value_heads=4,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_nope_head_dim=8,
        qk_rope_head_dim=8,
        v_head_dim=8,
        first_k_dense_replace=1,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        moe_intermediate_size=16,
        **_COMMON | {"vocab_size": VOCABULARY + 1},  # Odd, so that TP2 can't shard it.
    ),
}


def random_model(kind: str, seed: int = 0):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(_CONFIGS[kind]()).eval()


def character_tokenizer():
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        chat_template="{% for message in messages %}{{ message.content | lower }}\n{% endfor %}:",
    )


def save_checkpoint(kind: str, folder: Path, *, tokenizer: bool = True) -> Path:
    """Its generation config is full of settings that would distort sampling if an engine obeyed them."""
    model = random_model(kind)
    model.generation_config.update(
        do_sample=True, top_k=2, top_p=0.5, temperature=0.3, repetition_penalty=3.0, suppress_tokens=[5, 6]
    )
    model.save_pretrained(folder)
    if tokenizer:
        character_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def logprobs_of(model, prompt: list[int], tokens: list[int], temperature: float = 1.0) -> torch.Tensor:
    """[token, vocabulary], from one plain forward pass with no padding and no cache."""
    logits = model(torch.tensor([prompt + tokens], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).cpu()


def gap(model, completions, temperature: float = 1.0) -> torch.Tensor:
    """How far each of an engine's log-probabilities is from the model's."""
    return torch.cat(
        [
            logprobs_of(model, one.prompt, one.tokens, temperature)[range(len(one.tokens)), one.tokens]
            - torch.tensor(one.logprobs)
            for one in completions
        ]
    ).abs()


def serves(engine, model):
    return bool(gap(model, engine.generate(PROMPTS, max_new_tokens=4)).max() < 1e-4)
