"""The manual names exactly what the package and its commands offer."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import changeover
from changeover.cli.main import app
from changeover.sync.link import Link
from tests.support.ports import free_port

DOCS = Path(__file__).parents[2] / "docs"


def first_cells(page):
    return " ".join(re.findall(r"^\| ([^|]*)\|", (DOCS / page).read_text(), re.MULTILINE))


def test_the_public_names():
    assert set(re.findall(r"\[`(\w+)", first_cells("api.md"))) == set(changeover.__all__)


def test_the_signatures():
    block = re.sub(r"#.*", "", re.search(r"```python\n(.*?)```", (DOCS / "api.md").read_text(), re.DOTALL)[1])
    owners, calls = (
        {"link": Link},
        re.findall(r"^(?:(\w+) = )?([\w.]+)(\(.*?\))\s*$", block, re.DOTALL | re.MULTILINE),
    )
    for result, name, parameters in calls:
        owner, _, member = name.rpartition(".")
        function = getattr(owners[owner] if owner else changeover, member)
        owners.setdefault(result, function)
        real = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        expected = inspect.Signature([p for p in real if p.name != "self" and p.name[0] != "_"])
        assert ast.dump(ast.parse(f"def f{parameters}: 0")) == ast.dump(ast.parse(f"def f{expected}: 0")), (
            name
        )
    assert len(calls) > 25


@pytest.mark.parametrize("name", ["grpo", "push", "plan"])
def test_a_commands_options(name):
    options = typer.main.get_command(app).commands[name].params
    flags = {(option.secondary_opts or option.opts)[0] for option in options}
    assert set(re.findall(r"--[a-z-]+", first_cells(f"{name}.md"))) == {f for f in flags if f[0] == "-"}


def slugs(page):
    headings = re.findall(
        r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")):
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in slugs(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


@pytest.mark.long
@pytest.mark.parametrize("mistake", [False, True])
def test_the_tutorial(tmp_path, mistake):
    text = (DOCS / "tutorial.md").read_text()
    trainer, engine = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (tmp_path / "trainer.py").write_text(trainer)
    (tmp_path / "engine.py").write_text(re.sub(r"self\.down\.copy_.*", "pass", engine) if mistake else engine)
    script = re.sub(
        r"\b296\d\d\b", lambda _: str(free_port()), re.findall(r"```sh\n(.*?)```", text, re.DOTALL)[1]
    )
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240
    )
    printed = [
        re.findall(rf"{side}: +version (\d) gives (\S+);", done.stdout) for side in ("trainer", "engine")
    ]
    if mistake:
        assert (
            "MismatchError" in done.stderr and "is loaded into down;" in done.stderr and printed == [[], []]
        )
    else:
        ours, theirs = ([float(value) for _, value in found] for found in printed)
        assert len(set(ours)) == 3 and ours == pytest.approx(theirs, abs=0.002), done.stderr
