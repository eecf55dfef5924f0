"""Calls in every order, on a real LocalEngine, against a model of what each should do."""

import asyncio
import itertools

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import changeover
from changeover.errors import ChangeoverError
from tests.engines.tiny_checkpoints import gap, random_model, save_checkpoint
from tests.support.processes import fails

PROMPTS = [[3, 4, 5]]
CALLS = ("sleep", "wake_weights", "wake_cache", "sync", "generate")


class Expected:
    """An engine serves when it has memory for both, and has been synced since it last slept."""

    def __init__(self, device, folder, **options):
        self.model, self.twin = random_model("dense").to(device), random_model("dense")
        self.engine = changeover.LocalEngine(folder, device=device, kv_cache_bytes=1 << 20)
        self.link = changeover.connect(self.model, self.engine, **options)
        self.weights = self.cache = self.filled = True
        self.version = 0

    def train(self):
        """The twin, which nothing ever offloads, is what the engine should equal after the next sync."""
        with torch.no_grad():
            for model in (self.model, self.twin):
                model.model.norm.weight.mul_(-1).add_(0.25)

    def sleep(self):
        self.engine.sleep()
        self.weights = self.cache = self.filled = False

    def wake_weights(self):
        self.engine.wake("weights")
        self.weights = True

    def wake_cache(self):
        self.engine.wake("kv_cache")
        self.cache = True

    def sync(self):
        self.train()
        self.synced(self.link.sync())

    def synced(self, report):
        self.version += 1
        self.weights = self.filled = True
        assert report.version == self.engine.version == self.version

    def generate(self):
        if self.state == "serving":
            completions = self.engine.generate(PROMPTS, max_new_tokens=1)
            assert gap(self.twin, completions).max() < 1e-4 and completions[0].version == self.version
        else:
            with fails("asleep" if not self.weights else "dropped" if not self.filled else "KV cache"):
                self.engine.generate(PROMPTS)

    @property
    def state(self):
        return "asleep" if not self.weights else "serving" if self.cache and self.filled else "mapped"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint("dense", tmp_path_factory.mktemp("dense"))


def de_bruijn(symbols, length):
    """A sequence that holds every run of `length` symbols, by always taking the last that gives a new one."""
    sequence, seen = [symbols[0]] * (length - 1), set()
    while fresh := [s for s in symbols if (*sequence[1 - length :], s) not in seen]:
        seen.add((*sequence[1 - length :], fresh[-1]))
        sequence.append(fresh[-1])
    assert seen == set(itertools.product(symbols, repeat=length))
    return sequence


@pytest.mark.long
def test_every_sequence_of_five_calls(folder):
    expected = Expected("cpu", folder, verify=False)
    with expected.engine, expected.link:
        for call in de_bruijn(CALLS, 5):
            getattr(expected, call)()
            assert expected.engine.state == expected.state
        with fails("no tag 'weight'"):
            expected.engine.wake("weight")


def test_sync_and_async_calls_in_random_orders(folder, device):
    expected = Expected(device, folder, offload=[])
    link, loop = expected.link, asyncio.new_event_loop()

    class Machine(RuleBasedStateMachine):
        rollout = None

        @rule(call=st.sampled_from(CALLS), threaded=st.booleans())
        def call(self, call, threaded):
            function = getattr(expected, call)
            loop.run_until_complete(asyncio.to_thread(function)) if threaded else function()

        @rule(awaited=st.booleans())
        def enter(self, awaited):
            rollout = link.rollout()
            enter = (lambda: loop.run_until_complete(rollout.__aenter__())) if awaited else rollout.__enter__
            if self.rollout is not None:
                with pytest.raises(ChangeoverError, match="already in a rollout"):
                    enter()
                return
            expected.train()
            self.report, self.rollout, expected.cache = enter(), rollout, True
            expected.synced(self.report)
            expected.generate()

        @rule(awaited=st.booleans(), error=st.sampled_from([None, KeyError()]))
        def leave(self, awaited, error):
            rollout, self.rollout = self.rollout, None
            if rollout is not None:
                how = error and type(error), error, None
                assert not (
                    loop.run_until_complete(rollout.__aexit__(*how)) if awaited else rollout.__exit__(*how)
                )
                expected.weights = expected.cache = expected.filled = False
                assert [phase.name for phase in self.report.phases] == [
                    *("offload", "wake_weights", "sync", "offload_weights", "wake_cache"),
                    *("rollout", "wait", "sleep", "reload"),
                ]

        @invariant()
        def agrees(self):
            assert expected.engine.state == expected.state
            pairs = zip(expected.model.parameters(), expected.twin.parameters(), strict=True)
            assert all(ours.cpu().equal(theirs) for ours, theirs in pairs)
            assert bool(expected.model._forward_pre_hooks) == (self.rollout is not None)

        def teardown(self):
            self.leave(False, None)

    options = settings(
        max_examples=12, stateful_step_count=25, deadline=None, suppress_health_check=list(HealthCheck)
    )
    with expected.engine, link:
        run_state_machine_as_test(Machine, settings=options)
    loop.close()
