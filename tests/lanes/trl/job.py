"""One rank of a TRL job on a CPU, for `accelerate launch`. It writes what it saw into its folder."""

import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import peft
import torch
import trl
from trl.generation import vllm_generation

import changeover
from tests.lanes import adapters
from tests.lanes.vllm import engines, models

STEPS = 3
ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10**5},
}


def make_llm(**arguments):
    """TRL has no settings for what vLLM needs on a CPU."""
    needs = {name: engines.OPTIONS[name] for name in ("enforce_eager", "kv_cache_memory_bytes")}
    llm = engines.vllm.LLM(worker_extension_cls=engines.OPTIONS["worker_extension_cls"], **arguments | needs)
    engines.probe(llm, "probe_hide", True)
    return llm


def allow_zero_on_cpu():
    """accelerate starts DeepSpeed only on an accelerator, and DeepSpeed would compile an operator."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)


def allow_fsdp_on_cpu():
    """The same goes for FSDP."""
    stock = accelerate.state.AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState._shared_state["distributed_type"] = state.distributed_type

    accelerate.state.AcceleratorState.__init__ = init


class Witness:
    """Compares each rollout's log-probabilities with those of the trainer's own forward pass."""

    def __init__(self, trainer):
        self._trainer, self._generate, self._last = trainer, trainer.vllm_generation.generate, None
        self.gaps, self.stale_gaps = [], []
        trainer.vllm_generation.generate = self.generate
        trainer.vllm_generation.logprobs = 0  # RLOO asks for none

    def generate(self, *args, **kwargs):
        result = self._generate(*args, **kwargs)
        self.gaps.append(self._gap(*result[:3]))
        if self._last is not None:  # which is what an engine that had missed this sync would have said
            self.stale_gaps.append(self._gap(*self._last))
        self._last = result[:3]
        return result

    @torch.no_grad()
    def _gap(self, prompts, completions, logprobs):
        tokens = torch.tensor([[*one, *other] for one, other in zip(prompts, completions, strict=True)])
        start = len(prompts[0])
        logits = self._trainer.model_wrapped(input_ids=tokens).logits[:, start - 1 : -1].float()
        own = logits.log_softmax(-1).gather(-1, tokens[:, start:, None])
        return (own - torch.tensor(logprobs)).abs().mean().item()


def reward(completion_ids, **_):
    return [sum(token % 2 for token in one) + 0.01 * one[0] for one in completion_ids]


def main(folder, checkpoint, kind, algorithm, method, **settings):
    vllm_generation.LLM = make_llm
    if "zero3" in method:
        allow_zero_on_cpu()
    if "fsdp2" in method:
        allow_fsdp_on_cpu()
        settings |= {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2, "fsdp_version": 2}}
    settings |= {"deepspeed": ZERO3} if "zero3" in method else {"use_cpu": True}
    # Its weights aren't those of the checkpoint, so the engine can't have them from there.
    model = models.model(kind, 1).float()
    model.name_or_path = model.config._name_or_path = checkpoint
    config = getattr(trl, f"{algorithm}Config")(
        output_dir=folder, max_steps=STEPS, per_device_train_batch_size=4, num_generations=4, beta=0.0,
        learning_rate=0.02, lr_scheduler_type="constant", bf16=False, gradient_checkpointing=False,
        max_completion_length=8, generation_kwargs={"ignore_eos": True, "stop_token_ids": []},
        logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True, use_vllm=True,
        vllm_max_model_length=64, vllm_gpu_memory_utilization=0.1, per_device_eval_batch_size=4, **settings,
    )  # fmt: skip
    data = datasets.Dataset.from_dict({"prompt": [f"w{n} w{n + 5} w{n + 9}" for n in range(10, 26)]})
    tokenizer = models.text_processor(kind)
    tokenizer.pad_token = "w0"
    adapter = "policy" if "adapter" in method else None
    trainer = changeover.wrap_trl(getattr(trl, f"{algorithm}Trainer"), timeout=120, adapter=adapter)(
        model=model, args=config, reward_funcs=reward, train_dataset=data, processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear") if "lora" in method else None,
    )  # fmt: skip
    witness = Witness(trainer)
    trainer.train()
    first = next(model.parameters())
    seen = {"log": trainer.state.log_history[:STEPS], "sharded": bool({"ds_id", "_spec"} & {*dir(first)})}
    if not seen["sharded"]:  # TRL would sync for the first of these only, since the step stays the same
        for version in (2, 3):
            trainer.evaluate(data.select(range(2)))
            adapters.train(model, "default", version) if adapter else models.randomise(model, version)
    if settings["vllm_mode"] == "colocate":
        seen |= engine_state(trainer.vllm_generation.llm)
    seen["trained"] = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters() if p.requires_grad)
    seen |= {"gaps": witness.gaps, "stale_gaps": witness.stale_gaps}
    Path(folder, f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
    trainer.accelerator.wait_for_everyone()


def engine_state(llm):
    """Whether it sleeps, and what it does if it is then woken with no sync."""
    asleep, refusal = llm.llm_engine.is_sleeping(), None
    llm.wake_up()
    try:
        engines.generate(llm, [5, 6])
    except changeover.ChangeoverError as error:
        refusal = str(error)
    return {"asleep": asleep, "refusal": refusal, "hidden": engines.probe(llm, "probe_hide", False)[0]}


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
