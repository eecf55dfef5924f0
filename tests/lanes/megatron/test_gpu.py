"""Megatron's flat buffers and distributed optimizer on a real card. `scripts/gpu megatron` runs it."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers

import changeover
from tests.lanes.megatron.test_training import optimizer_state
from tests.lanes.megatron.trainers import Trainer, save
from tests.support.processes import Side, preload, run
from tests.support.weights import assert_same, poison, step


@pytest.mark.gpu
def test_a_trainer_syncs_and_leaves_the_card_between_steps(tmp_path):
    preload("json")  # importing Megatron touches CUDA, after which a process can't fork
    folder = save("llama", tmp_path / "model", hidden_size=1024, intermediate_size=4096)

    def train(rank):
        import tests.lanes.megatron.standins.cpu  # noqa: F401

        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
        replicator = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True}
        trainer = Trainer(folder, dtype=torch.bfloat16, replicator=replicator, empty_on="cuda")
        trainer.load(folder)
        offload = changeover.Offload(trainer.chunks, trainer.make_optimizer())
        engine = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
        sender = changeover.Sender(trainer.chunks, tmp_path / "address")
        receiver, weights = changeover.Receiver(engine, tmp_path / "address"), None
        elements = sum(weight.numel() for weight in engine.parameters())
        for version in range(3):
            trainer.learn(version)
            before, weights, state = weights, trainer.exported(), optimizer_state(trainer)
            assert before is None or not torch.equal(before["lm_head.weight"], weights["lm_head.weight"])
            poison(engine)
            step(sender, receiver)
            assert_same(engine.state_dict(), weights)
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0]
            offload.sleep()
            # The weight, its gradient, its master copy and two moments.
            assert torch.cuda.mem_get_info()[0] - free > 0.9 * (2 + 4 + 12) * elements
            offload.wake()
            assert_same(trainer.exported(), weights)
            assert_same(optimizer_state(trainer), state)

    run(Side(train))
