"""Real FSDP1 trainers: syncs, hand-overs and mistakes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import changeover
from tests.engines.tiny_checkpoints import save_checkpoint
from tests.support import flat_trainers
from tests.support.flat_trainers import Trainer, is_asleep, is_layer, syncs_exactly
from tests.support.formats import quantised_checkpoint
from tests.support.processes import Side, fails, run
from tests.support.weights import Tensors, assert_same, checkpoint, poison, snapshot, step

FULL, ZERO2, WHOLE = ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD
HYBRID = ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2
BF16 = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=True)


class Fsdp1(Trainer):
    def __init__(self, model, device, wraps=is_layer, **options):
        def policy(module, recurse, nonwrapped_numel):
            return recurse or wraps(module)

        place = torch.device("cuda:0" if device == "cuda" else device)
        self.model = self.sent = FSDP(model, auto_wrap_policy=policy, device_id=place, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.is_sharded, self._options = self.model.sharding_strategy != WHOLE, options

    def __repr__(self):
        return repr(self._options)

    def whole(self, *, write):
        return FSDP.summon_full_params(self.model, writeback=write)

    def step(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self):
        moments = [t for state in self.optimizer.state.values() for t in state.values() if t.dim()]
        return [*self.model.parameters(), *moments]


class AnyFsdp1(Fsdp1):
    def __init__(self, model, device, rng, exact):
        ranks, original = dist.get_world_size(), rng.random() < 0.5
        strategy = rng.choice([FULL, FULL, ZERO2, WHOLE, *(HYBRID * 2 if ranks == 4 else ())])
        options = {"sharding_strategy": strategy, "mixed_precision": rng.choice([None, BF16])}
        if strategy in HYBRID:
            options["device_mesh"] = init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
        # Without use_orig_params, what is trained can't share a flat parameter with what isn't.
        apart = not original or rng.random() < 0.5
        units = {m for m in model.modules() if is_layer(m) and rng.random() < 0.7}
        if exact and apart:
            units |= {m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.requires_grad}
        # PEFT's forward pass fails under FSDP1 if it adapts fused experts.
        self.can_run = not (exact and hasattr(model.config, "num_experts_per_tok"))
        super().__init__(model, device, units.__contains__, use_orig_params=original, **options)


@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        (3, range(6)),
        (4, range(6, 12)),
        *(pytest.param(n, range(100 * n, 100 * n + 40), marks=pytest.mark.long) for n in (2, 3, 4, 5)),
    ],
    ids=str,
)
def test_any_shapes_and_wrapping(address, device, ranks, seeds):
    syncs_exactly(address, AnyFsdp1, ranks, seeds, device, language=False)


@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        (3, range(1, 4)),
        *(pytest.param(n, range(6 * n, 6 * n + 12), marks=pytest.mark.long) for n in (2, 4, 5)),
    ],
    ids=str,
)
def test_dense_and_moe_with_and_without_adapters(address, device, ranks, seeds):
    syncs_exactly(address, AnyFsdp1, ranks, seeds, device, language=True)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        pytest.param("dense", {"mixed_precision": BF16}, id="flat"),
        pytest.param("moe", {"use_orig_params": True}, id="original", marks=pytest.mark.long),
        pytest.param(
            "dense",
            {"use_orig_params": True, "sharding_strategy": ZERO2, "mixed_precision": BF16},
            id="zero2",
            marks=pytest.mark.long,
        ),
        pytest.param(
            "dense", {"sharding_strategy": WHOLE, "mixed_precision": BF16}, id="whole", marks=pytest.mark.long
        ),
    ],
)
def test_training_is_bit_identical_with_a_hand_over_every_step(tmp_path, device, architecture, options):
    folder = str(save_checkpoint(architecture, tmp_path))

    def make(model, trained):
        return Fsdp1(model.requires_grad_(trained), device, **options)

    copies = 2 if options.get("sharding_strategy") == WHOLE else 1
    for shares in flat_trainers.trains_alike_with_hand_overs(folder, make, device, architecture):
        # Two models with two moments each, and neither their gradients nor the reference.
        assert all(5.9 < share / copies < 7 for share in shares[1:]), shares


@pytest.mark.long
@pytest.mark.parametrize("original", [False, True])
def test_the_same_when_the_state_comes_back_in_the_background(tmp_path, device, original):
    def make(model, trained):
        return Fsdp1(model.requires_grad_(trained), device, use_orig_params=original, mixed_precision=BF16)

    folder = str(save_checkpoint("dense", tmp_path))
    flat_trainers.trains_alike_with_hand_overs(folder, make, device, "dense", leave_free=1)


@pytest.mark.gpu
@pytest.mark.parametrize("original", [False, True])
def test_with_its_own_cpu_offload(tmp_path, original):
    folder = str(save_checkpoint("dense", tmp_path))

    def make(model, trained):
        options = {"cpu_offload": CPUOffload(offload_params=True), "use_orig_params": original}
        return Fsdp1(model.requires_grad_(trained), "cuda", **options)

    flat_trainers.trains_alike_with_hand_overs(folder, make, "cuda", "dense")


def test_an_offload_in_the_middle_of_a_step_changes_nothing(device):
    """Between two backward passes, and between a forward pass and its backward pass."""

    def history(options, offloading):
        trainer = Fsdp1(flat_trainers.random_tree(4, 0, True), device, **options)
        offload, flat = changeover.Offload(trainer.model, trainer.optimizer), trainer.model._flat_param
        for turn in range(4):
            loss = trainer.model(torch.ones((), device=device)) * (1 + dist.get_rank())
            if offloading:
                offload.sleep()
                assert not flat._full_param_padded.untyped_storage().nbytes()
                assert is_asleep(flat.grad) if turn % 2 else flat.grad is None
                offload.wake()
            trainer.step(loss) if turn % 2 else loss.backward()
        return snapshot(trainer.gathered())

    def train(rank):
        for strategy in (FULL, ZERO2):
            for original in (False, True):
                options = {"sharding_strategy": strategy, "use_orig_params": original}
                assert_same(history(options, True), history(options, False))

    run(Side(train, 2))


def test_fp8_blocks_that_the_flat_ranges_cut_anywhere(address, device):
    spec = {"a.weight": (200, 256), "b.weight": (131, 130), "c.weight": (128, 128)}

    def train(rank):
        with changeover.Sender(Fsdp1(Tensors(checkpoint(spec, 1)), device).model, address) as sender:
            sender.send()

    def serve(rank):
        expected = quantised_checkpoint(checkpoint(spec, 1), lambda name: True)
        module = poison(Tensors({name: tensor.to(device).clone() for name, tensor in expected.items()}))
        with changeover.Receiver(module, address, quantize="fp8-block") as receiver:
            receiver.receive()
        assert_same(module.state_dict(), expected)

    run(Side(train, 3), Side(serve))


def test_mistakes_are_refused_and_a_changed_parameter_is_followed(address):
    def train(rank):
        alone = [dist.new_group([one]) for one in range(2)][rank]
        for original in (False, True):
            model = Fsdp1(nn.Linear(4, 4), "cpu", use_orig_params=original).model
            with (
                changeover.Sender(model.module, f"{address}{rank}", group=alone) as sender,
                changeover.Receiver(nn.Linear(4, 4), f"{address}{rank}") as receiver,
                fails("flattened by FSDP1", "outermost wrapper"),
            ):
                step(sender, receiver)
        with changeover.Sender(model, address) as sender:
            with FSDP.summon_full_params(model), fails("inside summon_full_params"):
                sender.send()
            for value in (1, 2):  # FSDP would copy this into its flat parameter at the next forward pass
                for parameter in model.parameters():
                    parameter.data = torch.full_like(parameter, value)
                sender.send()
            model.module.weight.data = torch.ones(16)
            with fails("weight should be in a flat tensor"):
                sender.send()

    def serve(rank):
        with changeover.Receiver(module := nn.Linear(4, 4), address) as receiver:
            with fails("inside summon_full_params"):
                receiver.receive()
            for value in (1, 2):
                receiver.receive()
                assert all((parameter == value).all() for parameter in module.parameters())
            with fails("weight should be in a flat tensor"):
                receiver.receive()

    run(Side(train, 2), Side(serve))
