"""Speculative engines, with no patterns given."""

import pytest
import torch

import changeover
from tests.lanes import drafts
from tests.lanes.sglang.engines import SETTINGS, SPECULATION, drafted, in_process, outputs, probe, saved, tiny
from tests.support.processes import fails

BORROWED = "embed_tokens", "lm_head"


def checkpoints(kind, root):
    folders = [drafts.save(kind, root / str(v), v, **SETTINGS.get(kind, {})) for v in (1, 2, drafts.LAST)]
    return folders[-1], [drafts.tensors(folder) for folder in folders]


def digests(engine):
    return lambda: probe(engine, "everything", draft=True)


def test_an_mtp_layer_is_kept_or_synced_and_its_tokens_are_accepted(tmp_path):
    folder, versions = checkpoints("qwen2", tmp_path)
    with in_process(folder, **SPECULATION) as engine:
        fresh, part = digests(engine)(), {n: t for n, t in versions[0].items() if "input_proj" not in n}
        with changeover.connect(part, engine) as link, fails("draft.model.input_proj.weight"):
            link.sync()
        drafts.check_rollback(engine, versions, digests(engine))
        drafts.check_acceptance(engine, versions, lambda: drafted(engine))
        drafts.check_weights(engine, versions, digests(engine), BORROWED, fresh)


@pytest.mark.short
def test_deepseeks_copies_of_the_embedding_and_head_need_no_ignore(tmp_path):
    folder, versions = checkpoints("deepseek_v3", tmp_path)
    with in_process(folder, **SPECULATION) as engine:
        drafts.check_weights(engine, versions, digests(engine), BORROWED)


def test_a_head_that_is_cut_to_some_tokens_follows_the_target(tmp_path):
    folder, versions = checkpoints("qwen2", tmp_path)
    torch.save(list(range(0, 250, 2)), tokens := tmp_path / "tokens.pt")
    with in_process(folder, **SPECULATION, speculative_token_map=str(tokens), tp_size=1) as engine:
        assert digests(engine)()[0]["lm_head.weight"] != probe(engine, "everything")[0]["lm_head.weight"]
        drafts.check_weights(engine, versions, digests(engine), BORROWED)


def test_a_dummy_draft_has_to_be_sent_once(tmp_path):
    folder, versions = checkpoints("qwen2", tmp_path)
    target = drafts.without_head(versions[0])
    with in_process(folder, **SPECULATION, load_format="dummy", tp_size=1) as engine:
        with changeover.connect(target, engine) as link, fails("draft.model.", "dummy weights"):
            link.sync()
        (sent,) = drafts.hand_over(engine, versions[:1], lambda: drafted(engine))
        assert drafts.hand_over(engine, [target], lambda: drafted(engine)) == [sent]
        assert sent[1] > drafts.TOKENS / 2


def test_a_separate_draft_is_kept_or_synced(tmp_path):
    small = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    pairs = [(tiny("qwen3", version), tiny("qwen3", 5 + version, **small)) for version in (1, 2, drafts.LAST)]
    versions = [a.state_dict() | {f"draft.{n}": t for n, t in b.state_dict().items()} for a, b in pairs]
    options = SPECULATION | {"speculative_algorithm": "STANDALONE"}
    options["speculative_draft_model_path"] = saved(pairs[-1][1], tmp_path / "draft")
    with in_process(saved(pairs[-1][0], tmp_path / "target"), **options) as engine:
        fresh, target = digests(engine)(), pairs[0][0]
        drafts.check_weights(engine, versions, digests(engine), ())
        with changeover.connect(target, engine, offload=[], frozen="draft.*") as link, link.rollout():
            assert digests(engine)() == fresh


def test_an_eagle3_draft_has_its_own_head_and_the_targets_embedding(tmp_path):
    made = [drafts.save_eagle3(tmp_path, version) for version in (1, 2, drafts.LAST)]
    options = SPECULATION | {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": made[-1][1]}
    with in_process(made[-1][0], **options) as engine:
        # Its loader does arithmetic on d2t, on each rank.
        drafts.check_weights(engine, [one[2] for one in made], digests(engine), ["embed_tokens"], fallback=2)


@pytest.mark.parametrize("kind", ["qwen2", "deepseek_v3"])
def test_an_engine_that_runs_no_draft_passes_over_mtp_layers(tmp_path, kind):
    folder, versions = checkpoints(kind, tmp_path)
    with in_process(folder, tp_size=1) as engine:
        fresh = outputs(engine)
        seen = drafts.hand_over(engine, versions[1:], lambda: outputs(engine))
        assert seen[0] != fresh == seen[1]
