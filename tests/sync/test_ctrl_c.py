"""A real SIGINT, at points spread over every call and return inside the package."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from torch import nn

import changeover
from changeover.interrupts import held, safe_point
from changeover.sync.rollout import Rollout
from tests.support.processes import Side, run
from tests.support.weights import assert_same, snapshot, step
from tests.sync.test_link_errors import Toy, toy_weights


def interrupted(point, call):
    """Whether the call lasted until that point. If it did, it must raise."""
    seen = count(1)

    def profile(frame, event, argument):
        if "/changeover/" in frame.f_code.co_filename and next(seen) == point:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert next(seen) <= point, "the interrupt was swallowed"
    return False


def points(stride):
    yield from range(1, 30)
    yield from count(30, stride)


@pytest.mark.parametrize("during", ["sleep", "wake"])
def test_an_offload_loses_no_training(during):
    def train(rank):
        model, twin = nn.Linear(8, 8), nn.Linear(8, 8)
        twin.load_state_dict(model.state_dict())
        offload = changeover.Offload(model)
        for point in points(11):
            if during == "wake":
                offload.sleep()
            reached = interrupted(point, getattr(offload, during))
            offload.wake()
            for one in (model, twin):
                one.weight.data.add_(1)
            offload.sleep(), offload.wake()
            assert_same(model, twin)
            if not reached:
                break
        return point

    assert run(Side(train))[0][0] > 50


def test_a_sender_goes_on(address, route):
    def train(rank):
        model, engine = nn.Linear(8, 8), nn.Linear(8, 8)
        sender, receiver = (
            changeover.Sender(model, address, route=route),
            changeover.Receiver(engine, address),
        )
        step(sender, receiver)
        with ThreadPoolExecutor(1) as pool:
            for point in points(23):
                received = pool.submit(receiver.receive)
                reached = interrupted(point, sender.send)
                model.weight.data.add_(1)
                with contextlib.suppress(TimeoutError):
                    received.exception(0.3)
                if not received.done():  # it was interrupted before they met
                    sender.send()
                received.exception(20)
                step(sender, receiver)
                assert_same(engine, model)
                if not reached:
                    break
        return point

    assert run(Side(train))[0][0] > 50


def test_a_rollout_gives_the_trainer_back():
    def train(rank):
        weights = toy_weights()
        link, before = changeover.connect(weights, Toy(), offload=[], timeout=3), snapshot(weights)

        def roll():
            with link.rollout():
                pass

        roll()
        for point in points(397):
            reached = interrupted(point, roll)
            assert link.status().phase == "idle"
            roll()
            assert_same(weights, before)
            if not reached:
                break
        return point

    assert run(Side(train))[0][0] > 50


def test_a_region_leaves_ctrl_c_to_the_users_code():
    def train(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with changeover.Arena("cpu").region(), pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    run(Side(train))


def test_a_handler_that_exits_gets_the_rollout_left():
    def train(rank):
        signal.signal(signal.SIGINT, lambda *given: sys.exit(1))
        left = []
        with pytest.raises(SystemExit), Rollout(lambda: [signal.raise_signal(signal.SIGINT)], left.append):
            pass
        assert left

    run(Side(train))


def test_a_handler_may_install_another():
    def train(rank):
        signal.signal(signal.SIGINT, lambda *given: signal.signal(signal.SIGINT, signal.SIG_DFL))
        with held(1):
            signal.raise_signal(signal.SIGINT)
            safe_point()
        assert signal.getsignal(signal.SIGINT) is signal.SIG_DFL

    run(Side(train))
