"""A small random mixture of experts, in sizes that the engines' GPU kernels take. It needs no download."""

_VOCABULARY = 1024


def save_sample(folder: str, ranks: int) -> None:
    """It can be cut into `ranks` tensor-parallel shards."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = transformers.AutoConfig.for_model(
        "qwen3_moe", vocab_size=_VOCABULARY, num_hidden_layers=2, max_position_embeddings=2048,
        hidden_size=512, intermediate_size=128 * ranks, head_dim=128, num_attention_heads=2 * ranks,
        num_key_value_heads=ranks, moe_intermediate_size=128 * ranks, num_experts=8, num_experts_per_tok=4,
        norm_topk_prob=True, tie_word_embeddings=False, initializer_range=0.04, eos_token_id=0,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        if weight.dim() == 1:  # norms start as ones, and so would pass for each other
            weight.data.normal_(1, 0.1)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(_VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", unk_token="w1")
    tokenizer.save_pretrained(folder)
