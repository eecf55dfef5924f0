"""The check of a trace calls the loader once for each kind of tensor, however the names are numbered."""

import pytest

import changeover
from tests.support.weights import Tensors, assert_same, checkpoint, step


def calls_of_the_loader(address, names):
    spec, calls = dict.fromkeys(names, (2, 2)), []
    engine = Tensors(checkpoint(spec, 0))

    def load(weights):
        calls.append([])
        for name, tensor in weights:
            calls[-1].append(name)
            engine.get_parameter(name).data.copy_(tensor)

    with (
        changeover.Sender(checkpoint(spec, 1), address) as sender,
        changeover.Receiver(engine, address, load) as receiver,
    ):
        step(sender, receiver)
    assert_same(engine, checkpoint(spec, 1))
    return calls


@pytest.mark.parametrize("form", ["experts.{}", "expert_{}", "expert{}", "e{:03}_mlp", "l{0}.e-{0}"])
def test_experts_are_checked_once_and_their_matrices_each(address, form):
    names = [f"{form.format(expert)}.w{matrix}" for expert in range(20) for matrix in (1, 2, 3)]
    checked = [call for call in calls_of_the_loader(address, names) if len(call) < len(names)]
    assert sorted(name[-2:] for (name,) in checked) == ["w1", "w2", "w3"]
