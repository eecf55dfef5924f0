"""Three GRPO steps of unmodified verl: its default FSDP1 on two ranks, all offloaded, into SGLang at TP2."""

import pytest
from safetensors.torch import load_file

from tests.lanes.verl import checks, jobs

pytestmark = pytest.mark.timeout(1000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("grpo")


@pytest.fixture(scope="module")
def steps(folder):
    job = jobs.SMALL | jobs.FSDP1 | jobs.SGLANG | jobs.tiny_inputs(folder) | {"trainer.save_freq": 2}
    return jobs.train(folder, job | jobs.CHANGEOVER)


def test_rollout_and_trainer_probabilities_agree(steps):
    checks.summary(steps)
    checks.assert_on_policy(steps)


def test_a_sync_gathers_nothing(steps, folder):
    checks.assert_nothing_gathered(folder)


def test_our_figures_are_among_verls_metrics(steps, folder):
    weights = load_file(folder / "model" / "model.safetensors")
    # Each of the engine's two ranks has half of every matrix, and all of every vector.
    expected = sum(tensor.nbytes * (1 if tensor.dim() == 2 else 2) for tensor in weights.values())
    for number, step in enumerate(steps, 1):
        assert step["changeover/version"] == number
        assert step["changeover/bytes"] == step["changeover/bytes/direct"] == expected
        for phase in ("offload", "wake_weights", "sync", "offload_weights", "wake_cache"):
            assert 0 < step[f"changeover/seconds/{phase}"] < step["timing_s/update_weights"]
        assert 0 < step["changeover/seconds/sleep"] < step["timing_s/gen"]
    assert [step["changeover/planned"] for step in steps[1:]] == [0, 0]
    assert [step["changeover/overlapped"] for step in steps] == [1, 0, 1]  # as the stand-in gives it room


def test_the_offload_settings_keep_their_meaning(steps, folder):
    expected = {
        "actor eval asked": {"parameters": True, "state": True},
        "actor eval begun": {"parameters": False, "state": True},
        "reference eval begun": {"parameters": True, "state": True},
        "actor train begun": {"parameters": False, "state": False},
        "actor train ended": {"parameters": False, "state": True},  # the sync is next, and reads them
    }
    for notes in checks.witnessed(folder):
        first_update = [note["event"] for note in notes].index("actor train ended")
        later = [(note["event"], note["offloaded"]["actor"]) for note in notes[first_update:]]
        for event, parts in expected.items():
            found = [seen for name, seen in later if name == event]
            assert len(found) >= 2 and all(seen == parts for seen in found), (event, found)


def test_checkpoints_are_saved_while_offloaded(steps, folder):
    saved = {path.name for path in (folder / "checkpoints" / "global_step_2" / "actor").glob("*.pt")}
    assert {f"{part}_world_size_2_rank_{rank}.pt" for part in ("model", "optim") for rank in (0, 1)} <= saved
