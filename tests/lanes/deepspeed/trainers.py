"""Real DeepSpeed engines. They step with torch's optimizer, so that nothing has to be compiled."""

import logging
import os

import deepspeed
import torch
import torch.distributed as dist

from tests.support.flat_trainers import Trainer, is_layer

vars(deepspeed.ops)["__compatible_ops__"] = {}  # on a CPU it would compile collectives of its own
deepspeed.utils.logger.setLevel(logging.ERROR)


def configuration(stage, dtype=torch.float32, accumulation=1, more=None, **zero):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    small = {"reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 40, "sub_group_size": 4000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": stage} | small | zero,
        "zero_force_ds_cpu_optimizer": False,
    } | (more or {})


class Zero(Trainer):
    keeps_strides = False
    engine_dtypes = (torch.bfloat16,)

    def __init__(self, model, stage, trained=True, **options):
        self.is_sharded, self._options = stage == 3, (stage, options)
        self.stays_on_device = "offload_param" not in options
        config = configuration(stage if trained or stage == 3 else 0, **options)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.inner = torch.optim.AdamW(parameters, lr=0.01) if trained else None
        self.model, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=self.inner, config=config)
        self.optimizer = optimizer

    def __repr__(self):
        return repr(self._options)

    def whole(self, *, write):
        if write and self.is_sharded:
            self.model.optimizer.empty_partition_cache()
        parameters = list(self.model.parameters())
        return deepspeed.zero.GatheredParameters(parameters, modifier_rank=0 if write else None)

    def step(self, loss):
        self.model.backward(loss)
        self.model.step()

    def tensors(self):
        state = self.inner.state if self.inner else {}
        moments = [t for one in state.values() for t in one.values() if t.dim()]
        return [*(getattr(p, "ds_tensor", p) for p in self.model.parameters()), *state, *moments]


class AnyZero(Zero):
    def __init__(self, model, device, rng, exact):
        stage, options = rng.choice([1, 2, 3, 3, 3, 3]), {}
        if stage == 3:
            options["stage3_param_persistence_threshold"] = rng.choice([0, 40, 10**6])
            options["sub_group_size"] = rng.choice([50, 10**9])
            if rng.random() < 0.2:
                options["offload_param"] = options["offload_optimizer"] = {"device": "cpu"}
            if rng.random() < 0.3:
                deepspeed.utils.set_z3_leaf_modules(
                    model, list({type(m) for m in model.modules() if is_layer(m)})
                )
        dtype = torch.float32 if exact else rng.choice([torch.float32, torch.bfloat16])
        super().__init__(model, stage, trained=rng.random() < 0.8, dtype=dtype, **options)
        self.sent = self.model.module if rng.random() < 0.3 else self.model
