"""What must hold of every job, from verl's own metrics and from the witness in its workers."""

from itertools import pairwise

from tests.lanes.verl.jobs import lines


def assert_on_policy(steps, count=3, most=0.05, lead=20):
    """The engine starts with random weights, and sleep fills them with NaN. It agrees with the trainer
    `lead` times better than the trainer does with its own first version, so it can't be stale either."""
    assert len(steps) == count
    for step in steps:
        assert step["training/rollout_probs_diff_valid"] == 1
        assert step["training/rollout_probs_diff_max"] < most
        assert step["actor/grad_norm"] > 0
    for step in steps[1:]:
        assert step["actor/kl_loss"] > lead * step["rollout_corr/k3_kl"]


def witnessed(folder):
    ranks = [lines(path) for path in sorted(folder.glob("rank-*.jsonl"))]
    assert ranks
    return ranks


def assert_nothing_gathered(folder):
    """From the end of an update, through the sync and the rollout, to the next pass over a model."""
    for notes in witnessed(folder):
        between = [
            note["collectives"] for last, note in pairwise(notes) if last["event"] == "actor train ended"
        ]
        assert len(between) >= 2
        assert all(between), "the recorder should have seen at least our barriers"
        for name, elements in (one for found in between for one in found):
            assert "gather" not in name and elements <= 3, (name, elements)
        updates = [note["collectives"] for note in notes if note["event"] == "actor train ended"]
        assert all(any(elements > 1000 for _, elements in found) for found in updates), "it sees nothing"


def summary(steps):
    names = [
        "training/rollout_probs_diff_max",
        "rollout_corr/k3_kl",
        "actor/kl_loss",
        "training/num_turns/max",
    ]
    names += ["timing_s/update_weights", "changeover/bytes", "changeover/separate/bytes"]
    for number, step in enumerate(steps, 1):
        print(f"step {number}:", *(f"{name}={step[name]:.4g}" for name in names if name in step))
