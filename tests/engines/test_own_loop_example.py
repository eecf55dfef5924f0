import re
import runpy
import sys
from pathlib import Path

from tests.engines.tiny_checkpoints import save_checkpoint

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "own_loop.py")


def test_own_loop(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(save_checkpoint("dense", tmp_path))])
    runpy.run_path(EXAMPLE, run_name="__main__")
    rows = re.findall(r"version (\d+): reward .*, gap (.*)", capsys.readouterr().out)
    assert [version for version, _ in rows] == ["1", "2", "3"]
    assert max(float(gap) for _, gap in rows) < 1e-4
