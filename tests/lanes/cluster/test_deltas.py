"""Deltas between hosts."""

import pytest
import torch

import changeover
from benchmarks import atomic_faults
from tests.lanes.cluster.jobs import TOKEN, address_on
from tests.support.deltas import nudge
from tests.support.processes import Side, barrier, run
from tests.support.weights import Tensors, assert_same, checkpoint

SPEC = {"a": ((4096, 2048), torch.bfloat16), "b": ((2048, 2048), torch.bfloat16)}


def test_the_interfaces_count_under_two_bytes_for_each_change(cluster):
    near, far, _ = cluster.hosts
    meet = barrier(2)

    def versions():
        weights = checkpoint(SPEC, 1)
        for version in range(3):
            yield weights, sum(nudge(tensor, 0.005, version) for tensor in weights.values())

    def train(rank):
        model = {}
        with changeover.Sender(model, address_on(near), token=TOKEN, delta=True) as sender:
            for weights, changed in versions():
                model |= weights
                sender.send()
                meet(changed)

    def serve(rank):
        module, costs = Tensors(checkpoint(SPEC, 0)), []
        with changeover.Receiver(module, address_on(near), token=TOKEN) as receiver:
            for weights, changed in versions():
                before = sum(far.traffic())
                report = receiver.receive()
                meet(changed)
                costs.append((report.wire_bytes / changed, (sum(far.traffic()) - before) / changed))
                assert_same(module, weights)
        return costs

    _, ((dense, *sparse),) = run(Side(train, hosts=[near]), Side(serve, hosts=[far]))
    assert 300 < dense[0] < dense[1] and all(1 < payload < counted < 2 for payload, counted in sparse)


@pytest.mark.long
def test_no_fault_breaks_an_atomic_engine():
    faults = list(dict.fromkeys(atomic_faults.FAULTS["delta"]))
    assert atomic_faults.endure(faults, "delta", seed=0)["faults"] == len(faults)
