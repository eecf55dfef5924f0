"""Whether route="nixl" can work here. Other routes don't need it, so nothing about it is a failure."""

from collections.abc import Iterator, Sequence
from importlib import util

from packaging.version import Version

from changeover.cli.doctor.findings import Finding, ok, warning
from changeover.cli.doctor.packages import installed
from changeover.cli.doctor.sharing import run_trial
from changeover.cli.doctor.trial import Trial
from changeover.errors import ChangeoverError

_NAME = "nixl"


def check(gpus: Sequence[str], timeout: float) -> Iterator[Finding]:
    """`gpus` are UUIDs."""
    from changeover.transports.nixl_agent import OLDEST  # it imports torch

    remedy = f"If you want route=\"nixl\", pip install 'nixl>={OLDEST}'."
    if util.find_spec("nixl") is None:
        if build := next(filter(installed, ("nixl-cu12", "nixl-cu13")), None):
            yield warning(_NAME, f"{build} is installed, but not the nixl package that loads it.", remedy)
        else:
            yield ok(_NAME, 'NIXL isn\'t in this environment. Only route="nixl" needs it.')
        return
    if (version := installed("nixl")) is not None and Version(version) < Version(OLDEST):
        yield warning(_NAME, f"nixl {version} is older than any that changeover was tested with.", remedy)
    for devices, memory in ((["cpu"], "host"), (list(gpus), "GPU")):
        if devices:
            yield _tried(Trial(devices, False, timeout, "nixl"), memory)


def _tried(trial: Trial, memory: str) -> Finding:
    try:
        error = next((outcome.error for outcome in run_trial(trial) if outcome.error), None)
    except ChangeoverError as unfinished:
        error = str(unfinished)
    if error is None:
        return ok(_NAME, f"A sync of {memory} memory by NIXL, within this host, was exact.")
    remedy = 'Follow that message if you want route="nixl". No other route needs it.'
    return warning(_NAME, f"A sync of {memory} memory by NIXL failed: {error}", remedy)
