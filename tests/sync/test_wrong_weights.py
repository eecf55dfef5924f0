"""Ways in which a wrong weight could pass for a verified one."""

import contextlib
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import changeover
from changeover import MismatchError, Receiver, Sender, TimedOutError, VerificationError
from changeover.memory import host
from changeover.transports import imports
from changeover.transports.send_executor import SendExecutor
from tests.support.processes import Side, barrier, fails, run
from tests.support.weights import Tensors, assert_same, checkpoint, loaded, refused_here, step

SPEC = {"a": (64, 64), "b": (5,)}
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, FP8), (torch.float32, torch.int8), (torch.float8_e5m2, FP8)], ids=str
)
def test_a_bare_cast_to_or_from_quantised_values_is_refused(address, dtypes, flipped):
    sent, held = (checkpoint({"w": ((8, 8), dtype)}, 1) for dtype in (dtypes[::-1] if flipped else dtypes))
    refused_here(address, sent, Tensors(held), "w is", "a plain cast")


def test_the_scales_of_a_matrix_that_is_written_cannot_be_frozen(address):
    engine = Tensors(checkpoint({"w": ((8, 8), FP8), "w_scale_inv": (1, 1)}, 0))
    refused_here(
        address, checkpoint({"w": ((8, 8), FP8)}, 1), engine, "w_scale_inv", "quantize=", frozen="*_scale_inv"
    )


@pytest.mark.parametrize("tokens", [("a", "b"), ("a", None), (None, "b")], ids=str)
def test_a_directory_keeps_out_another_jobs_token(address, tokens):
    module = Tensors(checkpoint(SPEC, 0))
    with (
        Sender(checkpoint(SPEC, 1), address, timeout=0.5, token=tokens[0]) as sender,
        ThreadPoolExecutor(1) as pool,
    ):
        with Receiver(module, address, token=tokens[1]) as stranger:
            refusal = pool.submit(stranger.receive)
            with fails("1 callers had another token"):
                sender.send()
            assert isinstance(refusal.exception(20), MismatchError)
        assert_same(module, checkpoint(SPEC, 0))
        with Receiver(module, address, token=tokens[0]) as receiver:
            assert step(sender, receiver)[1].version == 1


def test_a_rank_left_from_an_earlier_job_does_not_complete_a_new_engine(address):
    """Both engines are the same program, and only their process groups differ."""
    first, second = barrier(3), barrier(3)

    def train(rank):
        with Sender(checkpoint(SPEC, 1), address, 2) as sender:
            sender.send(500)
        first("the old job has ended")
        with Sender(checkpoint(SPEC, 2), address, 2, timeout=2) as sender, fails("has 1 of 2"):
            sender.send()
        second("tried")

    def old(rank):
        receiver = Receiver(Tensors(checkpoint(SPEC, 0)), address, timeout=20, replica_size=2)
        receiver.receive()
        if rank == 1:
            first("the old job has ended")
            with fails("left from an earlier job"):
                receiver.receive()
            second("tried")
        return receiver.version

    def new(rank):
        receiver = Receiver(Tensors(checkpoint(SPEC, 0)), address, timeout=20, replica_size=2)
        if rank == 0:  # the other is still loading
            first("the old job has ended")
            with fails("has 1 of 2"):
                receiver.receive()
            second("tried")
        return receiver.version

    assert run(Side(train), Side(old, 2), Side(new, 2))[1:] == [[500, 500], [None, None]]


def test_replicas_that_drift_apart_after_the_first_sync_are_named(address, device):
    def train(rank):
        weights = checkpoint(SPEC, 1, device)
        sender = Sender(weights, address)
        sender.send()
        assert not sender.send().planned
        weights["a"] += rank
        with pytest.raises(MismatchError, match="a holds different values") as caught:
            sender.send()
        assert (caught.value.tensors, caught.value.engine_serves) == (("a",), True)

    def serve(rank):
        receiver = Receiver(module := Tensors(checkpoint(SPEC, 0, device)), address)
        receiver.receive(), receiver.receive()
        with fails("different values"):
            receiver.receive()
        assert_same(module, checkpoint(SPEC, 1))

    run(Side(train, 2), Side(serve))


def test_a_write_during_a_sync_fails_it_even_if_the_checksums_agree(address, route, monkeypatch):
    weights, transfer = checkpoint(SPEC, 1), SendExecutor.transfer
    with (
        Sender(weights, address, route=route) as sender,
        Receiver(Tensors(checkpoint(SPEC, 0)), address) as receiver,
    ):
        step(sender, receiver)
        with monkeypatch.context() as patch, pytest.raises(VerificationError, match="written to"):
            patch.setattr(
                SendExecutor, "transfer", lambda *given: (weights["b"].mul_(1), transfer(*given))[1]
            )
            step(sender, receiver)
        assert receiver.version == 1 and step(sender, receiver)[1].version == 2


def test_nan_and_overflow_are_named_once_in_the_log_and_in_every_report(address, device, route, caplog):
    spec = {"a": (64, 64), "b": (5,), "c": (7, 3)}
    weights, module = checkpoint(spec, 1, device), Tensors(checkpoint(spec, 0, device)).half()
    with Sender(weights, address, route=route) as sender, Receiver(module, address) as receiver:
        assert [report.nonfinite for report in step(sender, receiver)] == [(), ()]
        weights["a"][40, 9], weights["c"][6, 2] = torch.nan, -1e5
        for _ in range(2):
            assert [report.nonfinite for report in step(sender, receiver)] == [("a", "c")] * 2
    said = [record.getMessage() for record in caplog.records if "NaN" in record.getMessage()]
    assert len(said) == 2 and all("version 2" in text and "a, c" in text for text in said)


def test_only_the_part_of_a_fused_tensor_that_is_not_finite_is_named(address, device):
    class Fused(Tensors):
        def load_weights(self, weights):
            for name, tensor in weights:
                self.w.data["qkv".index(name)].copy_(tensor)

    fused = torch.ones(3, 4, 4, device=device)
    fused[1, 0, 0] = torch.inf
    with (
        Sender(dict(zip("qkv", fused, strict=True)), address) as sender,
        Receiver(Fused({"w": torch.zeros_like(fused)}), address) as receiver,
    ):
        assert step(sender, receiver)[0].nonfinite == ("k",)


def test_weights_that_are_not_finite_can_be_refused(address, device):
    weights, module = checkpoint(SPEC, 1, device), Tensors(checkpoint(SPEC, 0, device))
    with fails("verify=True"):
        Sender(weights, address, verify=False, nonfinite="refuse")
    with Sender(weights, address, nonfinite="refuse") as sender, Receiver(module, address) as receiver:
        step(sender, receiver)
        weights["b"][1] = torch.nan
        with pytest.raises(VerificationError, match="b has NaN") as caught:
            step(sender, receiver)
        assert (caught.value.tensors, receiver.version, receiver.broken) == (("b",), 1, True)
        weights["b"][1] = 0
        assert step(sender, receiver)[1].version == 2 and not receiver.broken


@pytest.mark.parametrize("tied", [True, False])
def test_a_tied_tensor_that_was_stored_twice_is_one_for_as_long_as_both_are_equal(address, device, tied):
    spec = {"embedding": (1500, 4), "head": (1500, 4)}
    weights, module = checkpoint(spec, 1, device), Tensors(checkpoint(spec, 0, device))
    weights["head"].copy_(weights["embedding"])
    if tied:
        module.head = module.embedding
    with Sender(weights, address) as sender, Receiver(module, address) as receiver:
        step(sender, receiver)
        assert not step(sender, receiver)[0].planned and module.head.equal(weights["head"])
        weights["head"].data[-1, -1] += 1
        with fails("are different tensors") if tied else contextlib.nullcontext():
            step(sender, receiver)
        assert module.head.equal(weights["embedding" if tied else "head"]) and not receiver.broken


@pytest.mark.parametrize("shape", [(3, 5), (1, 3_000_000), (3000, 1000), (300_000, 2)])
def test_a_mapping_that_shows_the_last_steps_weights_fails_a_direct_sync(address, monkeypatch, shape):
    """The copy and the read-back agree with each other, so only the trainer's own samples can tell."""
    wide = torch.randn(shape[0], shape[1] + 3)
    weights, module = {"w": wide[:, :-3]}, Tensors({"w": torch.zeros(shape)})
    real = host.map_descriptor
    with Sender(weights, address, route="direct") as sender, Receiver(module, address) as receiver:
        monkeypatch.setattr(imports, "host", SimpleNamespace(map_descriptor=lambda *a: real(*a).clone()))
        step(sender, receiver)
        changed = torch.rand(wide.shape, generator=torch.Generator().manual_seed(0)) < 0.002
        changed[0, 0] = wide.numel() < 100
        wide.data[changed] += 1
        with pytest.raises(VerificationError, match="checksum of w"):
            step(sender, receiver)


def test_a_sync_counts_as_a_write_to_the_engines_tensors(address, device):
    module, seen = Tensors(checkpoint(SPEC, 0, device)), []
    with Sender(checkpoint(SPEC, 1, device), address) as sender, Receiver(module, address) as receiver:
        for _ in range(3):
            step(sender, receiver)
            seen.append(module.a._version)
    assert seen[0] < seen[1] < seen[2]


class Steered(Tensors):
    def __init__(self, declared):
        super().__init__(checkpoint({"a": (4, 4)}, 0))
        if declared:
            self.warm = False

    def load_weights(self, weights):
        for _, tensor in weights:
            self.a.data.copy_(tensor if self.training else tensor.T)
        if not getattr(self, "warm", False):
            self.a.data.mul_(2)
            self.warm = True


@pytest.mark.parametrize("declared", [True, False])
def test_flags_that_steer_the_loader_are_followed(address, declared):
    weights, module, real = checkpoint({"a": (4, 4)}, 1), Steered(declared), Steered(declared)
    with Sender(weights, address) as sender, Receiver(module, address) as receiver:
        for training, planned in [(True, True), (True, True), (True, False), (False, True)]:
            module.train(training), real.train(training)
            assert step(sender, receiver)[0].planned == planned
            assert_same(module, loaded(real, weights))


def test_a_copy_of_a_sleeping_model_is_an_ordinary_one(caplog):
    offload = changeover.Offload(model := nn.Linear(4, 4))
    offload.sleep()
    twin, saved = copy.deepcopy(model), pickle.dumps(model)
    offload.wake()
    assert b"changeover" not in saved
    assert twin(ones := torch.ones(4)).equal(model(ones)) and pickle.loads(saved)(ones).equal(model(ones))
    assert not caplog.records


def test_a_retry_names_the_rank_that_is_still_stuck(address):
    stuck, modules = threading.Event(), [Tensors(checkpoint(SPEC, 0)) for _ in range(2)]

    def load(weights):
        stuck.wait(30)
        modules[1].load_state_dict(dict(weights))

    receivers = Receiver(modules[0], address), Receiver(modules[1], address, load)
    with Sender(checkpoint(SPEC, 1), address, 2, timeout=1) as sender, ThreadPoolExecutor(2) as pool:
        pool.submit(receivers[1].receive)
        try:
            for text in ("has made no progress", "is connected, but didn't call receive"):
                healthy = pool.submit(receivers[0].receive)
                with pytest.raises(TimedOutError, match=text) as caught:
                    sender.send()
                assert len(caught.value.ranks) == 1 and healthy.exception(20)
        finally:
            stuck.set()


def test_weights_under_other_names_are_pointed_out(address):
    engine = Tensors(checkpoint({"experts.0.up": (4, 4), "experts.1.up": (4, 4)}, 0))
    refused_here(
        address, checkpoint({"experts.up": (2, 4, 4)}, 1), engine, "experts.up", "send the module itself"
    )


def test_tensors_with_no_version_counter_are_synced(address):
    with torch.inference_mode():
        model, engine = nn.Linear(4, 4), nn.Linear(4, 4)
    model.bfloat16(), engine.bfloat16()  # they no longer say that they are inference tensors
    with Sender(model, address) as sender, Receiver(engine, address) as receiver:
        step(sender, receiver), step(sender, receiver)
    assert engine.weight.data.equal(model.weight.data)


class Caching(Tensors):
    def __init__(self):
        super().__init__(checkpoint({"a": (4, 4)}, 0))
        self.transposed, self.cache = None, {}

    def load_weights(self, weights):
        for _, tensor in weights:
            self.a.data.copy_(tensor)
        self.transposed = None


def test_a_loader_may_drop_a_view_of_a_weight(address):
    weights, module = checkpoint({"a": (4, 4)}, 1), Caching()
    with Sender(weights, address) as sender, Receiver(module, address) as receiver:
        for _ in range(2):
            module.transposed, before = module.a.data.T, module.a._version
            step(sender, receiver)
            assert module.transposed is None and module.a._version > before


def test_a_cache_that_notes_the_version_needs_no_new_plan(address):
    weights, module, cached = checkpoint({"a": (4, 4)}, 1), Caching(), torch.ones(2)
    with Sender(weights, address) as sender, Receiver(module, address) as receiver:
        for tensor, planned in [(cached, True), (cached, False), (cached, False), (torch.ones(2), True)]:
            module.cache["key"] = tensor, module.a._version
            assert step(sender, receiver)[0].planned == planned
