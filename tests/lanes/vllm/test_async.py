"""Atomic syncs, rollbacks, and the versions in answers."""

from functools import partial

import pytest
import vllm

import changeover
from tests.lanes.rollbacks import check_deltas, check_rollbacks
from tests.lanes.sweep.fp8 import BlockFP8
from tests.lanes.versions import MODES, Answer, check_tokens, check_versions, weights_of
from tests.lanes.vllm import engines, models
from tests.lanes.vllm.release import MLA, has
from tests.lanes.vllm.test_gpu import EXPERTS
from tests.lanes.vllm.test_setups import ALONE, IN_PROCESS, elsewhere
from tests.support.processes import fails

OWN_SPANS = has("vllm.entrypoints.openai.completion.protocol:WeightVersionSpan")
dense = partial(models.model, "text")


@pytest.fixture(scope="module")
def dense_server(checkpoint):
    """Rounding can send a token to another expert, so only a dense model can be checked token by token."""
    with engines.server(checkpoint("text", 0), **ALONE) as server:
        server.fresh = engines.answers(server)
        yield server


def ask(server, prompt, tokens, **more):
    body = engines.request(prompt, tokens, **more, **({"return_weight_versions": True} if OWN_SPANS else {}))
    reply = server.post("/v1/completions", json=body).raise_for_status().json()
    choice = reply["choices"][0]
    spans = (choice if OWN_SPANS else reply["kv_transfer_params"] or {}).get("weight_versions")
    logprobs = (choice["logprobs"] or {}).get("token_logprobs", [])
    return Answer(choice["token_ids"] or [], logprobs, spans, choice["finish_reason"])


@pytest.mark.short
def test_rollbacks_and_deltas_of_a_dense_model_are_exact(dense_server):
    with changeover.connect(dense(0), dense_server.url) as link:
        link.sync()
    assert engines.answers(dense_server) == dense_server.fresh
    check_rollbacks(dense_server.url, dense, partial(engines.answers, dense_server), "host")
    assert check_deltas(dense_server.url, dense, partial(engines.answers, dense_server))[1] < 0.03


@pytest.mark.parametrize(
    "mode",
    [pytest.param(mode, marks=pytest.mark.short if mode == "keep" else pytest.mark.long) for mode in MODES],
)
def test_each_token_is_of_the_version_that_it_reports(dense_server, mode):
    check_versions(dense_server.url, dense, partial(ask, dense_server), MODES[mode])


@pytest.mark.short
def test_an_answer_that_a_stop_string_ends_has_versions(dense_server):
    with changeover.connect(dense(1), dense_server.url) as link:
        link.sync(version=7)
    whole = ask(dense_server, [5, 6], 8).tokens
    count = whole.index(whole[3]) + 1
    answer = ask(dense_server, [5, 6], 100, stop=f"w{whole[3]}")
    assert (answer.reason, answer.spans) == ("stop", [{"version": "7", "start": 0, "end": count}])


@pytest.mark.long
@pytest.mark.parametrize("keep_cache", [False, True])
def test_an_engine_in_the_trainers_process_reports_versions(checkpoint, keep_cache):
    folder, settings = checkpoint("text", 0), {"temperature": 0, "max_tokens": 12, "logprobs": 0}
    weights = partial(weights_of, dense, keep_cache)

    def use():
        with (
            engines.llm(folder, **ALONE) as llm,
            changeover.connect(weights(1), llm, in_flight="keep", keep_cache=keep_cache) as link,
        ):
            prompt = {"prompt_token_ids": [5, 6]}
            llm.enqueue([prompt], vllm.SamplingParams(ignore_eos=True, **settings), use_tqdm=False)
            for _ in range(4):
                llm.llm_engine.step()
            link.sync(version=1)
            (output,) = llm.wait_for_completion(use_tqdm=False)
        one = output.outputs[0]
        spans = (
            list(map(vars, one.weight_versions))
            if OWN_SPANS
            else output.kv_transfer_params["weight_versions"]
        )
        logprobs = [step[token].logprob for token, step in zip(one.token_ids, one.logprobs, strict=True)]
        return Answer(list(one.token_ids), logprobs, spans, one.finish_reason)

    answer = elsewhere(use, **IN_PROCESS)
    assert [span["version"] for span in answer.spans] == ["default", "1"]
    check_tokens([5, 6], answer, lambda version: weights(int(version == "1")).float().eval())


@pytest.mark.short
def test_experts_at_tp2_roll_back_when_told_and_when_one_rank_fails(server, trainer, expected):
    addresses = engines.probe(server, "probe_addresses")
    with changeover.connect(trainer, server.url, atomic=True) as link:
        link.sync(version=2)
        trainer.load_state_dict(models.model("moe", 1).state_dict())
        engines.probe(server, "probe_fault", "repack")
        with fails("packing went wrong"):
            link.sync(version=1)
        assert (engines.version(server), engines.answers(server)) == (2, expected[2])
        link.sync(version=1)
        assert (engines.version(server), engines.answers(server)) == (1, expected[1])
        link.rollback()
        assert (engines.version(server), engines.answers(server)) == (2, expected[2])
    assert engines.probe(server, "probe_addresses") == addresses


@pytest.mark.long
@pytest.mark.parametrize("kind", [pytest.param("mla", marks=MLA), "fp8"])
def test_rollback_restores_what_the_engine_derives(kind, tmp_path):
    model_of = BlockFP8("qwen3_moe", EXPERTS).model if kind == "fp8" else partial(models.model, kind)
    model_of(0).save_pretrained(tmp_path)
    models.text_processor(kind).save_pretrained(tmp_path)
    with engines.llm(str(tmp_path)) as llm:

        def observe():
            return engines.answers(llm), engines.probe(llm, "probe_digests")

        check_rollbacks(llm, model_of, observe)
        assert check_deltas(llm, model_of, observe)[1] < 0.05
