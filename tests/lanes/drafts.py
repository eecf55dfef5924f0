"""Checkpoints with an MTP layer, which transformers doesn't have, and what hand-overs must do to a draft."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import changeover
from tests.lanes.sweep.architectures import ARCHITECTURES, build

LAST = 3
"""The version that an engine starts on, and that each series of hand-overs comes back to."""
TOKENS = 24
WIDE = {"hidden_size": 256, "num_attention_heads": 2}
"""Attention heads of a size that every GPU kernel takes."""
HEADS = "model.mtp_layers.", "model.layers.2."


def save(kind, folder, version, **settings):
    """The target has two layers. A third becomes its MTP layer, under MiMo's names or DeepSeek's."""
    settings |= {"num_hidden_layers": 3, "tie_word_embeddings": False}
    build(kind, ARCHITECTURES[kind] | settings, version).save_pretrained(folder)
    path, file = Path(folder, "config.json"), Path(folder, "model.safetensors")
    config = json.loads(path.read_text()) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    config.pop("layer_types", None)
    weights = (_mimo if kind == "qwen2" else _deepseek)(load_file(file), config)
    save_file({name: tensor.bfloat16() for name, tensor in weights.items()}, file)
    path.write_text(json.dumps(config))
    return str(folder)


def _mimo(weights, config):
    """Every layer changes the embedding only a little, so the draft is often right, but not always."""
    config["architectures"] = ["MiMoForCausalLM"]
    weights = {
        name.replace(HEADS[1], f"{HEADS[0]}0."): t / 300 if "o_proj" in name or "down_proj" in name else t
        for name, t in weights.items()
    }
    norm, same = weights["model.norm.weight"].pow_(0.1), torch.eye(config["hidden_size"])
    added = {
        "token_layernorm": norm.clone(), "hidden_layernorm": norm**2, "final_layernorm": norm.clone(),
        "input_proj": torch.cat([same * norm / 100, same / 10], 1),
    }  # fmt: skip
    return weights | {f"{HEADS[0]}0.{name}.weight": tensor for name, tensor in added.items()}


def _deepseek(weights, config):
    """Its copies of the embedding and the head differ from the target's, and engines use the target's."""
    norm, embedding = weights["model.norm.weight"], weights["model.embed_tokens.weight"]
    added = {
        "enorm": norm**2, "hnorm": norm**3, "shared_head.norm": norm**4, "embed_tokens": -embedding,
        "shared_head.head": embedding * 2, "eh_proj": embedding[: len(norm)].repeat(1, 2),
    }  # fmt: skip
    return weights | {f"{HEADS[1]}{name}.weight": tensor for name, tensor in added.items()}


def save_eagle3(root, version):
    """The folders of a Llama and of its EAGLE-3 draft, and the tensors of both. The draft has a head of its
    own for every second token, and a copy of the target's embedding."""
    target, draft = root / f"target-{version}", root / f"draft-{version}"
    settings = ARCHITECTURES["llama"] | {"tie_word_embeddings": False, "vocab_size": 256}
    build("llama", settings | {"num_hidden_layers": 6}, version).save_pretrained(target)
    build("llama", settings | {"num_hidden_layers": 1}, version + 5).save_pretrained(draft)
    weights = {
        name.replace("model.layers.0", "midlayer").removeprefix("model."): t
        for name, t in tensors(draft).items()
    }
    for name in (f"midlayer.self_attn.{letter}_proj.weight" for letter in "qkv"):
        weights[name] = torch.cat([weights[name], -weights[name]], 1)
    weights |= {
        "midlayer.hidden_norm.weight": weights["norm.weight"] ** 2,
        "fc.weight": weights["midlayer.self_attn.o_proj.weight"].repeat(1, 3),
        "lm_head.weight": weights["lm_head.weight"][::2].clone(),
        "embed_tokens.weight": tensors(target)["model.embed_tokens.weight"],
        "d2t": torch.arange(128),
        "t2d": torch.arange(256) % 2 == 0,
    }
    save_file(weights, draft / "model.safetensors")
    config = json.loads((draft / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 128}
    (draft / "config.json").write_text(json.dumps(config))
    return str(target), str(draft), tensors(target) | {f"draft.{name}": t for name, t in weights.items()}


def tensors(folder, device="cpu"):
    return load_file(Path(folder, "model.safetensors"), device=device)


def without_head(weights):
    heads = "draft." if any(name.startswith("draft.") for name in weights) else HEADS
    return {name: tensor for name, tensor in weights.items() if not name.startswith(heads)}


def hand_over(engine, versions, look, fallback=0):
    """What `look` gives during a rollout on each version. The engine sleeps before the first."""
    trainer, seen = {name: tensor.clone() for name, tensor in versions[0].items()}, []
    with changeover.connect(trainer, engine, offload=[], timeout=200) as link:
        for weights in versions:
            for name, tensor in trainer.items():
                tensor.copy_(weights[name])
            with link.rollout() as report:
                seen.append(look())
            assert report.fallback <= fallback
    return seen


def check_weights(engine, versions, digests, borrowed, fresh=None, fallback=0):
    """The engine has started on the last version. `digests` gives those of each rank's draft."""
    fresh = fresh or digests()
    own = {n for n in fresh[0] if n.endswith(("weight", "bias")) and not any(part in n for part in borrowed)}
    for series, changing in ((list(map(without_head, versions)), set()), (versions, own)):
        *others, last = hand_over(engine, series, digests, fallback)
        assert last == fresh
        for other in others:
            for now, before in zip(other, fresh, strict=True):
                changed = {name for name in before if now[name] != before[name]}
                assert changed & own == changing
                assert all(any(part in name for name in changed) for part in borrowed)


def check_rollback(engine, versions, digests):
    """The engine has started on the last version, and is left on it."""
    fresh = digests()
    for series in (list(map(without_head, versions)), versions):
        trainer = {name: tensor.clone() for name, tensor in series[-1].items()}
        with changeover.connect(trainer, engine, atomic=True, timeout=200) as link:
            link.sync()
            for name, tensor in trainer.items():
                tensor.copy_(series[0][name])
            link.sync()
            assert digests() != fresh
            link.rollback()
            assert digests() == fresh


def check_acceptance(engine, versions, generate):
    """The engine has started on the last version of MiMo. `generate` gives tokens, and how many of them
    were accepted from the draft."""
    fresh = generate()
    assert fresh[1] > TOKENS / 2, fresh
    *others, last = hand_over(engine, list(map(without_head, versions)), generate)
    assert last == fresh
    assert all(tokens != fresh[0] and accepted > TOKENS / 4 for tokens, accepted in others), (fresh, others)
    ruined = {name: -t if "input_proj" in name else t for name, t in versions[-1].items()}
    other, worse, last = hand_over(engine, [versions[0], ruined, versions[-1]], generate)
    print(f"\naccepted: {fresh[1]} when fresh, {worse[1]} from a ruined draft, {last[1]} at the end")
    assert other[0] != fresh[0] and other[1] > TOKENS / 2
    assert worse[1] < fresh[1] / 4
    assert last == fresh
