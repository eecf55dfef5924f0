"""The commands of the manual's pages on FSDP1 and DeepSpeed."""

import os
import re
import subprocess
import sys

import pytest

from tests.engines.tiny_checkpoints import save_checkpoint
from tests.support.ports import free_port


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["fsdp1", "deepspeed"])
def test_each_version_is_served(tmp_path, kind):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "examples/flat_trainers.py"]
    done = subprocess.run(
        [*command, kind, save_checkpoint("dense", tmp_path)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=550,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    rows = re.findall(r"version (\d+): gap (\S+)", done.stdout)
    assert sorted(version for version, _ in rows) == list("112233")
    assert max(float(gap) for _, gap in rows) < 1e-4
