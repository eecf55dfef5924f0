"""Build host.c with the system's C compiler, as Triton builds its launchers, and keep the result."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from changeover.errors import describe
from changeover.kernels.checksum import FACTOR, KEY

_SOURCE = Path(__file__).with_name("host.c")
_OPTIONS = ["-O3", "-shared", "-fPIC", f"-DKEY={KEY}u", f"-DFACTOR={FACTOR}u"]
_log = logging.getLogger("changeover")


@cache
def host_kernel() -> Callable[[int, int], None] | None:
    """It takes the address of some parts, and their number. None if it can't be built here."""
    try:
        function = ctypes.CDLL(_built()).run_parts
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        _log.warning(
            "Syncs of host memory will be several times slower, because their kernel couldn't be built (%s). "
            "It needs a C compiler, as `cc` or in CC, and a folder that it can write in XDG_CACHE_HOME.",
            describe(error),
        )
        return None
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_int64], None
    return function


def _built() -> str:
    recipe = repr((_SOURCE.read_bytes(), _OPTIONS, platform.machine(), platform.libc_ver()))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "changeover")
    library = folder / f"host-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other ranks are building it too
            command = [
                *shlex.split(os.environ.get("CC", "cc")),
                *_OPTIONS,
                str(_SOURCE),
                "-o",
                f"{scratch}/so",
            ]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            os.replace(f"{scratch}/so", library)
    return str(library)
