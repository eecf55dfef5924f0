"""The names of verl's that `private` relies on. It loads without verl."""

from changeover.engines.base.hooks import Hooks

HOOKS = Hooks("verl", "verl", oldest="0.9.1", newest="0.9.1")
MEGATRON = "a Megatron actor"
ADAPTERS = "LoRA as an adapter"
ROLLOUTS = {"sglang": "an SGLang rollout", "vllm": "a vLLM rollout"}

_TRAINER = "verl.trainer.ppo.v1"
_ROLLOUT = "verl.workers.rollout"
VALIDATE = "verl.utils.config", "validate_config"
START = f"{_TRAINER}.trainer_base", "PPOTrainer.init"
MANAGER_USERS = f"{_TRAINER}.trainer_base", f"{_TRAINER}.trainer_separate_async"
SGLANG = f"{_ROLLOUT}.sglang_rollout.async_sglang_server"
VLLM = f"{_ROLLOUT}.vllm_rollout.vllm_async_server"

HOOKS.members(*VALIDATE)
HOOKS.members(*START)
HOOKS.members(
    "verl.checkpoint_engine:CheckpointEngineManager",
    "abort_replicas actor_wg replicas resume_generation_replicas sleep_replicas update_weights",
)
for _module in MANAGER_USERS:
    HOOKS.members(_module, "CheckpointEngineManager")
HOOKS.members(f"{_TRAINER}.trainer_base:PPOTrainer", "_consume_sync_metrics config parameter_sync_step")
HOOKS.members(f"{_ROLLOUT}.replica", "RolloutReplicaRegistry._registry")
HOOKS.members(
    f"{_ROLLOUT}.replica:RolloutReplica", "rollout_mode server_address server_handle workers world_size"
)
HOOKS.members("verl.utils.device", "get_device_name set_expandable_segments")
HOOKS.members("verl.workers.engine_workers", "ActorRolloutRefWorker.actor ActorRolloutRefWorker.ref")
HOOKS.members("verl.workers.engine_workers", "TrainingWorker.engine")
_ENGINE = (
    "_is_offload_optimizer _is_offload_param engine_config is_optimizer_offload_enabled "
    "is_param_offload_enabled load_checkpoint module optimizer save_checkpoint "
    "to(device,model,optimizer,grad)"
)
HOOKS.members("verl.workers.engine.fsdp.transformer_impl:FSDPEngine", _ENGINE)
HOOKS.members(
    "verl.workers.engine.megatron.transformer_impl:MegatronEngine", f"{_ENGINE} bridge", feature=MEGATRON
)
HOOKS.members("verl.utils.megatron_utils", "_clear_te_fp8_weight_workspaces", feature=MEGATRON)
HOOKS.members(
    SGLANG,
    "SGLangHttpServer.launch_server SGLangHttpServer.rollout_mode SGLangHttpServer.set_global_steps "
    "SGLangReplica.server_class",
    feature=ROLLOUTS["sglang"],
)
HOOKS.members(
    VLLM,
    "vLLMHttpServer.abort_all_requests vLLMHttpServer.engine vLLMHttpServer.set_global_steps "
    "vLLMReplica.server_class",
    feature=ROLLOUTS["vllm"],
)
HOOKS.members(SGLANG, "SGLANG_LORA_NAME", feature=ADAPTERS)
HOOKS.members(
    VLLM,
    "VLLM_LORA_INT_ID VLLM_LORA_NAME VLLM_LORA_PATH vLLMHttpServer.generate vLLMHttpServer.lora_as_adapter",
    feature=ADAPTERS,
)
