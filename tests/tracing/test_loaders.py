"""Loaders of every kind end in the bytes of a fresh load: by their trace if possible, else by themselves."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import changeover
from tests.support.weights import (
    Loading,
    Strict,
    Tensors,
    addresses,
    assert_same,
    by_name,
    checkpoint,
    loaded,
    overwrite,
    poison,
    refused_here,
    step,
    syncs,
)

SPEC = {"w": (12, 4), "other": (3,)}


class Engine(nn.Module):
    """`other` is always copied plainly, and `w` by the function under test."""

    def __init__(self, load, shape=(12, 4), dtype=torch.float32):
        super().__init__()
        self.w, self.other = nn.Parameter(torch.empty(shape, dtype=dtype)), nn.Parameter(torch.empty(3))
        self.load = load

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "w":
                self.load(self, tensor)
            else:
                self.other.data.copy_(tensor)


def check(address, make, fallback, spec=SPEC, device="cpu"):
    with torch.device(device):
        module, fresh = make(), make()
    before = addresses(poison(module))
    for weights, reports in syncs(address, spec, module, device):
        assert [report.fallback for report in reports] == [fallback] * 2
        assert_same(module, loaded(poison(fresh), weights))
        poison(module)
    assert fallback or addresses(module).items() >= before.items()


def into(transform):
    return lambda module, tensor: module.w.data.copy_(transform(tensor))


def write_to_input(module, tensor):
    alias = tensor[2:6]
    tensor[4:, 1] = 0
    tensor[:2] = tensor[10:].clone()
    module.w.data.copy_(torch.cat([alias, tensor[:2], tensor[6:], tensor[:0]]))


def on_a_pool(module, tensor):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(module.w.data.zero_).result()
        list(pool.map(lambda n: module.w.data[n].copy_(tensor[n]), range(12)))


def on_a_thread(module, tensor):
    thread = threading.Thread(target=lambda: module.w.data.copy_(tensor).mul_(2))
    thread.start()
    thread.join()


def shard_by_shard(module, tensor):
    for part, values in zip(module.w.data.chunk(2), tensor.chunk(2), strict=True):
        part.copy_(values).add_(1)


def new_attribute(module, tensor):
    module.w.data.copy_(tensor)
    module.norms = module.w.data.norm(dim=1)


def through_temporaries(module, tensor):
    module.w.data.copy_(tensor)
    table = torch.arange(48.0, device=tensor.device).view(12, 4)
    table[3:] += module.w.data[3:]
    values, _ = table.sort(dim=0)
    module.w.data.copy_(values.clamp_(max=20))


TRACED = {
    "interleaved heads": into(lambda t: t.view(2, 3, 2, 4).transpose(0, 1).reshape(12, 4)),
    "rotary permutation": into(lambda t: t.view(2, 3, 2, 4).transpose(1, 2).reshape(12, 4)),
    "stack": into(lambda t: torch.stack(t.chunk(2), dim=1).flatten(0, 1)),
    "columns swapped": into(lambda t: torch.cat([t[:, 2:], t[:, :2]], dim=-1).contiguous().clone()),
    "reshaped": into(lambda t: t.reshape(4, 12).t()),
    "widened": into(lambda t: t.double().to(t.device)),
    "writes to its input": write_to_input,
    "new parameter": lambda m, t: setattr(m, "w", nn.Parameter(t, requires_grad=False)),
    "pool": on_a_pool,
    "thread": on_a_thread,
    "arithmetic shard by shard": shard_by_shard,
    "new attribute": new_attribute,
    "temporaries": through_temporaries,
    "foreach": lambda m, t: torch._foreach_copy_(list(m.w.data.chunk(3)), list(t.chunk(3))),
}


@pytest.mark.parametrize("kind", TRACED)
def test_loaders_that_can_be_traced(address, device, kind):
    check(address, lambda: Engine(TRACED[kind]), fallback=0, device=device)


def branch_on_values(module, tensor):
    module.w.data.copy_(tensor if tensor.sum() > 0 else tensor.flip(0))


def normalise_by_item(module, tensor):
    module.w.data.copy_(tensor).div_(module.w.data.max().item())


def between_shards(module, tensor):
    module.w.data.fill_(1)
    module.w.data[:6] = tensor[:6]
    module.w.data.mul_(2)
    module.w.data[6:] = tensor[6:]


def through_numpy(module, tensor):
    module.w.data.numpy()[:] = tensor.numpy()[::-1]


def refuses_stand_ins(module, tensor):
    assert type(tensor) is torch.Tensor
    module.w.data.copy_(tensor)


def lies_to_the_trace(module, tensor):
    module.w.data.copy_(tensor if type(tensor) is not torch.Tensor else tensor.flip(1))


UNTRACED = {
    "arithmetic": into(lambda t: t * 2 + 1),
    "rounded twice": into(lambda t: t.bfloat16()),
    "indexed": into(lambda t: t[torch.arange(12).flip(0)]),
    "bits reinterpreted": into(lambda t: t.view(torch.int32)),
    "arithmetic on its input": into(lambda t: t.mul_(3)),
    "reshaped in place": into(lambda t: t.view(4, 12).t_()),
    "written by index": lambda m, t: [
        m.w.data.index_copy_(0, torch.arange(n, 12, 2), t[n::2]) for n in (0, 1)
    ],
    "branch": branch_on_values,
    "item of a parameter": normalise_by_item,
    "arithmetic between shards": between_shards,
    "numpy": through_numpy,
    "refuses stand-ins": refuses_stand_ins,
    "caught by the first-contact check": lies_to_the_trace,
}


@pytest.mark.parametrize("kind", UNTRACED)
def test_only_the_tensor_that_cannot_be_traced_goes_to_the_real_loader(address, kind):
    check(address, lambda: Engine(UNTRACED[kind]), fallback=1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["arithmetic", "caught by the first-contact check"])
def test_the_real_loader_on_a_gpu(address, kind):
    check(address, lambda: Engine(UNTRACED[kind]), fallback=1, device="cuda")


def test_a_cast_to_the_parameters_own_dtype_is_traced(address):
    check(address, lambda: Engine(into(lambda t: t.bfloat16().t().contiguous().t()), dtype=torch.bfloat16), 0)


def test_a_module_built_in_inference_mode(address):
    check(address, torch.inference_mode()(lambda: Engine(shard_by_shard)), fallback=0)


class Fusing(Tensors):
    def load_weights(self, weights):
        given = dict(weights)
        if "q" in given and "k" in given:
            self.qk.data.copy_(torch.cat([given["q"], given["k"].neg()]))
        if "other" in given:
            self.other.data.copy_(given["other"])


def test_all_that_a_fused_parameter_needs_falls_back_together(address):
    spec = {"q": (2, 4), "k": (3, 4), "other": (3,)}
    check(address, lambda: Fusing(checkpoint({"qk": (5, 4), "other": (3,)}, 0)), fallback=2, spec=spec)


@pytest.mark.parametrize(("scale", "fallback"), [(lambda t: t, 0), (lambda t: t * 2, 2)])
def test_a_loader_that_insists_on_every_tensor(address, scale, fallback):
    class Scaling(Strict):
        def load_weights(self, weights):
            given = dict(weights)
            super().load_weights(given | {"w": scale(given["w"])})

    check(address, lambda: Scaling(checkpoint(SPEC, 0)), fallback)


def test_work_that_a_loader_does_on_every_call_is_not_done_twice(address):
    class Rescaling(Engine):
        def load_weights(self, weights):
            super().load_weights(weights)
            self.other.data.mul_(2)

    check(address, lambda: Rescaling(UNTRACED["arithmetic"]), fallback=2)


@pytest.mark.parametrize(
    ("derive", "after", "fallback"),
    [
        (lambda m: setattr(m, "tripled", m.w.data * 3), {"other"}, 2),
        (lambda m: setattr(m, "tripled", m.w.data * 3), {"w", "other"}, 1),
        (lambda m: m.w.data.mul_(3), {"other"}, 2),
        (lambda m: m.w.data[0].zero_(), {"other"}, 2),
        (lambda m: m.other.data.div_(m.w.data.max().item()), {"other"}, 2),
    ],
    ids=["assigned", "assigned after each tensor", "scaled", "filled", "read as a number"],
)
def test_work_on_a_tensor_that_falls_back_keeps_its_turn(address, derive, after, fallback):
    class Deriving(Engine):
        def load_weights(self, weights):
            for name, tensor in weights:
                super().load_weights([(name, tensor)])
                if name in after:
                    derive(self)

    check(address, lambda: Deriving(UNTRACED["arithmetic"]), fallback)


def test_a_tensor_that_falls_back_reads_another_as_it_was_at_its_turn(address):
    def load(module, name, tensor):
        by_name(module, name, tensor + module.a.data if name == "b" else tensor)
        if name == "c":
            module.a.data.mul_(2)

    spec = dict.fromkeys("abc", (3,))
    check(address, lambda: Loading(spec, load), fallback=3, spec=spec)


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda m, t: m.w.data.index_copy_(0, torch.arange(2, 14), t), "w (8 of the 56 elements"),
        (lambda m, t: m.w.data.__setitem__(torch.arange(12), t), "w (8 of the 56 elements"),
        (lambda m, t: m.w.data.index_put_((torch.arange(14),), t.sum(0), accumulate=True), "into w;"),
    ],
)
def test_rows_that_no_index_overwrites_still_need_a_source(address, load, message):
    module = Engine(load, shape=(14, 4))
    refused_here(address, checkpoint(SPEC, 1), module, message)


@pytest.mark.parametrize("kind", [*TRACED, *UNTRACED])
def test_learning_changes_nothing(address, kind):
    """The plan is refused after the trace and the check have run, so any change is theirs."""
    module = Engine((TRACED | UNTRACED)[kind])
    module.unsent = nn.Parameter(torch.ones(1))
    overwrite(module, checkpoint(SPEC | {"unsent": (1,)}, 0))
    refused_here(address, checkpoint(SPEC, 1), module, "unsent")


def test_a_traced_loader_is_not_called_again(address):
    calls, module = [], Engine(lambda m, t: calls.append(m.w.data.copy_(t)))
    with (
        changeover.Sender(checkpoint(SPEC, 1), address) as sender,
        changeover.Receiver(module, address) as receiver,
    ):
        step(sender, receiver)
        calls.clear()
        step(sender, receiver)
    assert not calls


def test_a_map_that_steers_the_loader_is_followed_when_it_changes(address):
    def load(module, tensor):
        for row, slot in enumerate(module.slots):
            module.w.data[slot.item()].copy_(tensor[row])

    module, weights = Engine(load), checkpoint(SPEC, 1)
    module.register_buffer("slots", torch.arange(12), persistent=False)
    with changeover.Sender(weights, address) as sender, changeover.Receiver(module, address) as receiver:
        assert step(sender, receiver)[0].fallback == 0
        module.slots.copy_(torch.arange(12).flip(0))
        step(sender, receiver)
    assert module.w.equal(weights["w"].flip(0))


def test_a_parameter_computed_only_from_itself_still_needs_a_source(address):
    module = Engine(lambda m, t: m.w.data.copy_(m.w.data * 2))
    refused_here(address, checkpoint(SPEC, 1), module, "loaded into w;")


def test_a_name_that_the_loader_rejects_is_reported_with_its_remedy(address):
    module = Loading(SPEC, lambda m, name, tensor: dict(m.named_parameters())[name].data.copy_(tensor))
    weights = checkpoint(SPEC | {"value_head": (2,)}, 1)
    refused_here(address, weights, module, "value_head", "KeyError", "ignore")


@pytest.mark.parametrize("known", ["embedding", "head"])
def test_a_loader_need_know_only_one_name_of_a_tied_tensor(address, known):
    module, tied = Tensors({known: torch.zeros(3, 2)}), torch.randn(3, 2)

    def load(weights):
        for name, tensor in weights:
            dict(module.named_parameters())[name].data.copy_(tensor)

    sender = changeover.Sender({"embedding": tied, "head": tied}, address)
    with sender, changeover.Receiver(module, address, load) as receiver:
        assert step(sender, receiver)[1].fallback == 0
    assert module.get_parameter(known).equal(tied)


def test_rows_that_a_loader_puts_in_one_place_are_refused(address):
    module = Engine(lambda m, t: [m.w.data.copy_(half) for half in t.chunk(2)], shape=(6, 4))
    refused_here(address, checkpoint(SPEC, 1), module, "different elements of w", "offsets")
