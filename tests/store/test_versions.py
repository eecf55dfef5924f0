"""One trainer rank and one engine rank, which never meet."""

import logging
import threading

import pytest
import torch
from torch import nn

import changeover
from changeover import Arena, Receiver, Sender
from tests.support.formats import quantised_checkpoint
from tests.support.processes import fails
from tests.support.stores import BF16, SPEC, Objects, at_step, engine_for
from tests.support.weights import (
    Loading,
    Tensors,
    assert_same,
    checkpoint,
    loaded,
    overwrite,
    poison,
    snapshot,
)

FULL = sum(tensor.nbytes for tensor in at_step(0).values())


def publish(sender, weights, step, **options):
    overwrite(weights, at_step(step))
    return sender.send(**options)


@pytest.mark.parametrize("delta", [False, True, pytest.param("host", marks=pytest.mark.long)])
def test_engines_start_at_any_time_and_skip_versions(store, device, delta):
    weights, steady, slow = at_step(0, device=device), engine_for(device=device), engine_for(device=device)
    with (
        Sender(weights, store, delta=delta, full_every=4, keep=2) as sender,
        Receiver(steady, store) as following,
        Receiver(slow, store) as skipping,
    ):
        for step in range(1, 11):
            sent, full = publish(sender, weights, step), not delta or step % 4 == 1
            assert (sent.version, sent.planned, sent.routes) == (step, step == 1, {"store": FULL})
            assert full * FULL <= sent.wire_bytes < full * FULL + FULL / 40
            poison(steady)
            report = following.receive()
            assert (report.version, report.planned, report.bytes) == (step, step == 1, FULL)
            assert report.wire_bytes < FULL / 40 if delta and step > 1 else report.wire_bytes > 0.99 * FULL
            assert_same(steady, at_step(step))
            if step % 3 == 0:
                assert skipping.receive().wire_bytes < FULL / 10 or not delta or step == 3
                assert_same(slow, at_step(step))
            with Receiver(late := engine_for(device=device), store) as starting:
                assert starting.receive().version == step
                assert_same(late, at_step(step))
    kept = dict(Objects(store).versions())
    assert list(kept) == list(range(5 if delta else 9, 11))
    for version, found in kept.items():
        assert_same(found, at_step(version))


def test_receive_waits_for_a_version_after_its_own(store):
    weights, engine = at_step(0), engine_for()
    with Sender(weights, store) as sender, Receiver(engine, store, timeout=0.3) as receiver:
        with fails("it has no version", "Receiver(timeout=...)"):
            receiver.receive()
        publish(sender, weights, 1)
        receiver.receive()
        with pytest.raises(changeover.TimedOutError, match="its newest version is still 1") as raised:
            receiver.receive()
        assert raised.value.engine_serves and receiver.version == 1
    with Sender(weights, store) as sender, Receiver(engine, store) as receiver:
        receiver.receive()
        (later := threading.Timer(0.1, publish, (sender, weights, 2))).start()
        assert receiver.receive().version == 2
        later.join()
    assert_same(engine, at_step(2))


def test_a_trainer_restarts_and_then_resumes_from_an_earlier_step(store):
    with Receiver(engine := engine_for(), store) as receiver:
        for run, versions, numbers in [
            (0, [None, None], [1, 2]),
            (0, [None, 9], [3, 9]),
            (1, [2, None], [2, 3]),
        ]:
            with Sender(weights := at_step(0), store, delta=True) as sender:
                for version, number in zip(versions, numbers, strict=True):
                    overwrite(weights, expected := at_step(number, run=run))
                    assert sender.send(version).version == receiver.receive().version == number
                    assert_same(engine, expected)
    assert [version for version, _ in Objects(store).versions()] == [1, 2, 3, 9, 2, 3]


def test_every_dtype_and_shape(store, device):
    kinds = "float64 float32 float16 float8_e4m3fn int8 uint8 int16 int32 int64 bool"
    spec = {f"as_{name}": ((33, 7), getattr(torch, name)) for name in kinds.split()}
    spec |= {"scalar": (), "empty": (0, 4), "experts": ((4, 70, 65), BF16), "conv": ((40, 3, 14, 14), BF16)}
    weights, engine = at_step(0, spec, device), engine_for(spec, device)
    weights["as_float32"] = weights["as_float32"].t().contiguous().t()
    weights["conv"] = torch.zeros(40, 3, 15, 28, dtype=BF16, device=device)[:, :, 1:, ::2]
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store) as receiver:
        for step in (1, 2, 3):
            overwrite(weights, at_step(step, spec))
            sender.send()
            poison(engine), receiver.receive()
            assert_same(engine, at_step(step, spec))
    assert_same(dict(Objects(store).versions())[3], at_step(3, spec))


@pytest.mark.long
def test_the_gpus_differ_in_the_interpreter(store, monkeypatch):
    monkeypatch.setattr("changeover.deltas.page._with_triton", lambda device: not torch.cuda.is_available())
    spec = {"odd": ((33, 7), BF16), "cut": ((130, 136), BF16), "norm": (300,)}
    with Sender(weights := at_step(0, spec), store, delta=True) as sender:
        sizes = [(overwrite(weights, at_step(step, spec)), sender.send())[1].wire_bytes for step in (1, 2)]
    assert sizes[1] < sizes[0] / 30
    assert_same(dict(Objects(store).versions())[2], at_step(2, spec))


def test_an_address_that_is_no_folder_is_not_taken_for_an_empty_store(store, tmp_path):
    (tmp_path / "run").write_text("mine")
    with Sender(at_step(0), store) as sender, Receiver(engine_for(), store) as receiver:
        for call in (sender.send, receiver.receive):
            with fails("can't list versions", "Not a directory"):
                call()


def test_tensors_that_move_change_shape_or_change_wholly(store):
    weights, engine = at_step(1), engine_for()
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store) as receiver:
        sender.send(), receiver.receive()
        weights.update(at_step(2))
        assert sender.send().wire_bytes == receiver.receive().wire_bytes < FULL / 40
        assert sender.send().wire_bytes == receiver.receive().wire_bytes == 0
        weights["embed"] = at_step(0, run=1)["embed"]
        assert sender.send().wire_bytes == receiver.receive().wire_bytes == weights["embed"].nbytes
        assert_same(engine, weights)
        before, weights["embed"] = snapshot(engine), torch.ones(251, 96, dtype=BF16)
        sender.send()
        with fails("embed has shape [251, 96] on the trainer and [250, 96]"):
            receiver.receive()
        assert_same(engine, before)
        weights.update(at_step(5))
        sender.send(), receiver.receive()
        assert_same(engine, at_step(5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.update(extra=torch.ones(2)), "no engine rank takes extra"),
        (lambda weights: weights.pop("embed"), "nothing that the trainer sends is loaded into embed"),
    ],
)
def test_coverage_is_proved_before_any_write(store, change, message):
    change(weights := at_step(1))
    before = snapshot(engine := engine_for())
    with Sender(weights, store) as sender, Receiver(engine, store) as receiver:
        sender.send()
        for _ in range(2):
            with fails(message):
                receiver.receive()
            assert (receiver.version, receiver.broken) == (None, False)
    assert_same(engine, before)


def test_loaders_that_transpose_compute_or_cannot_be_traced(store, device):
    def load(module, name, tensor):
        own = module.get_parameter(name).data
        own.copy_(tensor.sort().values if name == "sorted" else tensor.t())
        if name == "norm":
            own.add_(1)

    spec = {"turned": ((130, 140), BF16), "norm": (8,), "sorted": (8, 8)}
    with torch.device(device):
        engine, fresh = (Loading(spec | {"turned": ((140, 130), BF16)}, load) for _ in range(2))
    weights = at_step(0, spec, device)
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store) as receiver:
        for step in (1, 2, 3):
            overwrite(weights, at_step(step, spec))
            sender.send()
            assert receiver.receive().fallback == 1
            assert_same(engine, loaded(fresh, weights))


def test_an_fp8_engine_and_a_plain_one_read_the_same_store(store, device):
    spec = {"w": ((300, 400), BF16), "wide": ((2, 130, 256), BF16), "norm": (8,)}
    weights, plain = at_step(0, spec, device), engine_for(spec, device)
    narrow = Tensors(quantised_checkpoint(checkpoint(spec, 0, device), lambda name: name[0] == "w"))
    with (
        Sender(weights, store, delta=True) as sender,
        Receiver(plain, store) as first,
        Receiver(narrow, store, quantize="fp8-block") as second,
    ):
        for step in (1, 2, 3):
            overwrite(weights, at_step(step, spec))
            sender.send(), poison(narrow)
            assert first.receive().wire_bytes == second.receive().wire_bytes
            assert_same(plain, weights)
            assert_same(narrow, quantised_checkpoint(weights, lambda name: name[0] == "w"))


MASTERS = {"up": (256, 256), "gate": (8, 256), "bias": (8,)}


def drift(weights):
    for tensor in weights.values():
        tensor += 1e-6 * torch.randn_like(tensor)


def serving(weights, **dtypes):
    return {name: tensor.to(dtypes.get(name, torch.float32), copy=True) for name, tensor in weights.items()}


@pytest.mark.parametrize("wait", [True, False])
def test_masters_are_rounded_only_as_asked(store, device, wait):
    weights = checkpoint(MASTERS, 0, device)
    engine = Tensors(serving(weights, up=BF16))
    with (
        Sender(weights, store, delta=True, dtype={"gate": torch.float32, "*": BF16}) as sender,
        Receiver(engine, store) as receiver,
    ):
        for step in range(4):
            drift(weights)
            expected, report = serving(weights, up=BF16), sender.send(wait=wait)
            if not wait:
                weights["up"].neg_(), report.result(), weights["up"].neg_()
            assert receiver.receive().wire_bytes < 8 * 257 * 4 + (2000 if step else 1 << 18)
            assert_same(engine, expected)


@pytest.mark.parametrize("kept", [torch.float32, torch.float16, "by a loader that can't be traced"])
def test_an_engine_refuses_a_rounded_matrix_in_another_dtype(store, kept):
    def load(module, name, tensor):
        module.get_parameter(name).data.copy_(tensor.sort().values if name == "gate" else tensor)

    weights = checkpoint(MASTERS, 0)
    if isinstance(kept, str):
        engine = Loading(MASTERS | {"up": ((256, 256), BF16)}, load)
    else:
        engine = Tensors(serving(weights, up=BF16, gate=kept))
    before = snapshot(poison(engine))
    with Sender(weights, store, dtype=BF16) as sender, Receiver(engine, store) as receiver:
        sender.send()
        with fails(
            "gate was rounded from float32 to bfloat16", 'dtype={"gate": torch.float32, "*": torch.bfloat16}'
        ):
            receiver.receive()
    assert_same(engine, before)


def test_unrounded_masters_suit_any_engine_and_draw_advice(store, caplog):
    weights = checkpoint(MASTERS, 0)
    engine = Tensors(serving(weights, up=BF16, gate=torch.float16))
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store) as receiver:
        for _ in range(3):
            drift(weights), sender.send(), receiver.receive()
            assert_same(engine, serving(weights, up=BF16, gate=torch.float16))
    assert (
        sum(
            "Sender(dtype=torch.bfloat16)" in r.message
            for r in caplog.records
            if r.levelno == logging.WARNING
        )
        == 1
    )


@pytest.mark.parametrize("atomic", [True, "host"])
def test_prefetch_apply_and_rollback(store, device, atomic):
    weights, engine = at_step(0, device=device), Tensors(at_step(0, device=device))
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store, atomic=atomic) as receiver:
        for step in (1, 2):
            publish(sender, weights, step)
            assert receiver.prefetch() == step
            assert_same(engine, at_step(step - 1))
            assert (receiver.apply().wire_bytes < FULL / 40) == (step == 2)
            assert_same(engine, at_step(step))
        assert receiver.rollback() == 1
        assert_same(engine, at_step(1))
        publish(sender, weights, 3)
        assert receiver.receive().wire_bytes < FULL / 40
        assert_same(engine, at_step(3))


def test_an_engine_that_has_lost_its_weights_takes_the_same_version_again(store, device):
    engine, arena = engine_for(device=device), Arena(device)
    arena.adopt(engine, keep=False)
    with Sender(at_step(1), store) as sender, Receiver(engine, store) as receiver:
        sender.send(), receiver.receive()
        arena.sleep(), arena.wake()
        assert receiver.broken
        report = receiver.receive()
        assert (report.version, report.wire_bytes, receiver.broken) == (1, 0, False)
    assert_same(engine, at_step(1))


@pytest.mark.parametrize("tied", [True, False])
def test_tied_tensors_are_stored_once(store, tied):
    weights = {"embed": torch.randn(30, 8)}
    weights["head"] = weights["embed"].clone()
    engine = poison(Tensors({name: nn.Parameter(tensor.clone()) for name, tensor in weights.items()}))
    if tied:
        engine.head = engine.embed
    with Sender(weights, store, delta=True) as sender, Receiver(engine, store) as receiver:
        assert sender.send().wire_bytes == receiver.receive().wire_bytes == weights["embed"].nbytes
        assert_same(engine, weights)
        weights["head"][0, 0] += 1
        sender.send()
        if tied:
            with fails("both go to the same memory"):
                receiver.receive()
        else:
            receiver.receive()
            assert_same(engine, weights)


def test_values_that_are_not_finite_are_named_or_refused(store):
    weights, engine = at_step(1), engine_for()
    with (
        Sender(weights, store, delta=True, nonfinite="refuse") as sender,
        Receiver(engine, store) as receiver,
    ):
        sender.send(), receiver.receive()
        overwrite(weights, at_step(2))
        weights["embed"][7, 7] = torch.inf
        with fails("embed has NaN or infinite values"):
            sender.send()
        assert publish(sender, weights, 3).version == receiver.receive().version == 2
        assert_same(engine, at_step(3))
        weights["embed"][7, 7] = torch.nan
        with Sender(weights, store) as careless:
            assert careless.send().nonfinite == receiver.receive().nonfinite == ("embed",)


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("s3://", {}, "write s3://BUCKET/FOLDER"),
        ("file://relative/run", {}, "file:///FOLDER"),
        ("s3://key:hunter2@bucket/run", {}, "go in the environment"),
        ("s3://bucket/run?secret=hunter2", {}, "go in the environment"),
        ("gs://key:hunter2@bucket/run", {}, "or a store as s3://"),
        ("{store}", {"route": "network"}, "leave out route="),
        ("{store}", {"dtype": torch.int8}, "give torch.bfloat16"),
        ("{store}", {"full_every": 0}, "full_every is 0"),
        ("{store}", {"keep": 0}, "keep is 0"),
        ("{folder}", {"dtype": BF16}, "dtype= is for a store"),
    ],
)
def test_mistakes_are_named(store, tmp_path, address, options, message):
    with pytest.raises(changeover.ChangeoverError) as raised:
        Sender(checkpoint(SPEC, 0), address.format(store=store, folder=tmp_path), **options)
    assert message in str(raised.value) and "hunter2" not in str(raised.value)


def test_connect_says_what_to_use_instead(store):
    with fails("can't be a store", "changeover push STORE --follow"):
        changeover.connect(engine_for(), "http://127.0.0.1:1", address=store)


@pytest.mark.long
def test_five_hundred_deltas_in_a_row(store):
    weights, steady, late = at_step(0), engine_for(), engine_for()
    with Sender(weights, store, delta=True, full_every=1000) as sender, Receiver(steady, store) as receiver:
        for step in range(501):
            publish(sender, weights, step), receiver.receive()
    with Receiver(late, store) as receiver:
        assert receiver.receive().version == 501
    assert len(Objects(store).names("layout")) == 1
    assert_same(steady, at_step(500)), assert_same(late, at_step(500))
