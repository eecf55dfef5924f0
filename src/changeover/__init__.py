"""Move a sharded trainer's weights into a sharded inference engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from changeover.errors import (
    ChangeoverError,
    MismatchError,
    PeerLostError,
    TimedOutError,
    UnsupportedError,
    VerificationError,
)

if TYPE_CHECKING:
    from changeover.control.status import Status
    from changeover.engines.connect import connect
    from changeover.engines.local import LocalEngine
    from changeover.frameworks.trl.trainer import wrap_trl
    from changeover.memory.arena import Arena
    from changeover.memory.offload import Offload
    from changeover.sync.receiver import Receiver
    from changeover.sync.report import Report
    from changeover.sync.sender import Sender

__all__ = [
    "Arena",
    "ChangeoverError",
    "LocalEngine",
    "MismatchError",
    "Offload",
    "PeerLostError",
    "Receiver",
    "Report",
    "Sender",
    "Status",
    "TimedOutError",
    "UnsupportedError",
    "VerificationError",
    "connect",
    "wrap_trl",
]

# Loaded on first use, so that `changeover --help` doesn't wait for torch.
_HOMES = {
    "Arena": "memory.arena",
    "LocalEngine": "engines.local",
    "Offload": "memory.offload",
    "Receiver": "sync.receiver",
    "Report": "sync.report",
    "Sender": "sync.sender",
    "Status": "control.status",
    "connect": "engines.connect",
    "wrap_trl": "frameworks.trl.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
