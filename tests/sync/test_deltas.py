"""Syncs that send only what has changed."""

import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from changeover import ChangeoverError, Receiver, Sender
from changeover.control.network import Peer
from changeover.deltas.bases import Base
from changeover.plan import pages
from changeover.sync.destination import Destination
from changeover.transports import delta
from tests.support.deltas import nudge
from tests.support.formats import FP8, dyadic, quantise
from tests.support.processes import Side, fails, run
from tests.support.weights import (
    Loading,
    Tensors,
    addresses,
    assert_same,
    checkpoint,
    loaded,
    local,
    overwrite,
    snapshot,
    step,
)
from tests.sync.test_async import derive, fetched
from tests.sync.test_resharding import ENGINE_RANKS, FLOATS, RandomEngine, draw_spec, shard

BF16 = torch.bfloat16
SPEC = {"a": ((128, 256), BF16), "b": ((4096,), BF16), "c": ((96, 64), BF16), "d": (2048,)}
DENSE = 2 * (128 * 256 + 4096 + 96 * 64) + 4 * 2048
KINDS = pytest.mark.parametrize("atomic", [False, True, "host"])


def train(weights, seed, density=0.01):
    return sum(nudge(tensor, density, 100 * seed + n) for n, tensor in enumerate(weights.values()))


def engine(device="cpu", version=0):
    return Tensors(checkpoint(SPEC, version, device))


STEPS = 6


def draw_case(seed):
    """Its tensors, which replicas are atomic, and each step's density and what befalls each replica."""
    rng = random.Random(f"deltas {seed}")
    spec = draw_spec(rng) | {"large": ((rng.choice([17, 64]), rng.choice([40, 99])), rng.choice(FLOATS[1:]))}
    fates = ["none"] * 4 + ["damaged", "skipped"]
    steps = [
        (rng.choice([0, 0.003, 0.03, 0.2, 1]), rng.choice(fates), rng.choice(fates[:-1]))
        for _ in range(STEPS)
    ]
    return spec, [rng.choice([False, True]) for _ in range(2)], [(0, "none", "none"), *steps]


def versions(seed, device):
    spec, _, steps = draw_case(seed)
    weights = checkpoint(spec, seed, device)
    for number, (density, *fates) in enumerate(steps):
        train(weights, number, density)
        yield weights, density, fates


@pytest.mark.parametrize("cases", [10, pytest.param(100, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
def test_random_layouts_densities_skipped_versions_and_damaged_bases_are_exact(tmp_path, device, cases):
    """Two replicas of different layouts. The trainer's own base is damaged too."""

    def trainer(rank):
        meshes = [None, init_device_mesh(device, (4,)), init_device_mesh(device, (2, 2))]
        for seed in range(cases):
            pages.PART_ELEMENTS, delta._WINDOW_BYTES, delta._RECEIPT_BYTES = 50 << seed % 6, 1000, 100
            model, rng = {}, random.Random(seed)
            options = {"delta": rng.choice([True, "host"]), "staging_bytes": rng.choice([1024, None])}
            with Sender(model, tmp_path / str(seed), 2 * ENGINE_RANKS, **options) as sender:
                for weights, _, fates in versions(seed, device):
                    for name, whole in weights.items():
                        part = shard(random.Random(f"{seed} {name}"), whole, meshes)
                        local(model.setdefault(name, part)).copy_(local(part))
                    sender._choose({str(n) for n, fate in enumerate(fates) if fate != "skipped"})
                    assert set(sender.send().routes) == {"delta"}, seed
                    if fates[1] == "damaged" and seed % 2:
                        found = [
                            page
                            for half in sender._rank._executor.halves
                            for page in getattr(half, "_pages", ())
                        ]
                        for page in found:
                            rng.choice(page.bases).values[0] ^= 1

    def serve(number):
        (replica, rank), sparse, dense = divmod(number, ENGINE_RANKS), 0, 0
        for seed in range(cases):
            pages.PART_ELEMENTS, delta._WINDOW_BYTES, delta._RECEIPT_BYTES = 50 << seed % 6, 1000, 100
            (spec, atomic, _), rng, calm = draw_case(seed), random.Random(seed), False
            module, fresh = (RandomEngine((seed, replica), spec, rank, device) for _ in range(2))
            options = {"replica": replica, "replica_size": ENGINE_RANKS, "atomic": atomic[replica]}
            with Receiver(module, tmp_path / str(seed), **options) as receiver:
                for weights, density, fates in versions(seed, device):
                    if fates[replica] == "skipped":
                        calm = False
                        continue
                    before = [backing.clone() for backing in module.backings()]
                    for buffer in module.buffers() if fates[replica] == "damaged" else ():
                        nudge(buffer, rng.choice([0, 0.001, 1]), seed)
                    report = receiver.receive()
                    fresh.load_weights(weights.items())
                    assert_same(dict(enumerate(module.backings())), dict(enumerate(fresh.backings())))
                    if calm and fates[replica] == "none" and density < 0.1:
                        sparse, dense = sparse + report.wire_bytes, dense + report.bytes
                    calm = "damaged" not in fates
                if atomic[replica] and fates[replica] == "none":
                    receiver.rollback()
                    assert_same(dict(enumerate(module.backings())), dict(enumerate(before)))
        return sparse, dense

    _, sizes = run(Side(trainer, 4), Side(serve, 2 * ENGINE_RANKS, grouped=False), timeout=220 + 6 * cases)
    sparse, dense = map(sum, zip(*sizes, strict=True))
    assert 0 < sparse < dense / 8


@pytest.mark.parametrize("atomic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_500_deltas_in_a_row_end_bit_equal_to_the_trainer(address, device, atomic):
    masters = checkpoint({"a": (128, 256), "b": (999,)}, 1, device)
    module = Tensors({name: torch.zeros_like(tensor, dtype=BF16) for name, tensor in masters.items()})
    places = addresses(module)
    with Sender(masters, address, delta=True) as sender, Receiver(module, address, atomic=atomic) as receiver:
        step(sender, receiver)
        for _ in range(500):
            for tensor in masters.values():
                tensor += torch.randn_like(tensor) * 1e-5
            sent, received = step(sender, receiver)
            assert 0 < sent.wire_bytes == received.wire_bytes < sent.bytes / 50 and not sent.planned
    assert_same(module, {name: tensor.to(BF16) for name, tensor in masters.items()})
    assert addresses(module) == places


@KINDS
def test_only_what_an_engine_lacks_is_sent(address, device, atomic):
    weights, module = checkpoint(SPEC, 1, device), engine(device, 1)
    with Sender(weights, address, delta=True) as sender, Receiver(module, address, atomic=atomic) as receiver:

        def cost():
            report, _ = step(sender, receiver)
            assert_same(module, weights)
            assert (
                report.routes == {"delta": DENSE}
                and report.metrics()["changeover/wire_bytes"] == report.wire_bytes
            )
            return report.wire_bytes

        assert cost() == 0  # it was started from the same checkpoint
        changed = train(weights, 1)
        assert changed < cost() < 1.7 * changed
        assert cost() == 0
        changed = train(weights, 2)
        weights["c"].neg_()
        assert 0 < cost() - weights["c"].nbytes < 1.7 * changed
        for seed in (3, 4, 5):  # from the second time on, a journal has the values that it wrote
            changed = train(weights, seed)
            module.b.data[7] = 99
            assert 0 < cost() - weights["b"].nbytes * (seed == 3 or not atomic) < 1.7 * changed


@KINDS
def test_a_replica_that_joins_or_was_left_out_gets_dense_data_and_the_others_a_delta(address, device, atomic):
    weights, modules = checkpoint(SPEC, 1, device), [engine(device) for _ in range(2)]
    first, second = (Receiver(m, address, replica=n, atomic=atomic) for n, m in enumerate(modules))
    with Sender(weights, address, delta=True) as sender, first, second:

        def kinds(seed, *receivers):
            train(weights, seed)
            sender._choose({str([first, second].index(one)) for one in receivers})
            _, *reports = step(sender, *receivers)
            for one in receivers:
                assert_same(modules[one is second], weights)
            return [
                "dense" if r.wire_bytes == DENSE else r.wire_bytes < DENSE / 50 and "delta" for r in reports
            ]

        assert kinds(1, first) == ["dense"]
        assert kinds(2, first, second) == ["delta", "dense"]
        assert kinds(3, first, second) == ["delta", "delta"]
        assert kinds(4, first) == ["delta"]
        assert kinds(5, first, second) == ["delta", "dense"]
        gc.collect()
        assert sum(len(one.values) for one in gc.get_objects() if type(one) is Base) == DENSE


@KINDS
def test_fp8_is_compared_after_it_is_quantised_and_adapters_after_they_are_merged(address, device, atomic):
    import peft

    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(384, 256, bias=False), nn.Linear(256, 130, bias=False))
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"])).to(device)
    adapted, plain = model.base_model.model
    a, b = adapted.lora_A.default.weight.data, adapted.lora_B.default.weight.data
    a.copy_(dyadic(a.shape, generator) / 1024)
    plain.weight.requires_grad_()

    def expected():
        values = quantise(adapted.base_layer.weight + b @ a), quantise(plain.weight)
        return {
            f"{n}.weight{end}": x
            for n in (0, 1)
            for end, x in zip(("", "_scale_inv"), values[n], strict=True)
        }

    module = Tensors({name: torch.zeros_like(one, device=device) for name, one in expected().items()})
    assert module.get_parameter("0.weight").dtype == FP8
    with (
        Sender(model, address, delta=True) as sender,
        Receiver(module, address, quantize="fp8-block", atomic=atomic) as receiver,
    ):
        for version in range(4):
            b.copy_(dyadic(b.shape, generator) / 16)
            plain.weight.data += torch.randn_like(plain.weight) * 1e-5
            report, _ = step(sender, receiver)
            assert_same(module, expected())
            assert version == 0 or 0 < report.wire_bytes < report.bytes / 10


@pytest.mark.parametrize("atomic", [False, True])
def test_the_base_outlasts_a_snapshot_that_is_laid_out_again(address, device, atomic):
    masters = checkpoint({"a": (128, 256), "b": (999,)}, 1, device)
    module = Tensors({name: torch.zeros_like(tensor, dtype=BF16) for name, tensor in masters.items()})
    with Sender(masters, address, delta=True) as sender, Receiver(module, address, atomic=atomic) as receiver:
        for version in range(4):
            expected = {name: tensor.to(BF16) for name, tensor in masters.items()}
            pending = sender.send(wait=False)
            for tensor in masters.values():
                tensor += torch.randn_like(tensor) * 1e-5
            receiver.receive()
            assert_same(module, expected)
            report = pending.result(20)
            assert report.planned == (version < 2) and (version == 0 or report.wire_bytes < report.bytes / 50)


def kept_bytes(receiver):
    slots = receiver._rank.slots
    values = [one for slot in (slots.live, slots.before) for one in slot.pages.values()]
    tensors = [t for one in values for t in (*one.whole.values(), *(t for pair in one.sparse for t in pair))]
    return sum(tensor.nbytes for tensor in set(tensors))


@pytest.mark.parametrize("atomic", [True, "host"])
def test_the_delta_is_the_spare_copy_and_the_undo_log(address, device, atomic):
    weights, module = checkpoint(SPEC, 1, device), engine(device)
    with Receiver(module, address, atomic=atomic) as receiver:
        with Sender(weights, address, delta=True) as sender:
            step(sender, receiver)
            assert receiver.rollback() is None
            assert_same(module, checkpoint(SPEC, 0))
            step(sender, receiver, version=1)
            for version in (2, 3, 4):
                before, changed = snapshot(weights), train(weights, version)
                assert fetched(sender, receiver) == version
                assert_same(module, before)
                receiver.apply()
                assert_same(module, weights)
                assert 8 * changed <= kept_bytes(receiver) <= 12 * changed
        assert receiver.rollback() == 3
        assert_same(module, before)
        for options in ({}, {"delta": True}):  # a new trainer may send either way
            with Sender(weights, address, **options) as sender:
                train(weights, 5)
                step(sender, receiver)
                assert_same(module, weights)


def test_a_rollback_survives_a_plan_that_cuts_the_weights_differently(address, monkeypatch):
    weights, module = checkpoint(SPEC, 1), engine()
    with Receiver(module, address, atomic=True) as receiver:
        for version, elements in ((1, 1000), (2, 3000)):
            monkeypatch.setattr(pages, "PART_ELEMENTS", elements)
            with Sender(checkpoint(SPEC, version), address, delta=True) as sender:
                step(sender, receiver, version=version)
        assert receiver.rollback() == 1
    assert_same(module, weights)


def test_weights_that_were_damaged_are_mended_and_never_rolled_back_to(address):
    weights, module = checkpoint(SPEC, 1), engine(version=1)
    with Sender(weights, address, delta=True) as sender, Receiver(module, address, atomic=True) as receiver:
        step(sender, receiver)
        module.a.data[3, 3] = 99
        train(weights, 1)
        step(sender, receiver)
        with fails("no version to go back to"):
            receiver.rollback()
        assert_same(module, weights)

        train(weights, 2)
        fetched(sender, receiver)
        module.c.data.zero_()
        with fails("c changed in the engine after the delta"):
            receiver.apply()
        assert receiver.broken
        step(sender, receiver)
        assert not receiver.broken
    assert_same(module, weights)


@KINDS
def test_weights_that_the_loader_changes_are_exact_and_can_be_rolled_back(address, device, atomic):
    def load(module, name, tensor):
        if name == "d":
            module.d.data.zero_()
        derive(module, name, tensor)

    def state(module):
        return snapshot(module.state_dict() | {"absorbed": module.absorbed})

    with torch.device(device):
        module, fresh = Loading(SPEC, load), Loading(SPEC, load)
    weights, states = checkpoint(SPEC, 1, device), []
    with Sender(weights, address, delta=True) as sender, Receiver(module, address, atomic=atomic) as receiver:
        for version in range(4):
            train(weights, version)
            report, _ = step(sender, receiver)
            states.append(state(loaded(fresh, weights)))
            assert_same(state(module), states[-1])
        # With no journal, only the tensor that the module still shows has a base.
        assert report.wire_bytes < DENSE / 50 + (0 if atomic else DENSE - weights["a"].nbytes)
        if atomic:
            receiver.rollback()
            assert_same(state(module), states[-2])


@pytest.mark.parametrize("first", [True, False], ids=["first sync", "later"])
@pytest.mark.parametrize("fault", ["nan", "apply"])
def test_after_a_failure_an_atomic_engine_has_the_old_version(address, device, monkeypatch, fault, first):
    weights, module = checkpoint(SPEC, 1, device), engine(device)
    after_copies, once = Destination.after_copies, threading.Lock()
    with (
        Sender(weights, address, nonfinite="refuse", delta=True) as sender,
        Receiver(module, address, atomic=True) as receiver,
    ):
        if not first:
            step(sender, receiver)
        before = snapshot(module)
        train(weights, 1)
        with monkeypatch.context() as patch, fails("c has NaN" if fault == "nan" else "ZeroDivisionError"):
            if fault == "nan":
                weights["c"][0, 0] = torch.nan
            patch.setattr(
                Destination, "after_copies", lambda d: 1 / 0 if once.acquire(False) else after_copies(d)
            )
            fetched(sender, receiver)
            receiver.apply()
        assert not receiver.broken
        assert_same(module, before)
        overwrite(weights, checkpoint(SPEC, 3))
        step(sender, receiver)
    assert_same(module, weights)


def test_a_failed_transfer_keeps_none_of_the_engines_memory_alive(address):
    weights, module = checkpoint(SPEC, 1), engine()
    with (
        Sender(weights, address, nonfinite="refuse", delta=True) as sender,
        Receiver(module, address, atomic=True) as receiver,
    ):
        step(sender, receiver)
        weights["c"][0, 0] = torch.nan
        with fails("c has NaN"):
            fetched(sender, receiver)
        storage = weakref.ref(module.a.untyped_storage())
        module.a.data = module.a.data.clone()
        gc.collect()
        assert storage() is None


def test_a_nan_in_a_delta_is_named(address, device):
    weights, module = checkpoint(SPEC, 1, device), engine(device)
    with Sender(weights, address, delta=True) as sender, Receiver(module, address) as receiver:
        assert step(sender, receiver)[0].nonfinite == ()
        weights["b"][5] = torch.inf
        assert step(sender, receiver)[0].nonfinite == ("b",)


def test_memory_that_keeps_no_write_fails_the_sync(address, monkeypatch):
    from changeover.deltas.page import Targets

    weights, module = checkpoint(SPEC, 1), engine(version=1)
    with Sender(weights, address, delta=True) as sender, Receiver(module, address) as receiver:
        weights["c"] += 1
        monkeypatch.setattr(Targets, "write_whole", lambda *given: None)
        with fails("checksum of c", "even when sent whole"):
            step(sender, receiver)
        assert receiver.broken and receiver.version is None


def spoil(value, rng):
    if isinstance(value, bytes | memoryview):
        data = bytearray(value)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        return rng.choice([bytes(data), bytes(data), bytes(value[:-1]), bytes(value) * 2, b""])
    if isinstance(value, int):
        return rng.choice([value + 1, 0, 1 << 40])
    if not value:
        return [(0, 1 << 40)]
    n = rng.randrange(len(value))
    return [*value[:n], *rng.choice([[], [value[n]] * 2, [spoil(value[n], rng)] * 1]), *value[n + 1 :]]


@pytest.mark.parametrize("atomic", [False, True])
def test_a_wrong_message_gives_the_exact_version_or_an_error(tmp_path, monkeypatch, atomic):
    send, outcomes = Peer.send, set()
    for seed in range(36):
        rng, weights, module = random.Random(seed), checkpoint(SPEC, 1), engine()
        kind = [delta.Pages, delta.Holds, delta.Patch, delta.Whole, delta.Expect, delta.Wrong][seed % 6]
        once = threading.Lock()

        def damage(peer, message, *rest, rng=rng, kind=kind, once=once):
            if isinstance(message, kind) and once.acquire(False):
                field = rng.choice(message.__struct_fields__)
                message = replace(message, **{field: spoil(getattr(message, field), rng)})
            send(peer, message, *rest)

        with (
            Sender(weights, tmp_path / str(seed), delta=True) as sender,
            Receiver(module, tmp_path / str(seed), atomic=atomic) as receiver,
            ThreadPoolExecutor(1) as pool,
        ):
            if kind is not delta.Pages:
                step(sender, receiver)
            before, _ = snapshot(module), (train(weights, seed), weights["b"].neg_())
            with monkeypatch.context() as patch:
                patch.setattr(Peer, "send", damage)
                sending = pool.submit(sender.send)
                try:
                    receiver.receive()
                    assert_same(module, weights)
                    outcomes.add("exact")
                except ChangeoverError as error:
                    assert "Error:" not in str(error) and not (atomic and receiver.broken), seed
                    if not receiver.broken:
                        assert_same(module, before)
                    outcomes.add("error")
                sending.exception(20)
            assert once.locked()
    assert outcomes == {"exact", "error"}


def test_settings_that_cannot_work_are_refused(address):
    weights = checkpoint(SPEC, 1)
    for options, part in [
        ({"delta": "gpu"}, 'give True, False or "host"'),
        ({"delta": True, "verify": False}, "needs verify=True"),
        ({"delta": True, "route": "direct"}, "can't go by the direct route"),
        ({"route": "delta"}, "route is 'delta'"),
    ]:
        with fails(part):
            Sender(weights, address, **options)
    wide = checkpoint({"z": ((4,), torch.complex128)}, 1)
    with (
        Sender(wide, address, delta=True) as sender,
        Receiver(Tensors(wide), address) as receiver,
        fails("complex128 has no deltas", "of z"),
    ):
        step(sender, receiver)


def test_an_atomic_engine_refuses_a_trainer_of_which_only_some_ranks_send_deltas(address):
    def trainer(rank):
        with Sender(checkpoint(SPEC, 1), address, delta=bool(rank)) as sender, fails("give delta= on all"):
            sender.send()

    def serve(rank):
        with Receiver(module := engine(), address, atomic=True) as receiver, fails("give delta= on all"):
            receiver.receive()
        assert_same(module, checkpoint(SPEC, 0))

    run(Side(trainer, 2), Side(serve))


@pytest.mark.parametrize("why", ["asleep", "rearranged"])
def test_first_weights_that_a_transfer_did_not_see_are_not_rolled_back_to(address, why):
    weights, module = checkpoint(SPEC, 1), engine()
    with Sender(weights, address, delta=True) as sender, Receiver(module, address, atomic=True) as receiver:
        receiver._rank.awake = why != "asleep"
        fetched(sender, receiver)
        if why == "rearranged":
            module.a.data.copy_(module.a.data.flip(0))
        receiver.apply()
        with fails("no version to go back to"):
            receiver.rollback()
        assert not receiver.broken
    assert_same(module, weights)
