"""A Sender whose trainer is moved by verl's own offload functions. It needs neither verl nor Ray installed:
`benchmarks/install-peers` is enough."""

import importlib.util
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import changeover
from tests.support.memory import MIB, in_use
from tests.support.processes import Side, barrier, run
from tests.support.weights import Tensors, assert_same, checkpoint, local, poison

pytestmark = pytest.mark.alone
RANKS, STAGING_BYTES = 2, 8 * MIB


def verls_functions(device):
    from benchmarks import peers, verl_handover

    if (installed := importlib.util.find_spec("verl")) is not None:
        peers.PEERS = Path(installed.origin).parents[1]
    return verl_handover.offload_code(torch.device(device))


@pytest.mark.parametrize("route", [None, "staged"])
@pytest.mark.parametrize("order", ["offload, then sync", "sync, then offload"])
def test_a_sync_is_exact_and_frees_the_memory(address, device, order, route):
    rows = 4096 if device == "cuda" else 16
    spec = {f"layers.{number}.weight": (rows + number, 4096) for number in range(6)} | {"norm.weight": (37,)}
    weight_bytes = 4 * sum(torch.Size(shape).numel() for shape in spec.values())
    meet = barrier(RANKS + 1)

    def train(rank):
        verl, mesh = verls_functions(device), init_device_mesh(device, (RANKS,))
        model = fully_shard(Tensors(checkpoint(spec, 0, device)), mesh=mesh)
        optimizer, freed = torch.optim.AdamW(model.parameters(), foreach=False), []
        with changeover.Sender(model, address, route=route, staging_bytes=STAGING_BYTES) as sender:
            for version in (1, 2, 3):
                verl.load_fsdp_model_to_gpu(model)
                verl.load_fsdp_optimizer(optimizer, device)
                for parameter in model.parameters():
                    parameter.grad = torch.ones_like(parameter)
                optimizer.step()
                optimizer.zero_grad()
                for name, whole in checkpoint(spec, version).items():
                    local(model.get_parameter(name)).copy_(whole.chunk(RANKS)[rank])
                torch.cuda.empty_cache()
                meet(f"poisoned {version}")
                before = in_use(device)
                dist.barrier()
                verl.offload_fsdp_optimizer(optimizer)
                if order == "offload, then sync":
                    verl.offload_fsdp_model_to_cpu(model)  # its copies are still under way
                sender.send()
                verl.offload_fsdp_model_to_cpu(model)
                assert all(local(parameter).is_cpu for parameter in model.parameters())
                in_use(device)  # waits for the copies, and so lets torch free their sources
                torch.cuda.empty_cache()
                dist.barrier()
                freed.append(before - in_use(device))
                meet(f"measured {version}")
        return freed

    def serve(rank):
        def fresh(version, place):
            return Tensors({name: t.bfloat16() for name, t in checkpoint(spec, version, place).items()})

        engine = Tensors({name: t.detach().to(device) for name, t in fresh(0, "cpu").named_parameters()})
        with changeover.Receiver(engine, address) as receiver:
            for version in (1, 2, 3):
                poison(engine)
                meet(f"poisoned {version}")
                receiver.receive()
                meet(f"measured {version}")
                assert_same(engine, fresh(version, "cpu"))

    (freed, _), _ = run(Side(train, RANKS), Side(serve))
    if device == "cuda":  # on the CPU, verl's functions have nowhere to move anything
        print(
            f"weights {weight_bytes / MIB:.0f} MiB, moments twice that; freed {[n // MIB for n in freed]} MiB"
        )
        # The first sync also makes rings and loads kernels. By the default route it maps resident weights,
        # which stay until the second sees that they have moved.
        assert all(nbytes >= 2.9 * weight_bytes for nbytes in freed[1:]), freed
