"""slime's real actor and engine classes, under Ray, in the order of its train.py. `run` starts this.

SGLang judges exactness: it compares what we wrote with what it loads from the ranks' own checkpoint.
"""

import os
import sys
from argparse import Namespace
from contextlib import contextmanager

import pytest
import ray
from transformers import AutoConfig

from tests.engines.tiny_checkpoints import character_tokenizer
from tests.lanes.megatron.test_sglang import LATENT, post, start_sglang, their_logprobs
from tests.lanes.megatron.trainers import save
from tests.lanes.slime import actors, standins
from tests.support.ports import free_port

pytestmark = pytest.mark.timeout(1200)
HOOK = "changeover.frameworks.slime.install"
OFF = """debug_rollout_only debug_train_only enable_experimental data_parallel_random_init te_rng_tracker
inference_rng_tracker deterministic_mode tp_comm_overlap use_wandb use_tp_pp_dp_mapping
decrease_batch_size_if_needed use_pytorch_profiler record_memory_history keep_old_actor use_critic
use_fault_tolerance"""
UNSET = """pipeline_model_parallel_comm_backend hierarchical_context_parallel_sizes rampup_batch_size load
nccl_communicator_config_path vocab_size model_name rollout_data_postprocess_path no_load_optim
no_load_rng finetune ckpt_step ref_ckpt_step"""


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert "ISOLATED_HOME" in os.environ, (
        "Ray needs a network of its own; start this with tests/lanes/slime/run"
    )
    sys.path.append(os.environ["SLIME"])
    standins.let_slime_train()
    variables = {"PYTHONPATH": f"{os.getcwd()}:{os.environ['SLIME']}"}
    ray.init(
        address="local",
        num_cpus=16,
        num_gpus=8,
        include_dashboard=False,
        object_store_memory=100_000_000,
        runtime_env={"env_vars": variables, "worker_process_setup_hook": "tests.lanes.slime.actors.prepare"},
    )
    yield
    ray.shutdown()


def arguments(folder, layout, **more):
    """Those that slime's parser would give, as far as this code reads them."""
    config = AutoConfig.from_pretrained(folder)
    return Namespace(
        **dict.fromkeys(OFF.split(), False) | dict.fromkeys(UNSET.split()) | {
            "hf_checkpoint": folder, "layout": layout, "custom_megatron_init_path": HOOK, "seed": 0,
            "distributed_backend": "gloo", "distributed_timeout_minutes": 5, "num_gpus_per_node": 1,
            "tensor_model_parallel_size": layout.get("tp", 1),
            "pipeline_model_parallel_size": layout.get("pp", 1),
            "virtual_pipeline_model_parallel_size": layout.get("vp"), "context_parallel_size": 1,
            "expert_model_parallel_size": layout.get("ep", 1),
            "expert_tensor_parallel_size": layout.get("etp"),
            "num_distributed_optimizer_instances": 1, "enable_gloo_process_groups": False,
            "global_batch_size": 1, "micro_batch_size": 1, "data_parallel_size": 1,
            "update_weight_mode": "full", "update_weight_transport": "nccl",
            "hidden_size": config.hidden_size, "num_attention_heads": config.num_attention_heads,
            "num_query_groups": config.num_key_value_heads, "kv_channels": getattr(config, "head_dim", None),
            "num_experts": getattr(config, "num_experts", None) or getattr(config, "n_routed_experts", None),
            "q_lora_rank": getattr(config, "q_lora_rank", None),
            "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        } | more
    )  # fmt: skip


def get(references):
    return ray.get(references, timeout=600)


@contextmanager
def trainers(args, ranks, **options):
    from slime.backends.megatron_utils.actor import MegatronTrainRayActor

    kind = ray.remote(num_gpus=1, runtime_env={"env_vars": {"TRAINS": "1"}})(MegatronTrainRayActor)
    port = free_port()
    group = [kind.remote(ranks, rank, "127.0.0.1", port) for rank in range(ranks)]
    try:
        get([actor.init.remote(args, "actor", **options) for actor in group])
        yield group
    finally:
        for actor in group:
            ray.kill(actor)


def engine_at(url):
    from slime.backends.sglang_utils.sglang_engine import SGLangEngine

    engine, place = ray.remote(SGLangEngine).remote(None, 0), url.removeprefix("http://").split(":")
    found = {"node_rank": 0, "server_host": place[0], "server_port": place[1]}  # as its `init` leaves them
    get(engine.__ray_call__.remote(lambda self: vars(self).update(found)))
    return engine


def assert_holds(url, folder, *, had_others):
    if had_others:  # the comparison can fail: the last snapshot is of other weights
        with pytest.raises(AssertionError, match="check tensor equality failed"):
            post(f"{url}/weights_checker", action="compare")
    served = their_logprobs(url)
    assert post(f"{url}/weights_checker", action="snapshot")["success"]
    assert post(f"{url}/update_weights_from_disk", model_path=folder)["success"]
    assert post(f"{url}/weights_checker", action="compare")["success"]
    assert their_logprobs(url).equal(served)


@pytest.mark.parametrize(
    ("shape", "ranks", "layout", "colocated"),
    [
        pytest.param("qwen3-moe", 4, {"tp": 2, "ep": 2, "etp": 2}, True, id="colocated"),
        pytest.param("qwen2.5", 4, {"tp": 2, "pp": 2}, False, id="separate"),
        pytest.param("deepseek", 2, {"ep": 2}, True, id="latent"),
    ],
)
def test_three_versions_are_exact(tmp_path, monkeypatch, shape, ranks, layout, colocated):
    settings = LATENT if shape == "deepseek" else {}
    start, reference, *versions = (save(shape, tmp_path / str(seed), seed, **settings) for seed in range(5))
    character_tokenizer().save_pretrained(versions[0])
    args = arguments(versions[0], layout, colocate=colocated, offload_train=colocated, ref_load=reference)
    with start_sglang(start, 2, monkeypatch) as server:
        engine = engine_at(server.url)
        manager = ray.remote(actors.Engines).remote([engine])
        if colocated:
            get(engine.release_memory_occupation.remote())
        # With a reference, slime leaves that one's weights in the model until it first trains.
        with trainers(args, ranks, with_ref=True) as group:
            get([actor.set_rollout_manager.remote(manager) for actor in group])
            for version, folder in enumerate(versions, 1):
                if version > 1:
                    if colocated:
                        get(engine.release_memory_occupation.remote())
                    metrics = get([actor.__ray_call__.remote(actors.train, folder) for actor in group])[0]
                    assert metrics["changeover/version"] == version - 1 and metrics["changeover/bytes"] > 0
                if version == 3 and not colocated:  # as after slime has recovered a replica
                    get(manager.replace.remote([engine_at(server.url)]))
                if colocated:
                    get(engine.resume_memory_occupation.remote(tags=["weights"]))
                get([actor.update_weights.remote() for actor in group])
                if colocated:
                    get(engine.resume_memory_occupation.remote(tags=["kv_cache", "cuda_graph"]))
                assert post(f"{server.url}/generate", input_ids=[1], sampling_params={"max_new_tokens": 1})[
                    "meta_info"
                ]["weight_version"] == str(version)
                assert_holds(server.url, folder, had_others=version > 1)
            for _ in range(2):  # SGLang's own loads may have replaced tensors, but slime's offload doesn't
                get([actor.update_weights.remote() for actor in group])
                metrics = get([actor.__ray_call__.remote(actors.train, start) for actor in group])[0]
            assert (metrics["changeover/version"], metrics["changeover/planned"]) == (5, 0)
            worlds = get(group[0].__ray_call__.remote(actors.worlds_so_far))
            assert worlds >= 10 if colocated else worlds == 0


def test_a_setting_that_would_bypass_us_ends_the_job(tmp_path):
    args = arguments(save("llama", tmp_path), {}, update_weight_transport="disk")
    with pytest.raises(ray.exceptions.RayTaskError, match="through the disk"), trainers(args, 1):
        pass
