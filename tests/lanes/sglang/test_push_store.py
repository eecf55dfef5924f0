"""`changeover push --follow` from a store into a real server."""

import json
import signal
import subprocess
import sys

from changeover import Sender
from tests.lanes.sglang.engines import Server, outputs, saved, tiny


def test_a_server_follows_a_store(tmp_path):
    store, model = f"file://{tmp_path}/run", tiny("qwen3_moe", 1)
    with (
        Server(saved(tiny("qwen3_moe", 0), tmp_path / "first")) as server,
        Sender(model, store, delta=True) as sender,
    ):
        started, options = outputs(server), ["--follow", "--json", "--address", "tcp://127.0.0.1:0"]
        command = [sys.executable, "-m", "changeover", "push", store, "--to", server.url, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as push:
            try:
                for version, seed in ((5, 1), (6, 0), (2, 1), (3, 0)):
                    model.load_state_dict(tiny("qwen3_moe", seed).state_dict())
                    sender.send(version)
                    assert json.loads(push.stdout.readline())["version"] == version
                    assert (outputs(server) == started) == (seed == 0)
                push.send_signal(signal.SIGINT)
                assert push.wait(60) == 130
            finally:
                push.kill()
