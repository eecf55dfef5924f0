"""An actor that holds one object, and calls on it that have deadlines and raise our errors."""

import contextlib
import fcntl
import importlib
import os
import socket
from dataclasses import replace
from typing import Any

import ray

from changeover.errors import Fault, PeerLostError, TimedOutError
from changeover.sync.wording import TIMEOUT

_SIOCGIFADDR = 0x8915


def _interface_of(ip: str) -> str | None:
    with socket.socket() as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                if (
                    socket.inet_ntoa(fcntl.ioctl(sock, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24])
                    == ip
                ):
                    return name
    return None


class Holder:
    """Runs in the actor's process."""

    def __init__(self, directory: str) -> None:
        os.dup2(2, 1)  # Ray would copy standard output to the driver's, which may be JSON
        with contextlib.suppress(OSError):  # relative paths then fail by name
            os.chdir(directory)
        # Gloo would take whatever the host's name resolves to, which is often loopback.
        if interface := _interface_of(ray.util.get_node_ip_address()):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                if os.environ.get(name, "lo") == "lo":
                    os.environ[name] = interface
        self._held: Any = None

    def whereabouts(self) -> tuple[str, list[str]]:
        return ray.util.get_node_ip_address(), [str(gpu) for gpu in ray.get_gpu_ids()]

    def see(self, gpus: list[str]) -> str:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def make(self, kind: str, *arguments: Any) -> None:
        module, _, name = kind.partition(":")
        self._held = getattr(importlib.import_module(module), name)(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._held, method)(*arguments)


class Died(PeerLostError):
    pass


class Actor:
    """A handle to a Holder. It can be passed to other actors."""

    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.handle = name, handle
        self.ip, self.gpus = "", ""
        """Its node's address, and its CUDA_VISIBLE_DEVICES."""

    def start(self, method: str, *arguments: Any) -> Any:
        """Call a method of the held object, and don't wait."""
        return self.handle.call.remote(method, *arguments)

    def result(self, future: Any, timeout: float) -> Any:
        who = f"{self.name} on {self.ip}" if self.ip else self.name
        try:
            return ray.get(future, timeout=timeout)
        except ray.exceptions.RayTaskError as error:
            fault = Fault.of(error.cause)
            raise replace(
                fault, message=f"{who} failed: {fault.message}", ranks=fault.ranks or (who,)
            ).error() from None
        except ray.exceptions.GetTimeoutError:
            raise TimedOutError(
                f"{who} made no progress for {timeout:g} s. If it is slow, raise {TIMEOUT}.", ranks=[who]
            ) from None
        except ray.exceptions.RayError as error:
            raise Died(
                f"{who} has died, or couldn't start. Install changeover on every node. Ray says: {error}",
                ranks=[who],
            ) from None
