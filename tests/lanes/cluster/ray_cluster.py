"""A real Ray cluster with a node on each of some hosts.

Ray asks cloud metadata addresses about its host, so it only ever starts where there is no route to them, and
with the settings that keep it from trying. Each node has process ids of its own, and nothing outlives it.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PORT = 6379
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0", "RAY_DEDUP_LOGS": "0",
    "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo",
}  # fmt: skip
# With those settings `ray start` makes only a first node. This is how Ray's own tests make several.
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ip, head, port, cpus, gpus = sys.argv[1:]
role = {"gcs_server_port": int(port)} if ip == head else {"gcs_address": f"{head}:{port}"}
role |= {"include_dashboard": False, "min_worker_port": 0, "max_worker_port": 0}
sizes = {"num_cpus": int(cpus), "num_gpus": int(gpus), "object_store_memory": 10**8}
node = Node(RayParams(node_ip_address=ip, no_monitor=True, **role, **sizes), head=ip == head)
print("The node is up")
signal.pause()
"""


class Ray:
    def __init__(self, hosts, environment):
        self.address, self._head, self._environment = f"{hosts[0].ip}:{PORT}", hosts[0], environment

    def python(self, *arguments, cwd=None):
        """On the first node."""
        command = self._head.command(sys.executable, "-P", *arguments)
        return subprocess.run(
            command, cwd=cwd, env=self._environment, capture_output=True, text=True, timeout=280
        )


@contextlib.contextmanager
def started(hosts, cpus, gpus):
    """Each node says that it has so many. The GPUs don't exist, but Ray deals them out all the same."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home, contextlib.ExitStack() as nodes:  # sockets go in it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = (
            os.environ | QUIET | {"HOME": home, "RAY_TMPDIR": home, "TMPDIR": home, "PYTHONPATH": paths}
        )
        # Ray 2.61 wants a token by default.
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        for number, host in enumerate(hosts):
            ray = [sys.executable, "-c", NODE, host.ip, hosts[0].ip, PORT, cpus, gpus]
            alone = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
            log = Path(home, f"node-{number}.log")
            with log.open("w") as output:
                node = subprocess.Popen(
                    host.command(*alone, *ray),
                    env=environment | {"PYTHONUNBUFFERED": "1"},
                    stdout=output,
                    stderr=output,
                )
            nodes.callback(node.wait, 60)
            nodes.callback(node.kill)
            deadline = time.monotonic() + 120
            while "The node is up" not in log.read_text():
                assert node.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
        yield Ray(hosts, environment)
