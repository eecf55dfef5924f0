"""Mixed into vLLM's workers, so that tests can look inside them and make them fail."""

import hashlib
import os
import time
from operator import attrgetter

import torch

from tests.lanes.sweep.driver import bits, tensors_of


def _once(owner, name, instead):
    stock = getattr(owner, name)

    def replacement(*args, **kwargs):
        setattr(owner, name, stock)
        return instead(lambda: stock(*args, **kwargs))

    setattr(owner, name, replacement)


def _raise(message):
    raise RuntimeError(message)


class Probes:
    def probe_pid(self):
        return os.getpid()

    def probe_addresses(self):
        return {name: tensor.data_ptr() for name, tensor in tensors_of(self.get_model()).items()}

    def probe_digests(self, draft=False):
        found = tensors_of(self.model_runner.drafter.model if draft else self.get_model())
        return {n: hashlib.sha1(bits(t)[2]).hexdigest() for n, t in found.items() if "kv_cache" not in n}

    def probe_mapped(self):
        """The tags that have any memory."""
        from cpu_sleep import unmapped
        from vllm.device_allocator.cumem import CuMemAllocator

        allocations = CuMemAllocator.instance.pointer_to_data
        return sorted({data.tag for address, data in allocations.items() if address not in unmapped})

    def probe_hide(self, plant):
        """A tensor in the weights' pool that nothing in the model refers to."""
        if plant:
            with self._maybe_get_memory_pool_context("weights"):
                self.hidden = torch.arange(4.0)
        return self.hidden.tolist()

    def probe_cache_a_weight(self, kind):
        """As some layers do at their first forward pass. A view follows the weight, and a copy doesn't."""
        attention = self.get_model().model.layers[0].self_attn
        weight = attention.q_norm.weight.data
        attention.kept = {"copy": weight.clone(), "view": weight[1:], "none": None}[kind]

    def probe_configure(self, path, value):
        """For settings that vLLM doesn't start with on a CPU. Returns the old value."""
        owner, _, name = path.rpartition(".")
        section = attrgetter(owner)(self.vllm_config)
        old = getattr(section, name)
        setattr(section, name, value)
        return [old]

    def probe_fault(self, kind):
        """The last rank meets this fault once."""
        from vllm.device_allocator import cumem

        from changeover.transports.receive_executor import ReceiveExecutor

        if self.rank != self.parallel_config.world_size - 1:
            return
        if kind == "copy":
            _once(ReceiveExecutor, "transfer", lambda run: (run(), _raise("a copy went wrong")))
        elif kind == "repack":
            _once(torch.ops._C, "prepack_moe_weight", lambda pack: _raise("packing went wrong"))
        elif kind == "slow":
            _once(cumem, "python_create_and_map", lambda map_: (time.sleep(1), map_()))
        else:
            assert kind == "full"
            fail = lambda _: _raise("CUDA Error: out of memory")  # noqa: E731
            _once(
                cumem,
                "python_create_and_map",
                lambda map_: (map_(), _once(cumem, "python_create_and_map", fail)),
            )

    def probe_adapter_fault(self, step):
        from changeover.engines.vllm.slots import WorkerSlots
        from tests.lanes.adapters import fail_once

        if self.rank == self.parallel_config.world_size - 1:
            fail_once(step, WorkerSlots)
