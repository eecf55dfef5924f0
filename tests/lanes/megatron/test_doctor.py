"""`changeover doctor --megatron`, on TransformerEngine's own modules and Adam."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_transformer_engines_layers_are_exact():
    path = [Path(__file__).parent / "standins/fused", Path(sys.prefix) / "fused", Path.cwd()]
    run = subprocess.run(
        [sys.executable, "-m", "changeover", "doctor", "--megatron", "--json"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    texts = {finding["check"]: finding["text"] for finding in json.loads(run.stdout)}
    assert "transformer-engine 2.21.0" in texts["trainers"]
    assert "from 2 ranks of TransformerEngine's layers: exact" in texts["megatron"]
