"""The programs that call `connect` for their user spell its settings as the user must."""

import sys
from types import SimpleNamespace

import pytest
import torch

from changeover import MismatchError, TimedOutError, connect
from changeover.cli.grpo import command
from changeover.cli.main import main
from changeover.frameworks.verl import worker
from changeover.sync.wording import ROLLOUT_TIMEOUT
from tests.support.toy import Toy

KEYS = "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.changeover"
WHOLE = {"text.weight": torch.ones(3, 4), "tower.weight": torch.ones(2, 2)}
SPARE, SHORT = WHOLE | {"head.weight": torch.ones(2)}, {"text.weight": torch.ones(3, 4)}


def syncing(weights):
    def sync(*arguments):
        with connect(weights, Toy()) as link:
            link.sync()

    return sync


def raising(message):
    def fail(*arguments):
        raise TimedOutError(message)

    return fail


@pytest.mark.parametrize(
    ("update", "ending"),
    [
        (syncing(SPARE), f"no effect on the logits in {KEYS}.ignore=..."),
        (
            syncing(SHORT),
            f"list it in {KEYS}.frozen=... if the engine has loaded its real values and they never change",
        ),
        (
            raising("late; look, or raise connect(timeout=...), which is 9 s"),
            f"{KEYS}.timeout=..., which is 9 s",
        ),
        (raising('busy; wait, or give connect(in_flight="abort") or "keep"'), "busy; wait"),
        (raising(f"late; connect again, or raise {ROLLOUT_TIMEOUT}"), "late; connect again"),
    ],
)
def test_verl(update, ending):
    with pytest.raises((MismatchError, TimedOutError)) as caught:
        worker.update(SimpleNamespace(_changeover=SimpleNamespace(update=update)), "colocated", 1)
    assert str(caught.value).endswith(ending)


@pytest.mark.parametrize(
    ("launch", "ending"),
    [
        (syncing(SPARE), "build both sides from the same configuration"),
        (syncing(SHORT), "send what is missing"),
        (raising("late; raise connect(timeout=...), which is 9 s"), "raise --timeout, which is 9 s"),
        (raising(f"raise {ROLLOUT_TIMEOUT} or LocalEngine(timeout=...)"), "raise --timeout or --timeout"),
    ],
)
def test_grpo(monkeypatch, launch, ending):
    monkeypatch.setattr(command, "_launched", launch)
    monkeypatch.setattr(sys, "argv", ["changeover", "grpo"])
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code.endswith(ending)
