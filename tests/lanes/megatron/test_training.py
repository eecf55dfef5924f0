"""Hand-overs from a model that really trains, with flat buffers and the distributed optimizer."""

import contextlib

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import changeover
from tests.lanes.megatron.trainers import Trainer, save
from tests.support.memory import saves
from tests.support.processes import Side, fails, run
from tests.support.weights import assert_same, snapshot

PROMPT = [5, 17, 99, 3, 41, 8]


def optimizer_state(trainer):
    found = {}
    for link in trainer.optimizer.chained_optimizers:
        for parameter, state in link.optimizer.state.items():
            for tensor in (parameter, *state.values()):
                found[str(len(found))] = tensor
    return snapshot(found)


def greedy_logprob(folder, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = type(model).from_pretrained(None, config=model.config, state_dict=weights, dtype=torch.float32)
    return model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).max().item()


@pytest.mark.parametrize(
    ("shape", "layout", "overlap"),
    [("qwen3-moe", {"ep": 2}, False), ("qwen2.5", {"pp": 2, "vp": 2}, True)],
    ids=["experts", "late gathers"],
)
def test_training_is_bit_identical_with_a_hand_over_every_step(tmp_path, shape, layout, overlap):
    folder = save(shape, tmp_path / "model")
    replicator = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True}
    replicator |= {"overlap_grad_reduce": overlap, "overlap_param_gather": overlap}

    def train(rank):
        plain, actor = (
            Trainer(folder, dtype=torch.bfloat16, replicator=replicator, **layout) for _ in range(2)
        )
        reference = Trainer(folder, dtype=torch.bfloat16, **layout)
        plain.make_optimizer()
        with contextlib.ExitStack() as stack:
            engine = (
                stack.enter_context(changeover.LocalEngine(folder, dtype="float32")) if rank == 0 else None
            )
            link = changeover.connect(
                actor.chunks,
                engine,
                optimizer=actor.make_optimizer(),
                offload=[reference.chunks],
                timeout=200,
            )
            stack.enter_context(link)
            for step in range(3):
                plain.learn(step)
                actor.learn(step)
                for chunk in plain.chunks if overlap else ():
                    chunk.start_param_sync(force_sync=True)
                expected = plain.exported()
                with link.rollout():
                    if engine:
                        (completion,) = engine.generate([PROMPT], max_new_tokens=1, temperature=0)
                        assert completion.logprobs[0] == pytest.approx(
                            greedy_logprob(folder, expected), abs=1e-5
                        )
                assert_same(actor.exported(), expected)
                assert_same(optimizer_state(actor), optimizer_state(plain))

    run(Side(train, 2 * layout.get("pp", 1)))


def test_gradient_buffers_move_only_while_they_are_live(tmp_path):
    folder = save("llama", tmp_path / "model")

    def train(rank):
        replicator = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True}
        trainer = Trainer(folder, dtype=torch.bfloat16, replicator=replicator)
        offload = changeover.Offload(trainer.chunks, trainer.make_optimizer())
        (buffer,) = trainer.chunks[0].buffers
        elements = buffer.param_data.numel()

        def bytes_for_each_weight():
            with saves() as copied:
                offload.sleep()
            offload.wake()
            return round(sum(copied) / elements)

        trainer.learn(0)
        assert buffer.grad_data.any()
        assert bytes_for_each_weight() == 2 + 12 // 2  # the weight, and half of its master copy and moments
        assert not buffer.grad_data.any()
        trainer.run(torch.randint(250, (2, 16)), backward=True)
        accumulated = buffer.grad_data.clone()
        assert bytes_for_each_weight() == 2 + 12 // 2 + 4
        assert accumulated.any() and buffer.grad_data.equal(accumulated)

    run(Side(train, 2))


def test_a_plain_sync_waits_for_late_gathers(tmp_path):
    folder = save("llama", tmp_path / "model")

    def train(rank):
        late = dict.fromkeys(
            ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"), True
        )
        trainer = Trainer(folder, replicator=late)
        trainer.make_optimizer()
        trainer.learn(0)
        stale = trainer.exported()
        with fails("give the wrapped chunks"):
            changeover.Sender(trainer.chunks[0].module, tmp_path / "address")
        with changeover.Sender(trainer.chunks, tmp_path / "address", timeout=200) as sender:
            sender.send()
        assert not all(map(torch.equal, stale.values(), trainer.exported().values()))
        save_file(trainer.exported(), tmp_path / f"rank {rank}")

    def serve(rank):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        with changeover.Receiver(model, tmp_path / "address", timeout=200) as receiver:
            receiver.receive()
        save_file(model.state_dict(), tmp_path / "engine")

    run(Side(train, 2), Side(serve))
    for rank in (0, 1):
        assert_same(load_file(tmp_path / "engine"), load_file(tmp_path / f"rank {rank}"))


def test_an_offload_before_the_step_leaves_its_gather_to_come(tmp_path):
    folder = save("llama", tmp_path / "model")

    def train(rank):
        late = ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
        ids, logits = torch.arange(32).view(2, 16), []
        for interrupted in (False, True):
            trainer = Trainer(folder, replicator=dict.fromkeys(late, True))
            offload = changeover.Offload(trainer.chunks, trainer.make_optimizer())
            trainer.run(ids, backward=True)
            if interrupted:
                offload.sleep()
                offload.wake()
            with trainer.on_host():
                trainer.optimizer.step()
            logits.append(trainer.run(ids, backward=False))
        assert torch.equal(*logits)
        trainer.chunks[0].ddp_config.use_distributed_optimizer = False
        with fails("gathers into the gradient buffers"):
            offload.sleep()

    run(Side(train, 2))
