"""A port for a server that will bind it later."""

import random
import socket
from contextlib import suppress


def free_port():
    """It is below the range that Linux hands out by itself, so no connection takes it in the meantime."""
    for port in random.SystemRandom().sample(range(20000, 32000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")
