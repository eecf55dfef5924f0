"""Calls that were written for an earlier release still mean the same.

released.txt has the arguments and flags of commit ed609bf. Those after a bar can only be given by keyword.
"""

import inspect
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

import changeover
from changeover.cli.main import app
from changeover.sync.link import Link

RELEASED = dict(
    line.split(":", 1) for line in Path(__file__).with_name("released.txt").read_text().splitlines()
)


def spelt(parameter):
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return "*" * (parameter.kind is parameter.VAR_POSITIONAL) + parameter.name + default


@pytest.mark.parametrize("name", [name for name in RELEASED if " " not in name])
def test_arguments_keep_their_places_and_defaults_and_new_ones_are_optional(name):
    function = attrgetter(name)(SimpleNamespace(link=Link) if name.startswith("link.") else changeover)
    now = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    placed, _, named = (part.split() for part in RELEASED[name].partition("|"))
    assert [spelt(one) for one in now if one.kind is not one.KEYWORD_ONLY][: len(placed)] == placed
    assert set(named) <= set(map(spelt, now))
    assert all(spelt(one) in placed + named or one.default is not one.empty for one in now)


@pytest.mark.parametrize("command", [name for name in RELEASED if " " in name])
def test_flags_stay(command):
    options = typer.main.get_command(app).commands[command.split()[1]].params
    assert set(RELEASED[command].split()) <= {
        flag for one in options for flag in one.opts + one.secondary_opts
    }
