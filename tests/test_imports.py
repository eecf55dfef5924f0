"""The direction of imports, read from the source, so that those inside functions count too."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import changeover

ORDER = [
    "errors",
    "arguments",
    "interrupts",
    "plugins",
    "progress",
    "background",
    "layout",
    "tracing",
    "formats",
    "plan",
    "kernels",
    "memory",
    "deltas",
    "sources",
    "control",
    "transports",
    "store",
    "sync",
    "engines",
    "frameworks",
    "cli",
]
ROOT = Path(changeover.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_folder_imports_only_those_before_it():
    upwards = []
    for path in ROOT.rglob("*.py"):
        if (own := path.relative_to(ROOT).parts[0].removesuffix(".py")) not in ("__init__", "__main__"):
            for name in imported(path):
                package, _, rest = name.partition(".")
                # The package itself offers `connect`, so it counts as the engines.
                other = rest.partition(".")[0] if rest.partition(".")[0] in ORDER else "engines"
                if package == "changeover" and ORDER.index(other) > ORDER.index(own):
                    upwards.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not upwards


def test_every_folder_has_its_place_and_no_modules_form_a_cycle():
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")
    }
    assert {name.split(".")[1] for name in paths} == {*ORDER, "__init__", "__main__"}
    graph = {
        name: {module for other in imported(path) for module in (other, other.rpartition(".")[0])}
        & paths.keys()
        for name, path in paths.items()
    }
    assert "changeover.control.session" in graph["changeover.control.coordinator"]
    TopologicalSorter(graph).prepare()


def test_the_public_names_load_no_engine_or_framework():
    code = "import sys; from changeover import *; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    heavy = {"httpx", "megatron", "peft", "ray", "sglang", "transformers", "typer", "verl", "vllm"}
    assert "changeover.sync.link" in modules.split() and not heavy & set(modules.split())
