"""The documented commands, and mistakes in them, against verl's real configuration. Ray isn't started."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import hydra
import pytest
import verl
from packaging.version import Version
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from changeover.engines.base.hooks import Release
from changeover.engines.base.source import Source
from changeover.frameworks.verl.releases import HOOKS
from changeover.frameworks.verl.settings import read
from tests.lanes.verl import manual
from tests.lanes.verl.jobs import ACTOR, MODEL, OPTIONS, ROLLOUT
from tests.support.processes import fails

QWEN, MOONLIGHT, DEEPSEEK = "Qwen2.5-3B", "Moonlight", "DeepSeek-V3"
MTP = f"{MODEL}.mtp.enable=True {MODEL}.mtp.enable_rollout=True"
BACKEND = f"{ROLLOUT}.checkpoint_engine.backend"


def launched(heading, *more):
    """What `main_ppo` does before it starts Ray."""
    words = manual.words(heading)
    assert words[:3] == ["python", "-m", "verl.trainer.main_ppo"]
    with hydra.initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None
    ):
        config = hydra.compose("ppo_trainer", [*words[3:], *more])
    validate_config(config, need_reference_policy(config), need_critic(config))
    return config


def test_the_multi_turn_command(tmp_path):
    from verl.tools.function_tool import load_function_tools_from_path

    config = launched(QWEN)
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert (rollout.name, rollout.checkpoint_engine.backend) == ("sglang", "changeover")
    assert rollout.multi_turn.enable and rollout.agent.default_agent_loop == "tool_agent"
    (path := tmp_path / Path(rollout.multi_turn.function_tool_path).name).write_text(
        manual.block(QWEN, "python")
    )
    (tool,) = load_function_tools_from_path(str(path))
    assert tool.fn(6, 7) == "42"


def test_the_overrides_for_separate_gpus():
    from verl.trainer.ppo.v1 import get_trainer_cls

    config = launched(QWEN, *manual.words("On GPUs of their own"))
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)  # it checks more as it is made
    assert type(trainer).__name__ == "PPOTrainerSeparateAsync"


@pytest.mark.parametrize(
    ("heading", "gpus", "layout", "layers", "stages", "engine"),
    [(MOONLIGHT, 8, (2, 2, 2, 2), 27, (None, 13), 4), (DEEPSEEK, 256, (16, 1, 16, 1), 61, (4, 1), 16)],
)
def test_the_megatron_commands(heading, gpus, layout, layers, stages, engine):
    config = launched(heading)
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor).engine
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    pp, tp = actor.pipeline_model_parallel_size, actor.tensor_model_parallel_size
    ep, etp = actor.expert_model_parallel_size, actor.expert_tensor_parallel_size
    assert (actor.strategy, (pp, tp, ep, etp)) == ("megatron", layout)
    assert config.trainer.nnodes * config.trainer.n_gpus_per_node == gpus
    assert gpus % (pp * ep * etp) == 0
    ends = [
        actor.override_transformer_config.get(f"num_layers_in_{end}_pipeline_stage")
        for end in ("first", "last")
    ]
    given = [count for count in ends if count]
    assert tuple(ends) == stages and (layers - sum(given)) % (pp - len(given)) == 0
    assert actor.param_offload and actor.optimizer_offload
    assert (rollout.name, rollout.tensor_model_parallel_size) == ("sglang", engine)
    assert rollout.checkpoint_engine.backend == "changeover"


def test_settings_reach_us():
    bucket = f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=3"
    options = f"{OPTIONS}={{timeout:7,ignore:['visual.*'],offload:verl}}"
    settings = read(launched(QWEN, bucket, options, f"{ROLLOUT}.free_cache_engine=False"))
    assert (settings.staging_bytes, settings.sleeps) == (3 * 2**20, False)
    assert (settings.options.timeout, settings.options.ignore) == (7, ("visual.*",))


MISTAKES = [
    (QWEN, f"{ACTOR}.strategy=veomni", "fsdp or fsdp2"),
    (QWEN, "trainer.use_v1=False", "use_v1=True"),
    (QWEN, f"{ROLLOUT}.name=trtllm", "sglang or vllm"),
    (QWEN, f"{ROLLOUT}.disaggregation.enabled=True", "disaggregation"),
    (QWEN, f"{ROLLOUT}.name=vllm {ROLLOUT}.data_parallel_size=2", "data_parallel_size=1"),
    (QWEN, f"{MODEL}.lora_rank=8", "load_format=auto"),
    (QWEN, f"{MODEL}.lora_adapter_path=adapter", "lora_rank to its rank"),
    (QWEN, f"{MODEL}.lora_rank=8 {ROLLOUT}.load_format=auto {OPTIONS}.atomic=True", "none of atomic"),
    (MOONLIGHT, f"{MODEL}.lora.rank=8 {MODEL}.lora.type=dora", "plain LoRA"),
    (MOONLIGHT, f"{MODEL}.lora_rank=8", "lora.rank instead"),
    (QWEN, f"{ROLLOUT}.name=vllm {ROLLOUT}.quantization=torchao", "quantised"),
    (QWEN, f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=0", "whole number"),
    (QWEN, f"{OPTIONS}.frozen=[visual]", "load_format=auto"),
    (QWEN, MTP, "no MTP layers to send"),
    (QWEN, f"{OPTIONS}.timout=5", "timout"),
    (QWEN, f"{OPTIONS}.timeout=-1", "timeout"),
    (MOONLIGHT, f"{ACTOR}.megatron.use_megatron_fsdp=True", "use_megatron_fsdp"),
    (MOONLIGHT, f"{ACTOR}.megatron.qat.enable=True", "QAT"),
]


@pytest.mark.parametrize(("heading", "mistake", "remedy"), MISTAKES)
def test_what_cannot_work_is_refused_at_launch(heading, mistake, remedy):
    with fails(remedy):
        launched(heading, *mistake.split())


@pytest.mark.parametrize(
    ("heading", "more"),
    [(QWEN, f"{ROLLOUT}.load_format=auto"), (DEEPSEEK, f"{MODEL}.mtp.enable_train=True")],
)
def test_mtp_rollouts_need_no_patterns(heading, more):
    config = launched(heading, *MTP.split(), more)
    assert omega_conf_to_dataclass(config.actor_rollout_ref.rollout).mtp.enable_rollout
    assert (read(config).options.frozen, read(config).options.ignore) == ((), ())


@contextmanager
def another_verl(monkeypatch, version, root):
    with monkeypatch.context() as patch:
        patch.setattr(HOOKS, "installed", Release(Version(version), Source(root)))
        HOOKS.misfit.cache_clear()
        yield
    HOOKS.misfit.cache_clear()


def test_a_newer_release_runs_with_one_warning(monkeypatch, caplog):
    with another_verl(monkeypatch, "0.10.0", Path(verl.__file__).parents[1]):
        launched(QWEN)
    assert caplog.text.count("verl 0.10.0 is newer than 0.9.1") == 1


def test_a_release_that_lacks_a_hook_is_refused_only_if_the_job_asks(monkeypatch, tmp_path):
    shutil.copytree(Path(verl.__file__).parent, tmp_path / "verl", ignore=shutil.ignore_patterns("*.pyc"))
    file = tmp_path / "verl/trainer/ppo/v1/trainer_base.py"
    file.write_text(file.read_text().replace("parameter_sync_step", "sync_interval"))
    with another_verl(monkeypatch, "0.10.0", tmp_path):
        with fails("verl 0.10.0 has no", "PPOTrainer.parameter_sync_step"):
            launched(QWEN)
        launched(QWEN, f"{BACKEND}=naive")


def test_without_the_override_any_setting_is_verls_affair():
    assert launched(QWEN, f"{BACKEND}=naive", "trainer.use_v1=False").trainer.use_v1 is False


def test_without_the_override_a_trainer_starts_on_verls_own_parts():
    from verl.checkpoint_engine import CheckpointEngineManager
    from verl.trainer.ppo.v1 import PPOTrainerSync, trainer_base
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    class Trainer(PPOTrainerSync):
        def _setup(self):
            self.found = {
                "manager": trainer_base.CheckpointEngineManager is CheckpointEngineManager,
                "replicas": all(
                    f.__module__.startswith("verl.") for f in RolloutReplicaRegistry._registry.values()
                ),
                "metrics": "_consume_sync_metrics" not in vars(self),
            }

        def on_init_end(self):
            pass

    # The last shows that a job with the override leaves nothing behind.
    for backend, stock in (("nccl", True), ("changeover", False), ("naive", True)):
        trainer = Trainer(launched(QWEN, f"{BACKEND}={backend}"))
        trainer.init()
        assert set(trainer.found.values()) == {stock}
        assert trainer.config.actor_rollout_ref.rollout.checkpoint_engine.backend == backend


def test_the_backend_is_unknown_to_verl_unless_the_plugin_takes_the_job():
    """Each of verl's workers makes this call as it starts. See the long run `unloadable` for a whole job."""
    from verl.checkpoint_engine import CheckpointEngineRegistry

    with pytest.raises(ValueError, match="Checkpoint engine changeover not registered"):
        CheckpointEngineRegistry.new("changeover", is_master=True, bucket_size=1)


def test_the_entry_point_imports_next_to_nothing():
    code = "import sys, changeover.frameworks.verl.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert not {"verl", "ray", "torch", "msgspec", "changeover.sync"} & set(loaded)


def test_a_failed_sync_leaves_separate_replicas_unpaused():
    from unittest.mock import Mock

    from changeover.frameworks.verl import driver, worker

    def on_workers(function, *arguments):
        if function is worker.update:
            raise RuntimeError("the sync failed")

    fleet = Mock(colocated=False, on_workers=on_workers, servers=lambda: [(0, "url", 0)], hosts=lambda: ["a"])
    with pytest.raises(RuntimeError, match="the sync failed"):
        driver.Manager(fleet, Mock(options=Mock(atomic=False)), True, {}).update_weights(3)
    assert [name for name, *_ in fleet.method_calls] == ["pause", "resume"]
