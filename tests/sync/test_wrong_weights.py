"""Ways in which a wrong weight could pass for a verified one."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import changeover
from changeover import MismatchError, Receiver, Sender, TimedOutError, VerificationError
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
