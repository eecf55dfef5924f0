"""LoRA adapters into a live SGLang's slots, against PEFT's forward pass and against its load of a file."""

from functools import partial

import pytest

import changeover
from tests.lanes import adapters
from tests.lanes.sglang.engines import Server, essence, in_process, probe, request, saved, tiny

BASE = tiny("qwen3", 0)
SLOTS = {"enable_lora": True, "max_lora_rank": 8, "max_loras_per_batch": 1, "lora_backend": "torch_native"}
"""With one slot, which the base takes too, every change of adapter is an eviction."""
TARGETS = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
short = pytest.mark.short


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(BASE, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def engine(folder):
    with in_process(folder, lora_target_modules=TARGETS, max_loaded_loras=3, **SLOTS) as one:
        yield one


def ask(engine, name, prompt):
    output = engine.generate(**request(prompt, lora_path=name))
    tokens, logprobs = map(list, zip(*essence(output), strict=True))
    return tokens, logprobs, output["meta_info"]["cached_tokens"]


@short
def test_two_adapters_over_three_versions_across_sleep(engine):
    adapters.two_adapters_over_three_versions(BASE, engine, partial(ask, engine), ranks=2)
    engine.resume_memory_occupation()


@short
def test_each_adapter_has_its_own_cache(engine):
    adapters.each_has_its_own_cache(BASE, engine, partial(ask, engine))


def test_a_streaming_session_goes_on_without_the_older_versions_kv(folder):
    model = adapters.adapted(BASE)
    options = SLOTS | {"lora_target_modules": "all", "enable_streaming_session": True}
    with (
        Server(folder, **options) as server,
        changeover.connect(model, server.url, adapter="math") as link,
    ):
        session = {"id": server.post("/open_session", capacity_of_str_len=1000, streaming=True).json()}

        def cached(prompt):
            output = server.generate(**request(prompt, lora_path="math", session_params=session))
            return output["meta_info"]["cached_tokens"]

        link.sync()
        assert cached(adapters.PROMPT) == 0 < cached([5, 6])
        adapters.train(model, "math", 1)
        link.sync()
        assert cached([7, 8]) == 0


def test_it_equals_a_load_from_a_file(engine, tmp_path):
    adapters.equals_the_engines_own_load(
        BASE, engine, partial(ask, engine), engine.load_lora_adapter, tmp_path
    )


def test_mistakes_change_nothing(engine):
    adapters.mistakes_change_nothing(
        BASE, tiny("qwen3", 0, intermediate_size=32), engine, partial(ask, engine)
    )


def test_a_failure_leaves_the_version_before(engine):
    def fail(step):
        probe(engine, "adapter_fault", step=step)

    adapters.a_failure_leaves_the_version_before(BASE, engine, partial(ask, engine), fail)


def test_the_front_end_evicts_only_files_and_a_sync_follows_an_unload(engine, tmp_path):
    model, asked = adapters.adapted(BASE), partial(ask, engine)
    adapters.train(model, "math", 11)
    model.save_pretrained(tmp_path, selected_adapters=["math"])
    with changeover.connect(model, engine, adapter="math") as link:
        link.sync()
        for name in ("one", "two", "three"):
            result = engine.load_lora_adapter(name, str(tmp_path / "math"))
        assert result.success and "one" not in result.loaded_adapters
        adapters.serves(model, "math", asked)
        assert engine.unload_lora_adapter("math").success
        with pytest.raises(ValueError, match="never been loaded"):
            asked("math", [5, 6])
        adapters.train(model, "math", 12)
        link.sync()
    adapters.serves(model, "math", asked)


def test_a_server_on_dummy_weights(folder):
    options = SLOTS | {"max_loras_per_batch": 2, "lora_target_modules": "all", "load_format": "dummy"}
    with Server(folder, tp_size=1, disable_overlap_schedule=False, **options) as server:
        asked = partial(ask, server)
        adapters.a_dummy_base_is_sent_first(BASE, server.url, asked)
        server.post("/resume_memory_occupation").raise_for_status()
        adapters.from_sharded_trainers(BASE, server.url, asked)
        adapters.two_adapters_over_three_versions(BASE, server.url, asked, ranks=1)
