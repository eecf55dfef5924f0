"""Several hosts on one machine: network namespaces on a bridge, with no route to anything else.

It needs iproute2, util-linux, and either root or unprivileged user namespaces.
"""

import ctypes
import json
import os
import subprocess
from dataclasses import dataclass

_libc = ctypes.CDLL(None, use_errno=True)
_ROOTLESS = os.geteuid() != 0
_NSENTER = ["nsenter", *(["--user", "--preserve-credentials"] if _ROOTLESS else []), "--net", "--target"]
INTERFACE = "eth0"


@dataclass(frozen=True)
class Host:
    pid: int
    """Of the process that keeps its namespace alive."""
    ip: str = ""

    def enter(self):
        """Move this process there, before it starts a thread."""
        for kind in ("user", "net")[not _ROOTLESS :]:
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                if _libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"can't enter the {kind} namespace")
        # UCX would see that the hosts have one kernel, and go through shared memory.
        os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, UCX_NET_DEVICES=INTERFACE, UCX_TLS="tcp")

    def command(self, *words):
        return [*_NSENTER, str(self.pid), *map(str, words)]

    def run(self, *words, lines=None):
        inside = os.stat(f"/proc/{self.pid}/ns/user").st_ino == os.stat("/proc/self/ns/user").st_ino
        prefix = ["nsenter", "--net", "--target"] if inside else _NSENTER
        command = [*prefix, str(self.pid), *map(str, words)]
        return subprocess.run(
            command, input=lines, stdout=subprocess.PIPE, text=True, check=True, timeout=60
        ).stdout

    def traffic(self):
        """The bytes that its interface has received and sent."""
        (link,) = json.loads(self.run("ip", "-json", "-statistics", "link", "show", INTERFACE))
        return link["stats64"]["rx"]["bytes"], link["stats64"]["tx"]["bytes"]


class Cluster:
    """`rate`, such as "1gbit", limits each host's link in both directions."""

    def __init__(self, count, rate=None):
        self._keepers = []
        try:
            self._switch = Host(self._keep(["unshare", *(["--map-root-user"] if _ROOTLESS else []), "--net"]))
            unshare = self._switch.command("unshare", "--net")
            self.hosts = [Host(self._keep(unshare), f"10.77.0.{n + 1}") for n in range(count)]
            self._wire(rate)
        except BaseException:
            self.close()
            raise

    def _keep(self, unshare):
        """The namespace ends with this process, however that ends."""
        command = [*unshare, "sh", "-c", "echo; exec cat"]
        self._keepers.append(
            keeper := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert keeper.stdout.readline(), "can't make a network namespace"
        return keeper.pid

    def _wire(self, rate):
        lines = ["link add bridge type bridge", "link set dev bridge up"]
        for n, host in enumerate(self.hosts):
            lines.append(f"link add port{n} type veth peer name {INTERFACE} netns {host.pid}")
            lines.append(f"link set port{n} master bridge up")
        self._switch.run("ip", "-batch", "-", lines="\n".join(lines) + "\n")
        for n, host in enumerate(self.hosts):
            lines = f"address add {host.ip}/24 dev {INTERFACE}\nlink set {INTERFACE} up\nlink set lo up\n"
            host.run("ip", "-batch", "-", lines=lines)
            for where, device in ((host, INTERFACE), (self._switch, f"port{n}")) if rate else ():
                limit = f"root tbf rate {rate} burst 1mb latency 50ms"
                where.run("tc", "qdisc", "add", "dev", device, *limit.split())

    def cable(self):
        """A function of a host's number and whether it is plugged in. Its packets vanish when it isn't."""
        switch = self._switch
        return lambda n, plugged: switch.run(
            "ip", "link", "set", f"port{n}", *(["master", "bridge"] if plugged else ["nomaster"])
        )

    def close(self):
        while self._keepers:
            keeper = self._keepers.pop()
            keeper.kill()
            keeper.communicate(timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
