"""`changeover push` into a real server."""

import json
import subprocess
import sys

from tests.lanes.sglang.engines import Server, outputs, saved, tiny


def push(folder, url):
    command = [sys.executable, "-m", "changeover", "push", str(folder), "--to", url, "--json"]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_push_gives_what_the_engine_started_with_and_refuses_what_does_not_fit(tmp_path):
    first, other = saved(tiny("qwen3_moe", 0), tmp_path / "first"), tmp_path / "other"
    tiny("qwen3_moe", 1).save_pretrained(other, max_shard_size="100KB")
    with Server(first) as server:
        started = outputs(server)
        assert json.loads(push(other, server.url).stdout)["version"] == 1
        changed = outputs(server)
        assert changed != started

        shallow = saved(tiny("qwen3_moe", 2, num_hidden_layers=1), tmp_path / "shallow")
        refused = push(shallow, server.url)
        assert refused.returncode == 1 and "layers.1" in refused.stderr and "Traceback" not in refused.stderr
        assert outputs(server) == changed

        assert json.loads(push(first, server.url).stdout)["version"] == 2
        assert outputs(server) == started
