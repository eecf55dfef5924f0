"""Usage: python scripts/check_hooks.py [PACKAGE==VERSION | WHEEL]...

Check that releases of SGLang, vLLM, verl or TRL have every name that changeover relies on, the attributes of
their instances included. It reads each wheel's source, and installs nothing. By default it checks every minor
release in the supported ranges. `changeover doctor` does the same for what is installed.
"""

import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from packaging.utils import parse_wheel_filename

from changeover.engines.base.hooks import Release
from changeover.engines.base.source import Source
from changeover.engines.supported import ENGINES
from changeover.frameworks.trl.private import HOOKS as TRL
from changeover.frameworks.verl.releases import HOOKS as VERL

PROJECTS = ENGINES | {"verl": VERL, "trl": TRL}
RANGES = [
    *(f"sglang==0.5.{minor}.*" for minor in range(12, 24)),
    "sglang==1.0.*",
    *(f"vllm==0.{minor}.*" for minor in range(24, 37)),
    "verl==0.9.1",
    "trl==1.20.*",
]
# The source is the same for every platform, so any host can read the wheels that GPU hosts get.
PLATFORM = ["--python-version=3.12", *(f"--platform=manylinux_2_{n}_x86_64" for n in range(17, 40))]


def check(wheel: Path) -> bool:
    start, (package, version, _, _) = time.monotonic(), parse_wheel_filename(wheel.name)
    if package not in PROJECTS:
        sys.exit(f"changeover hooks only into {', '.join(PROJECTS)}, and {wheel} is of {package}.")
    with zipfile.ZipFile(wheel) as archive:
        problems = list(PROJECTS[package].problems(Release(version, Source(zipfile.Path(archive)))))
    verdict = " ".join(problems) or "has every hook"
    print(f"{package} {version} ({time.monotonic() - start:.1f} s): {verdict}", flush=True)
    return not problems


def download_and_check(requirement: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--no-cache-dir", *PLATFORM]
        if subprocess.run([*pip, "--dest", folder, "--", requirement], timeout=900).returncode:
            return False
        return check(next(Path(folder).glob("*.whl")))


if __name__ == "__main__":
    results = [
        check(Path(one)) if one.endswith(".whl") else download_and_check(one)
        for one in sys.argv[1:] or RANGES
    ]
    sys.exit(not all(results))
