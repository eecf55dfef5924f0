"""`changeover plan` describes what real Megatron ranks hold, and what a real sync moves."""

import json
import subprocess
import sys
from collections import Counter

import pytest

import changeover
from changeover.cli.layouts import parse_layout
from changeover.cli.plan import trainers
from changeover.cli.plan.model import Model
from tests.lanes.megatron.test_layouts import Shards
from tests.lanes.megatron.trainers import Trainer, checkpoint, save
from tests.support.processes import Side, run


def rows(layout):
    """However they are grouped into boxes."""
    return Counter(
        (piece.tensor, start + step * row, piece.box[1:])
        for piece in layout.pieces
        for start, count, step in piece.box[:1]
        for row in range(count)
    )


@pytest.mark.parametrize(
    "layout",
    [{"tp": 4, "pp": 2, "ep": 2, "etp": 2, "first": 3, "last": 1}, {"pp": 2, "vp": 2, "ep": 4}],
    ids=str,
)
def test_the_plan_agrees_with_a_real_run(tmp_path, layout):
    folder, address = save("qwen3-moe", tmp_path / "model", vocab_size=512), tmp_path / "address"
    typed = "megatron:" + ",".join(f"{name}={size}" for name, size in layout.items())

    def train(rank):
        with changeover.Sender(Trainer(folder, **layout).chunks, address, 4, timeout=200) as sender:
            return sender.send().bytes, rows(sender._own._shards.layout)

    def serve(rank):
        with changeover.Receiver(
            Shards(checkpoint(folder), rank, 4).bfloat16(), address, timeout=200
        ) as receiver:
            return receiver.receive().bytes

    senders, received = run(Side(train, 8), Side(serve, 4, grouped=False))
    options = ["--trainer", typed, "--engine", "sglang:tp=4", "--gpus", "8", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "changeover", "plan", folder, *options], capture_output=True, check=True
    )
    planned = json.loads(done.stdout)
    assert planned["received"] == 2 * received and sum(planned["sent"]) == 2 * senders[0][0]
    described = trainers.ranks_of(
        Model(folder, None, False), parse_layout(typed, trainers.KINDS, "", 4096), 8
    )
    assert [rows(rank.layout) for rank in described] == [held for _, held in senders]
