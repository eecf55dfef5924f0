"""Speculative engines, with no patterns given."""

import pytest

import changeover
from tests.lanes import drafts
from tests.lanes.vllm import engines, models
from tests.lanes.vllm.release import MLA
from tests.support.processes import fails

DRAFTS = pytest.mark.needs("vllm.v1.worker.cpu_model_runner")  # the runner after it has no drafts on a CPU
MTP = {"method": "mtp", "num_speculative_tokens": 1}
BORROWED = "embed_tokens", "head.weight"


def checkpoints(kind, root):
    settings = models.KINDS["mla"][1] if kind == "deepseek_v3" else {}
    folders = [drafts.save(kind, root / str(v), v, **settings) for v in (1, 2, drafts.LAST)]
    return folders[-1], [drafts.tensors(folder) for folder in folders]


def start(folder, speculation, **options):
    options |= {"skip_tokenizer_init": True, "disable_log_stats": False}
    return engines.llm(folder, speculative_config=speculation and dict(speculation), **options)


def digests(llm):
    return lambda: engines.probe(llm, "probe_digests", True)


def drafted(llm):
    def accepted():
        return sum(
            one.value for one in llm.get_metrics() if one.name == "vllm:spec_decode_num_accepted_tokens"
        )

    before = accepted()
    tokens = [engines.generate(llm, prompt, drafts.TOKENS).outputs[0].token_ids for prompt in models.PROMPTS]
    return tokens, accepted() - before


@DRAFTS
@pytest.mark.short
def test_an_mtp_layer_is_kept_or_synced_and_its_tokens_are_accepted(tmp_path):
    folder, versions = checkpoints("qwen2", tmp_path)
    with start(folder, MTP) as llm:
        fresh, part = digests(llm)(), {n: t for n, t in versions[0].items() if "input_proj" not in n}
        with changeover.connect(part, llm) as link, fails("draft.model.", "input_proj.weight"):
            link.sync()
        drafts.check_rollback(llm, versions, digests(llm))
        drafts.check_acceptance(llm, versions, lambda: drafted(llm))
        drafts.check_weights(llm, versions, digests(llm), BORROWED, fresh)


@DRAFTS
@MLA
@pytest.mark.short
def test_deepseeks_copies_of_the_embedding_and_head_need_no_ignore(tmp_path):
    folder, versions = checkpoints("deepseek_v3", tmp_path)
    with start(folder, MTP) as llm:
        fresh = engines.probe(llm, "probe_digests"), digests(llm)()
        drafts.check_weights(llm, versions, digests(llm), BORROWED)
        copies = ["model.layers.2.embed_tokens.*", "*.shared_head.head.*"]
        for sent, patterns in (
            (drafts.without_head(versions[0]), {"frozen": "draft.*"}),
            (versions[-1], {"ignore": copies}),
        ):
            with changeover.connect(sent, llm, offload=[], **patterns) as link, link.rollout():
                last = engines.probe(llm, "probe_digests"), digests(llm)()
        assert last == fresh


@DRAFTS
def test_a_dummy_draft_has_to_be_sent_once(tmp_path):
    folder, versions = checkpoints("qwen2", tmp_path)
    target = drafts.without_head(versions[0])
    with start(folder, MTP, load_format="dummy", tensor_parallel_size=1) as llm:
        with changeover.connect(target, llm) as link, fails("draft.model.", "dummy weights"):
            link.sync()
        (sent,) = drafts.hand_over(llm, versions[:1], lambda: drafted(llm))
        assert drafts.hand_over(llm, [target], lambda: drafted(llm)) == [sent]
        assert sent[1] > drafts.TOKENS / 2


@DRAFTS
def test_a_separate_draft_is_kept_or_synced(checkpoint):
    pairs = [
        (checkpoint("dense", version), checkpoint("dense", 5 + version)) for version in (1, 2, drafts.LAST)
    ]
    versions = [models.tensors(a) | {f"draft.{n}": t for n, t in models.tensors(b).items()} for a, b in pairs]
    with start(pairs[-1][0], MTP | {"method": "draft_model", "model": pairs[-1][1]}) as llm:
        drafts.check_weights(llm, versions, digests(llm), ())


@DRAFTS
def test_an_eagle3_draft_has_its_own_head_and_the_targets_embedding(tmp_path):
    made = [drafts.save_eagle3(tmp_path, version) for version in (1, 2, drafts.LAST)]
    with start(made[-1][0], MTP | {"method": "eagle3", "model": made[-1][1]}) as llm:
        drafts.check_weights(llm, [one[2] for one in made], digests(llm), ["embed_tokens"])


@pytest.mark.parametrize(
    "kind", [pytest.param("qwen2", marks=pytest.mark.short), pytest.param("deepseek_v3", marks=MLA)]
)
def test_an_engine_that_runs_no_draft_passes_over_mtp_layers(tmp_path, kind):
    folder, versions = checkpoints(kind, tmp_path)
    with start(folder, None, tensor_parallel_size=1) as llm:
        fresh = engines.answers(llm)
        seen = drafts.hand_over(llm, versions[1:], lambda: engines.answers(llm))
        assert seen[0] != fresh == seen[1]
