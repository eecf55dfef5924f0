"""Real FSDP2, tensor-parallel and wrapped trainers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import changeover
from tests.support.processes import Side, run
from tests.support.weights import VERSIONS, Tensors, assert_same, checkpoint, poison, refused, sync_exactly


def mesh_for(weights, shape, names=None, meshes={}):  # noqa: B006 - one mesh for each process
    kind = next(iter(weights.values())).device.type
    return meshes.get(shape) or meshes.setdefault(shape, init_device_mesh(kind, shape, mesh_dim_names=names))


def whole(spec):
    return lambda rank: Tensors(checkpoint(spec, -1, torch.get_default_device()))


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


UNEVEN = {"five": (5, 6), "one": (1, 6), "vector": (3,), "cube": (9, 2, 3)}


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["fsdp4", "hybrid"])
def test_uneven_and_empty_shards(address, device, route, shape):
    def trainer(weights):
        return fully_shard(
            Tensors(weights), mesh=mesh_for(weights, shape, ("replicate", "shard")[-len(shape) :])
        )

    sync_exactly(address, UNEVEN, trainer, whole(UNEVEN), device, ranks=(4, 2), route=route)


def test_fsdp_over_tensor_parallelism(address, device, route):
    placements = {
        "same_dim": Shard(0),
        "uneven": Shard(0),
        "short": Shard(0),
        "other_dim": Shard(1),
        "norm": Replicate(),
        "packed_columns": _StridedShard(1, split_factor=2),
    }
    spec = {
        "same_dim": (8, 6),
        "uneven": (7, 3),
        "short": (2, 3),
        "other_dim": (5, 6),
        "norm": (5,),
        "packed_columns": (3, 8),
    }

    def trainer(weights):
        mesh = mesh_for(weights, (2, 2), ("dp", "tp"))
        model = Tensors({name: spread(t, mesh["tp"], [placements[name]]) for name, t in weights.items()})
        return fully_shard(model, mesh=mesh["dp"])

    sync_exactly(address, spec, trainer, whole(spec), device, ranks=(4, 1), route=route)


def test_replicas_send_each_byte_once(address, device):
    spec = {f"w{n}": (8, 8) for n in range(6)}
    report = sync_exactly(address, spec, Tensors, whole(spec), device, ranks=(3, 1))
    assert report.bytes == 6 * 8 * 8 * 4


def test_ranks_may_hold_different_tensors_as_pipeline_stages_do(address):
    def trainer(weights):
        return dict(list(weights.items())[dist.get_rank() :: 2])

    sync_exactly(address, UNEVEN, trainer, whole(UNEVEN), ranks=(2, 1))


def test_a_partial_placement_is_refused(address):
    def trainer(rank):
        return {"w": DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (2,)), [Partial()])}

    refused(address, trainer, whole({"w": (4,)}), "w has the placement", ranks=(2, 1))


def test_plain_shards_of_different_shapes_are_refused(address):
    refused(
        address, lambda rank: {"w": torch.ones(2 + rank)}, whole({"w": (5,)}), "w is", "DTensor", ranks=(2, 1)
    )


def test_plain_shards_of_one_shape_do_not_pass_for_replicas(address):
    spec = {"w": (4, 4)}
    refused(
        address, lambda rank: checkpoint(spec, rank), whole(spec), "w holds different values", ranks=(2, 2)
    )


class Experts(nn.Module):
    """4 experts of width 6, with gate and up fused, on 2 ranks. It takes either form of checkpoint."""

    def __init__(self, rank, expert_parallel):
        super().__init__()
        self.experts = range(2 * rank, 2 * rank + 2) if expert_parallel else range(4)
        self.columns = slice(None) if expert_parallel else slice(3 * rank, 3 * rank + 3)
        width = 6 if expert_parallel else 3
        self.w13 = nn.Parameter(torch.empty(len(self.experts), 2 * width, 8))
        self.w2 = nn.Parameter(torch.empty(len(self.experts), 8, width))

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "gate_up":  # [expert, hidden, gate and up interleaved]
                for number, matrix in enumerate(tensor):
                    self.load(number, "gate", matrix[:, ::2].t())
                    self.load(number, "up", matrix[:, 1::2].t())
            elif name == "down":
                self.w2.data.copy_(
                    tensor[self.experts.start : self.experts.stop, self.columns].transpose(1, 2)
                )
            else:
                _, number, kind = name.split(".")
                self.load(int(number), kind, tensor)

    def load(self, number, kind, tensor):
        if number in self.experts and kind == "down":
            self.w2.data[number - self.experts.start].copy_(tensor[:, self.columns])
        elif number in self.experts:
            self.w13.data[number - self.experts.start].chunk(2)[kind == "up"].copy_(tensor[self.columns])


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tp2", "ep2"])
@pytest.mark.parametrize("fused", [False, True], ids=["per expert", "fused"])
def test_expert_layouts(address, device, route, fused, expert_parallel):
    shapes = {"gate": (6, 8), "up": (6, 8), "down": (8, 6)}
    spec = {f"experts.{n}.{kind}": shape for n in range(4) for kind, shape in shapes.items()}
    sync_exactly(
        address,
        {"gate_up": (4, 8, 12), "down": (4, 6, 8)} if fused else spec,
        lambda weights: fully_shard(Tensors(weights), mesh=mesh_for(weights, (3,))),
        lambda rank: Experts(rank, expert_parallel),
        device,
        ranks=(3, 2),
        route=route,
    )


def network(weights=None, device=None):
    model = nn.Sequential(nn.Linear(4, 6), nn.Sequential(nn.Linear(6, 3)), nn.BatchNorm1d(3)).to(device)
    if weights:
        model.to(weights["0.bias"].device).load_state_dict(weights)
    return model


NETWORK = {name: (tuple(t.shape), t.dtype) for name, t in network().state_dict().items()}


def test_wrapper_names_are_removed(address, device):
    def wrapped(weights=None):
        model = network(weights)
        model[0] = checkpoint_wrapper(model[0])
        model[1][0] = torch.compile(checkpoint_wrapper(model[1][0]))
        return model

    def trainer(weights):
        return torch.compile(nn.parallel.DistributedDataParallel(wrapped(weights)))

    sync_exactly(address, NETWORK, trainer, lambda rank: network(), device, ranks=(2, 1))


def test_a_submodule_that_is_really_called_module_keeps_its_name(address):
    spec = {"module.w": (3,)}
    sync_exactly(address, spec, Tensors, whole(spec))


def test_training_goes_on_as_if_nothing_had_been_sent(address, device, route):
    """Sharing moves a CPU trainer's storage under FSDP2 and its optimizer; and after a forward pass the
    root holds gathered bf16 copies in place of its parameters."""

    def history(sending):
        weights = checkpoint(NETWORK, 0, device)
        model = network(weights)[:2]
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        fully_shard(model, mesh=mesh_for(weights, (2,)), mp_policy=policy)
        optimizer, states = torch.optim.AdamW(model.parameters(), lr=0.1), []
        sender = changeover.Sender(model, address, route=route) if sending else None
        for _ in VERSIONS:
            model(torch.ones(2, 4, device=device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            states.append({name: p.to_local().detach().cpu().clone() for name, p in model.named_parameters()})
            with torch.no_grad():
                model(torch.ones(2, 4, device=device))
            if sender:
                assert sender.send().planned == (len(states) == 1)
        return states

    def serve(rank):
        module = network(device=device)[:2]
        receiver, seen = changeover.Receiver(module, address), []
        for _ in VERSIONS:
            poison(module)
            receiver.receive()
            seen.append({name: p.detach().cpu().clone() for name, p in module.named_parameters()})
        return seen

    trainers, (seen,) = run(Side(lambda rank: (history(False), history(True)), 2), Side(serve))
    for step, received in enumerate(seen):
        for alone, sending in trainers:
            assert_same(sending[step], alone[step])
        assert_same(
            received, {name: torch.cat([alone[step][name] for alone, _ in trainers]) for name in received}
        )
