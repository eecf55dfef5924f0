"""What the other routes do with layouts, formats, versions and memory, by NIXL: in host memory and on a GPU.

Most of these are the other routes' own tests. Both sides are on one host, where UCX has only loopback.
"""

import pytest

import changeover
from tests.lanes.hardening import test_bad_messages
from tests.support.processes import Side, run
from tests.support.weights import Tensors, assert_same, checkpoint, overwrite, poison, sync_exactly
from tests.sync import test_async, test_fleet, test_moved_tensors, test_resharding

SPEC = {"a": (300, 640), "b": (129, 33)}


@pytest.mark.parametrize("cases", [4, pytest.param(60, marks=pytest.mark.long)])
def test_random_shardings_strides_and_casts(tmp_path, monkeypatch, device, route, cases):
    monkeypatch.setattr(test_resharding, "CASES", cases)
    test_resharding.test_random_reshardings_are_exact(tmp_path, device, route)


@pytest.mark.parametrize("cases", [3, pytest.param(18, marks=pytest.mark.long)])
def test_fp8_merged_lora_and_both(tmp_path, monkeypatch, device, route, cases):
    monkeypatch.setattr(test_resharding, "FORMAT_CASES", cases)
    monkeypatch.setattr(test_resharding, "ROUTES", [route])
    test_resharding.test_random_reshardings_are_exact_in_fp8_with_lora_and_with_both(tmp_path, device, route)


def test_a_send_that_does_not_wait(address, device, route):
    test_async.test_training_overwrites_the_weights_before_the_engine_has_even_asked(address, device, route)


@pytest.mark.parametrize("atomic", [True, "host"])
def test_an_atomic_receiver(address, device, route, atomic):
    test = test_async.test_a_version_waits_beside_the_live_one_and_the_one_before_can_be_had_back
    test(address, device, route, atomic)


def test_a_link_that_leaves_an_engine_out_of_some_syncs(route):
    test_fleet.test_an_evaluator_gets_every_third_version_and_nobody_plans_again(True, False, route)


@pytest.mark.parametrize("side", ["trainer", "engine"])
def test_tensors_that_move(address, device, route, side):
    test_moved_tensors.test_a_changed_tensor_is_followed(address, device, route, side)


def test_memory_that_sleeps_on_both_sides(address, device, route):
    asleep = (False, True, True, False)

    def train(rank):
        offload = changeover.Offload(model := Tensors(checkpoint(SPEC, 0, device)))
        with changeover.Sender(model, address, route=route, staging_bytes=1 << 17) as sender:
            for version, sleeping in enumerate(asleep, 1):
                overwrite(model, Tensors(checkpoint(SPEC, version, device)))
                if sleeping:
                    offload.sleep()
                assert set(sender.send().routes) == {route}
                offload.wake()

    def serve(rank):
        (arena := changeover.Arena(device)).adopt(module := Tensors(checkpoint(SPEC, 0, device)))
        with changeover.Receiver(module, address) as receiver:
            for version in range(1, len(asleep) + 1):
                arena.sleep()
                arena.wake()
                poison(module)
                receiver.receive()
                assert_same(module, checkpoint(SPEC, version))

    run(Side(train), Side(serve))


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_between_gpu_and_host_memory(address, route, source, target):
    report = sync_exactly(
        address,
        SPEC,
        lambda weights: {name: tensor.to(source) for name, tensor in weights.items()},
        lambda rank: Tensors(checkpoint(SPEC, 0, target)),
        ranks=(1, 2),
        route=route,
        staging_bytes=1 << 17,
    )
    assert report.routes == {route: 2 * 4 * (300 * 640 + 129 * 33)}


@pytest.mark.long
def test_any_one_field_of_any_message_may_be_nonsense(address, route):
    test_bad_messages.test_any_one_field_of_any_message_may_be_nonsense(address, route)
