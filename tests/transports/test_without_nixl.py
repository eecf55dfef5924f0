"""What needs no NIXL: the errors where it is absent, and the sizes of its rings. The rest is in its lane."""

import os
import sys

import pytest
import torch

import changeover
from changeover.cli.doctor import nixl
from changeover.plan.schedule import Timetable
from changeover.plan.stream import Stream


@pytest.fixture
def absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)


def test_a_sender_says_what_to_install_before_it_listens(absent, address):
    with pytest.raises(changeover.UnsupportedError, match=r"can't be imported .* pip install 'nixl>="):
        changeover.Sender({"weight": torch.ones(2)}, address, route="nixl")
    assert not os.path.exists(address)


@pytest.mark.parametrize(("builds", "level"), [((), "ok"), (("nixl-cu12",), "warning")])
def test_the_doctor_warns_only_of_a_build_that_nothing_loads(absent, monkeypatch, builds, level):
    monkeypatch.setattr(nixl, "installed", dict.fromkeys(builds, "1.5.2").get)
    (finding,) = nixl.check([], 1)
    assert finding.level == level and all(build in finding.text for build in builds)


def test_a_reader_that_fetches_from_many_ranks_stays_within_their_budget_and_joins_no_group():
    table = Timetable([[Stream(1 << 30, "gpu", rank, rank, (0,))] for rank in range(64)], 64 * [1 << 24])
    assert 1 << 23 < sum(stream.ring_bytes for (stream,) in table.demanded) <= 1 << 24
    assert not table.incoming and not table.groups_of(0)
