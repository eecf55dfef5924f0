"""LoRA adapters into a live vLLM's slots, against PEFT's forward pass and against vLLM's load of a file."""

from functools import partial

import pytest
import vllm
from vllm.lora.request import LoRARequest

import changeover
from tests.lanes import adapters
from tests.lanes.sweep.architectures import ARCHITECTURES, build
from tests.lanes.vllm import engines, models
from tests.lanes.vllm.completions import ask_server
from tests.support.processes import fails

BASE = models.model("dense", 0)
SLOTS = {"enable_lora": True, "max_lora_rank": 8, "max_loras": 1, "max_cpu_loras": 1}
"""With room for one, every change of adapter evicts the other, from its slot and from host memory."""
RUNTIME = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
short = pytest.mark.short


@pytest.fixture(scope="module")
def served(checkpoint):
    flag = "--enable-prompt-tokens-details"
    with engines.server(
        checkpoint("dense", 0), flag, environment=RUNTIME, max_model_len=4096, **SLOTS
    ) as one:
        yield one


def ask_llm(llm, name, prompt):
    settings = vllm.SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    lora = name and LoRARequest(name, 1 + list(adapters.CONFIGS).index(name), "changeover")
    (output,) = llm.generate({"prompt_token_ids": prompt}, settings, lora_request=lora, use_tqdm=False)
    tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
    return tokens, [step[t].logprob for t, step in zip(tokens, steps, strict=True)], output.num_cached_tokens


@short
def test_two_adapters_over_three_versions_across_sleep(served):
    adapters.two_adapters_over_three_versions(BASE, served.url, partial(ask_server, served), ranks=2)
    served.post("/wake_up").raise_for_status()


@short
def test_each_adapter_has_its_own_cache(served):
    before = engines.probe(served, "probe_addresses")
    adapters.each_has_its_own_cache(BASE, served.url, partial(ask_server, served))
    slots = [name for name in before[0] if "lora_a_stacked" in name or "lora_b_stacked" in name]
    assert slots
    for then, now in zip(before, engines.probe(served, "probe_addresses"), strict=True):
        assert [now[name] for name in slots] == [then[name] for name in slots]


def test_it_equals_a_load_from_a_file(served, tmp_path):
    def load(name, path):
        served.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path}).raise_for_status()

    adapters.equals_the_engines_own_load(BASE, served.url, partial(ask_server, served), load, tmp_path)


def test_sharded_trainers(served):
    adapters.from_sharded_trainers(BASE, served.url, partial(ask_server, served))


def test_mistakes_change_nothing(served):
    narrower = build("qwen2", ARCHITECTURES["qwen2"] | {"intermediate_size": 32}, 0)
    adapters.mistakes_change_nothing(BASE, narrower, served.url, partial(ask_server, served))


def test_a_failure_leaves_the_version_before(served):
    fail = partial(engines.probe, served, "probe_adapter_fault")
    adapters.a_failure_leaves_the_version_before(BASE, served.url, partial(ask_server, served), fail)


def test_a_request_that_is_kept_goes_on_with_the_new_version(served):
    model = adapters.adapted(BASE)
    adapters.train(model, "math", 1)
    with changeover.connect(model, served.url, adapter="math", in_flight="keep") as link:
        link.sync()
        stream = engines.Stream(served, adapters.PROMPT, 3000, model="math")
        adapters.train(model, "math", 2)
        link.sync()
        stream.wait_for(len(stream.tokens) + 60)
        stream.end(hang_up=True)
    answer = stream.tokens, stream.logprobs, 0
    assert adapters.gap(model, "math", answer, slice(-20, None)) < adapters.ROUNDING


def test_an_engine_without_slots_is_refused(server):
    with pytest.raises(changeover.UnsupportedError, match="enable_lora=True"):
        changeover.connect(adapters.adapted(BASE), server.url, adapter="math")


def test_layers_that_the_loader_rearranges_are_refused(tmp_path):
    """Llama 4's queries and keys. Its values share their fused layer, and have an adapter like any other."""
    dense = {"intermediate_size_mlp": 192, "moe_layers": [], "interleave_moe_layer_step": 100}
    base = build("llama4_text", dense | {"head_dim": 32, "attention_chunk_size": 512}, 0)
    for part in (base, models.text_processor("text")):
        part.save_pretrained(tmp_path)
    with engines.llm(str(tmp_path), **SLOTS) as llm:
        model = adapters.adapted(base, {"math": {"target_modules": ["k_proj", "v_proj"]}})
        with (
            changeover.connect(model, llm, adapter="math") as link,
            fails("rearranges the weight of model.layers.0.self_attn.k_proj, model.layers.1.self_attn.k_"),
        ):
            link.sync()
        model = adapters.adapted(base, {"math": {"target_modules": ["v_proj"]}})
        adapters.train(model, "math", 1)
        with changeover.connect(model, llm, adapter="math") as link:
            link.sync()
        adapters.serves(model, "math", partial(ask_llm, llm))


def test_an_llm_on_dummy_weights(checkpoint):
    options = SLOTS | {"max_loras": 2, "max_cpu_loras": 2, "load_format": "dummy", "tensor_parallel_size": 1}
    with engines.llm(checkpoint("dense", 0), **options) as llm:
        ask = partial(ask_llm, llm)
        adapters.a_dummy_base_is_sent_first(BASE, llm, ask)
        adapters.two_adapters_over_three_versions(BASE, llm, ask, ranks=1)
        llm.wake_up()
        never = LoRARequest("never", 9, "changeover")
        (output,) = llm.generate({"prompt_token_ids": [5, 6]}, lora_request=never, use_tqdm=False)
        assert output.outputs[0].finish_reason == "error"
        assert ask("math", [5, 6])[0]
