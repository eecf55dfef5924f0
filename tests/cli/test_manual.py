"""The manual names exactly what the package and its commands offer."""

import re
from pathlib import Path

import pytest
import typer

import changeover
from changeover.cli.main import app

DOCS = Path(__file__).parents[2] / "docs"


def first_cells(page):
    return " ".join(re.findall(r"^\| ([^|]*)\|", (DOCS / page).read_text(), re.MULTILINE))


def test_the_public_names():
    assert set(re.findall(r"\[`(\w+)", first_cells("api.md"))) == set(changeover.__all__)


@pytest.mark.parametrize("name", ["grpo", "push", "plan"])
def test_a_commands_options(name):
    options = typer.main.get_command(app).commands[name].params
    flags = {(option.secondary_opts or option.opts)[0] for option in options}
    assert set(re.findall(r"--[a-z-]+", first_cells(f"{name}.md"))) == {f for f in flags if f[0] == "-"}
