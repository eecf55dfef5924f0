"""The two collectives with which data-parallel ranks share their experts. vLLM has them only for GPUs."""

import torch
import torch.distributed as dist


def all_gatherv(self, given, dim=0, sizes=None):
    if isinstance(given, list):
        return [all_gatherv(self, one, dim, sizes) for one in given]
    parts = [None] * self.world_size
    dist.all_gather_object(parts, given.clone(), group=self.cpu_group)
    return torch.cat(parts, dim)


def reduce_scatterv(self, given, dim=-1, sizes=None):
    total = given.clone()
    dist.all_reduce(total, group=self.cpu_group)
    return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]


def install(cpu_communicator):
    for function in (all_gatherv, reduce_scatterv):
        setattr(cpu_communicator.CpuCommunicator, function.__name__, function)
